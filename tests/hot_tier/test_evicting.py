"""The hot tier while the remote is there."""

import os
import shutil
from contextlib import ExitStack
from dataclasses import replace

import pytest
from support.dataplane import drift, safetensors, weights
from support.live import MIB, live, noise
from support.mounts import eventually
from support.saving import hot_bytes, hot_names, is_intact, save

from ckptfs_lifecycle.hot_tier import prefetcher
from ckptfs_lifecycle.hot_tier.tier import HotTier

HOT_SIZE = 4 * MIB + MIB // 2


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with live(tmp_path_factory.mktemp("tier"), "--hot-size", HOT_SIZE) as mount:
        mount.store.settings = replace(mount.store.settings, hot_size=HOT_SIZE)
        yield mount


@pytest.fixture
def mount(shared):
    """An empty volume, which has forgotten how large its saves were."""
    yield shared
    for path in shared.dir.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    shared.sync()
    for generation in shared.catalog.generations.under():
        shared.catalog.generations.remove(generation.id)
    shared.sync()
    eventually(lambda: not hot_bytes(shared.node.store))


def used(mount):
    return hot_bytes(mount.node.store)


def test_the_oldest_go_early_enough_for_the_next_save(mount):
    for step in range(1, 7):
        save(mount.dir / "run", step)
        assert used(mount) <= HOT_SIZE
        mount.sync()
        eventually(lambda: used(mount) <= HOT_SIZE - MIB)
    assert hot_names(mount.catalog, b"run") == {"step-4", "step-5", "step-6"}
    assert all(is_intact(mount.dir / "run", step) for step in range(1, 7))


def test_saves_that_outrun_the_mover_overshoot_by_one_file_at_most(mount):
    for step in range(12):
        save(mount.dir / "run", step, parts=4)
        assert used(mount) <= HOT_SIZE + MIB // 4


def test_the_newest_checkpoint_and_its_keyframes_outlast_younger_files(mount):
    (mount.dir / "run").mkdir()
    first = weights(0, MIB // 4 - 100)
    for step in (1, 2, 3):
        data = safetensors(w=drift(first, step))
        (mount.dir / f"run/step-{step}.safetensors").write_bytes(data)
        mount.sync()
    for number in range(4):
        (mount.dir / f"data{number}").write_bytes(noise(MIB, number))
        mount.sync()
    eventually(lambda: used(mount) <= HOT_SIZE - MIB)
    assert hot_names(mount.catalog, b"run") == {"step-1.safetensors", "step-3.safetensors"}

    (mount.dir / "run/step-1.safetensors").unlink()
    (mount.dir / "run/step-2.safetensors").unlink()
    mount.sync()
    HotTier(mount.store).maintain()
    assert mount.catalog.chunks.keyframe_versions()
    shutil.rmtree(mount.dir / "run")
    eventually(lambda: not mount.catalog.chunks.keyframe_versions())


def test_deleting_frees_the_disk_and_can_still_be_undone(mount):
    for step in (1, 2):
        save(mount.dir / "run", step)
    mount.sync()
    shutil.rmtree(mount.dir / "run/step-1")
    eventually(lambda: used(mount) == MIB)
    mount.node("undelete", "run/step-1")
    assert is_intact(mount.dir / "run", 1)


def test_overwriting_leaves_one_copy(mount):
    (mount.dir / "run").mkdir()
    for step in (1, 2):
        (mount.dir / "run/last.safetensors").write_bytes(safetensors(w=weights(step, MIB // 4 - 100)))
        mount.sync()
    eventually(lambda: used(mount) == MIB)


def test_a_checkpoint_larger_than_the_tier_is_saved_and_read(mount):
    run = mount.dir / "run"
    save(run, 1, 12 * MIB, parts=6)
    (run / "huge").write_bytes(noise(2 * HOT_SIZE))
    mount.sync()
    eventually(lambda: used(mount) <= HOT_SIZE)
    assert is_intact(run, 1, 12 * MIB, parts=6)
    assert (run / "huge").read_bytes() == noise(2 * HOT_SIZE)
    eventually(lambda: used(mount) <= HOT_SIZE)


def test_open_files_that_fill_the_tier_do_not_hold_up_their_own_save(mount):
    (directory := mount.dir / "run/step-1").mkdir(parents=True)
    with ExitStack() as stack:
        for rank in range(4):
            stack.enter_context(open(directory / f"rank{rank}", "wb", 0)).write(noise(2 * MIB, rank))
        for rank in range(4):
            (directory / f"done{rank}").write_text("yes")
        assert used(mount) > HOT_SIZE
    eventually(lambda: used(mount) <= HOT_SIZE)
    assert (directory / "rank0").read_bytes() == noise(2 * MIB, 0)


def test_an_open_file_and_an_only_good_copy_stay(mount):
    for name in ("open", "only", "other"):
        (mount.dir / name).write_bytes(noise(MIB, name))
    mount.sync()
    chunks = mount.catalog.chunks
    chunks.mark_bad(chunks.extents(mount.version(mount.dir / "only").id)[0].hash)
    with open(mount.dir / "open", "rb"):
        assert not HotTier(mount.store).make_room(HOT_SIZE)
        assert hot_names(mount.catalog) == {"open", "only"}
        assert "Kept 2 files" in mount.node("evict").stderr


def test_evict_and_prefetch(mount):
    node, run = mount.node, mount.dir / "run"
    for step in (1, 2):
        save(run, step)
    mount.sync()
    assert "Freed 1" in node("evict", "run/step-1").stdout
    assert hot_names(mount.catalog, b"run") == {"step-2"}
    assert "Fetched 1" in node("prefetch", run).stdout
    assert hot_names(mount.catalog, b"run") == {"step-1", "step-2"}
    packs = node.remote / "packs"
    packs.rename(away := packs.with_name("away"))
    try:
        assert is_intact(run, 1)
    finally:
        away.rename(packs)
    assert "There is no nothing" in node("prefetch", "nothing", code=2).stderr


def test_what_was_prefetched_is_not_evicted_in_advance(mount):
    save(mount.dir / "run", 1, 3 * MIB)
    mount.sync()
    eventually(lambda: used(mount) <= HOT_SIZE - 3 * MIB)
    prefetcher.prefetch(mount.store, b"run")
    HotTier(mount.store).maintain()
    assert used(mount) == 3 * MIB


def test_a_prefetch_that_cannot_fit_is_refused(mount):
    save(mount.dir / "run", 1, 6 * MIB)
    mount.sync()
    eventually(lambda: used(mount) <= HOT_SIZE)
    assert "the hot tier can hold" in mount.node("prefetch", "run", code=1).stderr


def test_holes_take_no_room(mount):
    (mount.dir / "kept").write_bytes(noise(MIB))
    (mount.dir / "sparse").write_bytes(b"start")
    os.truncate(mount.dir / "sparse", 1 << 40)
    mount.sync()
    HotTier(mount.store).maintain()
    assert hot_names(mount.catalog) == {"kept", "sparse"}
