"""A volume as a read-only fsspec file system, for URLs such as ckptfs://run7/checkpoint-900/model.pt.

Only fsspec imports this module, by the entry point in pyproject.toml, so that fsspec stays optional.
"""

import errno
import os
import stat
import weakref
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, NoReturn

from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

from ckptfs.config.paths import remotes_in_environment
from ckptfs.errors import UsageError
from ckptfs.store.version_file import VersionFile
from ckptfs_api._volume import StrPath, unchecked_volume
from ckptfs_lifecycle.transfer.browsing import Browser, Found

_LINE_BYTES = 4096


class CkptfsFileSystem(AbstractFileSystem):  # type: ignore[misc]
    """The options are those of `open_volume`, and `whole_only`. With none, CKPTFS_REMOTE names the remote."""

    protocol = "ckptfs"

    def __init__(
        self,
        mount: StrPath | None = None,
        *,
        store: StrPath | None = None,
        remote: StrPath | Sequence[StrPath] | None = None,
        key_file: StrPath | None = None,
        key_command: str | Sequence[str] | None = None,
        key: str | bytes | None = None,
        whole_only: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if mount is None and store is None and remote is None:
            remote = remotes_in_environment()
            if not remote:
                raise UsageError("A ckptfs:// path names no volume. Pass remote=, or set CKPTFS_REMOTE.")
        keys = {"key_file": key_file, "key_command": key_command, "key": key}
        self._volume, self._whole_only = unchecked_volume(mount, store, remote, keys), whole_only
        self._browser: Browser | None = None

    @property
    def _files(self) -> Browser:
        if self._browser is None or self._browser.watch.is_inherited:
            self._browser = Browser(self._volume._watch(), whole_only=self._whole_only)
            weakref.finalize(self, self._browser.close)
        return self._browser

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        stripped = super()._strip_protocol(path)
        return stripped if isinstance(stripped, list) else stripped.lstrip("/")

    def invalidate_cache(self, path: str | None = None) -> None:
        self._files.forget()

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        path = self._strip_protocol(path)
        return _details(path, self._files.stat(os.fsencode(path)))

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        path = self._strip_protocol(path)
        try:
            children = self._files.children(os.fsencode(path)).items()
            found = [_details(os.path.join(path, os.fsdecode(name)), each) for name, each in children]
        except NotADirectoryError:
            found = [self.info(path)]
        return found if detail else [each["name"] for each in found]

    def exists(self, path: str, **_: Any) -> bool:
        """Say whether a path exists. Unlike fsspec's own, this raises on an outage or a wrong key."""
        try:
            return bool(self.info(path))
        except FileNotFoundError:
            return False

    def isfile(self, path: str) -> bool:
        return self.exists(path) and bool(self.info(path)["type"] == "file")

    def modified(self, path: str) -> datetime:
        return datetime.fromtimestamp(self.info(path)["mtime"], UTC)

    def _open(self, path: str, mode: str = "rb", **options: Any) -> "CkptfsFile":
        if mode != "rb":
            self._refuse(path)
        return CkptfsFile(self, path, self._files.open(os.fsencode(path)))

    def _refuse(self, path: str, *_: Any, **__: Any) -> NoReturn:
        raise OSError(errno.EROFS, "ckptfs:// is read-only. Save into a mount, or use `ckptfs import`", path)

    mkdir = makedirs = rmdir = rm = rm_file = mv = cp_file = touch = _refuse


def _details(path: str, found: Found) -> dict[str, Any]:
    entry = found.entry
    kind = "file" if entry.version else "directory" if stat.S_ISDIR(entry.mode) else "other"
    details = {"name": path, "size": found.size, "type": kind, "mode": entry.mode}
    return details | {"mtime": entry.mtime / 1e9, "version": entry.version}


class CkptfsFile(AbstractBufferedFile):  # type: ignore[misc]
    """An open file, which keeps the content that it was opened with. Its `VersionFile` does the caching."""

    def __init__(self, fs: CkptfsFileSystem, path: str, file: VersionFile) -> None:
        self._file = file
        super().__init__(fs, path, "rb", _LINE_BYTES, cache_type="none", size=file.size)

    def _fetch_range(self, start: int, end: int) -> bytes:
        self._file.seek(start)
        return self._file.read(min(end, self.size) - start) or b""

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self.loc)
        self.loc += (count := self._file.readinto(buffer))
        return count

    def close(self) -> None:
        self._file.close()
        super().close()
