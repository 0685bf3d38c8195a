"""Finding the save before a given one, without reading all of a long run.

Saves are ordered by when their last file was sealed, which the catalog does not index. But a generation
gets its id after that. So the run is read from its highest id down, until no unread one can be later.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable, Iterator

from ckptfs.catalog.catalog import Catalog
from ckptfs.repository.generation import Generation
from ckptfs_lifecycle.checkpoints import ranking


def sealed(versions: dict[bytes, int]) -> int:
    """When the last file was sealed, in the order of ids."""
    return max(versions.values(), default=0)


def age(generation: Generation) -> tuple[int, int]:
    return sealed(generation.versions()), generation.id


class Lookback:
    """One run's judged generations. Whoever changes one meanwhile must `put` or `drop` it."""

    def __init__(self, catalog: Catalog, run: bytes) -> None:
        self._unread = catalog.generations.latest_first(run)
        self._floor: float = float("inf")
        """Every id from this one up has been read."""
        self._known: dict[int, Generation] = {}
        self._places: dict[int, tuple[str, tuple[int, int]]] = {}
        self._touched: set[int] = set()
        """What was read of these before they were changed is out of date."""
        self._series = defaultdict[str, list[tuple[int, int]]](list)

    def put(self, generation: Generation) -> None:
        self.drop(generation.id)
        self._known[generation.id] = generation
        series, when = self._places[generation.id] = generation.facts.series, age(generation)
        insort(self._series[series], when)

    def drop(self, generation: int) -> None:
        self._touched.add(generation)
        if self._known.pop(generation, None):
            series, when = self._places.pop(generation)
            del self._series[series][bisect_left(self._series[series], when)]

    def as_put(self, generation: Generation) -> Generation:
        return self._known.get(generation.id, generation)

    def in_series(self, series: str) -> Iterator[Generation]:
        while self._floor:
            self._read_one()
        return (self._known[number] for _, number in self._series[series])

    def before(self, generation: Generation, fits: Callable[[Generation], bool]) -> Generation | None:
        """The last that fits, of those in its series that were sealed no later than it."""
        ages, bound = self._series[generation.facts.series], (sealed(generation.versions()) + 1, 0)
        while True:
            earlier = (self._known[ages[index][1]] for index in reversed(range(bisect_left(ages, bound))))
            best = next(filter(fits, earlier), None)
            if not self._floor or (best and age(best)[0] >= self._floor):
                return best
            for _ in range(len(self._known) + 1):  # Twice as far each time, so that searches are few.
                self._read_one()

    def _read_one(self) -> None:
        found = next(self._unread, None)
        self._floor = found.id if found else 0
        if found and found.id not in self._touched and ranking.checkpoints([found]):
            self.put(found)
