"""Brings one replica up to one snapshot: packs, then segments, then the snapshot, then deletes."""

import tempfile
import threading
import time
from collections.abc import Collection, Iterable
from contextlib import closing, suppress
from typing import NamedTuple

from ckptfs.catalog import volume_settings
from ckptfs.catalog.load.loader import last_snapshot
from ckptfs.catalog.repairs import Repairs
from ckptfs.catalog.state import PACKS_COPIED, RECORDING
from ckptfs.errors import Damaged, Fenced, UsageError
from ckptfs.remote import ObjectInfo, RemoteSpec
from ckptfs.repository import packs, roles, slots
from ckptfs.repository.keys import (
    COPY,
    PACKS,
    SEGMENTS,
    SNAPSHOTS,
    TEMPORARY,
    both_copies,
    epoch_in,
    settings_key,
)
from ckptfs.repository.lease import Lease
from ckptfs.repository.repository import Repository
from ckptfs.repository.slots import Slots
from ckptfs.repository.snapshots import Snapshot
from ckptfs.store.inspector import Inspector
from ckptfs.store.remotes import RETRY_TIMEOUT, SHORT_RETRY_TIMEOUT, open_repository, pack_streams
from ckptfs.store.store import Store

_LEFTOVER_SECONDS = 3600


class Superseded(Exception):
    """The primary has moved on, and no longer has all of the snapshot that was being copied."""


class Goal(NamedTuple):
    snapshot: Snapshot
    packs: list[str]


def current_goal(store: Store, cancel: threading.Event | None = None) -> Goal | None:
    """Return the last committed snapshot and its packs, or None while the catalog is still recording it."""
    catalog = store.catalog
    catalog.chunks.load_all(cancel=cancel)
    with catalog.read() as tx:
        snapshot = last_snapshot(catalog)
        if snapshot is None or tx.get(RECORDING) or tuple(catalog.chunks.parts.all()) != snapshot.parts:
            return None
        return Goal(snapshot, catalog.published.pack_names())


def plan_sweep(
    there: Iterable[ObjectInfo], goal: Goal, in_primary: Collection[str], epoch: int, now: float
) -> list[str]:
    """Return the keys to delete from a replica that has `goal`, ordered so that each snapshot stays whole."""
    keep, old, garbage = {*goal.packs, *goal.snapshot.metadata_keys()}, [], []
    for key, _, modified in there:
        if key.startswith(TEMPORARY) and now - modified > _LEFTOVER_SECONDS:
            garbage.append(key)
        elif key not in keep and 0 < epoch_in(key) <= epoch:
            if key.startswith(SNAPSHOTS):
                old.append(key)
            elif key.startswith((SEGMENTS, PACKS)) and key not in in_primary:
                garbage.append(key)
    return [key for key in old if garbage or key not in in_primary] + garbage


