"""Copy plain objects into a volume. They pass through memory, and never touch the local disk."""

import os
import stat
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

from ckptfs.errors import UsageError
from ckptfs.model import is_valid_name, join, lineage, show
from ckptfs.progress import Progress
from ckptfs.remote import ObjectInfo, RemoteSpec
from ckptfs.remote.plain import Plain
from ckptfs.remote.plain_blocks import Blocks
from ckptfs.remote.spec import is_url
from ckptfs.store.store import Store
from ckptfs_lifecycle.session.writer import Writer
from ckptfs_lifecycle.transfer.importer import Item, check_source, import_items, import_tree
from ckptfs_lifecycle.transfer.places import above, plain_spec, refuse_volumes


class Import:
    """An import from a path or from a URL. Making one checks the source, before any volume is created."""

    def __init__(self, store: Store, source: str) -> None:
        self._objects: Objects | None = None
        if is_url(source) and not (spec := RemoteSpec(source)).is_directory:
            self._objects, self.name = Objects(store, source), spec.url.rpartition("/")[2]
        else:
            self._local = Path(RemoteSpec(source).url if is_url(source) else source)
            check_source(store.path, self._local)
            self.name = self._local.resolve().name

    def run(self, writer: Writer, path: bytes, progress: Progress | None = None) -> tuple[int, int]:
        """Make `path` the source's copy, and return how many files and bytes that is."""
        if self._objects:
            return self._objects.copy(writer, path, progress)
        return import_tree(writer, self._local, path, progress)


class Objects:
    """The objects under a prefix, or else the one object that has its name."""

    def __init__(self, store: Store, url: str) -> None:
        spec = plain_spec(store, url)
        self._plain, self._name = Plain(spec, store.settings.read_timeout), ""
        if not (found := self._list()) and (place := above(spec)):
            self._plain, self._name = Plain(place[0], store.settings.read_timeout), place[1]
            found = self._list()
        if not found:
            raise UsageError(f"There are no objects at {spec.url}. Check the bucket and the prefix.")
        advice = "Export from it with `ckptfs restore --remote`, and import that."
        refuse_volumes(self._plain.url, (each.key for each in found), advice)
        self._found = sorted(found, key=lambda each: each.modified)
        self._directories = {above for each in found for above in lineage(os.fsencode(each.key))[:-1]}
        for key in (os.fsencode(each.key) for each in found):
            if key in self._directories or not all(map(is_valid_name, key.split(b"/"))):
                raise UsageError(
                    f"{spec.url} has an object {show(key)}, which no file can be called beside the others. "
                    "Rename it, or import a prefix without it."
                )

    def _list(self) -> list[ObjectInfo]:
        return [*filter(None, [self._plain.find(self._name)])] if self._name else [*self._plain.list()]

    def copy(self, writer: Writer, path: bytes, progress: Progress | None) -> tuple[int, int]:
        if self._name and (there := writer.store.catalog.tree.resolve(path)) and there.is_dir:
            path = join(path, os.fsencode(self._name))
        for name in path.split(b"/") if path else ():
            if not is_valid_name(name):
                raise UsageError(f"{show(path)} is not a name that a volume can hold. Choose another.")
        with closing(Blocks(self._plain, self._found, writer.store.settings.memory // 2)) as blocks:
            directories = [] if self._name else [b"", *sorted(self._directories)]
            items = [
                self._item(join(path, name), os.fsdecode(name), -n) for n, name in enumerate(directories)
            ]
            for number, each in enumerate(self._found, 1):
                place = path if self._name else join(path, os.fsencode(each.key))
                items.append(
                    self._item(place, each.key, number, each)._replace(read=partial(blocks.read, each))
                )
            return import_items(writer, items, self._changed, progress)

    def _item(self, path: bytes, key: str, number: int, found: ObjectInfo | None = None) -> Item:
        mode, size = (stat.S_IFREG | 0o644, found.size) if found else (stat.S_IFDIR | 0o755, 0)
        at = round(found.modified * 1e9) if found else time.time_ns()
        fields = mode, number, 0, 1, os.geteuid(), os.getegid(), size, 0, 0, 0
        status = os.stat_result(fields, {"st_atime_ns": at, "st_mtime_ns": at, "st_rdev": 0})
        return Item(path, f"{self._plain.url}/{key}", status)

    def _changed(self, _: object) -> Iterator[str]:
        now = set(self._list())
        return (f"{self._plain.url}/{each.key}" for each in self._found if each not in now)
