"""The shortcuts that keep a node's work from growing with the cluster."""

from contextlib import closing

from support.dataplane import Node, directory, drift, safetensors, weights

from ckptfs.catalog import packing
from ckptfs.catalog.state import SOUND
from ckptfs.data.write import bases
from ckptfs.model import Entry
from ckptfs.repository.generation import CheckpointInfo, Generation, State
from ckptfs.store.store import Store
from ckptfs_lifecycle.heal.candidates import suspects


def test_a_rank_finds_its_own_past_behind_those_of_other_nodes(tmp_path, catalog_url, monkeypatch):
    monkeypatch.setattr(bases, "CANDIDATES", 3)
    monkeypatch.setattr(packing, "ANYONES_KEYFRAMES", 3)
    remote = directory(tmp_path / "remote")
    with (
        closing(Node(tmp_path / "a", remote, catalog_url)) as a,
        closing(Node(tmp_path / "b", remote, catalog_url)) as b,
    ):
        (own,) = a.save(safetensors(w=weights(0)))
        *_, theirs = b.save(*(safetensors(w=weights(rank)) for rank in range(1, 5)))
        same, moved = a.save(*(safetensors(w=drift(weights(rank), 1)) for rank in (0, 4)))
        assert a.chain(same)[1:] == a.chain(own) and a.chain(moved)[1:] == b.chain(theirs)
        assert [node.index.keyframe_versions() for node in (a, b)] == [{own.version}, {theirs.version}]


def test_a_checkpoint_that_was_found_sound_is_looked_at_again_once_a_chunk_goes_bad(tmp_path, catalog_url):
    with (
        closing(Node(tmp_path / "a", directory(tmp_path / "remote"), catalog_url)) as a,
        Store(tmp_path / "b", {"catalog": catalog_url}, create=True) as b,
    ):
        (saved,) = a.save(safetensors(w=weights(0)))
        files = {b"": Entry(0o100644, 0, 0, 0, 0, 0, 0, version=saved.version)}
        generation = Generation(
            b.catalog.tick(), b"model.safetensors", files, State.CURRENT, 0, CheckpointInfo()
        )
        assert suspects(b, generation) == set() and b.catalog.get(SOUND)[1] == [generation.id]
        a.index.mark_bad(a.index.extents(saved.version)[0].hash)
        assert suspects(b, generation) == {saved.version}
