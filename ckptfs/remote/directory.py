"""A remote in a directory: another disk, NFS or Lustre.

An object is written under tmp/, synced, given its name, and the name is synced. An exclusive put names
it with link(2), which NFS makes atomic. What a crash leaves in tmp/ is listed like any other object.
"""

import errno
import hashlib
import os
import threading
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from urllib.parse import unquote

from ckptfs.errors import Unreachable, UsageError
from ckptfs.remote.base import (
    Body,
    Buffer,
    Denied,
    NoSuchRoot,
    ObjectInfo,
    Parts,
    RemoteOptions,
    Scheme,
    already_exists,
    check_key,
    check_range,
    not_found,
)

_DRAFT = ".ckptfs-part-"
_NO_HARD_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS)
_FORBIDDEN = (errno.EACCES, errno.EPERM, errno.EROFS)
_IN_THE_WAY = (errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG)


class DirectoryScheme(Scheme):
    """A directory may be given as a path or as a file:// URL. Its normal URL is its absolute path."""

    name = "file"
    title = example = "a directory"
    for_exclusive_puts = "a file system with hard links"

    def normal_url(self, rest: str) -> str:
        path = unquote(rest.removeprefix("localhost"))
        if not path.startswith("/") or "\0" in path:
            raise UsageError("A file:// remote needs an absolute path, as in file:///mnt/nfs/run7.")
        return os.path.abspath(path)

    def open(
        self, spec: RemoteOptions, *, retry_timeout: float, create: bool, cancel: threading.Event
    ) -> "DirectoryRemote":
        return DirectoryRemote(spec.url, create=create)


