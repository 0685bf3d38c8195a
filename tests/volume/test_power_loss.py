"""After a reboot, what had not reached the disk is never taken for whole."""

import contextlib
import os
import signal
import time

import numpy as np
from safetensors.numpy import save
from support.mounts import eventually

from ckptfs.store import Store
from ckptfs_lifecycle.checkpoints.survey import survey
from ckptfs_lifecycle.collecting.expiring import expired


def weights(seed):
    return save({"w": np.random.default_rng(seed).random(50_000, np.float32)})


def lose_power(node, unsynced):
    """Hot files with these contents keep their size and lose their last pages, as unwritten extents do."""
    node.clear()
    for hot in (node.store / "hot").iterdir():
        if (content := hot.read_bytes()) in unsynced:
            hot.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    with Store(node.store) as store:
        store.catalog.set("boot", "an earlier boot")


def test_unsynced_files_are_set_aside_and_fsynced_ones_are_kept(node):
    (node / "model-1.safetensors").write_bytes(weights(1))
    (node / "notes.txt").write_text("published")
    node.sync()
    node.pause("mover")
    (node / "model-2.safetensors").write_bytes(weights(2))
    (node / "notes.txt").write_text("never synced")
    with open(node / "safe.txt", "w") as file:
        print("fsynced", file=file, flush=True)
        os.fsync(file.fileno())
    log = os.open(node / "log.txt", os.O_WRONLY | os.O_CREAT)
    os.write(log, b"kept ")
    os.fsync(log)
    os.write(log, b"in doubt")
    node.kill()
    with contextlib.suppress(OSError):
        os.close(log)
    lose_power(node, [weights(2), b"never synced"])

    said = node.mount().stderr
    assert (
        "model-2.safetensors may not have reached the disk" in said
        and "Set aside model-2.safetensors" in said
    )
    assert {path.name: path.read_bytes() for path in node.dir.iterdir()} == {
        "model-1.safetensors": weights(1),
        "notes.txt": b"published",
        "safe.txt": b"fsynced\n",
        "log.txt": b"kept ",
    }
    assert {path.name for path in node.store.glob("set-aside/*/*")} == {
        "model-2.safetensors",
        "notes.txt",
        "log.txt",
    }
    node.umount()


def test_an_unsynced_save_that_was_half_overwritten_does_not_pass_for_whole(node):
    def write(name, seed, *, fsync):
        with (node / f"last/{name}.safetensors").open("wb", buffering=0) as file:
            file.write(weights(seed))
            if fsync:
                os.fsync(file.fileno())

    (node / "last").mkdir()
    write("model", 1, fsync=True)
    write("optimizer", 2, fsync=True)
    node.sync()
    node.pause("mover")
    write("model", 3, fsync=False)
    write("optimizer", 4, fsync=True)
    write("model", 5, fsync=True)
    lose_power(node, [weights(3)])

    assert "is from a newer save" in node.mount().stderr
    assert [path.read_bytes() for path in sorted((node / "last").iterdir())] == [weights(1), weights(2)]


def test_a_published_file_that_the_disk_lost_is_fetched_again(node):
    (node / "model-1.safetensors").write_bytes(weights(1))
    node.sync()
    lose_power(node, [weights(1)])
    node.mount()
    assert (node / "model-1.safetensors").read_bytes() == weights(1)


def test_a_crash_without_a_reboot_loses_nothing(node):
    node.pause("mover")
    (node / "model-1.safetensors").write_bytes(weights(1))
    node.kill()
    node.mount()
    assert (node / "model-1.safetensors").read_bytes() == weights(1)


def test_an_fsynced_file_outlives_later_appends(node):
    node.pause("mover")
    for name in ("reopened", "appended"):
        with open(node / name, "w") as file:
            print("safe", file=file, flush=True)
            os.fsync(file.fileno())
    for _ in range(2):
        with open(node / "appended", "a") as file:
            file.write("in doubt")
    reopened = os.open(node / "reopened", os.O_WRONLY | os.O_APPEND)
    node.kill()
    with contextlib.suppress(OSError):
        os.close(reopened)
    lose_power(node, [])
    node.mount()
    assert [(node / name).read_text() for name in ("reopened", "appended")] == ["safe\n"] * 2


def test_no_doubted_file_is_left_to_fail_every_sync(node):
    """Not in a checkpoint that no resume picks, a staging directory, or a step's samples."""
    node.pause("mover")
    lost = ["run/step_1/model.safetensors", "run/step_3.tmp/model.safetensors", "samples/step_1/cat.png"]
    for name in [*lost, "run/step_2/model.safetensors"]:
        (node / name).parent.mkdir(parents=True)
        with open(node / name, "wb", buffering=0) as file:
            file.write(weights(len(name) * (name in lost)))
            if name not in lost:
                os.fsync(file.fileno())
    node.kill()
    lose_power(node, [])
    node.mount()
    assert [path.parent.name for path in node.dir.rglob("*.*") if path.is_file()] == ["step_2"]
    node.sync()


def test_an_fsynced_checkpoint_outlives_its_worker_and_its_rotation(node):
    """The next save is not yet on the disk, so gc must keep this one, although the job has deleted it."""
    node.pause("mover")
    with open(node / "model-1.safetensors", "wb", buffering=0) as file:
        file.write(weights(1))
        os.fsync(file.fileno())
        os.kill(node.pids()["worker"], signal.SIGKILL)
    (node / "model-2.safetensors").write_bytes(weights(2))
    (node / "model-1.safetensors").unlink()
    with Store(node.store) as store:
        eventually(lambda: not store.catalog.tree.at_work())
        survey(store)
        assert not expired(store.catalog, time.time(), grace=0)
        store.catalog.sync()
    lose_power(node, [weights(2)])
    node.mount()
    assert {path.name: path.read_bytes() for path in node.dir.iterdir()} == {
        "model-1.safetensors": weights(1)
    }
