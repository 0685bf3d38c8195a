"""A volume's objects in one remote.

A `Remote` knows only keys and bytes. A `Repository` knows what they mean, and every read, write, listing and
delete of a volume's objects goes through one. The keys are in keys.py, the fields of all that is stored are
in schema.py, and marker.py, snapshots.py and packs.py frame them as objects. lease.py and roles.py build on
the epoch objects.

In an encrypted volume, `_sealed` and `_unsealed` are the one way in and out for every object but the marker,
the key slots and the packs, which are sealed chunk by chunk.
"""

import json
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

import msgspec

from ckptfs.errors import Damaged
from ckptfs.remote import (
    AlreadyExists,
    Buffer,
    Denied,
    NotFound,
    ObjectInfo,
    Remote,
    RemoteSpec,
    open_remote,
    refuses_overwrites,
)
from ckptfs.remote.window import windows_of
from ckptfs.repository import keys, marker, packs, schema, settings, snapshots
from ckptfs.repository.chunks import Chunk
from ckptfs.repository.encryption import Locked, ObjectKey, VolumeKey, sealed_for
from ckptfs.repository.lookahead import Lookahead
from ckptfs.repository.marker import Marker
from ckptfs.repository.packs import PackBuilder
from ckptfs.repository.settings import Revision
from ckptfs.repository.snapshots import Record, Segment, Snapshot

T = TypeVar("T")
FindKey = Callable[[], VolumeKey | None]


def _no_key() -> None:
    return None


