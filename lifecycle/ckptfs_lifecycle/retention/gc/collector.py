"""One run of gc: list the remote, expire checkpoints, drop dead chunks, repack, commit, and delete.

Saves go on meanwhile. Each step leaves a state that the next gc can start from, and only the last deletes.
"""

import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain

from ckptfs.catalog.garbage import Garbage, PackUse
from ckptfs.catalog.load.loader import last_snapshot
from ckptfs.catalog.locks import Lock
from ckptfs.catalog.packing import PackingIndex
from ckptfs.catalog.state import ATTEMPTED, COLLECTED, DELETES_DENIED, RECORDING, SWEPT_AT, VOLUME
from ckptfs.errors import Damaged, Unreachable, UsageError
from ckptfs.model import show
from ckptfs.remote import Denied, ObjectInfo
from ckptfs.repository import keys, records
from ckptfs.repository.chunks import MAX_CHAIN
from ckptfs.store.store import Store
from ckptfs.store.volume_settings import fetch_settings
from ckptfs.text.units import HOUR
from ckptfs_lifecycle.checkpoints.ranking import checkpoints
from ckptfs_lifecycle.checkpoints.survey import survey, surveyed
from ckptfs_lifecycle.publish.index import note_unused_lists
from ckptfs_lifecycle.publish.publisher import Publisher
from ckptfs_lifecycle.retention.gc import expiry, plan

UPLOAD_SECONDS = HOUR
"""While a packer runs, an unfinished upload counts as abandoned only once it is this old."""
CHUNKS_A_COMMIT = 200_000
_COMMIT_ATTEMPTS = 4
_DELETERS = 8


@dataclass
class Collected:
    expired: list[str] = field(default_factory=list)
    """The checkpoints that can no longer be undeleted."""
    deleted_objects: int = 0
    deleted_bytes: int = 0
    rewritten_bytes: int = 0
    waiting_bytes: int = 0
    """The bytes of packs that were rewritten, and that a later gc deletes."""
    unused_bytes: int = 0
    """The dead bytes in packs that stay."""
    problems: list[str] = field(default_factory=list)


def collect(store: Store, publisher: Publisher, cancel: threading.Event | None = None) -> Collected:
    """Free what the store's `grace` and `max_unused` allow. A second gc waits its turn."""
    with store.catalog.lock(Lock.GC):
        fetch_settings(store, publisher.lease.repository)
        store.require_settings()
        store.catalog.chunks.load_all(cancel=cancel)
        return _Collector(store, publisher, cancel).run()


