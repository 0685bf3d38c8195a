"""The only two ways in which a hot file leaves the store's hot/ directory.

A hot file is unlinked only if the catalog lists it as trash, and it is listed only on evidence: the remote in
use holds its bytes, or the user has deleted or overwritten them. Any other file that the catalog has no use
for is moved to set-aside/. So a catalog that is lost, rolled back or replaced can cost names, but no bytes.
"""

import errno
import os
import shutil
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from ckptfs.catalog.catalog import Catalog
from ckptfs.catalog.inventory import HotFile, Inventory
from ckptfs.catalog.locks import Lock
from ckptfs.catalog.state import TO_SET_ASIDE
from ckptfs.linux.sparse import copy_bytes, has_data, sync_path
from ckptfs.model import join
from ckptfs.progress import Notify
from ckptfs.store.hot_files import HotFiles
from ckptfs.text.units import format_size


def collect_garbage(hot_files: HotFiles, *, wait: bool = True) -> None:
    """Delete the versions and hot files that nothing refers to. Without `wait`, stop at a busy lock."""
    catalog = hot_files.catalog
    if not catalog.versions.has_garbage():
        return
    more = True
    with suppress(BlockingIOError):
        while more:
            with catalog.lock(Lock.REAP, wait=wait):
                more = catalog.versions.reap()
    _empty_trash(hot_files)


def _empty_trash(hot_files: HotFiles) -> None:
    """Unlink the hot files that the catalog lists as trash."""
    if trash := hot_files.catalog.versions.trash():
        hot_files.catalog.sync()  # Otherwise power loss could bring back a name whose bytes are gone.
        for hot in trash:
            hot_files.path(hot).unlink(missing_ok=True)
            hot_files.failure_path(hot).unlink(missing_ok=True)
        hot_files.catalog.versions.forget_trash(trash)


def version_names(catalog: Catalog, versions: Collection[int]) -> dict[int, bytes]:
    """Return a path for each version that is in the tree or in a generation. The user deleted the rest."""
    names = {version: paths[0] for version, paths in catalog.tree.paths_of_versions(versions).items()}
    if missing := set(versions) - names.keys():
        for g in catalog.generations.under():
            names |= {v: join(g.path, name) for name, v in g.versions().items() if v in missing}
    return names


class HotFilePaths:
    """The hot files of one node or of all, with their paths, read before the catalog forgets the paths."""

    def __init__(self, catalog: Catalog, node: int | None = None) -> None:
        self._catalog, self._inventory = catalog, Inventory(catalog)
        self.files = self._inventory.files(node)
        self.versions = {v for file in self.files for v in file.versions}
        self._names = version_names(catalog, self.versions)
        self._open = {f.id: path for f in self.files if f.writer for path in catalog.tree.paths(f.writer)}

    @cached_property
    def durable(self) -> set[int]:
        return {version.id for version in self._catalog.versions.among(self.versions) if version.durable}

    def only_copies(self, is_replaceable: Callable[[int], bool]) -> dict[int, bytes]:
        """Return a path for each hot file whose bytes the user has not deleted and nothing can replace."""
        found = {
            file.id: self._names[version]
            for file in self.files
            for version in file.versions
            if file.complete and version in self._names and not is_replaceable(version)
        }
        return found | self._open

    def lacking_in_remote(self) -> dict[int, bytes]:
        """Return the `only_copies`, if what replaces a version is a durable one with good chunks."""
        return self.only_copies(self._catalog.chunks.sound_among(self.durable).__contains__)

    def give_up(self, files: Iterable[HotFile], only_copies: Mapping[int, bytes]) -> None:
        """Drop `files` from the catalog. Their nodes will set the only copies aside, and unlink the rest."""
        notes: dict[int, list[tuple[str, int]]] = {}
        with self._catalog.write() as tx:
            for file in files:
                self._inventory.forget(file)
                if file.id in only_copies:
                    notes.setdefault(file.node, []).append((os.fsdecode(only_copies[file.id]), file.id))
                else:
                    self._inventory.add_trash([(file.id, file.node)])
            for node, names in notes.items():
                tx.set(TO_SET_ASIDE, [*tx.get(TO_SET_ASIDE, node), *names], node)


