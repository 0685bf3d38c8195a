"""The fields of everything that a remote stores. Changing a class here changes the stored format.

Other modules work with their own values (Entry, Chunk, Snapshot, Generation) and convert them by field name,
so those may be reordered freely. Decoding checks the types below. catalog/load/validate.py checks what the
values mean. tests/repository/test_stored_bytes.py pins the bytes.
"""

import json
from typing import Annotated, Any

from msgspec import Meta, Struct, field
from msgspec.structs import asdict, astuple

from ckptfs.repository.chunks import MAX_CHUNK

Hash = Annotated[bytes, Meta(min_length=32, max_length=32)]
Natural = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]
Moment = Annotated[float, Meta(ge=-1e12, le=1e12)]
Number = int | float
"""Plain `float` would turn an integer into a float, and so hide it from the checks."""


# MessagePack.


class _Array(Struct, array_like=True, forbid_unknown_fields=True, gc=False):
    """Stored as an array of its fields, in the order in which they are declared."""


def trimmed(record: _Array) -> tuple[Any, ...]:
    """Return a record's fields without the last if that is an empty list, as format 1 has them."""
    fields = astuple(record)
    return fields[:-1] if fields[-1] == [] else fields


class Entry(_Array):
    """The record of a path."""

    mode: int
    uid: int
    gid: int
    rdev: int
    atime: int
    mtime: int
    ctime: int
    target: bytes | None = None
    version: int | None = None
    link: int = 0


class Version(_Array):
    """The record of a file's content."""

    size: Natural
    spans: list[Natural]
    """For each extent, the gap before it and then its size. These compress better than offsets."""
    hashes: bytes
    """The extents' hashes, joined."""
    nans: Natural
    sha256: bytes | None
    parts: list[Natural] = []
    """The parts of the index in which to look for its chunks first, in the order of the file."""


class Head(_Array):
    """The record of a file's content, once its extents are in a part of the index."""

    size: Natural
    covered: Natural
    """The bytes in its extents."""
    part: Natural
    digest: Hash
    """The key of its extents in that part."""
    nans: Natural
    sha256: bytes | None
    parts: list[Natural]


class Generation(_Array):
    """The record of a generation."""

    path: bytes
    files: bytes
    """`Files`, as MessagePack."""
    state: str
    state_at: Number
    info: str
    """`CheckpointInfo`, as JSON."""


Files = list[tuple[bytes, Entry]]


class IndexedChunk(_Array):
    """A chunk in a pack's own index, which is a list of these."""

    hash: Hash
    start: Natural
    length: Annotated[int, Meta(ge=0, le=2 * MAX_CHUNK)]
    size: Annotated[int, Meta(gt=0, le=MAX_CHUNK)]
    codec: Natural
    base: Hash | None = None
    standalone: Natural = 0
    nans: Natural = 0


class Chunk(IndexedChunk):
    """A chunk in the record of a pack, with what the catalog has learned since the pack was written."""

    born: Natural = 0
    slot: Natural | None = None
    sketch: bytes | None = None
    twin: Natural | None = None
    bad: Natural = 0


class PackFormat(Struct, array_like=True):
    """The start of a pack's record, which every later format must keep."""

    format: int


class Pack(_Array):
    """The record of a pack."""

    format: int
    size: Annotated[int, Meta(ge=0, lt=1 << 62)]
    created_at: Number
    chunks: list[Chunk]


class Term(_Array):
    """One writer in the lineage record, which is a list of these."""

    epoch: int
    store: str
    base: str


class Settings(_Array):
    """A revision of the volume's settings, both as an object and as a record."""

    number: Annotated[int, Meta(gt=0, lt=10**12)]
    volume: str
    text: str
    """A JSON object with the keys of ckptfs/config/volume.py."""


class Save(_Array):
    """A save in the volume's history. checkpoints/history.py describes the fields."""

    generation: Natural
    run: bytes
    path: bytes
    step: int | None
    size: Natural
    started_at: Moment | None
    whole_at: Moment
    durable_at: Moment | None
    durable: bool
    mtime: int
    metrics: list[tuple[bytes, float]]