class Copier:
    def __init__(self, store: Store, spec: RemoteSpec, cancel: threading.Event) -> None:
        self._store, self._repairs = store, Repairs(store.catalog)
        self._fail_fast = open_repository(store, spec, retry_timeout=SHORT_RETRY_TIMEOUT, cancel=cancel)
        self._replica = open_repository(store, spec, retry_timeout=RETRY_TIMEOUT, cancel=cancel)
        first, *replicas = store.remote_specs()
        self._sources = [open_repository(store, first, retry_timeout=RETRY_TIMEOUT, cancel=cancel)]
        for other in replicas:
            with suppress(UsageError):
                self._sources.append(
                    open_repository(store, other, retry_timeout=SHORT_RETRY_TIMEOUT, cancel=cancel)
                )
        self._present: set[str] | None = None
        self._slots_seen: list[ObjectInfo] | None = None

    def forget(self) -> None:
        """List the replica again before the next copy."""
        self._present = None

    def copy(self, goal: Goal) -> None:
        self._ensure_replica(goal)
        if self._present is None:
            sizes = self._repairs.pack_sizes()
            self._present = {key for key, size, _ in self._replica.objects() if sizes.get(key, size) == size}
        present, snapshot = self._present, goal.snapshot
        self._copy_settings(present)
        keys = [key for key in snapshot.metadata_keys() if not key.endswith(COPY)]
        # Reversed, so that the snapshot goes last.
        wanted = [key for key in reversed(keys) if not present.issuperset(both_copies(key))]
        try:
            # gc may take the metadata long before a slow link is done with the packs.
            with tempfile.TemporaryFile(dir=self._store.path) as spool:
                lengths = [spool.write(self._metadata(key)) for key in wanted]
                self._copy_packs([name for name in goal.packs if name not in present])
                self._require_ours(self._replica, goal)
                spool.seek(0)
                for key, length in zip(wanted, lengths, strict=True):
                    data = spool.read(length)
                    for name in both_copies(key):
                        self._replica.write_verbatim(name, data)
                        present.add(name)
        except Damaged:
            if last_snapshot(self._store.catalog) != snapshot:
                raise Superseded from None
            raise

    def _copy_settings(self, present: set[str]) -> None:
        """Whoever promotes the replica then knows how to encrypt before it has loaded a snapshot."""
        revision = volume_settings.newest_read(self._store.catalog)
        if revision and not present.issuperset(names := both_copies(settings_key(revision.number))):
            self._replica.write_settings(revision)
            present.update(names)

    def _ensure_replica(self, goal: Goal) -> None:
        """Make an empty remote a replica, and upgrade an old one. Refuse one that is anything else."""
        repository, volume = self._fail_fast, goal.snapshot.volume
        if self._present is None or not roles.newest_epoch(repository):
            self._present, found = None, roles.identify(repository, lambda _: None)
            if found not in (None, volume):
                raise roles.another_volume(repository.url)
            if found is None:
                roles.write_role(repository, roles.Role(1, volume, self._sources[0].url))
            self._require_ours(repository, goal)
            self._slots_seen = None
            self._copy_slots()
            with suppress(Damaged):  # `verify --repair` repairs a damaged marker.
                self._replica.create_volume(self._replica.marker_for(volume))
            if old := self._replica.outdated_marker():
                self._replica.replace_marker(old.upgraded())
        else:
            self._require_ours(repository, goal)
            self._copy_slots()

    def _copy_slots(self) -> None:
        """Make the same keys open the replica as open the primary."""
        key, primary = self._store.keyring.volume_key(), self._sources[0]
        if key and (listed := primary.slot_objects(key.volume)) != self._slots_seen:
            ours, theirs = Slots(primary, key).copies, Slots(self._replica, key)
            kept = self._store.keyring.kept_slots(key)
            theirs.write(*slots.newest([*ours.values(), *theirs.copies.values(), *kept]).values())
            self._slots_seen = listed

    def _require_ours(self, repository: Repository, goal: Goal) -> None:
        role = roles.replica_role(repository)
        if role is None:
            raise Fenced(
                f"{repository.url} is a primary in its own right, so nothing is copied to it. "
                "Leave it out, or empty it to make it a replica."
            )
        if role.volume != goal.snapshot.volume:
            raise roles.another_volume(repository.url)
        if repository.newest_snapshot(goal.snapshot.key):
            raise Fenced(
                f"Another writer has put a later snapshot in {repository.url}, so this store leaves it alone."
            )

    def _metadata(self, key: str) -> bytes:
        for source in self._sources:
            for name in both_copies(key):
                with suppress(Damaged):
                    return source.read_metadata_verbatim(name)
        raise Damaged(
            f"{self._sources[0].url}/{key} is damaged, and was not copied. Run `ckptfs verify --repair`."
        )

    def _copy_packs(self, names: list[str]) -> None:
        """Copy packs, oldest first, since gc deletes those first. A damaged one does not delay the others."""
        if not names:
            return
        order = {name: (size, place) for place, (name, size) in enumerate(self._repairs.pack_sizes().items())}
        names.sort(key=lambda name: order.get(name, (0, -1))[1])
        failures: list[Damaged] = []

        def send(name: str) -> None:
            try:
                self._copy_pack(inspector, name, order[name][0] if name in order else None)
            except Damaged as error:
                if self._store.catalog.published.pack(name) is None:
                    raise Superseded from None
                failures.append(error.with_traceback(None))

        streams = pack_streams(self._store, (size for size, _ in order.values()))
        with closing(Inspector(self._store, self._sources)) as inspector:
            list(self._replica.uploads.map(send, names, streams))
        if failures:
            raise failures[0]

    def _copy_pack(self, inspector: Inspector, name: str, size: int | None) -> None:
        """Copy a pack from the first source that has it intact.

        A chunk that is known to have no good copy anywhere does not hold the replica back.
        """
        assert self._present is not None
        record = self._store.catalog.published.pack(name)
        chunks = packs.decode_record(name, record).chunks if record else ()
        needed = {chunk.hash for chunk in chunks if not chunk.bad or inspector.from_hot(chunk.hash)}
        fault = None
        for source in self._sources:
            if fault and source.url == self._replica.url:
                continue
            copy = inspector.inspect(source, name, size, chunks)
            fault = fault or copy.fault
            if not copy.fault or (record and needed and copy.framed and needed.isdisjoint(copy.failed)):
                self._replica.write_verbatim(name, copy.data)
                break
        else:
            if needed or not record:
                raise Damaged(
                    f"{self._sources[0].url}/{name} {fault}, and was not copied. "
                    "Run `ckptfs verify --read-data --repair`."
                )
        self._present.add(name)
        with suppress(OSError), self._store.catalog.write() as tx:  # Shows progress to `drain`.
            tx.set(PACKS_COPIED, tx.get(PACKS_COPIED) + 1)

    def sweep(self, goal: Goal, epoch: int) -> None:
        """Delete what gc has deleted from the primary. The replica must show `goal`.

        The checks come after the listings, so a pause anywhere is harmless. Whoever promotes the replica
        later starts from `goal`, and whoever takes over the primary from a snapshot at least as new.
        """
        self.forget()
        there, in_primary = list(self._replica.objects()), {found.key for found in self._sources[0].objects()}
        self._require_ours(self._replica, goal)
        Lease(self._sources[0], self._store.id, epoch, self._store.settings.lease_time).check()
        self._store.catalog.last_id()  # In a cluster this fails once another node has the replica's lock.
        for key in plan_sweep(there, goal, in_primary, epoch, time.time()):
            self._replica.delete(key)
