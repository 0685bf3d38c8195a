"""Ctrl-C stops a command that waits for the remote, and the command still cleans up."""

import os
import signal
import subprocess
import threading

import pytest
from support.live import noise
from support.mounts import CKPTFS, eventually
from support.proxy import Gate
from support.volumes import Volume, restored

import ckptfs_api
from ckptfs.remote import RemoteSpec
from ckptfs.repository.lease import current_holder
from ckptfs.repository.repository import Repository

DATA = noise(9_000_000)
DEADLINE = 6
"""It takes a second at most. Left to themselves, the waits take ten seconds and more."""
SCRATCH = "tmp/probe"
CASES = {
    "restore": (["restore", "run", "out/copy"], 503, "GET", "packs/"),
    "restore with bandwidth": (["restore", "run", "out/copy"], None, "GET", "packs/"),
    "prefetch": (["prefetch", "run"], 503, "GET", "packs/"),
    "drill": (["drill", "run/step-1.bin", "--scratch", "out"], Gate, "GET", "packs/"),
    "verify": (["verify", "--read-data"], Gate, "GET", "packs/"),
    "import": (["import", "new.bin"], Gate, "PUT", "packs/"),
    "gc": (["gc", "--grace", "0"], Gate, "DELETE", ""),
    "doctor": (["doctor"], Gate, "GET", SCRATCH),
}


@pytest.fixture
def volume(proxy, tmp_path):
    volume = Volume(tmp_path / "store", proxy.url)
    volume.save("run/step-1.bin", DATA)
    (tmp_path / "out").mkdir()
    (tmp_path / "new.bin").write_bytes(noise(100_000, 1))
    proxy.requests.clear()
    return volume


def interrupt(volume, arguments, when):
    command = [CKPTFS, *arguments, "--store", volume.path, "--remote", volume.remotes[0]]
    with subprocess.Popen(
        ["env", "--default-signal=INT", f"TMPDIR={volume.path.parent / 'out'}", *command],
        cwd=volume.path.parent,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            eventually(when, 60)
            process.send_signal(signal.SIGINT)
            said = process.communicate(timeout=DEADLINE)[1]
        finally:
            process.kill()
    assert (process.returncode, said.split()[-1]) == (1, "Aborted!") and "Traceback" not in said, said


@pytest.mark.parametrize("case", CASES)
def test_a_command_stops_and_cleans_up(proxy, volume, tmp_path, case):
    arguments, fault, method, key = CASES[case]

    def is_hit(request):  # Of doctor's, those of the speed trial, which has threads.
        return key != SCRATCH or not request.key.endswith("00")

    if fault:
        proxy.inject(Gate() if fault is Gate else fault, times=10**6, method=method, key=key, when=is_hit)
    else:
        (volume.path / "config.toml").write_text(f'[[remote]]\nurl = "{proxy.url}"\nbandwidth = "50kB/s"\n')
    enough = 6 if fault == 503 else 1
    interrupt(volume, arguments, lambda: sum(map(is_hit, proxy.seen(method, key))) >= enough)
    proxy.heal()
    assert not os.listdir(tmp_path / "out")
    assert not [key for key in proxy.bucket.objects() if key.startswith("tmp/")]
    assert case == "import" or current_holder(Repository.open(RemoteSpec(proxy.url))).released
    with volume.store() as store:
        assert not store.catalog.versions.damaged()


def test_a_sync_stops_though_the_remote_answers_nothing_any_more(proxy, new_node):
    (node := new_node(proxy.url)).mount()
    volume = Volume(node.store, proxy.url)
    with proxy.outage():
        (node / "late.bin").write_bytes(DATA[:100_000])
        with volume.store() as store:
            eventually(store.catalog.versions.waiting)
        node.clear()
    gate = proxy.inject(Gate(), method="PUT", key="packs/")
    proxy.inject(503, times=10**6, when=lambda _: gate.reached.is_set())
    interrupt(volume, ["sync"], gate.reached.is_set)
    proxy.heal()
    volume.sync()
    assert restored(proxy.url) == {"late.bin": DATA[:100_000]}


def test_a_program_can_go_on_after_ctrl_c(proxy, volume, tmp_path):
    gate = proxy.inject(Gate(), method="GET", key="packs/")
    main = threading.main_thread().ident
    threading.Thread(
        target=lambda: gate.reached.wait(30) and signal.pthread_kill(main, signal.SIGINT)
    ).start()
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        opened = ckptfs_api.open_volume(remote=proxy.url)
        with pytest.raises(KeyboardInterrupt):
            opened.restore("run/step-1.bin", tmp_path / "out/copy")
        opened.restore("run/step-1.bin", tmp_path / "out/copy")
    finally:
        signal.signal(signal.SIGINT, before)
    assert (tmp_path / "out/copy").read_bytes() == DATA
