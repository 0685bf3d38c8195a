"""Decides how much of a cold file to fetch beyond what is being read."""

TRIAL_BYTES = 32 << 20
"""A program that has read no more than this may want only a header and a tensor."""
GROWTH = 8


class ReadAhead:
    """For one file of `size` bytes, and at most `most` bytes ahead."""

    def __init__(self, size: int, most: int) -> None:
        self._size, self._most = size, most
        self._runs: dict[int, int] = {}  # How much was read without a gap up to each offset.
        self._consumed = 0

    def after(self, offset: int, size: int) -> tuple[int, int]:
        """Note a read, and return the offset and size of what to fetch next."""
        end, run = offset + size, self._runs.get(offset, 0)
        self._consumed += size * (end not in self._runs)
        self._runs[end] = run + size
        if self._consumed <= TRIAL_BYTES:
            return end, min(TRIAL_BYTES, GROWTH * run)
        ahead = min(self._most, GROWTH * self._consumed)
        # Tensors are not always loaded in the order of the file.
        return (0, self._size) if ahead >= 2 * self._size else (end, ahead)
