"""Every kind of record and object has the bytes that ckptfs 0.1.0 gave it.

stored_bytes.json holds, in hex, what that release wrote for the values below. Only the lineage record, which
0.1.0 ignores, is newer. Format 2 adds features to the marker and to the head of a snapshot or part. Never
record the file again.
"""

import json
import math
from pathlib import Path
from types import SimpleNamespace

import pytest
import zstandard
from msgspec import msgpack

from ckptfs.model import Entry
from ckptfs.remote import RemoteSpec
from ckptfs.repository import lease, lineage, packs, records, roles
from ckptfs.repository.chunks import Chunk, Extent
from ckptfs.repository.generation import CheckpointInfo, Generation, State
from ckptfs.repository.marker import WRITTEN, Marker
from ckptfs.repository.repository import Repository
from ckptfs.repository.snapshots import IndexPart, Segment, Snapshot
from ckptfs_accel import Codec

STORED = json.loads(Path(__file__).with_name("stored_bytes.json").read_text())

A, B = b"\xaa" * 32, b"\xbb" * 32
ENTRIES = {
    "directory": Entry(0o40755, 0, 1, 2, 3, 4, 5),
    "file": Entry(0o100644, 2**32 - 1, 65536, 255, -(2**63), 2**63 - 1, -33, None, 2**42 - 1, 2**61),
    "symlink": Entry(0o120777, 127, 128, 256, -1, -129, -(2**31) - 1, b"\xff\xfe/" * 90),
}
VERSIONS = {
    "empty version": (SimpleNamespace(size=0, nans=0, sha256=None), []),
    "sparse version": (
        SimpleNamespace(size=2**62, nans=2**33, sha256=B),
        [Extent(7, 300, A), Extent(2**40, 4 << 20, B)],
    ),
}
FULL_INFO = CheckpointInfo(
    layout="hf",
    series="caf\xe9-\udcff",
    step=2**70,
    size=2**40,
    metrics={"loss": math.nan, "worst": -math.inf, "lr": 1e-7, "count": -3},
    best=["loss"],
    fault='lacks "x"\n',
    by_comparison=True,
    writing=True,
    pinned=True,
    pruned=True,
    pointers={"latest": ["text", "step\udc80"]},
)
FILES = {b"": ENTRIES["directory"], b"\xc3(": ENTRIES["file"], b"link": ENTRIES["symlink"]}
GENERATIONS = {
    "plain generation": Generation(9, b"a", {b"": ENTRIES["file"]}, State.CURRENT, 0.0, CheckpointInfo()),
    "odd generation": Generation(9, b"run\xff/\x80", FILES, State.QUARANTINED, 1.7e9 + 0.1, FULL_INFO),
}
CHUNKS = [
    Chunk(hash=A, start=8, length=3, size=9, codec=Codec.PLANES),
    Chunk(
        B, 11, 0, 4 << 20, 64, A, standalone=70000, nans=5, born=2**41, slot=2**63 - 1, sketch=b"s", twin=6
    ),
    Chunk(A[::2] + B[::2], 11, 200, 201, Codec.DELTA, A, bad=1),
]
PACK_RECORD = packs.PackRecord(2**33, 1.0, CHUNKS * 6)
TERMS = [lineage.Term(1, "store", ""), lineage.Term(70000, "other", "snapshots/00000001-000000000007")]
SNAPSHOT = Snapshot(
    "snapshots/00000002-000000000300",
    "v" * 32,
    2.0,
    2**40,
    [Segment([], 0), Segment(["meta/a", "meta/b"], 999)],
)
PART = [(b"c\xff", b"x" * 300), (b"c", None), (b"e", b"")]


def stored(name):
    return bytes.fromhex(STORED[name])


@pytest.fixture
def repository(tmp_path):
    return Repository.open(RemoteSpec(str(tmp_path)))


@pytest.mark.parametrize("name", ENTRIES)
def test_entry(name):
    assert records.encode_entry(ENTRIES[name]) == stored(name)
    assert records.decode_entry(stored(name)) == ENTRIES[name]


@pytest.mark.parametrize("name", VERSIONS)
def test_version(name):
    version, extents = VERSIONS[name]
    assert records.encode_version(version, extents) == stored(name)
    assert records.decode_version(stored(name))._asdict() == vars(version) | {"extents": extents, "parts": ()}


