"""With no `hot_size`, the hot tier keeps what a resume needs and leaves the rest of the disk to others."""

import os
import shutil
import signal
import time
from dataclasses import replace

import pytest
from support.live import MIB, live, noise
from support.mounts import eventually
from support.saving import hot_bytes, hot_names, is_intact, save

from ckptfs.config.retention import make_policy
from ckptfs.repository.generation import State
from ckptfs.text.units import DAY, HOUR
from ckptfs_lifecycle.checkpoints import ranking
from ckptfs_lifecycle.hot_tier.surplus import Surplus
from ckptfs_lifecycle.retention import pins, rotated

SIZE = 2 * MIB + 8192


@pytest.fixture(scope="module")
def mount(tmp_path_factory):
    """Its mover has a limit, and so leaves the tidying to the tests."""
    with live(tmp_path_factory.mktemp("surplus"), "--hot-size", "unlimited") as mounted:
        yield mounted


def tidy_after(mount, seconds):
    now = [time.time()]
    surplus = Surplus(mount.store, lambda: now[0])
    now[0] += seconds
    surplus.evict()


def test_old_checkpoints_go_cold_while_the_remote_has_them(mount):
    for step in (1, 2, 3):
        save(mount.dir / "old", step, SIZE)
    (mount.dir / "old/train.log").write_bytes(noise(SIZE))
    mount.sync()
    everything = hot_names(mount.catalog, b"old")
    tidy_after(mount, HOUR / 2)
    mount.node.remote.rename(away := mount.node.remote.with_name("away"))
    try:
        tidy_after(mount, 2 * HOUR)
    finally:
        away.rename(mount.node.remote)
    assert hot_names(mount.catalog, b"old") == everything
    tidy_after(mount, 2 * HOUR)
    assert hot_names(mount.catalog, b"old") == {"step-3", "train.log"}
    tidy_after(mount, 8 * DAY)
    assert hot_names(mount.catalog, b"old") == {"train.log"}
    assert is_intact(mount.dir / "old", 1, SIZE)


def test_an_old_checkpoint_that_the_remote_has_lost_stays(mount):
    before = set(mount.node.remote.glob("packs/*"))
    save(mount.dir / "lost", 11, SIZE)
    mount.sync()
    for pack in set(mount.node.remote.glob("packs/*")) - before:
        pack.unlink()
    save(mount.dir / "lost", 12, SIZE)
    mount.sync()
    tidy_after(mount, 2 * HOUR)
    assert hot_names(mount.catalog, b"lost") == {"step-11", "step-12"}


def rotate(mount, run, steps, pinned=None):
    """Save while nothing is uploaded, and keep only the last."""
    pid = mount.node.pause("mover")
    try:
        for step in steps:
            save(mount.dir / run, step, 1000)
            if step == pinned:
                eventually(lambda: not mount.catalog.tree.at_work())
                pins.pin(mount.store, f"{run}/step-{step}".encode())
            if step != steps[0]:
                shutil.rmtree(mount.dir / run / f"step-{step - 1}")
    finally:
        os.kill(pid, signal.SIGCONT)
    mount.sync()


def deleted(mount, run):
    found = mount.catalog.generations.in_run(run.encode())
    return {g.info.step: ranking.is_durable(mount.catalog, g) for g in found if g.state is State.DELETED}


def test_rotated_saves_are_dropped_unless_a_pin_or_a_policy_wants_them(mount):
    rotate(mount, "rotating", range(21, 29), pinned=22)
    rotate(mount, "removed", range(31, 34))
    shutil.rmtree(mount.dir / "removed")
    mount.sync()
    before, of_removed = deleted(mount, "rotating"), deleted(mount, "removed")
    assert before.keys() == set(range(21, 28)) and not before[25]
    rotated.settle(mount.store, crowded=False)
    assert deleted(mount, "rotating") == before

    mount.store.settings = replace(mount.store.settings, retention=(make_policy({"keep_every": 5}),))
    rotated.settle(mount.store, crowded=False, now=time.time() + 2 * rotated.UNDO_SECONDS)
    mount.sync()
    uploaded_anyway = {step: True for step, durable in before.items() if durable}
    assert deleted(mount, "rotating") == {22: True, 25: True} | uploaded_anyway and len(uploaded_anyway) < 4
    assert deleted(mount, "removed") == of_removed
    mount.node("undelete", "rotating/step-25")
    assert is_intact(mount.dir / "rotating", 25, 1000)


@pytest.mark.slow
def test_the_tier_leaves_as_much_free_as_it_takes(tmp_path, small_disk):
    with live(tmp_path, store=small_disk / "store") as own:
        for step in range(8):
            save(own.dir / "run", step, 8 * MIB)
        own.sync()
        eventually(lambda: hot_bytes(own.node.store) <= shutil.disk_usage(small_disk).free)
        assert {"step-6", "step-7"} <= hot_names(own.catalog, b"run")
        (small_disk / "another user's").write_bytes(bytes(shutil.disk_usage(small_disk).free - 20 * MIB))
        assert hot_bytes(own.node.store) > 30 * MIB
        eventually(lambda: hot_bytes(own.node.store) <= shutil.disk_usage(small_disk).free, 60)
        assert "step-7" in hot_names(own.catalog, b"run")
        assert is_intact(own.dir / "run", 0, 8 * MIB)
