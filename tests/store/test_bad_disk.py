"""A disk that fails costs the files that it fails, and no others. Nothing doubtful is taken for whole."""

import errno
import os
import shutil
from contextlib import suppress

import pytest
from support.cluster import Cluster
from support.live import opened, refused
from support.mounts import ckptfs, eventually
from support.runs import files_of, weights
from support.volumes import flip, restored

from ckptfs.catalog.state import BOOT
from ckptfs.errors import CkptfsError
from ckptfs.store.epoch import recorded_lease
from ckptfs.store.store import Store
from ckptfs_lifecycle.publish import sync
from ckptfs_lifecycle.publish.publisher import Publisher


@pytest.fixture
def node(new_node, bad_disk):
    mounted = new_node(env=bad_disk.env)
    mounted.mount("--settle-time", "0")
    return mounted


def save(node, step, fail=lambda _hot: None, run="run"):
    """`fail` is given the hot file of the weights before they are closed."""
    (directory := node / run / f"step_{step}").mkdir(parents=True)
    with open(directory / "model.safetensors", "wb", buffering=0) as file:
        file.write(weights((run, step)))
        fail(node.hot_file(weights((run, step))))
    (node / run / "latest").write_text(directory.name)


def test_a_save_whose_fsync_failed_in_the_background_is_never_uploaded(new_node, bad_disk, proxy):
    node = new_node(proxy.url, bad_disk.env)
    node.mount()
    (node / "model-1.bin").write_bytes(b"1" * 100_000)
    node.sync()
    with proxy.outage():
        bad_disk.fail("fsync", once=True)
        (node / "model-2.bin").write_bytes(b"2" * 100_000)
        eventually(lambda: bad_disk.failures)
    assert "model-2.bin" in node.sync(code=1).stderr
    assert restored(proxy.url) == {"model-1.bin": b"1" * 100_000}
    node.kill()
    assert "Set aside model-2.bin" in node.mount().stderr
    assert list(node.set_aside()) == ["model-2.bin"]
    node.sync()


def test_a_second_fsync_does_not_make_up_for_a_failed_one(node, bad_disk):
    with opened(node / "data.txt", os.O_WRONLY | os.O_CREAT) as fd:
        os.write(fd, b"x" * 100_000)
        bad_disk.fail("fsync", once=True)
        for _ in range(2):
            with refused(errno.EIO):
                os.fsync(fd)
    assert "data.txt" in node.sync(code=1).stderr
    assert "data.txt" in node("status", "--check", code=1).stdout
    assert restored(node.remote) == {}


def test_an_unreadable_log_holds_back_only_itself_and_its_link(node, bad_disk, tmp_path):
    with open(node / "train.log", "wb", buffering=0) as log:
        log.write(b"a line")
        bad_disk.fail("read", node.hot_file(b"a line").name)
    (node / "current.log").symlink_to("train.log")
    save(node, 1)
    assert "train.log" in node("sync", "--timeout", "20s", code=1).stderr
    assert node.states() == {"run/step_1": "durable"}
    ckptfs("restore", ".", tmp_path / "copy", "--remote", node.remote)
    assert files_of(tmp_path / "copy").keys() == {"run/latest", "run/step_1/model.safetensors"}
    assert "train.log" in node.json("status")["error"]
    bad_disk.mend()
    node.sync()
    assert restored(node.remote)["current.log"] == b"a line" and node.json("status")["error"] is None


def test_a_sync_that_left_a_file_out_fails_even_if_the_file_is_stored_just_after(node, bad_disk):
    with open(node / "train.log", "wb", buffering=0) as log:
        log.write(b"a line")
        bad_disk.fail("read", node.hot_file(b"a line").name)
    node.sync(code=1)
    node.pause("mover")
    with Store(node.store) as store:  # As a cluster's uploader does, at any moment.
        (version,) = store.catalog.versions.unstored()
        assert Publisher(store, recorded_lease(store)).pack([version], {version.id: b"train.log"}, None, None)
        with pytest.raises(CkptfsError, match=r"train\.log"):
            sync.outcome(store)


def test_a_run_goes_on_past_a_checkpoint_that_cannot_be_read(node, bad_disk):
    save(node, 1)
    node.sync()
    save(node, 2, lambda hot: bad_disk.fail("read", hot.name))
    save(node, 1, run="other")
    assert "step_2" in node("sync", "--timeout", "20s", code=1).stderr
    there = restored(node.remote)
    assert there["run/latest"] == b"step_1" and "other/step_1/model.safetensors" in there
    assert not any("step_2" in name for name in there)
    save(node, 3)
    node.sync(code=1)
    assert restored(node.remote)["run/latest"] == b"step_3"
    bad_disk.mend()
    node.sync()
    assert restored(node.remote) == files_of(node.dir) and set(node.states().values()) == {"durable"}


def test_what_was_deleted_for_an_unreadable_save_stays_in_every_snapshot(node, bad_disk):
    save(node, 1)
    node.sync()
    save(node, 2, lambda hot: bad_disk.fail("read", hot.name))
    for remove, name in ((os.unlink, "step_1/model.safetensors"), (os.rmdir, "step_1"), (os.stat, "")):
        remove(node / "run" / name)
        node.sync(code=1)
    assert restored(node.remote).keys() == {"run/latest", "run/step_1/model.safetensors"}
    bad_disk.mend()


