from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import msgpack
from support.dataplane import noise

from ckptfs.catalog.chunks import Uploaded
from ckptfs.data.read.spans import coalesce
from ckptfs.errors import CkptfsError, Damaged, UsageError
from ckptfs.repository import packs
from ckptfs.repository.chunks import Chunk, Place
from ckptfs_accel import Codec

A, B, C = (bytes([number]) * 32 for number in range(3))
RECORD = packs.encode_record(packs.PackRecord(99, 1.5, [Chunk(A, 8, 5, 9, 3, B, slot=4, sketch=b"s")]))


def chunk(hash, codec=Codec.PLANES, base=None):
    return Chunk(hash, 8, 1, 4, codec, base)


def commit(node, name, *chunks):
    node.index.begin_pack(name, 99)
    node.index.commit_packs([Uploaded(name, 99, chunks)])


def test_a_pack_describes_itself_and_notices_any_change_to_its_frame(node):
    (source,) = node.save(noise(100))
    ((name, stored),) = node.chain(source)
    pack = node.remote.get(name)
    assert [each[:8] for each in packs.read_index(name, pack)] == [stored[:8]]
    assert name.startswith("packs/00000007-")
    for position in (*range(stored.start), *range(stored.start + stored.length, len(pack))):
        changed = bytearray(pack)
        changed[position] ^= 1
        with pytest.raises(Damaged):
            packs.read_index(name, changed)


@pytest.mark.parametrize(
    "record",
    [
        b"",
        RECORD[:-1],
        msgpack.encode([1, 9, 0.0, [chunk(b"short")]]),
        msgpack.encode([1, 8, 0.0, [chunk(A)]]),
    ],
)
def test_a_bad_record_is_refused(node, record):
    node.index.load_pack("p", packs.decode_record("p", RECORD))
    assert node.index.pack_records(["p"]) == {"p": RECORD}
    with pytest.raises(Damaged):
        packs.decode_record("p", record)


def test_a_newer_record_asks_for_an_upgrade():
    with pytest.raises(UsageError, match="Upgrade"):
        packs.decode_record("p", msgpack.encode([2, "anything"]))


@given(st.integers(0, len(RECORD) - 1), st.binary(min_size=1, max_size=9))
def test_a_mangled_record_raises_only_our_errors(position, junk):
    with suppress(CkptfsError):
        record = packs.decode_record("p", RECORD[:position] + junk + RECORD[position + 1 :])
        assert all(each.start + each.length <= record.size for each in record.chunks)


@pytest.mark.parametrize("order", [("old", "new"), ("new", "old")])
def test_a_follower_sees_a_repair_in_either_order(node, make_node, order):
    follower = make_node(node.remote)
    commit(node, "old", chunk(A), chunk(B))
    node.index.mark_bad(A)
    follower.load_pack_of(node, "old")
    assert not follower.index.good_among([A])
    node.sql("DELETE FROM changes")
    commit(node, "new", chunk(A), chunk(B))
    assert node.sql("SELECT name FROM changes ORDER BY name") == [(b"new",), (b"old",)]
    for name in order:
        follower.load_pack_of(node, name)
    assert {hash: place.pack for hash, place in follower.index.locate([A, B]).items()} == {A: "new", B: "old"}
    follower.index.drop_pack("old")
    assert list(follower.index.locate([A, B])) == [A]


def test_the_catalog_refuses_chains_and_cycles(node):
    commit(node, "1", chunk(A), chunk(B, Codec.DELTA, A), chunk(C, Codec.DELTA, B))
    assert node.index.good_among([B]) and not node.index.known_among([C])
    node.sql("DELETE FROM chunks WHERE hash = ?", A)
    commit(node, "2", chunk(C), chunk(A, Codec.DELTA, C))
    assert list(node.index.good_among([A, B, C])) == [C]


@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 9 << 20), st.integers(1, 1 << 20))))
def test_spans_cover_every_payload_with_little_waste(parts):
    places = [Place(pack, Chunk(A, start, length, 1, 0)) for pack, start, length in parts]
    spans = coalesce(places)
    covered = [
        Place(span.pack, each)
        for span in spans
        for each in span.chunks
        if span.start <= each.start and each.start + each.length <= span.end
    ]
    assert sorted(covered) == sorted(places)
    assert sum(span.end - span.start for span in spans) <= sum(part[2] for part in parts) + (2 << 20)
