"""`ckptfs run --no-fuse` itself."""

import json
import os
import signal
import socket
import subprocess
import sys
import urllib.request
from contextlib import suppress

import pytest
from support.judging.stand_ins import contents
from support.mounts import CKPTFS, ckptfs, eventually, tree_of
from support.plain import PAIR, PlainNode, pair, running, save, steps, tags
from support.proxy import Gate
from support.volumes import restored

from ckptfs.errors import UsageError
from ckptfs.mount.relay import device
from ckptfs_api import open_volume


def answer(url):
    with suppress(OSError), urllib.request.urlopen(url, timeout=30) as response:
        return response.read()


def test_a_job_has_its_saves_uploaded_pruned_and_measured_and_pyfuse3_is_never_imported(
    node, tmp_path, monkeypatch
):
    (tmp_path / "pyfuse3.py").write_text("raise ImportError('there is no libfuse here')")
    node.env = {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    flags = ["--keep-last", "2", "--maintenance-interval", "0.5s", "--metrics-address", address]
    with running(node, *flags, job="trap 'exit 0' TERM; echo; while :; do sleep 0.1; done") as run:
        steps(10, 20, 30)(node.dir)
        eventually(lambda: sorted(os.listdir(node / "run")) == ["step_20", "step_30"])
        monkeypatch.setenv("CKPTFS_STORE", str(node.store))
        assert open_volume(node.dir).latest(node / "run").path == "run/step_30"
        assert eventually(lambda: answer(f"http://{address}/readyz")) == b"ok\n"
        steps(40)(node.dir)
        run.send_signal(signal.SIGTERM)
        assert run.wait(100) == 0
    assert tags(restored(node.remote)).items() >= pair("run/step_40", 40).items()
    assert not node.pids()


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--read-only"], "cannot be read-only"),
        (["--durability", "remote"], "call `ckptfs sync` after each save"),
        pytest.param(
            ["--catalog", "postgresql://127.0.0.1:1/none"], "only through FUSE", marks=pytest.mark.slow
        ),
    ],
)
def test_what_needs_a_mount_is_refused(node, flags, complaint):
    assert complaint in node.run("true", flags=flags, code=2).stderr
    assert not node.store.exists() and not node.dir.exists()


def test_the_error_for_a_missing_device_suggests_the_flag(monkeypatch, tmp_path):
    monkeypatch.setattr(device, "_DEVICE", str(tmp_path / "fuse"))
    with pytest.raises(UsageError, match="--no-fuse"):
        device.check_fuse()


def test_what_cannot_be_copied_fails_the_sync_but_not_the_upload_of_the_rest(node):
    """A path that is too long stands for a file that cannot be read, which root has none of."""
    deep = "/".join(["d" * 250] * 10)
    with running(node, job=f"echo; cat; cd {node.dir}; mkdir -p {deep}; cd {deep}; mkdir -p {deep}") as run:
        steps(1)(node.dir)
        said = run.communicate(timeout=100)[1]
    assert run.returncode == 1 and b"What could be copied is durable" in said, said
    subprocess.run(["rm", "-r", node / deep[:250]], check=True)
    assert "Checkpoints      1 durable" in node("status").stdout
    steps(2)(node.dir)
    assert "and 1 more files are only in" in node("sync", code=1).stderr


