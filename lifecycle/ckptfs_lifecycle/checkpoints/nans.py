"""Tell the NaNs of a run that diverged from those that it always had.

Packed 4-bit weights and unused buffers read as NaNs in every save. A run that was clean and then diverged
is never mistaken for such a run, because its last good save outlives every rule and the grace time.
"""

from collections.abc import Iterable

from ckptfs.catalog.catalog import Catalog
from ckptfs.repository.generation import Generation


def has_new_nans(catalog: Catalog, generation: Generation, run: Iterable[Generation] | None = None) -> bool:
    """Whether it has more NaNs than the first known save of its series, by time or by step.

    A caller that asks about many generations can pass all those of the `run`, to save reading them each time.
    """
    count = sum(version.nans for version in catalog.versions.among(generation.versions().values()))
    if not count:
        return False
    known = catalog.generations.in_run(generation.run) if run is None else run
    place = generation.run, generation.info.series
    series = [g for g in known if g.whole and not g.evidence.run_removed and (g.run, g.info.series) == place]
    by_time = sorted(series, key=lambda g: (g.saved_at, g.id))
    by_step = sorted(by_time, key=lambda g: g.info.step or 0)
    return any(count > _first_count(catalog, ordered) for ordered in (by_time, by_step))


def _first_count(catalog: Catalog, ordered: list[Generation]) -> int:
    """Count the NaNs of the first save that has been counted, which happens on the way to the remote."""
    for generation in ordered:
        versions = catalog.versions.among(generation.versions().values())
        if all(version.stored for version in versions):
            return sum(version.nans for version in versions)
    return 0
