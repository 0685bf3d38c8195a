"""After a reboot, what had not reached the disk is never taken for whole."""

import contextlib
import os
import shutil
import signal
import subprocess
import time

import numpy as np
import pytest
from safetensors.numpy import save
from support.live import raw_map
from support.mounts import eventually

from ckptfs.catalog.state import BOOT
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints.survey import survey
from ckptfs_lifecycle.retention.gc.expiry import expired


def weights(seed):
    return save({"w": np.random.default_rng(seed).random(50_000, np.float32)})


def lose_power(node, unsynced):
    """Hot files with these contents keep their size and lose their last pages, as unwritten extents do."""
    node.clear()
    for hot in (node.store / "hot").iterdir():
        if (content := hot.read_bytes()) in unsynced:
            hot.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    with Store(node.store) as store:
        store.catalog.set(BOOT, "an earlier boot")


def await_seals(node):
    with Store(node.store) as store:
        eventually(lambda: not store.catalog.tree.at_work())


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

    assert "optimizer.safetensors was not written" in node.mount().stderr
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


@pytest.mark.parametrize("closed", [False, True])
def test_a_preallocated_file_is_not_whole_because_its_zeros_were_fsynced(node, closed):
    node.pause("mover")
    files = [os.open(node / name, os.O_WRONLY | os.O_CREAT) for name in ("model-1.bin", "table.txt")]
    for fd in files:
        os.posix_fallocate(fd, 0, 100_000)
        os.fsync(fd)
        os.write(fd, b"x" * 100_000)
    if not closed:
        node.kill()
    for fd in files:
        with contextlib.suppress(OSError):
            os.close(fd)
    lose_power(node, [b"x" * 100_000])
    node.mount()
    assert os.listdir(node.dir) == [] and node.set_aside().keys() == {"model-1.bin", "table.txt"}


def test_a_checkpoint_is_kept_if_it_was_closed_as_it_was_fsynced(node):
    """A copy of the descriptor stays open, so neither file is sealed when the power fails."""
    node.pause("mover")
    held = []
    for name, more in (("model-1.bin", b""), ("model-2.bin", b"y" * 1000)):
        fd = os.open(node / name, os.O_WRONLY | os.O_CREAT)
        os.write(fd, name.encode() * 10_000)
        os.fsync(fd)
        os.write(fd, more)
        held.append(os.dup(fd))
        os.close(fd)
    node.kill()
    for fd in held:
        with contextlib.suppress(OSError):
            os.close(fd)
    os.truncate(node.hot_file(b"model-2.bin" * 10_000 + b"y" * 1000), 110_000)
    lose_power(node, [])
    node.mount()
    assert {path.name: path.read_bytes() for path in node.dir.iterdir()} == {
        "model-1.bin": b"model-1.bin" * 10_000
    }


@pytest.mark.parametrize("names", [["model.safetensors"], ["model.safetensors", "optimizer.safetensors"]])
@pytest.mark.parametrize("released", [False, True])
def test_an_fsynced_save_outlives_an_overwrite_that_began_while_a_child_held_it(node, names, released):
    node.pause("mover")
    (last := node / "run/last").mkdir(parents=True)
    held = []
    for seed, name in enumerate(names):
        with open(last / name, "wb", buffering=0) as file:
            file.write(weights(seed))
            os.fsync(file.fileno())
            held.append(os.dup(file.fileno()))
    (last / names[0]).write_bytes(weights(8))
    while released and held:
        os.close(held.pop())
    for name in names[1:]:
        (last / name).write_bytes(weights(9))
    node.kill()
    for fd in held:
        with contextlib.suppress(OSError):
            os.close(fd)
    lose_power(node, [weights(8), weights(9)])
    node.mount()
    assert [(last / name).read_bytes() for name in names] == [weights(seed) for seed in range(len(names))]


@pytest.mark.parametrize("change", ["sealed", "added to"])
def test_a_durable_save_outlives_what_it_has_just_grown_into(node, change):
    (last := node / "run/last").mkdir(parents=True)
    with open(last / "model.safetensors", "wb", buffering=0) as file:
        file.write(weights(1))
        held = os.dup(file.fileno())
    if change == "added to":
        os.close(held)
    node.sync()
    node.pause("mover")
    if change == "sealed":
        os.close(held)
    else:
        (last / "ema.safetensors").write_bytes(weights(2))
    with Store(node.store) as store:
        eventually(lambda: not store.catalog.tree.at_work())
        survey(store)
        store.catalog.sync()
    lose_power(node, [])
    node.mount()
    assert (last / "model.safetensors").read_bytes() == weights(1)


def test_commands_that_only_read_do_not_offer_what_is_in_doubt(node, tmp_path):
    (node / "model-1.safetensors").write_bytes(weights(1))
    node.sync()
    node.pause("mover")
    (node / "model-2.safetensors").write_bytes(weights(2))
    assert node("latest").stdout == "model-2.safetensors\n"
    lose_power(node, [weights(2)])
    assert node("latest").stdout == "model-1.safetensors\n"
    node("restore", "model-2.safetensors", tmp_path / "copy", code=1)


def set_times(fd):
    os.utime(fd, ns=(0, 10**18))