class _Collector:
    def __init__(self, store: Store, publisher: Publisher, cancel: threading.Event | None) -> None:
        self._store, self._catalog, self._garbage = store, store.catalog, Garbage(store.catalog)
        self._publisher, self._lease, self._repository = (
            publisher,
            publisher.lease,
            publisher.lease.repository,
        )
        self._grace, self._max_unused = store.settings.grace, store.settings.max_unused
        self._cancel = cancel
        self._result = Collected()
        self._rerun_at: list[float] = []
        self._denials: list[Denied] = []
        self._denied_folders: dict[str, Denied | None] = {}

    def run(self) -> Collected:
        catalog, now = self._catalog, time.time()
        catalog.set(COLLECTED, None)
        objects = self._list_and_check(now)
        horizon, alone = self._horizon(now)
        self._release_stale_holds()
        self._expire(now)
        self._publish()
        self._store.collect_garbage()
        self._garbage.require_whole_index()  # Only now, since a stale hold may name what no part has.
        kept = catalog.versions.count(up_to=(last_id := catalog.last_id()))
        self._drop_dead(horizon)
        self._detach(horizon)
        self._repack(horizon)
        key, metadata = self._commit()
        if catalog.versions.count(up_to=last_id) < kept:  # An upload still held them, and has since let go.
            self._rerun_at.append(now)
        self._lease.check()  # Any later writer starts from a snapshot that needs nothing deleted below.
        self._sweep(metadata, objects, now, alone=alone)
        settings = [key, self._grace, self._max_unused]
        catalog.set(COLLECTED, {"as": settings, "again": min(self._rerun_at, default=None)})
        return self._result

    def _list_and_check(self, now: float) -> list[ObjectInfo]:
        """List the remote, and stop unless it matches the catalog."""
        catalog, repository = self._catalog, self._repository
        self._lease.check()
        if repository.read_volume() != catalog.get(VOLUME):
            raise UsageError(
                f"{repository.url} no longer holds this store's volume, so gc stopped. Check it."
            )
        survey(self._store)
        # A version that is known to be damaged is nobody's last good copy, so its packs may be missing.
        unneeded = expiry.versions_freed(catalog, expiry.expired(catalog, now, self._grace))
        usage = self._garbage.usage(unneeded | {version.id for version in catalog.versions.damaged()})
        objects = list(repository.objects())
        self._require_newest(objects)
        if missing := plan.missing_packs(usage, objects):
            for name in missing:  # Or new saves would refer to their chunks.
                PackingIndex(catalog).mark_pack_bad(name)
            raise Damaged(
                f"{repository.url}/{missing[0]} is missing or cut short, so gc stopped: what it would free "
                "may be the last good copy. Run `ckptfs verify --repair`."
            )
        return objects

    def _require_newest(self, objects: Sequence[ObjectInfo]) -> None:
        attempted = self._catalog.get(ATTEMPTED) + keys.COPY
        for each in plan.snapshots_after(objects, attempted):
            self._lease.check()
            raise Damaged(
                f"{self._repository.url}/{each.key} is newer than this store's catalog, so gc stopped. "
                "Mount the remote again."
            )

    def _horizon(self, now: float) -> tuple[int, bool]:
        """Return the lowest id that a running packer's packs may have, and whether no packer runs.

        This never waits for a packer.
        """
        with suppress(BlockingIOError), self._catalog.lock(Lock.PACKING, wait=False):
            return self._catalog.tick(), True
        self._rerun_at.append(now)
        return self._garbage.oldest_work(now - UPLOAD_SECONDS), False

    def _release_stale_holds(self) -> None:
        """Release the versions that a killed import or restore held.

        A running one has the lock of its name.
        """
        for command in (Lock.IMPORT, Lock.RESTORE):
            with suppress(BlockingIOError), self._catalog.lock(command, wait=False):
                for holder in self._garbage.holders(command.name_of().encode()):
                    self._catalog.versions.release(holder)

    def _expire(self, now: float) -> None:
        with surveyed(self._store):
            for generation in expiry.abandoned(self._catalog, now):
                self._catalog.generations.save(generation)
            gone = expiry.expired(self._catalog, now, self._grace)
            for generation in gone:
                self._catalog.generations.remove(generation.id)
        self._result.expired = [show(g.path) for g in checkpoints(gone)]

    def _publish(self, *, compact: bool = False) -> None:
        self._publisher.publish(newest_first=True, compact=compact, cancel=self._cancel)

    def _in_steps(self, packs: Sequence[PackUse]) -> Iterator[list[PackUse]]:
        """Yield packs to change, and publish in between, since a commit has its records in memory."""
        step, chunks = list[PackUse](), 0
        for pack in packs:
            if chunks >= CHUNKS_A_COMMIT:
                yield step
                self._publish()
                step, chunks = [], 0
            step.append(pack)
            chunks += pack.chunks if pack.live else 0
        yield step

    def _drop_dead(self, horizon: int, due: float = 0) -> None:
        packs = [p for p in self._garbage.usage() if p.id < horizon and p.state in ("pending", "stored")]
        dying = [pack for pack in reversed(packs) if pack.live < pack.chunks]
        for _ in range(MAX_CHAIN):  # A base can go only after all the chunks that depend on it.
            if not sum(map(self._garbage.drop_dead_chunks, self._in_steps(dying))):
                break
        self._garbage.condemn([pack.name for pack in packs if not pack.live], due)

    def _detach(self, horizon: int) -> None:
        """Free the keyframes of rounded checkpoints that later, exact ones are deltas against."""
        deltas = self._garbage.on_withdrawn_keyframes()
        if deltas and not self._catalog.get(DELETES_DENIED):
            from ckptfs_lifecycle.retention.gc.repack import Repacker

            repacker = Repacker(self._store, self._lease)
            repacker.detach(deltas)
            self._result.rewritten_bytes += repacker.written
            self._drop_dead(horizon, plan.due_after_move(time.time(), self._grace))

    def _repack(self, horizon: int) -> None:
        usage = self._garbage.usage()
        chosen = plan.choose_repacks(usage, self._max_unused, horizon)
        if chosen and self._denial_for(chosen[0].name):  # The old packs would stay beside the new.
            chosen = []
            self._rerun_at.append(time.time())
        emptied: set[str] = set()
        if chosen:
            from ckptfs_lifecycle.retention.gc.repack import Repacker

            repacker = Repacker(self._store, self._lease)
            for step in self._in_steps(chosen):
                repacker.repack(step)
            due = plan.due_after_move(time.time(), self._grace)
            emptied = self._garbage.condemn([pack.name for pack in chosen], due)
            self._result.rewritten_bytes += repacker.written
            self._result.problems += [
                f"{self._repository.url}/{name} is damaged. Run `ckptfs verify --read-data --repair`."
                for name in repacker.damaged
            ]
        self._result.unused_bytes = sum(plan.unused(p) for p in usage if p.live and p.name not in emptied)

    def _commit(self) -> tuple[str, list[ObjectInfo]]:
        """Publish a snapshot without the condemned packs. Return its key, and the metadata that it replaces.

        A put that seemed to fail may have landed, and a fenced writer may yet write under its old epoch. So a
        snapshot counts only if it is the last one attempted, which is never one of an earlier epoch.
        """
        catalog = self._catalog
        note_unused_lists(catalog)
        self._publish()
        snapshot = last_snapshot(catalog)
        if snapshot and plan.wants_compacting(snapshot, self._garbage.record_bytes(), self._max_unused):
            self._publish(compact=True)
        for _ in range(_COMMIT_ATTEMPTS):
            with self._catalog.lock(Lock.PUBLISH):  # Or a segment might belong to a commit in progress.
                snapshot = last_snapshot(catalog)
                if snapshot and snapshot.key == catalog.get(ATTEMPTED) and not catalog.get(RECORDING):
                    found = list(chain(*map(self._repository.objects, (keys.SNAPSHOTS, keys.SEGMENTS))))
                    self._require_newest(found)
                    if (listed := {each.key for each in found}).issuperset(snapshot.metadata_keys()):
                        self._forget_condemned()
                        catalog.sync()
                        return snapshot.key, plan.old_metadata(found, snapshot, self._lease.epoch)
                    catalog.chunks.parts.note_missing(listed)
            self._publish(compact=True)
        raise Unreachable(f"{self._repository.url} does not list the snapshots written to it, so gc stopped.")

    def _forget_condemned(self) -> None:
        """Note which condemned packs the last snapshot no longer has."""
        condemned = {records.pack_key(name.encode()): name for name in self._garbage.pack_names("condemned")}
        unpublished = condemned.keys() - self._catalog.published.packs(condemned).keys()
        self._garbage.forget([condemned[key] for key in unpublished])

    def _sweep(
        self, metadata: list[ObjectInfo], objects: list[ObjectInfo], now: float, *, alone: bool
    ) -> None:
        epoch, forgotten = self._lease.epoch, self._garbage.forgotten()
        strays = plan.stray_packs(objects, self._garbage.pack_names(), epoch)
        temporary = plan.temporaries(objects)
        leftovers = plan.older(strays, now, self._grace)
        leftovers += plan.older(temporary, now, self._grace if alone else UPLOAD_SECONDS)
        if len(leftovers) < len(strays) + len(temporary):
            self._rerun_at.append(now + self._grace)
        packs = [ObjectInfo(name, size, due) for name, (size, due) in forgotten.items()]
        waiting = [pack for pack in packs if pack.modified > now]
        self._rerun_at += [pack.modified for pack in waiting]
        self._result.waiting_bytes = sum(pack.size for pack in waiting)
        try:
            self._delete([each for each in metadata if each.key.startswith(keys.SNAPSHOTS)])
            self._delete([each for each in metadata if each.key.startswith(keys.SEGMENTS)])
            self._delete([pack for pack in packs if pack.modified <= now] + leftovers)
            self._delete(plan.old_epochs(objects, epoch))
        finally:
            if self._result.deleted_objects:
                self._catalog.set(SWEPT_AT, time.time())
        self._catalog.set(DELETES_DENIED, bool(self._denials) or any(self._denied_folders.values()))
        if self._denials:
            self._rerun_at.append(now)
            self._result.problems.append(
                f"{len(self._denials)} objects could not be deleted, and the next gc tries again. "
                f"{self._denials[0]}"
            )

    def _denial_for(self, key: str) -> Denied | None:
        """Return the error that forbids deletes in this key's folder, if any.

        With credentials that may not delete, dead objects pile up, and each gc would try every one in vain.
        The probe is sent only after a gc was denied.
        """
        probe = keys.probe_key_beside(key)
        if probe not in self._denied_folders:
            self._denied_folders[probe] = None
            try:
                if self._catalog.get(DELETES_DENIED):
                    self._repository.delete(probe)
            except Denied as error:
                self._denied_folders[probe] = error
        return self._denied_folders[probe]

    def _delete(self, garbage: Sequence[ObjectInfo]) -> None:
        denials = [self._denial_for(each.key) for each in garbage]
        self._denials += filter(None, denials)
        garbage = [each for each, denial in zip(garbage, denials, strict=True) if not denial]

        def delete(each: ObjectInfo) -> ObjectInfo | None:
            try:
                self._repository.delete(each.key)
            except Denied as error:
                self._denials.append(error)
                return None
            return each

        deleted: list[ObjectInfo] = []
        try:
            with ThreadPoolExecutor(_DELETERS, "delete") as pool:
                deleted += filter(None, pool.map(delete, garbage))
        finally:
            self._result.deleted_objects += len(deleted)
            self._result.deleted_bytes += sum(each.size for each in deleted)
            self._garbage.remove([each.key for each in deleted if each.key.startswith(keys.PACKS)])