class Repository:
    """Safe to share between threads, but not across a fork."""

    def __init__(self, remote: Remote, key: FindKey = _no_key) -> None:
        """`key` gives the volume's key, or None for a plain volume. It is called only when one is needed."""
        self._remote, self._key = remote, key
        self.url = remote.url
        self.uploads, self.downloads = windows_of(remote.url)
        self._is_upgraded = False

    @classmethod
    def open(
        cls,
        spec: RemoteSpec,
        key: FindKey = _no_key,
        *,
        retry_timeout: float = 20,
        create: bool = False,
        cancel: threading.Event | None = None,
    ) -> "Repository":
        """Open a repository without sending a request. The options are those of `open_remote`."""
        return cls(open_remote(spec, retry_timeout=retry_timeout, create=create, cancel=cancel), key)

    def without_key(self) -> "Repository":
        """Return a view for a remote that may hold any volume. Reading a sealed object raises Locked."""
        return Repository(self._remote)

    def look_ahead(self, known: str, *, writer: bool = False, create: bool = False) -> None:
        """Start the reads that attaching a store needs. The options are those of `Lookahead`.

        Until `stop_looking_ahead` or a write, reading the same thing twice may give the same answer.
        """
        self._remote = Lookahead(self._remote, known, writer=writer, create=create)

    def stop_looking_ahead(self) -> None:
        if isinstance(self._remote, Lookahead):
            self._remote = self._remote.inner

    # The marker.

    def read_volume(self) -> str | None:
        """Return the id of the volume, or None if the remote is empty."""
        found = self.read_marker()
        return found.volume if found else None

    def read_marker(self) -> Marker | None:
        with suppress(NotFound):
            return self._read_marker()
        key = next((each.key for each in self._remote.list() if not keys.may_precede_marker(each.key)), None)
        if key == keys.MARKER:  # Another node has just created the volume.
            return self.read_marker()
        if key is not None:
            raise marker.Unmarked(
                f"{self.url} holds other files, such as {key!r}, and no {keys.MARKER}. "
                "Choose an empty prefix or directory."
            )
        return None

    def create_volume(self, new: Marker | None = None) -> str:
        """Put a marker in an empty remote, and return the id of the volume that is then in it."""
        new = new or Marker(uuid.uuid4().hex)
        try:
            self._remote.put(keys.MARKER, marker.encode(new), exclusive=True)
        except AlreadyExists:
            return self.read_volume() or new.volume
        return new.volume

    def marker_for(self, volume: str) -> Marker:
        """Return the marker that this volume has once this ckptfs has written to it."""
        return Marker.new(volume, encrypted=self._key() is not None)

    def is_marker_intact(self, volume: str) -> bool:
        """Say whether the marker has exactly this volume's bytes. Raise NotFound if there is none."""
        data = self._remote.get(keys.MARKER)
        with suppress(Damaged):
            found = marker.decode(data, f"{self.url}/{keys.MARKER}")
            exact = data == marker.encode(found)
            return exact and found.upgraded() == self.marker_for(volume)
        return False

    def outdated_marker(self) -> Marker | None:
        """Return the marker if it lacks something that this ckptfs writes. A damaged one is for `verify`."""
        with suppress(Damaged):
            if not self._is_upgraded and (found := self._read_marker()) != found.upgraded():
                return found
        return None

    def replace_marker(self, new: Marker) -> None:
        self._remote.put(keys.MARKER, marker.encode(new))

    def _read_marker(self) -> Marker:
        found = marker.decode(self._remote.get(keys.MARKER), f"{self.url}/{keys.MARKER}")
        self._is_upgraded = found == found.upgraded()
        return found

    # Key slots. slots.py knows their bytes.

    def slot_objects(self, volume: str) -> list[ObjectInfo]:
        return [each for each in self._remote.list(keys.slot_key(volume, "")) if keys.is_slot(each.key)]

    def read_slot(self, key: str) -> bytes | None:
        with suppress(NotFound):
            return self._remote.get(key)
        return None

    # Encryption. A copy is sealed under its original's key, so that the two have the same bytes.

    def _sealed(self, key: str, data: bytes) -> bytes:
        volume_key = self._key()
        return volume_key.seal(key, data) if volume_key else data

    def _unsealed(self, key: str, data: bytes) -> bytes:
        """Return an object's content. It is empty if it does not decrypt, which no decoder accepts."""
        if volume_key := self._key():
            return volume_key.unseal(key.removesuffix(keys.COPY), data) or b""
        if volume := sealed_for(data):
            raise Locked(f"The volume in {self.url}", volume)
        return data

    def _pack_key(self, name: str) -> ObjectKey | None:
        volume_key = self._key()
        return volume_key.for_pack(name) if volume_key else None

    # Epochs.

    def epochs(self, after: int = 0) -> dict[int, ObjectInfo]:
        """List the epoch objects later than `after` by their numbers, in order."""
        found = self._remote.list(keys.EPOCHS, keys.epoch_key(after))
        return {int(name): each for each in found if (name := each.key.removeprefix(keys.EPOCHS)).isdecimal()}

    def read_epoch(self, epoch: int, kind: type[T]) -> T:
        """Read an epoch object. Raise ValueError if it is damaged, or of another kind."""
        key = keys.epoch_key(epoch)
        return msgspec.convert(json.loads(self._unsealed(key, self._remote.get(key))), kind)

    def write_epoch(self, epoch: int, body: schema.Lease | schema.ReplicaRole, *, exclusive: bool) -> None:
        key = keys.epoch_key(epoch)
        self._remote.put(key, self._sealed(key, schema.to_json(body).encode()), exclusive=exclusive)

    def has_conditional_writes(self) -> bool:
        """Find out by experiment whether only one of two writers can create an epoch."""
        return refuses_overwrites(self._remote)

    # Snapshots and segments. Each object is written twice: it is small, and all else is found through it.

    def newest_snapshot(self, after: str = "") -> str | None:
        """Return the key of the newest snapshot, if it is later than `after`."""
        found = (each.key.removesuffix(keys.COPY) for each in self._remote.list(keys.SNAPSHOTS, after))
        return max((key for key in found if key > after and key[-1].isdigit()), default=None)

    def read_snapshot(self, key: str, *, or_copy: bool = True) -> Snapshot:
        return Snapshot.from_stored(self._read_metadata(key, schema.Snapshot, or_copy=or_copy))

    def write_snapshot(self, snapshot: Snapshot) -> None:
        self._write_metadata(snapshot.key, snapshot.to_stored())

    def read_part(self, key: str, *, or_copy: bool = True) -> list[Record]:
        """Read the records in one part of a segment or of the index."""
        return self._read_metadata(key, schema.Part, or_copy=or_copy)

    def read_records(self, segments: Sequence[Segment]) -> dict[bytes, tuple[bytes | None, int]]:
        """Return each record's latest value, with the index of the segment that has it."""
        parts = [part for segment in segments for part in segment.parts]
        indexes = [index for index, segment in enumerate(segments) for _ in segment.parts]
        with ThreadPoolExecutor(self.downloads.limit) as pool:
            found = zip(indexes, pool.map(self.read_part, parts), strict=True)
            return {key: (value, index) for index, records in found for key, value in records}

    def write_part(self, epoch: int, records: Sequence[Record]) -> str:
        """Write a part under a new key, and return that."""
        self._write_metadata(key := keys.new_part_key(epoch), records)
        return key

    def write_segment(self, epoch: int, records: Iterable[Record]) -> Segment:
        parts, size = [], 0
        for batch, part_size in snapshots.split_into_parts(records):
            parts.append(self.write_part(epoch, batch))
            size += part_size
        return Segment(parts, size)

    def read_metadata_verbatim(self, key: str) -> bytes:
        """Return the stored bytes of one copy of a snapshot or of a part, after checking them."""
        data = self._remote.get(key)
        snapshots.decode_object(self.url, key, self._unsealed(key, data), object)
        return data

    def _read_metadata(self, key: str, kind: type[T], *, or_copy: bool) -> T:
        try:
            return snapshots.decode_object(self.url, key, self._unsealed(key, self._remote.get(key)), kind)
        except Damaged:
            if not or_copy:
                raise
            return self._read_metadata(key + keys.COPY, kind, or_copy=False)

    def _write_metadata(self, key: str, value: object, *, exclusive: bool = False) -> None:
        data = self._sealed(key, snapshots.encode_object(key, value))
        if exclusive:  # The first copy decides who has the key.
            self._remote.put(key, data, exclusive=True)
            self._remote.put(key + keys.COPY, data)
            return
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda name: self._remote.put(name, data), keys.both_copies(key)))

    # Settings, which are written twice too.

    def settings_numbers(self, after: int = 0) -> list[int]:
        """List the revisions later than `after`, in order."""
        found = self._remote.list(keys.SETTINGS, keys.settings_key(after))
        return sorted({number for each in found if (number := keys.settings_number(each.key)) > after})

    def read_settings(self, key: str, *, or_copy: bool = True) -> Revision:
        with suppress(ValueError):
            found = settings.from_stored(self._read_metadata(key, schema.Settings, or_copy=or_copy))
            if found.number == keys.settings_number(key):
                return found
        raise Damaged(f"{self.url}/{key} is malformed.")

    def write_settings(self, revision: Revision, *, exclusive: bool = False) -> None:
        """With `exclusive`, raise AlreadyExists if another editor has taken the number."""
        key = keys.settings_key(revision.number)
        self._write_metadata(key, settings.to_stored(revision), exclusive=exclusive)

    def try_a_pack(self) -> None:
        """Raise an error unless packs are accepted. If this empty one stays, gc takes it for a stray."""
        self._remote.put(key := keys.new_pack_key(0), b"")
        with suppress(Denied):
            self._remote.delete(key)

    # Requests to the writer, and its answers. Each lasts for seconds, and has no copy.

    def write_request(self, key: str, request: schema.PinRequest) -> None:
        self.write_note(key, request)

    def read_request(self, key: str) -> schema.PinRequest:
        return self.read_note(key, schema.PinRequest)

    def write_answer(self, request: str, answer: schema.PinAnswer) -> None:
        self.write_note(keys.answer_key(request), answer)

    def read_answer(self, request: str) -> schema.PinAnswer | None:
        with suppress(NotFound, ValueError):
            return self._read_metadata(keys.answer_key(request), schema.PinAnswer, or_copy=False)
        return None

    # Small objects with no copy: those above, and the ones in servers.py.

    def write_note(self, key: str, note: msgspec.Struct, *, exclusive: bool = False) -> None:
        self._remote.put(key, self._sealed(key, snapshots.encode_object(key, note)), exclusive=exclusive)

    def read_note(self, key: str, kind: type[T]) -> T:
        with suppress(ValueError):
            return self._read_metadata(key, kind, or_copy=False)
        raise Damaged(f"{self.url}/{key} is malformed.")

    # Packs.

    def new_pack(self, epoch: int) -> PackBuilder:
        return PackBuilder(epoch, self._key())

    def write_pack(self, pack: PackBuilder) -> None:
        """Upload a sealed pack. The catalog must know its name by now, or gc may delete it as a stray."""
        if pack.is_encrypted != (self._key() is not None):
            raise ValueError("the pack was not made by `new_pack`")
        parts = pack.take()
        with self.uploads.request(pack.size):
            self._remote.put(pack.name, parts)

    def read_payloads(self, pack: str, chunks: Sequence[Chunk]) -> dict[bytes, Buffer]:
        """Read these chunks' payloads by hash, in one request that also covers the gaps between them."""
        encrypted = self._key() is not None
        start, end = (
            min(c.start for c in chunks),
            max(packs.stored_end(c, encrypted=encrypted) for c in chunks),
        )
        with self.downloads.request(end - start):
            data = self._remote.get(pack, start, end - start) if end > start else b""
        return self.split_pack(pack, data, chunks, start)

    def read_pack(self, name: str, expected: int = 0) -> bytes:
        """Return the bytes of a whole pack, unchecked and even if their number is not the `expected` one."""
        with self.downloads.request(expected):
            return self._remote.get(name)

    def pack_index(self, name: str, data: bytes) -> list[Chunk]:
        return packs.read_index(name, data, self._pack_key(name))

    def split_pack(
        self, name: str, data: bytes, chunks: Iterable[Chunk], offset: int = 0
    ) -> dict[bytes, Buffer]:
        """Take payloads, by hash, out of a pack's bytes from `offset` on. Plain ones keep `data` alive."""
        view, key = memoryview(data), self._pack_key(name)
        return {chunk.hash: packs.payload_of(chunk, view[chunk.start - offset :], key) for chunk in chunks}

    def require_pack(self, name: str, size: int) -> None:
        """Raise Damaged if a pack is missing or cut short. This reads only its last byte."""
        self._remote.get(name, size - 1, 1)

    # Objects of any kind, for gc, replicas and repairs.

    def objects(self, prefix: str = "") -> Iterator[ObjectInfo]:
        """List all objects, or those under one of the prefixes in keys.py."""
        return self._remote.list(prefix)

    def write_verbatim(self, key: str, data: bytes) -> None:
        """Store bytes that were read under the same key from another repository of this volume."""
        with self.uploads.request(len(data)):
            self._remote.put(key, data)

    def delete(self, key: str) -> None:
        self._remote.delete(key)
