"""What gets to the remote, in what order, and through what trouble."""

import os
import random
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save
from support.mounts import CKPTFS, ckptfs, eventually, tree_of
from support.proxy import LOSE_REPLY

from ckptfs.catalog.load.loader import last_snapshot
from ckptfs.catalog.state import ATTEMPTED, EPOCH, SYNC_WANTED
from ckptfs.remote import RemoteSpec
from ckptfs.repository import records
from ckptfs.repository.keys import SNAPSHOTS, snapshot_key
from ckptfs.repository.lease import Lease
from ckptfs.repository.repository import Repository
from ckptfs.store.remotes import primary
from ckptfs.store.store import Store
from ckptfs_lifecycle.publish.publisher import Publisher


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def restored(node, tmp_path):
    out = tmp_path / "restored"
    shutil.rmtree(out, ignore_errors=True)
    ckptfs("restore", ".", out, "--remote", node.remote)
    return out


def packed_bytes(remote):
    return sum(pack.stat().st_size for pack in (remote / "packs").glob("*"))


def test_an_outage_only_delays(new_node, proxy, s3, tmp_path):
    node = new_node(s3.url)
    node.mount()
    with proxy.outage():
        (node / "weights.dat").write_bytes(noise(3 << 20))
        late = node("sync", "--timeout", "1s", code=1)
        assert "3.15 MB is not yet durable" in late.stderr
        assert "Kept 1 files" in node("evict").stderr
        assert "still mounted" in node("umount", node.dir, "--timeout", "0.5s", code=1).stderr
    eventually(lambda: node.json("status")["backlog"] == 0, 60)
    assert tree_of(restored(node, tmp_path)) == tree_of(node.dir)


@pytest.mark.slow
def test_a_known_store_mounts_during_an_outage_and_a_new_one_does_not(new_node, proxy, s3, tmp_path):
    node, other = new_node(s3.url), new_node(s3.url)
    node.mount()
    (node / "before").write_text("1")
    node.umount()
    with proxy.outage():
        refusal = subprocess.Popen([CKPTFS, "mount", other.dir, "--store", other.store, "--remote", s3.url])
        assert "uploaded when the remote is back" in node.mount().stderr
        (node / "during").write_text("2")
        assert refusal.wait(100) == 3 and not os.path.ismount(other.dir)
    node.sync()
    assert sorted(os.listdir(restored(node, tmp_path))) == ["before", "during"]


def test_nothing_is_evicted_on_a_copy_that_the_server_got_wrong(new_node, proxy, s3, tmp_path):
    """boto3#4398 and #4435: the server checks nothing, and keeps a trailer in each pack."""

    def add_trailer(request):
        s3.write(request.key, data + b"0\r\nx-amz-checksum-crc32:AAAAAA==\r\n")

    node, data = new_node(s3.url), noise(100_000)
    proxy.hidden_headers |= {"x-amz-checksum-crc32", "etag"}
    proxy.inject(None, method="GET", key="packs/", when=add_trailer)
    node.mount()
    (node / "file").write_bytes(data)
    eventually(lambda: len(proxy.seen("GET", "packs/")) >= 2)
    node("evict", code=None)
    assert [path.read_bytes() for path in (node.store / "hot").iterdir()] == [data]
    proxy.heal()
    node.sync()
    assert (restored(node, tmp_path) / "file").read_bytes() == data


def test_the_writer_sees_none_of_the_servers_faults(new_node, proxy, s3, tmp_path):
    """returnn#1829"""
    node = new_node(s3.url)
    node.mount()
    proxy.inject(LOSE_REPLY, method="PUT", key="snapshots/")
    proxy.inject_at_random(0.25, seed=1)
    for step in range(4):
        (node / f"part{step}.dat").write_bytes(noise(2 << 20, step))
        node.sync()
    written = tree_of(node.dir)
    node("evict")
    assert tree_of(node.dir) == written
    proxy.heal()
    assert tree_of(restored(node, tmp_path)) == written


