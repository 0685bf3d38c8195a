"""How much room there is, how much the next save needs, and when a new file has to wait."""

from collections.abc import Sequence
from typing import NamedTuple

from ckptfs.catalog.hot import Saved
from ckptfs.catalog.sqlite import BALLAST_BYTES
from ckptfs.text.units import format_size

MAX_RESERVE = 256 << 20
FLOOR = BALLAST_BYTES // 4
"""With less than this free the disk counts as full, since this much may be the catalog's released ballast."""
REMEMBERED_SAVES = 8
_MIN_GAIN_DIVISOR = 8
"""No file waits for uploads that would free less than one part in this many of the room at stake."""


class Room(NamedTuple):
    hot_size: int | None
    used: int
    free: int
    disk: int

    @property
    def reserve(self) -> int:
        """The free space that eviction keeps for the catalog, the log and whatever else shares the disk."""
        return max(FLOOR, min(MAX_RESERVE, self.disk // 20))

    @property
    def capacity(self) -> int:
        """The most that the hot files may take together."""
        on_disk = max(0, self.used + self.free - self.reserve)
        return on_disk if self.hot_size is None else min(on_disk, self.hot_size)

    def short(self, size: int = 0) -> int:
        """Return how many bytes must be freed for `size` more to fit."""
        over = 0 if self.hot_size is None else self.used + size - self.hot_size
        return max(0, over, self.short_on_disk(size))

    def short_on_disk(self, size: int) -> int:
        return max(0, size + self.reserve - self.free)

    @property
    def over_share(self) -> int:
        """The bytes to free so that the hot files take no more of the disk than they leave free."""
        return max(0, self.used - self.free) // 2

    @property
    def over_hot_size(self) -> bool:
        return self.hot_size is not None and self.used >= max(1, self.hot_size)


def next_save(recent: Sequence[Saved]) -> int:
    """Predict the next save's size from the latest ones, newest first. Alternating series are added up."""
    largest = max((save.size for save in recent), default=0)
    turn: dict[tuple[bytes, str], int] = {}
    for save in recent:
        if save.series in turn:
            return max(largest, sum(turn.values()))
        turn[save.series] = save.size
    return largest


def rest_of_save(expected: int, written: int) -> int:
    """Return the bytes still to be written. After far more than one save, expect a whole next one."""
    return expected if written > 1.5 * expected else max(0, expected - written)


def reason_to_wait(room: Room, coming: int, uploading: int) -> str | None:
    """Return why a new file should wait, once all that could be evicted has been.

    Running over `hot_size` does no harm, so a file waits only once that has happened. Running out of disk
    fails the save in the middle of a write, so there a file waits unless the `coming` bytes fit. Only uploads
    are waited for, since an open file may belong to the very save that is waiting.
    """
    backlog = f"{format_size(uploading)} is not yet durable"
    if not uploading:
        return None
    if room.over_hot_size and uploading * _MIN_GAIN_DIVISOR >= (room.hot_size or 0):
        return f"The hot files have reached hot_size, {format_size(room.hot_size or 0)}, and {backlog}."
    if room.free < FLOOR:
        return f"The store's disk is full, and {backlog}."
    if room.free < FLOOR + coming and uploading * _MIN_GAIN_DIVISOR >= coming:
        return f"The store's disk has no room for a save of {format_size(coming)}, and {backlog}."
    return None
