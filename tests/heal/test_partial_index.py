"""Healing takes no checkpoint for sound, or for lost, because its part of the index is not loaded."""

import shutil

import pytest
from support.runs import weights
from support.volumes import Volume

from ckptfs.catalog import lazy_index, limits
from ckptfs.errors import Damaged
from ckptfs.store.contents import Contents
from ckptfs_lifecycle.heal.healer import heal
from ckptfs_lifecycle.service.hooks import MountHooks
from ckptfs_lifecycle.transfer.importer import import_tree


@pytest.fixture
def node(tmp_path, primary, monkeypatch):
    """Opens a store by its name. Of the volume's three checkpoints, the last two have the same weights."""
    monkeypatch.setattr(limits, "INDEX_PART_BYTES", 20)
    monkeypatch.setattr(lazy_index, "_RECHECK_PAUSES", ())

    def writing(name):
        return Volume(tmp_path / name, primary).writing()

    with writing("first") as first:
        for step in (1, 2, 3):
            (source := tmp_path / f"step_{step}").mkdir()
            (source / "model.safetensors").write_bytes(weights(min(step, 2)))
            import_tree(first, source, b"run/step_%d" % step)
    return writing


def version_of(store, step):
    return store.catalog.tree.resolve(b"run/step_%d/model.safetensors" % step).version


def shown_after_healing(store):
    heal(store, lambda _: None)
    tree = store.catalog.tree
    return sorted(int(name[5:]) for _, name, _ in tree.children(tree.resolve(b"run").id))


@pytest.mark.parametrize("then", ["second", "third"])
def test_a_checkpoint_stays_aside_for_as_long_as_its_part_is_missing(node, primary, tmp_path, then):
    with node("second") as writing:
        store, version = writing.store, version_of(writing.store, 3)
        (part,) = store.catalog.chunks.parts.unloaded([store.catalog.published.version(version).part])
        (away := tmp_path / "away").mkdir()
        for copy in primary.glob(f"{part.key}*"):
            shutil.move(copy, away)
        with pytest.raises(Damaged), Contents(store) as contents:
            contents.read(version, 0, 10)
        MountHooks(store).damaged(version)
        writing.sync()
    with node(then) as writing:
        assert shown_after_healing(writing.store) == [1, 2]
    shutil.copytree(away, primary / "meta", dirs_exist_ok=True)
    with node(then) as writing:
        writing.store.catalog.chunks.load_all()
        assert shown_after_healing(writing.store) == [1, 2, 3]


def test_a_chunk_that_goes_bad_is_looked_for_in_the_checkpoints_that_were_not_read(node, primary):
    with node("second") as writing:
        store, chunks = writing.store, writing.store.catalog.chunks
        for pack, chunk in chunks.locate(e.hash for e in chunks.extents(version_of(store, 3))).values():
            if chunk.size > 1000:
                (primary / pack).unlink(missing_ok=True)
                chunks.mark_bad(chunk.hash)
        assert chunks.unloaded_among([version_of(store, 2)])
        assert shown_after_healing(store) == [1]