def test_an_idle_mount_only_renews_its_lease(new_node, proxy, s3):
    node = new_node(s3.url)
    node.mount("--lease-time", "0.6s", "--capture-interval", "0.2s")
    (node / "file").write_text("x")
    node.sync()
    node.sync()
    proxy.requests.clear()
    eventually(lambda: len(proxy.seen("PUT", "epochs/")) >= 5)
    assert len(proxy.seen("PUT")) - len(proxy.seen("PUT", "epochs/")) == 0


def test_equal_content_renames_and_attributes_upload_no_data(node):
    (node / "a.dat").write_bytes(noise(4 << 20))
    node.sync()
    before = packed_bytes(node.remote)
    shutil.copyfile(node / "a.dat", node / "b.dat")
    (node / "a.dat").rename(node / "c.dat")
    (node / "c.dat").chmod(0o400)
    os.utime(node / "c.dat", ns=(1, 2))
    node.sync()
    assert packed_bytes(node.remote) == before > 4 << 20
    assert node.json("status")["savings"]["dedup"] == 4 << 20


def test_no_snapshot_has_a_marker_before_its_files(node):
    for step in range(150):
        (node / f"data{step}").write_bytes(noise(30_000, step))
        (node / f"done{step}").touch()
        if step % 15 == 0:
            with Store(node.store) as store, store.catalog.write() as tx:
                tx.set(SYNC_WANTED, tx.next_id())
    node.sync()
    remote, seen = Repository.open(RemoteSpec(str(node.remote))), set()
    for found in remote.objects(SNAPSHOTS):
        snapshot = remote.read_snapshot(found.key)
        every = remote.read_records(snapshot.segments)
        names = {key[1:].decode() for key, (value, _) in every.items() if key[:1] == records.PATH and value}
        markers = {name for name in names if name.startswith("done")}
        assert {name.replace("done", "data") for name in markers} <= names
        assert len(snapshot.segments) < 12
        seen.add(len(markers))
    assert 150 in seen and len(seen) > 2


def test_sync_captures_a_log_but_not_half_an_overwrite(node, tmp_path):
    (node / "state.dat").write_text("whole")
    with open(node / "train.log", "w") as log, open(node / "state.dat", "w") as state:
        print("step 1", file=log, flush=True)
        print("ha", end="", file=state, flush=True)
        said = node.sync(close_fds=False).stderr
        assert "train.log is still being written" in said and "state.dat is still being written" in said
        out = restored(node, tmp_path)
        assert (out / "train.log").read_text() == "step 1\n"
        assert (out / "state.dat").read_text() == "whole"
        print("step 2", file=log)
    node.sync()
    assert (restored(node, tmp_path) / "train.log").read_text() == "step 1\nstep 2\n"


def test_a_file_that_was_closed_but_lives_on_in_a_child_is_synced(node, tmp_path):
    (node / "weights.dat").write_text("an earlier save")
    with open(node / "weights.dat", "wb") as file:
        child = subprocess.Popen(
            [sys.executable, "-c", "input()"], stdin=subprocess.PIPE, pass_fds=[file.fileno()]
        )
        file.write(noise(100_000))
    try:
        node.sync()
        assert (restored(node, tmp_path) / "weights.dat").read_bytes() == noise(100_000)
    finally:
        child.communicate(b"\n")