def cut_to_own_size(fd):
    os.ftruncate(fd, os.fstat(fd).st_size)


@pytest.mark.parametrize("change", [set_times, os.utime, cut_to_own_size])
def test_an_fsync_holds_through_a_call_that_changes_no_byte(node, change):
    """The call comes before the close, or after it while a child holds the file. A write still undoes it."""
    node.pause("mover")
    files = {}
    for seed, when in enumerate(["open", "held", "rewritten"]):
        (node / when).mkdir()
        for name, data in {"model.safetensors": weights(seed), "notes.txt": when.encode()}.items():
            fd = os.open(node / when / name, os.O_WRONLY | os.O_CREAT)
            os.write(fd, data)
            os.fsync(fd)
            time.sleep(0.02)  # A file's times may advance only with the clock's tick.
            if when == "held":
                os.close(os.dup(fd))
            if when == "rewritten":
                os.pwrite(fd, b"x", len(data) - 1)
            else:
                files[node / when / name] = data
            change(fd)
            os.close(fd)
    await_seals(node)
    lose_power(node, [])
    node.mount()
    assert {path: path.read_bytes() for path in node.dir.rglob("*") if path.is_file()} == files


def test_an_fsync_holds_when_times_are_set_while_a_mapping_delays_the_seal(node):
    node.pause("mover")
    with open(path := node / "model-1.safetensors", "w+b", buffering=0) as file:
        file.write(weights(1))
        os.fsync(file.fileno())
        _, unmap = raw_map(file.fileno(), len(weights(1)))
    time.sleep(0.02)
    os.utime(path, ns=(0, 10**18))
    unmap()
    await_seals(node)
    lose_power(node, [])
    node.mount()
    assert path.read_bytes() == weights(1)


def touch_beside_a_reader(path):
    with path.open("rb"):
        subprocess.run(["touch", path], check=True, timeout=60)


def reopen_beside_a_reader(path):
    with path.open("rb"):
        path.open("r+b").close()


def cut_by_name_to_own_size(path):
    os.truncate(path, path.stat().st_size)


def append_nothing(path):
    path.open("ab").close()


def move_to_a_new_store(node):
    node.umount()
    shutil.rmtree(node.store)
    node.mount()


@pytest.mark.parametrize("safety", ["fsynced", "fsynced by another", "fetched"])
def test_a_safe_and_closed_file_outlives_calls_that_change_no_byte(node, safety):
    files = {}
    for change in (touch_beside_a_reader, reopen_beside_a_reader, cut_by_name_to_own_size, append_nothing):
        (top := node / change.__name__).mkdir()
        files[top / "model-1.safetensors"] = weights(len(files)), change
        files[top / "notes.txt"] = b"safe", change
    if safety != "fetched":
        node.pause("mover")
    for path, (data, _) in files.items():
        with path.open("wb", buffering=0) as file:
            file.write(data)
            if safety == "fsynced":
                os.fsync(file.fileno())
    await_seals(node)
    if safety == "fsynced by another":
        subprocess.run(["sync", *files], check=True, timeout=60)
    elif safety == "fetched":
        move_to_a_new_store(node)
        node.pause("mover")
    for path, (data, change) in files.items():
        assert path.read_bytes() == data
        for each in (change, append_nothing):
            time.sleep(0.02)
            each(path)
            await_seals(node)
    lose_power(node, [])
    assert "may not have reached" not in node.mount().stderr
    shown = {path: path.read_bytes() for path in node.dir.rglob("*") if path.is_file()}
    assert shown == {path: data for path, (data, _) in files.items()}


@pytest.mark.parametrize("fetched", [False, True])
@pytest.mark.parametrize("name", ["run/step_1/model.bin", "run/last/model.bin", "run/model-1.bin"])
def test_a_durable_save_outlives_an_append_that_is_in_doubt(node, name, fetched):
    (path := node / name).parent.mkdir(parents=True)
    path.write_bytes(data := b"\x01\x93" * 50_000)
    node.sync()
    if fetched:
        move_to_a_new_store(node)
    node.pause("mover")
    with path.open("ab") as file:
        file.write(b"more")
    await_seals(node)
    lose_power(node, [data + b"more"])
    node.mount()
    assert path.read_bytes() == data
    move_to_a_new_store(node)
    assert path.read_bytes() == data


@pytest.mark.parametrize("reopened", [False, True])
def test_a_write_after_a_call_that_changes_no_byte_is_in_doubt(node, reopened):
    node.pause("mover")
    with contextlib.ExitStack() as stack:
        file = stack.enter_context((path := node / "state.txt").open("wb", buffering=0))
        file.write(b"a" * 40_000)
        os.fsync(file.fileno())
        if reopened:
            file.close()
            await_seals(node)
            stack.enter_context(path.open("rb"))
            file = stack.enter_context(path.open("r+b", buffering=0))
        set_times(file.fileno())
        time.sleep(0.02)
        os.pwrite(file.fileno(), b"b" * 40_000, 0)
        set_times(file.fileno())
    await_seals(node)
    lose_power(node, [b"b" * 40_000])
    assert "state.txt may not have reached" in node.mount().stderr
    assert not path.exists()
