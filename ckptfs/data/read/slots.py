"""A limit on how many threads do something at once."""

from queue import SimpleQueue


class Slots:
    """Like `threading.Semaphore`, which is written in Python and too slow to take for each chunk."""

    def __init__(self, count: int) -> None:
        self._free = SimpleQueue[None]()
        for _ in range(count):
            self._free.put(None)

    def __enter__(self) -> None:
        self._free.get()

    def __exit__(self, *_: object) -> None:
        self._free.put(None)
