"""A reader refuses a volume that needs a feature it lacks, and never takes damage for one."""

import pytest

from ckptfs.errors import Damaged, UsageError
from ckptfs.remote import RemoteSpec
from ckptfs.repository import lease, marker, snapshots
from ckptfs.repository.marker import WRITTEN, Marker
from ckptfs.repository.repository import Repository
from ckptfs_lifecycle.session.upgrade import upgrade


@pytest.fixture
def repository(tmp_path):
    return Repository.open(RemoteSpec(str(tmp_path)))


def test_a_marker_or_a_part_with_an_unknown_feature_asks_for_an_upgrade(repository, monkeypatch):
    repository.replace_marker(Marker("v", WRITTEN | {"holograms"}))
    with pytest.raises(UsageError, match=r"'holograms'.*Upgrade ckptfs"):
        repository.read_volume()
    monkeypatch.setattr(snapshots, "WRITTEN", WRITTEN | {"holograms"})
    (part,), _ = repository.write_segment(1, [(b"c", None)])
    with pytest.raises(UsageError, match=r"'holograms'.*Upgrade ckptfs"):
        repository.read_part(part)


def test_no_flipped_bit_passes_for_another_marker_or_for_a_newer_one():
    data = marker.encode(sound := Marker("0123456789abcdef" * 2))
    damaged = 0
    for bit in range(8 * len(data)):
        try:
            flipped = (int.from_bytes(data) ^ 1 << bit).to_bytes(len(data))
            assert marker.decode(flipped, "it") == sound
        except Damaged:
            damaged += 1
    assert damaged > 7 * len(data)


def test_a_writer_adds_a_feature_once(repository):
    repository.replace_marker(Marker("v", frozenset()))
    held, said = lease.claim(repository, "store", 30), []
    for _ in range(2):
        upgrade(held, said.append)
    assert len(said) == 1 and "verdicts" in said[0]
    assert repository.outdated_marker() is None and repository.is_marker_intact("v")
