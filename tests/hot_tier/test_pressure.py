"""The hot tier when uploads have stopped, or the disk is small."""

import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from support.live import MIB, live, noise, refused
from support.mounts import ckptfs, eventually
from support.saving import hot_bytes, hot_names, is_intact, save

from ckptfs.catalog.state import FULL
from ckptfs.repository.generation import State


@contextmanager
def remote_away(node):
    node.remote.rename(away := node.remote.with_name("away"))
    try:
        yield
    finally:
        away.rename(node.remote)


def test_an_outage_evicts_nothing_that_is_not_durable_and_uploads_resume(tmp_path, proxy):
    """juicefs#6161"""
    with live(tmp_path, "--hot-size", 3 * MIB, remote=proxy.url, env=proxy.env) as mount:
        node, run = mount.node, mount.dir / "run"
        save(run, 1)
        mount.sync()
        with ThreadPoolExecutor(1) as pool, proxy.outage():
            for step in (2, 3, 4):
                save(run, step)
            waiting = pool.submit(save, run, 5)
            eventually(lambda: mount.catalog.get(FULL))
            assert "not yet durable" in node.json("status")["full"]
            assert "hot_size" in node.log and not waiting.done()
            assert hot_names(mount.catalog, b"run") >= {"step-2", "step-3", "step-4"}
            assert hot_bytes(node.store) == 3 * MIB
        waiting.result()
        eventually(lambda: set(node.states().values()) == {"durable"} and not mount.catalog.get(FULL), 90)
    ckptfs("restore", "run", tmp_path / "copy", "--remote", proxy.url, env=proxy.env)
    assert all(is_intact(tmp_path / "copy", step) for step in range(1, 6))


def test_after_the_stated_wait_a_new_file_gets_enospc(tmp_path):
    with live(tmp_path, "--hot-size", 2 * MIB, env={"CKPTFS_SPACE_WAIT": "0.2s"}) as mount:
        node, run = mount.node, mount.dir / "run"
        with remote_away(node):
            for step in (1, 2):
                save(run, step)
            with refused(errno.ENOSPC):
                (run / "more").write_text("data")
            assert "No room after" in node.log and "reached hot_size" in node("status").stdout
            assert not (run / "more").exists() and is_intact(run, 1) and is_intact(run, 2)
        mount.sync()
        (run / "more").write_text("data")


def test_a_job_that_rotates_saves_through_any_outage(tmp_path):
    """What it deletes was never uploaded, and is dropped: all but a pinned checkpoint."""
    with live(tmp_path, "--hot-size", 5 * MIB) as mount:
        node, run = mount.node, mount.dir / "run"
        save(run, 0)
        mount.sync()
        with remote_away(node):
            save(run, 1)
            node("pin", "run/step-1")
            for step in range(2, 10):
                save(run, step)
                shutil.rmtree(run / f"step-{step - 1}")
                assert hot_bytes(node.store) <= 5 * MIB + MIB // 2
        mount.sync()
        deleted = {g.path for g in mount.catalog.generations.in_state(State.DELETED)}
        assert b"run/step-1" in deleted and b"run/step-2" not in deleted
        node("undelete", "run/step-1")
        assert all(is_intact(run, step) for step in (0, 1, 9))


def test_the_last_good_checkpoint_is_never_dropped_for_room(tmp_path):
    with live(tmp_path, "--hot-size", 2 * MIB, env={"CKPTFS_SPACE_WAIT": "0.5s"}) as mount:
        node, run = mount.node, mount.dir / "run"
        with remote_away(node):
            shutil.rmtree(save(run, 1, 3 * MIB, parts=1))
            with refused(errno.ENOSPC):
                (run / "more").write_text("data")
        mount.sync()
        node("undelete", "run/step-1")
        assert is_intact(run, 1, 3 * MIB, parts=1)


def test_a_run_larger_than_the_disk_needs_no_hot_size(tmp_path, small_disk):
    with live(tmp_path, store=small_disk / "store") as mount:
        run = mount.dir / "run"
        for step in range(8):
            save(run, step, 24 * MIB)
        assert all(is_intact(run, step, 24 * MIB) for step in range(8))


def test_deleting_frees_a_full_disk_during_an_outage(tmp_path, small_disk):
    def free():
        return shutil.disk_usage(small_disk).free

    with live(tmp_path, store=small_disk / "store", env={"CKPTFS_SPACE_WAIT": "0.2s"}) as mount:
        node, run = mount.node, mount.dir / "run"
        with remote_away(node):
            for step in (1, 2):
                save(run, step, 24 * MIB)
            with refused(errno.ENOSPC), open(mount.dir / "filler", "wb", 0) as file:
                while file.write(noise(MIB)):
                    pass
            eventually(lambda: "disk" in (mount.catalog.get(FULL) or ""))
            shutil.rmtree(run / "step-1")
            eventually(lambda: free() > 20 * MIB, 90)
            os.unlink(mount.dir / "filler")
        mount.sync()
        save(run, 3, 24 * MIB)
        assert is_intact(run, 2, 24 * MIB) and is_intact(run, 3, 24 * MIB)


@pytest.mark.slow
def test_a_run_twenty_times_the_tier_outlives_an_outage_and_then_the_primary(tmp_path, s3, proxy):
    replica, steps = tmp_path / "replica", range(60)
    with live(tmp_path, "--hot-size", 3 * MIB, "--remote", replica, remote=proxy.url, env=proxy.env) as mount:
        node, run = mount.node, mount.dir / "run"
        for step in steps:
            if step == 30:
                mount.sync()
            proxy.down = step in (30, 31)
            save(run, step)
            if step == 31:
                eventually(lambda: any(request.fault for request in proxy.requests))
            assert hot_bytes(node.store) <= 3 * MIB + MIB // 2
        mount.sync()
        eventually(lambda: [each["lag"] for each in node.json("status")["replicas"]] == [0], 90)
    node.destroy()
    s3.empty()
    ckptfs("restore", "run", tmp_path / "copy", "--remote", replica)
    assert all(is_intact(tmp_path / "copy", step) for step in steps)
