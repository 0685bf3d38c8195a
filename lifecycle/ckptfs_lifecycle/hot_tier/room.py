"""How much room there is, how much the next save needs, and when a new file has to wait."""

from collections.abc import Sequence
from typing import NamedTuple

from ckptfs.catalog.hot import Saved
from ckptfs.catalog.sqlite import BALLAST_BYTES
from ckptfs.text.units import format_size

MAX_RESERVE = 256 << 20
FLOOR = BALLAST_BYTES // 4
"""With less than this free, the disk is full: so much may be what the catalog gave up for its own use."""
REMEMBERED_SAVES = 8
_WORTH_WAITING = 8
"""No file waits for uploads that would free less than one part in this many of the room at stake."""


class Room(NamedTuple):
    hot_size: int | None
    used: int
    free: int
    disk: int

    @property
    def reserve(self) -> int:
        """Free space that eviction keeps for the catalog, the log and whatever else shares the disk."""
        return max(FLOOR, min(MAX_RESERVE, self.disk // 20))

    @property
    def capacity(self) -> int:
        """What the hot files may take in all."""
        on_disk = max(0, self.used + self.free - self.reserve)
        return on_disk if self.hot_size is None else min(on_disk, self.hot_size)

    def short(self, size: int = 0) -> int:
        """How many bytes must go for `size` more to fit."""
        over = 0 if self.hot_size is None else self.used + size - self.hot_size
        return max(0, over, self.short_on_disk(size))

    def short_on_disk(self, size: int) -> int:
        return max(0, size + self.reserve - self.free)

    @property
    def over_hot_size(self) -> bool:
        return self.hot_size is not None and self.used >= max(1, self.hot_size)


def next_save(recent: Sequence[Saved]) -> int:
    """The size to expect, from the latest saves, newest first. Series that take turns are added up."""
    largest = max((save.size for save in recent), default=0)
    turn: dict[tuple[bytes, str], int] = {}
    for save in recent:
        if save.series in turn:
            return max(largest, sum(turn.values()))
        turn[save.series] = save.size
    return largest


def rest_of_save(expected: int, written: int) -> int:
    """What is still to come. Once far more than a save was written, it is the next one that needs room."""
    return expected if written > 1.5 * expected else max(0, expected - written)


def reason_to_wait(room: Room, coming: int, uploading: int) -> str | None:
    """Why a new file should wait, when all that could be evicted has been.

    Running over `hot_size` harms nobody, so a file waits only once that has happened. Running out of
    disk fails the save in the middle of a write, so there it waits unless the `coming` bytes fit.
    Only uploads are waited for: an open file may belong to the very save that is waiting.
    """
    backlog = f"{format_size(uploading)} is not yet durable"
    if not uploading:
        return None
    if room.over_hot_size and uploading * _WORTH_WAITING >= (room.hot_size or 0):
        return f"The hot files have reached hot_size, {format_size(room.hot_size or 0)}, and {backlog}."
    if room.free < FLOOR:
        return f"The store's disk is full, and {backlog}."
    if room.free < FLOOR + coming and uploading * _WORTH_WAITING >= coming:
        return f"The store's disk has no room for a save of {format_size(coming)}, and {backlog}."
    return None