class DirectoryRemote:
    def __init__(self, url: str, *, create: bool = False) -> None:
        self.url = url
        self._root = Path(url)
        self._mount_point: Path | None = None
        self._synced: set[Path] = set()
        if create:
            self._create_root()
        with suppress(OSError, Unreachable):
            self._check_root()

    def put(self, key: str, data: Body, *, exclusive: bool = False) -> None:
        check_key(key)
        target = self._root / key
        temporary = self._root / "tmp" / f"{uuid.uuid4().hex}.part"
        with self._translated(f"write {key}"):
            self._check_root()
            self._make_directory(temporary.parent)
            self._make_directory(target.parent)
            try:
                with open(temporary, "xb") as file:
                    file.writelines(Parts.of(data).views)
                    file.flush()
                    os.fsync(file.fileno())
                if not exclusive:
                    os.replace(temporary, target)
                elif not _claim(temporary, target) and self.get(key) != bytes(data):
                    raise already_exists(str(target))
                _sync_directory(target.parent)
            finally:
                with suppress(OSError):
                    temporary.unlink()

    def get(self, key: str, offset: int = 0, length: int | None = None) -> bytes:
        check_key(key)
        path = self._root / key
        with self._translated(f"read {key}"):
            try:
                with open(path, "rb") as file:
                    check_range(str(path), os.fstat(file.fileno()).st_size, offset, length)
                    file.seek(offset)
                    data = file.read(length)
            except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
                self._check_root()
                raise not_found(str(path)) from None
        check_range(str(path), offset + len(data), offset, length)
        return data

    def list(self, prefix: str = "", start_after: str = "") -> Iterator[ObjectInfo]:
        with self._translated("list objects"):
            self._check_root()
            yield from self._walk("", prefix, start_after)
            self._check_root()  # or a disk that went away meanwhile would pass for a short listing

    def delete(self, key: str) -> None:
        check_key(key)
        path = self._root / key
        with self._translated(f"delete {key}"):
            self._check_root()
            with suppress(FileNotFoundError):
                path.unlink()
                _sync_directory(path.parent)

    def begin(self, key: str, size: int) -> "_FileUpload":
        check_key(key)
        with self._translated(f"write {key}"):
            self._check_root()
            self._make_directory((self._root / key).parent)
            (draft := self._root / f"{_draft_prefix(key)}{uuid.uuid4().hex[:8]}").touch(exist_ok=False)
        return _FileUpload(draft, self._root / key, partial(self._translated, f"write {key}"))

    def drop_unfinished(self, keys: Collection[str]) -> None:
        prefixes = set(map(_draft_prefix, keys))
        for draft in [each.key for each in self.list(_DRAFT) if each.key[:-8] in prefixes]:
            self.delete(draft)

    def _walk(self, directory: str, prefix: str, start_after: str) -> Iterator[ObjectInfo]:
        try:
            with os.scandir(self._root / directory) as entries:
                keys = sorted(directory + entry.name + "/" * entry.is_dir() for entry in entries)
        except FileNotFoundError:
            return
        for key in keys:
            if key == "lost+found/" or key.startswith(".nfs", len(directory)):
                continue  # the file system's own
            if key.endswith("/"):
                wanted = key.startswith(prefix) or prefix.startswith(key)
                if wanted and (key > start_after or start_after.startswith(key)):
                    yield from self._walk(key, prefix, start_after)
            elif key.startswith(prefix) and key > start_after:
                try:
                    status = os.stat(f"{self.url}/{key}")
                except FileNotFoundError:
                    continue
                yield ObjectInfo(key, status.st_size, status.st_mtime)

    def _check_root(self) -> None:
        """Raise unless the directory and its disk are there.

        An absent disk must not look like an empty remote, nor may its mount point be written to.
        """
        if not self._root.is_dir():
            if self._root.is_file():
                raise UsageError(f"The remote {self.url} is a file. Give a directory.")
            error = Unreachable if self._mount_point else NoSuchRoot
            raise error(
                f"The remote {self.url} does not exist. Check the path, and that its disk is mounted."
            )
        if self._mount_point is None:
            real = self._root.resolve()
            self._mount_point = next(path for path in (real, *real.parents) if os.path.ismount(path))
        elif not os.path.ismount(self._mount_point):
            raise Unreachable(
                f"The remote {self.url} is gone with its disk. Mount {self._mount_point} again."
            )

    def _create_root(self) -> None:
        try:
            missing = [path for path in (self._root, *self._root.parents) if not path.exists()]
            self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
            for path in missing:
                _sync_directory(path.parent)
        except OSError as error:
            raise UsageError(
                f"Cannot make the directory {self.url}: {error.strerror}. Choose another remote."
            ) from error

    def _make_directory(self, path: Path) -> None:
        """Make `path` durably, even if another thread has made it and not yet synced it."""
        if path == self._root or (path in self._synced and path.is_dir()):
            return
        self._synced.discard(path)
        self._make_directory(path.parent)
        with suppress(FileExistsError):
            path.mkdir()
        _sync_directory(path.parent)
        self._synced.add(path)

    @contextmanager
    def _translated(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            what = f"Cannot {action} in {self.url}: {error.strerror}."
            if error.errno in _FORBIDDEN:
                raise Denied(f"{what} Check the directory's owner, mode and mount options.") from error
            if error.errno in _IN_THE_WAY:
                raise UsageError(f"{what} Give the remote a directory of its own.") from error
            raise Unreachable(f"{what} Check that its disk is mounted and has room.") from error


def _draft_prefix(key: str) -> str:
    return f"{_DRAFT}{hashlib.sha256(os.fsencode(key)).hexdigest()[:16]}-"


class _FileUpload:
    """Its draft is a hidden file in the root, so that an export leaves no tmp/ among the user's files."""

    in_order = False

    def __init__(
        self, draft: Path, target: Path, translated: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._draft, self._target, self._translated = draft, target, translated

    def send(self, number: int, offset: int, data: Buffer) -> None:
        with self._translated(), self._draft.open("r+b") as file:
            file.seek(offset)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())  # A failure is reported once, so it must fail the part that it hit.

    def finish(self) -> None:
        with self._translated():
            if not _claim(self._draft, self._target):
                raise already_exists(str(self._target))
            _sync_directory(self._target.parent)
        self.abandon()

    def abandon(self) -> None:
        with suppress(OSError):
            self._draft.unlink()


def _claim(temporary: Path, target: Path) -> bool:
    """Give a file the name `target` unless that is taken."""
    try:
        os.link(temporary, target)
    except FileExistsError:
        return False
    except OSError as error:
        if error.errno not in _NO_HARD_LINKS:
            raise
        if target.exists():
            return False
        os.replace(temporary, target)
    return True


def _sync_directory(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno != errno.EINVAL:  # SMB and the like commit names at once, and refuse this call
            raise
    finally:
        os.close(fd)