@pytest.mark.parametrize("name", ["step-{}", "step-{}.safetensors"], ids=["directory", "file"])
def test_a_new_node_gets_back_what_was_deleted_for_a_save_that_cannot_be_read(node, new_node, bad_disk, name):
    def begin(step):
        temporary = node / "run" / f"{name.format(step)}.tmp"
        model = temporary if "." in name else temporary / "model.safetensors"
        model.parent.mkdir(parents=True, exist_ok=True)
        if model == temporary:
            model.touch()
        return temporary, model

    temporary, model = begin(1)
    model.write_bytes(weights(1))
    first = temporary.rename(temporary.with_suffix(""))
    node.sync()
    temporary, model = begin(2)
    shutil.rmtree(first) if first.is_dir() else first.unlink()
    node.sync()
    with open(model, "wb", buffering=0) as file:
        file.write(weights(2))
        bad_disk.fail("read", node.hot_file(weights(2)).name)
    temporary.rename(temporary.with_suffix(""))
    node.sync(code=1)
    node.destroy()
    bad_disk.mend()
    (other := new_node()).mount("--takeover")
    kept = other / "run" / first.name
    assert (kept / model.name if kept.is_dir() else kept).read_bytes() == weights(1)


def test_a_job_is_not_given_a_checkpoint_that_cannot_be_read(node, bad_disk):
    save(node, 1)
    node.sync()
    save(node, 2, lambda hot: bad_disk.fail("read", hot.name))
    node.kill()
    assert "the disk cannot read" in node.mount().stderr
    assert (node / "run/latest").read_text() == "step_1"
    node.sync()
    bad_disk.mend()
    node("undelete", "run/step_2")
    node.sync()
    assert node.states()["run/step_2"] == "durable"
    assert restored(node.remote)["run/step_2/model.safetensors"] == weights(("run", 2))


def test_an_unreadable_file_on_one_node_does_not_stop_a_cluster(tmp_path, bad_disk, catalog_url):
    with Cluster(tmp_path / "cluster", catalog_url, env=bad_disk.env) as cluster:
        leader, other = cluster.mount(2)
        with open(other / "train.log", "wb", buffering=0) as log:
            log.write(b"a line")
            bad_disk.fail("read", other.hot_file(b"a line").name)
        save(other, 1)
        assert "train.log" in leader("sync", "--timeout", "20s", code=1).stderr
        assert restored(cluster.remote).keys() == {"run/latest", "run/step_1/model.safetensors"}
        bad_disk.mend()
        eventually(lambda: leader.sync(code=None).returncode == 0, 60)
        assert restored(cluster.remote)["train.log"] == b"a line"


@pytest.mark.parametrize("harm", [os.unlink, lambda hot: os.truncate(hot, 9)], ids=["removed", "cut short"])
@pytest.mark.slow(on="cut short")
def test_a_job_falls_back_from_a_hot_file_that_went_missing_while_unmounted(new_node, harm):
    node = new_node()
    node.mount()
    save(node, 1)
    node.sync()
    node.pause("mover")
    save(node, 2)
    assert node.states()["run/step_2"] == "local"
    node.clear()
    harm(node.hot_file(weights(("run", 2))))
    assert "Would set aside run/step_2" in node("heal", "--dry-run").stdout
    load = f"cd {node.dir}/run; cat latest; cat $(cat latest)/model.safetensors >/dev/null"
    assert node("run", node.dir, "--", "sh", "-c", load).stdout == "step_1"


def test_heal_and_prune_do_not_go_by_a_pointer_that_has_rotted(node):
    for step in (1, 2, 3):
        save(node, step)
    (node / "run/best").write_text("step_1")
    (node / "run/latest").write_text("step_3\n")
    node.sync()
    for hot in (node.store / "hot").iterdir():
        if hot.read_bytes() in (b"step_1", b"step_3\n"):
            flip(hot, 0)
    assert node("heal").stdout == ""
    node("prune", "run", "--keep-last", "1")
    assert node.states().keys() == {"run/step_1", "run/step_3"}


def test_an_unreadable_log_does_not_stop_the_recovery_from_power_loss(node, bad_disk):
    save(node, 1)
    node.sync()
    log = os.open(node / "train.log", os.O_WRONLY | os.O_CREAT)
    os.write(log, b"a line")
    os.fsync(log)
    node.clear()
    with suppress(OSError):
        os.close(log)
    with Store(node.store) as store:
        store.catalog.set(BOOT, "an earlier boot")
    bad_disk.fail("read", node.hot_file(b"a line").name)
    assert "train.log" in node.mount().stderr
    node.sync()
    assert node.set_aside() == {"train.log": b"a line"} and node.states() == {"run/step_1": "durable"}


def test_a_failure_is_not_held_against_the_files_of_a_new_catalog(node):
    node.umount()
    for hot in range(1, 300):
        (node.store / f"failed-{hot}").touch()
    (node.store / "catalog.db").write_bytes(b"")
    node.mount()
    save(node, 1)
    node.sync()