class SavePage(_Array):
    """The record of some consecutive saves."""

    epoch: Natural
    own_from: Natural
    """The saves from this id on are of that epoch's writer, which may yet correct them."""
    saves: list[Save]


class PinRequest(_Array):
    path: bytes
    pin: bool
    """False to unpin."""
    host: str


class PinAnswer(_Array):
    path: bytes
    generations: list[Natural]
    error: str | None = None
    exit_code: int = 0


class Server(_Array):
    """Where a private catalog is. It has no secret."""

    database: str
    """Random. It stays the same when a host starts the same database again."""
    host: str
    address: str
    port: Annotated[int, Meta(ge=0, le=65535)]
    """It is 0 while the server is starting."""
    certificate: str
    renewed_at: Moment
    seconds: Annotated[float, Meta(gt=0, le=1e9)]
    stopped: bool


class JoinRequest(_Array):
    user: str
    verifier: str
    host: str


class Segment(_Array):
    parts: list[str]
    size: int


class IndexPart(_Array):
    """snapshots.py describes the fields."""

    number: Natural
    key: str
    size: Natural
    bad: bool
    packed: Natural
    totals: list[Annotated[list[Natural], Meta(min_length=4, max_length=4)]]


class Snapshot(_Array):
    key: str
    volume: str
    time: Number
    last_id: int
    segments: list[Segment]
    parts: list[IndexPart] = []


class Slot(_Array):
    """One holder's way to the key of an encrypted volume."""

    wrapped: bytes | None
    """The volume's key, sealed with the holder's. It is None once the holder is removed."""
    details: bytes
    """`SlotDetails`, sealed with the volume's key."""


class SlotDetails(_Array):
    wrapped: bytes | None
    """Repeated, so that every holder can check every slot."""
    name: str
    changed_at: float
    revision: Natural


Part = list[tuple[bytes, bytes | None]]
"""A part of a segment or of the index: each record's key with its value, or with None if it is deleted."""


# JSON.


def to_json(record: Struct) -> str:
    """Encode with the standard library, since msgspec would drop the spaces and turn NaN into null."""
    return json.dumps(asdict(record))


class MarkerHead(Struct):
    """All of format 1's marker. Every later format must keep it, so that 0.1.0 asks for an upgrade."""

    format: Any
    volume: str
    crc32: str | None = None


class Marker(MarkerHead):
    features: list[str] = field(default_factory=list)
    features_crc32: str | None = None
    """Tells a damaged name from that of a newer feature."""


EPOCH_FORMAT = 1


class Lease(Struct, kw_only=True):
    """The epoch object of a writer."""

    format: Any = None
    store: str
    host: str
    nonce: Any = None
    """Makes each write unique, because an exclusive put takes equal bytes for its own earlier attempt."""
    renewed_at: float
    seconds: float
    released: bool


class ReplicaRole(Struct, kw_only=True):
    """The epoch object of a replica."""

    format: Any = None
    volume: str
    replica_of: str


_SINCE_FORMAT_2 = ("archived", "rolled_back", "brought_by", "stands_in")


class CheckpointInfo(Struct):
    """generation.py describes the fields."""

    layout: str = ""
    series: str = ""
    step: int | None = None
    size: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    best: list[str] = field(default_factory=list)
    fault: str | None = None
    by_comparison: bool = False
    compared: bool = False
    writing: bool = False
    staging: bool = False
    pinned: bool = False
    accepted: bool = False
    pruned: bool = False
    pointers: dict[str, list[str]] = field(default_factory=dict)
    archived: bool = False
    rolled_back: int = 0
    brought_by: int = 0
    stands_in: bool = False

    def to_json(self) -> str:
        """Leave out the unset fields that format 1 lacks, so that an upgrade changes no record."""
        return json.dumps({k: v for k, v in asdict(self).items() if v or k not in _SINCE_FORMAT_2})
