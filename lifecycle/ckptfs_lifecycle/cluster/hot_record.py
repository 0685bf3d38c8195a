"""Takes a store's hot files from one private catalog to the next.

Only a catalog knows what a hot file is, and the next job may have another. So each node keeps a record of its
own. It counts for a file only while the file's size and times are as recorded, and any other is set aside.
"""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path

import msgspec
from msgspec import msgpack

from ckptfs.catalog.catalog import Catalog
from ckptfs.catalog.inventory import HotFile, Inventory
from ckptfs.catalog.load.loader import last_snapshot
from ckptfs.catalog.state import SNAPSHOT
from ckptfs.linux.sparse import sync_path
from ckptfs.progress import Notify
from ckptfs.repository import lineage
from ckptfs.store.disposal import HotFilePaths, SetAside
from ckptfs.store.hot_repair import stamp
from ckptfs.store.membership import Membership
from ckptfs.store.store import Store

Stamp = tuple[int, int, int]
_SECONDS = 10.0
_BATCH = 100


class Entry(msgspec.Struct, array_like=True):
    stamp: Stamp
    name: bytes | None
    is_spare: bool
    """The remote has all of it, or the user has deleted it."""
    versions: list[tuple[int, bytes]]
    """The id and the digest of each version that is whole in the file, and is in the snapshot."""


class Record(msgspec.Struct, array_like=True):
    volume: str = ""
    snapshot: str = ""
    lineage: bytes | None = None
    files: dict[str, Entry] = {}


class Fate(Enum):
    KEEP = auto()
    DROP = auto()
    SET_ASIDE = auto()


def fate(entry: Entry | None, now: Stamp | None, digests: Mapping[int, bytes], *, descends: bool) -> Fate:
    """Decide about one file. `digests` are the new catalog's, which `descends` if it follows the old."""
    if entry is None or entry.stamp != now or not entry.is_spare:
        return Fate.SET_ASIDE
    if entry.versions and all(digests.get(version) == digest for version, digest in entry.versions):
        return Fate.KEEP
    return Fate.DROP if descends else Fate.SET_ASIDE


def _held(store: Store, catalog: str | None) -> Path:
    """Return where the hot files of a catalog wait for the next. Their record is beside that."""
    return store.path / f"hot-{catalog}"


def _digests(catalog: Catalog, versions: Sequence[int]) -> dict[int, bytes]:
    records = ((each.id, catalog.published.version(each.id)) for each in catalog.versions.among(versions))
    return {version: record.digest for version, record in records if record}


class Recorder:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._recorded: object = None
        self._digests: dict[int, bytes] = {}

    def step(self) -> float:
        if (self._stamps(), self._store.catalog.get(SNAPSHOT)) != self._recorded:
            self.record()
        return _SECONDS

    def _stamps(self) -> dict[str, Stamp]:
        return {path.name: found for path in self._store.hot_files.dir.iterdir() if (found := stamp(path))}

    def record(self) -> None:
        """Write the record. The stamps come first, so that a file that changes meanwhile no longer fits."""
        catalog, stamps = self._store.catalog, self._stamps()
        with catalog.read() as tx:
            paths, last, state = HotFilePaths(catalog, catalog.node), last_snapshot(catalog), tx.get(SNAPSHOT)
            durable, only_copies = paths.durable, paths.lacking_in_remote()
            digests = {version: self._digests[version] for version in durable & self._digests.keys()}
            self._digests = digests = digests | _digests(catalog, sorted(durable - digests.keys()))
            record = Record(catalog.volume_id(), last.key if last else "", catalog.published.get(lineage.KEY))
            trash = catalog.versions.trash()
        names = paths.only_copies(lambda _: False)
        record.files = {
            str(hot): Entry(found, None, True, []) for hot in trash if (found := stamps.get(str(hot)))
        }
        for file in paths.files:
            if found := stamps.get(str(file.id)):
                is_spare = bool(file.versions) and not file.writer and file.id not in only_copies
                whole = [(v, digests[v]) for v in file.versions if file.complete and v in digests]
                record.files[str(file.id)] = Entry(found, names.get(file.id), is_spare, whole)
        target = _held(self._store, self._store.id).with_suffix(".record")
        (draft := target.with_suffix(".draft")).write_bytes(msgpack.encode(record))
        sync_path(draft)
        draft.replace(target)
        self._recorded = stamps, state


def hold(store: Store) -> None:
    """Take the hot files of a store that has moved to a new catalog out of its way, until `reclaim`."""
    known = Membership.read(store.path)  # Another command may have done it since this one began.
    if known and known.catalog != store.id and any(store.hot_files.dir.iterdir()):
        store.hot_files.dir.rename(_held(store, known.catalog))
        store.hot_files.dir.mkdir(0o700)
        sync_path(store.path)
    store.adopt_catalog()


def reclaim(store: Store, tell: Notify) -> str | None:
    """Give the catalog, which shows the volume by now, the files that were held for it.

    Return a message if some had to be set aside.
    """
    aside, count = SetAside(store.hot_files), 0
    for held in filter(Path.is_dir, store.path.glob(_held(store, "*").name)):
        count += _reclaim(store, held, aside)
        aside.sync()
        held.rmdir()
    for path in store.path.glob(f"{_held(store, '*').name}.*"):
        if path.stem != _held(store, store.id).name:
            path.unlink()
    store.collect_garbage(wait=False)
    if not count:
        return None
    tell(
        message
        := f"This store's last catalog is gone, and {count} of its files may never have been uploaded. "
        f"They are now in {aside.path}."
    )
    return message


def _reclaim(store: Store, held: Path, aside: SetAside) -> int:
    catalog, record = store.catalog, Record()
    with suppress(OSError, ValueError):
        record = msgpack.decode(held.with_suffix(".record").read_bytes(), type=Record)
    if record.volume != catalog.volume_id():
        record.files = {name: msgspec.structs.replace(e, is_spare=False) for name, e in record.files.items()}
    with catalog.read():
        last, terms = last_snapshot(catalog), lineage.decode(catalog.published.get(lineage.KEY))
        digests = _digests(catalog, [v for entry in record.files.values() for v, _ in entry.versions])
    descends = bool(
        last and lineage.descends(last.key, terms, record.snapshot, lineage.decode(record.lineage))
    )
    spare: list[tuple[Path, list[int]]] = []
    count = 0
    for path in list(held.iterdir()):
        entry = record.files.get(path.name)
        decided = fate(entry, stamp(path), digests, descends=descends)
        if entry and decided is not Fate.SET_ASIDE:
            spare.append((path, [version for version, _ in entry.versions if decided is Fate.KEEP]))
        else:
            aside.move(path, (entry and entry.name) or os.fsencode(f"hot/{path.name}"))
            count += 1
    for start in range(0, len(spare), _BATCH):
        _enter(store, spare[start : start + _BATCH])
    return count


def _enter(store: Store, files: Sequence[tuple[Path, list[int]]]) -> None:
    """Make these the hot files of their versions. One that has none is listed as trash."""
    catalog, inventory = store.catalog, Inventory(store.catalog)
    with catalog.write() as tx:
        present = {
            v.id for v in catalog.versions.among(v for _, versions in files for v in versions) if not v.hot
        }
        for path, versions in files:
            path.rename(store.hot_files.path(hot := tx.next_id()))
            if versions and present.issuperset(versions):
                inventory.enter(HotFile(hot, catalog.node, 1, time.time(), versions, None))
                present.difference_update(versions)
            else:
                inventory.add_trash([(hot, catalog.node)])
        sync_path(store.hot_files.dir)