@pytest.mark.parametrize("key", ["packs/", "meta/", "snapshots/"])
@pytest.mark.slow(on="meta/")
@pytest.mark.slow(on="snapshots/")
def test_killing_everything_at_any_upload_needs_no_repair(new_node, proxy, s3, tmp_path, key):
    node = new_node(s3.url)
    node.mount()
    (node / "old.dat").write_bytes(noise(1 << 20, 1))
    node.sync()
    mover, uploads = node.pids()["mover"], len(proxy.seen("PUT", key))
    proxy.inject(LOSE_REPLY, method="PUT", key=key, when=lambda _: not os.kill(mover, signal.SIGSTOP))
    (node / "old.dat").rename(node / "moved.dat")
    (node / "new.dat").write_bytes(noise(1 << 20, 2))
    written = tree_of(node.dir)
    eventually(lambda: len(proxy.seen("PUT", key)) > uploads)
    node.kill()
    assert "Cleared the dead mount" in node.mount().stderr
    assert tree_of(node.dir) == written
    node.umount()
    assert tree_of(restored(node, tmp_path)) == written


def test_a_hot_file_lost_before_its_upload_is_reported_and_blocks_nothing(node, tmp_path):
    (node / "a.dat").write_text("first")
    node.sync()
    mover = node.pause("mover")
    (node / "a.dat").write_text("second!")
    (node / "b.dat").write_text("other")
    assert (node / "a.dat").read_text() == "second!"
    next(hot for hot in (node.store / "hot").iterdir() if hot.read_text() == "second!").unlink()
    os.kill(mover, signal.SIGCONT)
    assert "a.dat: lost before reaching the remote" in node.sync(code=1).stderr
    out = restored(node, tmp_path)
    assert ((out / "a.dat").read_text(), (out / "b.dat").read_text()) == ("first", "other")


def test_an_unconfirmed_snapshot_is_superseded_even_if_nothing_differs(new_node, proxy, s3, tmp_path):
    node = new_node(s3.url)
    node.mount()
    (node / "kept").write_text("x")
    node.sync()
    with Store(node.store) as store:
        node.pause("mover")
        remote, last = Repository.open(RemoteSpec(s3.url)), last_snapshot(store.catalog)
        attempt = snapshot_key(1, store.catalog.tick())
        deletion = remote.write_segment(1, [(records.path_key(b"kept"), None)])
        store.catalog.set(ATTEMPTED, attempt)
        remote.write_snapshot(last._replace(key=attempt, segments=[*last.segments, deletion]))
    assert os.listdir(restored(node, tmp_path)) == []
    os.kill(node.pids()["mover"], signal.SIGKILL)
    node.sync()
    assert os.listdir(restored(node, tmp_path)) == ["kept"]


def weights(seed):
    return save({"w": np.random.default_rng(seed).random(20_000, np.float32)})


@pytest.mark.parametrize("suffix", [".safetensors", ".dat"])
def test_a_file_moved_away_and_its_successor_stay_two_files(node, new_node, suffix):
    last, best = f"last{suffix}", f"best{suffix}"
    (node / last).write_bytes(weights(1))
    node.sync()
    (node / last).rename(node / best)
    with open(node / last, "wb"), Store(node.store) as store:
        Publisher(store, Lease(primary(store), store.id, store.catalog.get(EPOCH), 30)).publish()
        node.pause("mover")
    other = new_node()
    other.mount("--takeover")
    (other / last).write_bytes(weights(2))
    assert (other / best).read_bytes() == weights(1) and (other / best).stat().st_nlink == 1


def test_what_was_held_back_is_published_once_it_is_no_checkpoint(node, tmp_path):
    last = node / "run" / "last"
    last.mkdir(parents=True)
    (last / "model.safetensors").write_bytes(weights(1))
    (last / "config.json").write_text("{}")
    node.sync()
    (last / "model.safetensors").write_bytes(weights(2)[:1000])
    (last / "x" / "y").mkdir(parents=True)
    (last / "notes.txt").write_text("closed")
    assert "partly overwritten" in node.sync().stderr
    mover = node.pause("mover")
    (last / "model.safetensors").unlink()
    node("ls")
    (last / "x" / "y" / "f").write_text("deep")
    os.kill(mover, signal.SIGCONT)
    node.sync()
    assert tree_of(restored(node, tmp_path)) == tree_of(node.dir)
