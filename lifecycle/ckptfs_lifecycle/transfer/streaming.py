"""Read one file of a volume without a mount, and without a local copy."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from ckptfs.errors import UsageError
from ckptfs.model import show
from ckptfs.progress import Notify
from ckptfs.store.remotes import open_reader
from ckptfs.store.store import Store
from ckptfs.store.version_file import VersionFile
from ckptfs.store.version_stream import VersionStream
from ckptfs_lifecycle.session.watch import Watch
from ckptfs_lifecycle.transfer.selection import Selection, link_target, selected


@contextmanager
def _one_file(store: Store, path: bytes, selection: Selection, tell: Notify) -> Iterator[int]:
    """Yield the version of the file that `path` is or links to, or of the only one selected below it."""
    with selected(store, link_target(store.catalog, path), selection, tell) as entries:
        versions = [entry.version for entry in entries.values() if entry.version]
        if len(versions) != 1 or not (entries[b""].version or selection.is_partial):
            raise UsageError(
                f"{show(path)} is not one file. Name a file; `ckptfs show` lists a checkpoint's."
            )
        yield versions[0]


@contextmanager
def streamed(store: Store, path: bytes, selection: Selection, tell: Notify) -> Iterator[VersionStream]:
    with (
        _one_file(store, path, selection, tell) as version,
        closing(open_reader(store, store.settings.read_timeout)) as reader,
    ):
        yield VersionStream(store, reader, version, path)


def opened(watch: Watch, store: Store, path: bytes, selection: Selection, tell: Notify) -> VersionFile:
    """Open a file in the store that `watch` has given. Closing the file closes that too."""
    reader = open_reader(store, store.settings.read_timeout)

    def close() -> None:
        if not watch.is_inherited:
            reader.close()
            watch.close()

    with _one_file(store, path, selection, tell) as version:
        return VersionFile(VersionStream(store, reader, version, path), close)