def set_aside_unknown(hot_files: HotFiles, tell: Notify, cause: str) -> None:
    """Move out of hot/ each file that the catalog does not list. `cause` says why it dropped some."""
    catalog, aside = hot_files.catalog, SetAside(hot_files)
    with catalog.write() as tx:  # A file is made inside the transaction that enters it.
        known = set(map(str, (*catalog.versions.hot_files(), *catalog.versions.trash())))
        unknown = set(os.listdir(hot_files.dir)).difference(known)
        notes = tx.get(TO_SET_ASIDE)
        for marker in hot_files.store_dir.glob("failed-*"):
            if marker.name.removeprefix("failed-") not in known:  # A new catalog would use the id again.
                marker.unlink(missing_ok=True)
    named = nameless = size = 0
    for name, hot, *_ in notes:
        if str(hot) in unknown:
            unknown.remove(str(hot))
            aside.move(hot_files.path(hot), os.fsencode(name))
            named += 1
    for path in (hot_files.dir / name for name in unknown):
        if path.is_file() and not has_data(path):  # A transaction made it, and did not commit.
            path.unlink()
        else:
            nameless, size = nameless + 1, size + path.lstat().st_size
            aside.move(path, os.fsencode(f"hot/{path.name}"))
    if named or nameless:
        aside.sync()
    if notes:
        catalog.set(TO_SET_ASIDE, None)
    if named:
        tell(f"{cause} Its {named} unpublished files are now in {aside.path}.")
    if nameless:
        tell(
            f"The catalog does not know {nameless} of this store's hot files ({format_size(size)}), as "
            "after a crash or a lost catalog. They may be saves that were never uploaded, and are now in "
            f"{aside.path / 'hot'}. Delete them when you are sure."
        )


class SetAside:
    """A folder in the store for files that ckptfs will not show, and will not delete either."""

    def __init__(self, hot_files: HotFiles) -> None:
        self._hot_files = hot_files
        self.path = hot_files.set_aside_dir / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
        self._changed: set[Path] = set()

    def move(self, source: Path, name: bytes) -> None:
        """Take a file out of hot/. That needs no room on the disk."""
        source.rename(self._place(name, source))

    def take(self, source: Path, name: bytes) -> None:
        """Move a file or a link here from any disk. It goes from there only once it is safe here."""
        target = self._place(name, source)
        try:
            source.rename(target)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            try:
                shutil.copy2(source, target, follow_symlinks=False)
                if not target.is_symlink():
                    sync_path(target)
            except OSError:
                target.unlink(missing_ok=True)
                raise
            self.sync()
            source.unlink()

    def keep(self, source: Path, name: bytes, *, link: bool = False) -> None:
        """Keep a copy of a hot file. With `link`, which needs no room, the file must never change again."""
        target = self._place(name, source)
        if link:
            os.link(source, target)
        else:
            try:
                with source.open("rb") as reading, target.open("xb") as writing:
                    copy_bytes(reading.fileno(), writing.fileno(), source.stat().st_size)
                sync_path(target)
            except OSError:
                target.unlink(missing_ok=True)
                raise
        self.sync()

    def sync(self) -> None:
        """Make the new names safe on the disk."""
        while self._changed:
            sync_path(self._changed.pop())

    def _place(self, name: bytes, source: Path) -> Path:
        """Return a free path for `name`, in a directory that exists."""
        first = self.path / os.fsdecode(name)
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            first.parent.mkdir(parents=True, exist_ok=True)
            first.exists()
        except OSError:  # A file is in the way, or the path is too long.
            first = self.path / f"file-{source.name}"
        target, tries = first, 0
        while os.path.lexists(target):
            tries += 1
            target = first.with_name(f"{os.fsdecode(os.fsencode(first.name)[:200])}.{source.name}-{tries}")
        self._changed.update(target.parents[: len(target.relative_to(self._hot_files.store_dir).parts)])
        return target