@pytest.mark.parametrize("name", GENERATIONS)
def test_generation(name):
    assert records.encode_generation(GENERATIONS[name]) == stored(name)
    decoded = records.decode_generation(records.generation_key(9), stored(name))
    assert repr(decoded) == repr(GENERATIONS[name])  # NaN does not equal itself.


def test_pack_record():
    assert packs.encode_record(PACK_RECORD) == stored("pack record")
    assert packs.decode_record("p", stored("pack record")) == PACK_RECORD


def test_lineage():
    assert lineage.extended(lineage.extended(None, TERMS[0]), TERMS[1]) == stored("lineage")
    assert lineage.decode(stored("lineage")) == TERMS


def test_pack(repository, tmp_path):
    pack = packs.PackBuilder(1)
    for chunk in CHUNKS:
        pack.add(chunk, b"p" * chunk.length)
    pack.seal()
    repository.write_pack(pack)
    assert (tmp_path / pack.name).read_bytes() == stored("pack")
    without_hints = [chunk._replace(born=0, slot=None, sketch=None, twin=None, bad=0) for chunk in CHUNKS]
    assert repository.pack_index(pack.name, stored("pack")) == without_hints


def uncompressed(data):
    """The content, in either format. Another release of zstd may compress to other bytes."""
    head = b"ckptfs-m\x01" if data[8] == 1 else b"ckptfs-m\x02" + ",".join(sorted(WRITTEN)).encode() + b"\n"
    assert data.startswith(head)
    return zstandard.decompress(data[len(head) : -32])


def test_snapshot(repository, tmp_path):
    repository.write_snapshot(SNAPSHOT)
    for name in (SNAPSHOT.key, SNAPSHOT.key + ".copy"):
        assert uncompressed((tmp_path / name).read_bytes()) == uncompressed(stored("snapshot"))
        (tmp_path / name).write_bytes(stored("snapshot"))
    assert repository.read_snapshot(SNAPSHOT.key) == SNAPSHOT


def test_segment(repository, tmp_path):
    (key,), size = repository.write_segment(1, PART)
    assert size == 304
    assert uncompressed((tmp_path / key).read_bytes()) == uncompressed(stored("part"))
    (tmp_path / "meta/a").write_bytes(stored("part"))
    assert repository.read_part("meta/a") == PART


def test_marker(repository, tmp_path):
    (tmp_path / "ckptfs.json").write_bytes(stored("marker"))
    assert repository.read_volume() == "v" * 32 and repository.is_marker_intact("v" * 32)
    repository.replace_marker(Marker("v", frozenset({"verdicts"})))
    assert (tmp_path / "ckptfs.json").read_text() == (
        '{"format": 2, "volume": "v", "crc32": "4461e29c", '
        '"features": ["verdicts"], "features_crc32": "b4cb0073"}'
    )


def test_lease(repository, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "time", SimpleNamespace(time=lambda: 1.5))
    monkeypatch.setattr(lease, "socket", SimpleNamespace(gethostname=lambda: "gpu-\udcff"))
    monkeypatch.setattr(lease, "uuid", SimpleNamespace(uuid4=lambda: SimpleNamespace(hex="f00d")))
    lease.Lease(repository, "store", 3, 30).release()
    assert (tmp_path / "epochs/00000003").read_bytes() == stored("lease")
    assert lease.current_holder(repository) == (3, "store", "gpu-\udcff", 1.5, 30, True)
    assert roles.replica_role(repository) is None


def test_role(repository, tmp_path):
    roles.write_role(repository, role := roles.Role(4, "v" * 32, "/mnt/caf\xe9"))
    assert (tmp_path / "epochs/00000004").read_bytes() == stored("role")
    assert roles.replica_role(repository) == role
    assert lease.current_holder(repository).host == "an unknown host"


def test_the_fields_of_the_index():
    head = records.Head(size=1, covered=2, part=3, digest=b"d" * 32, nans=4, sha256=None, parts=[5])
    assert records.encode_head(head) == msgpack.encode([1, 2, 3, b"d" * 32, 4, None, [5]])
    part = IndexPart(number=1, key="k", size=2, bad=False, packed=3, totals=[[4, 5, 6, 7]])
    fields = msgpack.decode(msgpack.encode(SNAPSHOT._replace(parts=(part,)).to_stored()))
    assert fields[5:] == [[[1, "k", 2, False, 3, [[4, 5, 6, 7]]]]]
