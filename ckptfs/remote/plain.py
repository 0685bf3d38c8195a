"""Plain objects of any size, outside a volume: what `import` reads and an export writes."""

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from ckptfs.errors import CkptfsError, Damaged
from ckptfs.remote.base import Buffer, ObjectInfo, Upload
from ckptfs.remote.retry import Retrying
from ckptfs.remote.spec import RemoteSpec
from ckptfs.remote.window import windows_of

PART_BYTES = 16 << 20
MAX_PARTS = 10_000
_UNIT = 1 << 20


def part_size(size: int) -> int:
    """Return the size of an object's parts, within the limits that all the services have."""
    return max(PART_BYTES, -(-size // (MAX_PARTS * _UNIT)) * _UNIT)


class Plain:
    """The objects under one prefix, with retries. Nothing here replaces an object. Thread-safe."""

    def __init__(self, spec: RemoteSpec, retry_timeout: float) -> None:
        self.url, self._spec, cancel = spec.url, spec, threading.Event()
        self._bucket = spec.scheme.open(spec, retry_timeout=retry_timeout, create=False, cancel=cancel)
        self._retrying = Retrying(self._bucket, retry_timeout, cancel)
        self.uploads, self.downloads = windows_of(spec.url)

    def list(self, prefix: str = "") -> Iterator[ObjectInfo]:
        return self._retrying.list(prefix)

    def find(self, key: str) -> ObjectInfo | None:
        first = next(self.list(key), None)
        return first if first and first.key == key else None

    def read(self, key: str, offset: int, size: int) -> bytes:
        try:
            with self.downloads.request(size):
                return self._retrying.get(key, offset, size)
        except Damaged:
            raise CkptfsError(
                f"{self.url}/{key} was removed or cut short while it was read. Try again."
            ) from None

    def create(self, key: str, size: int) -> "NewObject":
        """Prepare an object, without a request."""
        if size <= PART_BYTES and not self._spec.is_directory:
            return NewObject(self, size, lambda: _Whole(partial(self._bucket.put, key, exclusive=True)))
        return NewObject(self, size, partial(self._bucket.begin, key, size))

    def drop_unfinished(self, sizes: dict[str, int]) -> None:
        """Remove what killed uploads have left of objects that now exist, if that is allowed."""
        keys = [key for key in sizes if sizes[key] > PART_BYTES or self._spec.is_directory]
        with suppress(CkptfsError):
            self._bucket.drop_unfinished(keys)

    def retry(self, attempt: Callable[[], object]) -> None:
        self._retrying.call(attempt)


class _Whole:
    """An object that is its own only part."""

    in_order = False

    def __init__(self, put: Callable[[Buffer], None]) -> None:
        self._put = put

    def send(self, number: int, offset: int, data: Buffer) -> None:
        self._put(data)

    def finish(self) -> None:
        """Do nothing, since sending has stored it."""

    def abandon(self) -> None:
        """Do nothing, since nothing is left of a put that fails."""


class NewObject:
    """An object that appears once all its parts are written. Any thread may write the next one."""

    def __init__(self, plain: Plain, size: int, begin: Callable[[], Upload]) -> None:
        self._plain, self._size, self._begin = plain, size, begin
        self._part_size = part_size(size)
        self.parts = max(1, -(-size // self._part_size))
        self._upload: Upload | None = None
        self._changed = threading.Condition()
        self._sent, self._failed, self._is_finished = 0, False, False

    def write(self, number: int, read: Callable[[int, int], Buffer]) -> int:
        """Send one part, and return its size. Raise AlreadyExists if the key turns out to be taken."""
        offset = number * self._part_size
        try:
            data = read(offset, size := min(self._part_size, self._size - offset))
            with self._changed:
                if self._upload is None and not self._failed:
                    self._plain.retry(self._start)
                upload = self._upload
                self._changed.wait_for(
                    lambda: self._failed or self._sent == number or not (upload and upload.in_order)
                )
                if self._failed or upload is None:
                    return 0  # The part that failed says why.
            with self._plain.uploads.request(size):
                self._plain.retry(partial(upload.send, number, offset, data))
            with self._changed:
                self._sent += 1
                self._changed.notify_all()
                is_last = self._sent == self.parts
            if is_last:
                self._plain.retry(upload.finish)
                self._is_finished = True
        except BaseException:
            with self._changed:
                self._failed = True
                self._changed.notify_all()
            raise
        return size

    def _start(self) -> None:
        self._upload = self._begin()

    def abandon(self) -> None:
        """Free the parts of an object that was not finished, in one attempt. No part may be under way."""
        if self._upload and not self._is_finished:
            with suppress(CkptfsError):
                self._upload.abandon()