@pytest.mark.parametrize("staged", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_store_that_is_smaller_than_the_backlog_passes_it_on_in_turns(tmp_path, staged):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=40m", "small", disk], timeout=30).returncode:
        pytest.skip("cannot mount a tmpfs")
    node = PlainNode(tmp_path / "dir", disk / "store", tmp_path / "remote")
    try:
        for step in range(1, 7):
            (place := tmp_path / f"run/step_{step}").mkdir(parents=True)
            for name in PAIR:
                (place / name).write_bytes(contents(name, f"t:{step}", 4_000_000))
        move = "mkdir $1/run; mv $0/* $1/run" if staged else "cp -r $0 $1"
        saved = tags(tmp_path / "run")
        node.run("sh", "-c", move, tmp_path / "run", node.dir)
        assert tags(restored(node.remote, path=b"run")) == saved
        assert "No space" not in node.log
    finally:
        node.clear()
        subprocess.run(["umount", "--lazy", disk], check=True, timeout=30)


@pytest.mark.slow
def test_a_run_that_is_interrupted_while_it_fetches_ends_at_once(tmp_path, s3, proxy):
    first, second = (PlainNode(tmp_path / name, tmp_path / f"{name}-store", s3.url) for name in "ab")
    first.run("sh", "-c", f"head -c 1000000 /dev/urandom >{first.dir}/data.bin")
    gate = proxy.inject(Gate(), times=99, method="GET", key="packs/")
    try:
        with subprocess.Popen([*second.command(), "touch", tmp_path / "started"]) as run:
            assert gate.reached.wait(60)
            run.terminate()
        eventually(lambda: not second.pids(), 30)
    finally:
        gate.opened.set()
        second.clear()
    assert not (second / "data.bin").exists() and not (tmp_path / "started").exists()
    assert "lease" not in second.run("true").stderr
    assert tree_of(second.dir) == tree_of(first.dir)


@pytest.mark.slow
def test_a_watcher_that_is_killed_is_replaced(node):
    with running(node) as run:
        first = node.pids()["watcher"]
        os.kill(first, signal.SIGKILL)
        steps(1)(node.dir)
        eventually(lambda: node.pids().get("watcher") not in (None, first) and "mover" in node.pids())
        eventually(lambda: tags(restored(node.remote)) == pair("run/step_1", 1))
        os.kill(node.pids()["watcher"], signal.SIGKILL)
        steps(2)(node.dir)
        assert b"has died" in run.communicate(timeout=100)[1] and run.returncode == 0
    assert tags(restored(node.remote)) == pair("run/step_1", 1) | pair("run/step_2", 2)


def test_a_watcher_that_is_killed_after_the_job_has_ended_is_replaced(node):
    with running(node) as run:
        watcher = node.pause("watcher")
        steps(1)(node.dir)
        threads = len(os.listdir(f"/proc/{run.pid}/task"))
        run.stdin.close()
        eventually(lambda: len(os.listdir(f"/proc/{run.pid}/task")) < threads)  # It has seen the job end.
        os.kill(watcher, signal.SIGKILL)
        code, said = run.wait(100), run.stderr.read()
    assert code == 0 and said.count(b"has died") == 1 and b"not being copied" not in said, said
    assert tags(restored(node.remote)) == pair("run/step_1", 1)
    assert not node.pids() and not node.set_aside()


@pytest.mark.slow
def test_when_run_is_killed_the_watcher_uploads_the_rest_and_ends(node):
    with running(node) as run:
        steps(1)(node.dir)
        run.kill()
    eventually(lambda: not node.pids(), 100)
    assert tags(restored(node.remote)) == pair("run/step_1", 1)


@pytest.mark.slow
def test_jobs_share_a_directory_and_commands_change_it(node):
    with running(node, "--settle-time", "0.2s") as first:
        steps(1, 2)(node.dir)
        latest = node.run(CKPTFS, "latest", node / "run").stdout
        assert latest == f"{node.dir}/run/step_2\n"
        save(node / "run/step_3", 3, PAIR[0])
        assert "Set aside run/step_3" in node("heal", node.dir).stdout
        assert tags(node.dir) == pair("run/step_1", 1) | pair("run/step_2", 2)
        node("undelete", node / "run/step_3")
        assert tags(node / "run/step_3") == {PAIR[0]: "3"}
        assert json.loads(node("status", "--json").stdout)["mount"] == str(node.dir)
        first.communicate(timeout=100)
        assert first.returncode == 0


@pytest.mark.slow
def test_a_second_store_is_refused_the_directory_and_the_job_may_still_lock_it(node, tmp_path):
    other = PlainNode(node.dir, tmp_path / "other", node.remote)
    with running(node, job=f"flock -n {node.dir} echo && cat") as run:
        assert "with another store" in other.run("true", flags=["--takeover"], code=2).stderr
        assert not other.store.exists()
        steps(1)(node.dir)
        run.stdin.close()
        assert run.wait(100) == 0
    assert tags(restored(node.remote)) == pair("run/step_1", 1)


def test_an_encrypted_volume_is_used_with_and_without_fuse_in_turn(node, tmp_path):
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        pytest.skip("needs /dev/fuse")
    ckptfs("key", "generate", tmp_path / "key")
    node.env = {"CKPTFS_KEY": (tmp_path / "key").read_text().strip()}
    mounted = PlainNode(tmp_path / "mnt", node.store, node.remote, node.env)
    with running(node) as run:
        steps(1)(node.dir)
        run.communicate(timeout=100)
    try:
        mounted.mount()
        assert tree_of(mounted.dir) == tree_of(node.dir)
        steps(2)(mounted.dir)
        saved = tree_of(mounted.dir)
        mounted.umount()
    finally:
        mounted.clear()
    node.run(sys.executable, "-c", f"import os; os.system('{CKPTFS} sync') and exit(1)")
    assert tree_of(node.dir) == saved and not node.set_aside()
