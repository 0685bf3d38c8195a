import errno
import shutil

import pytest
from support.dataplane import MIB, noise
from support.mounts import eventually
from support.volumes import Volume, restored

from ckptfs.store.remotes import open_reader


def test_a_dead_replica_holds_nothing_up_and_a_live_one_outlives_the_primary(tmp_path, new_node, proxy):
    first = new_node(env=proxy.env)
    first.mount("--remote", proxy.url)
    with proxy.outage():
        (first / "a").write_bytes(noise(MIB))
        first.sync()
        eventually(lambda: first.json("status")["replicas"][0]["error"])
        status = first.json("status")
        assert status["replicas"][0]["lag"] != 0 and status["error"] is None
    (first / "b").write_bytes(b"last")
    assert "not up to date" not in first.umount().stderr
    shutil.rmtree(first.remote)

    second = new_node(proxy.url, proxy.env)
    assert "read-only" in second.mount().stderr
    assert (second / "a").read_bytes() == noise(MIB) and (second / "b").read_bytes() == b"last"
    with pytest.raises(OSError) as refused:
        (second / "c").write_bytes(b"no")
    assert refused.value.errno == errno.EROFS
    second.umount()
    assert "now the primary" in second.mount("--takeover", "--remote", tmp_path / "spare").stderr
    (second / "c").write_bytes(b"yes")
    second.sync()
    eventually(lambda: second.json("status")["replicas"][0]["lag"] == 0)
    (tmp_path / "spare").rename(tmp_path / "unplugged")
    (second / "d").write_bytes(b"not in the spare")
    assert "spare is not up to date" in second.umount().stderr
    assert restored(proxy.url).keys() == {"a", "b", "c", "d"}


def test_a_volume_moves_from_inside_its_store_to_s3(tmp_path, new_node, s3):
    node = new_node(env=s3.env)
    (tmp_path / "a").write_bytes(b"before")
    node("import", tmp_path / "a")
    assert "has not caught up" in node("mount", node.dir, "--remote", s3.url, code=2).stderr
    node("sync", "--remote", node.store / "remote", "--remote", s3.url)
    node("mount", node.dir, "--remote", s3.url)
    shutil.rmtree(node.store / "remote")
    assert (node / "a").read_bytes() == b"before"
    (node / "b").write_bytes(b"after")
    node.umount()
    assert restored(s3.url) == {"a": b"before", "b": b"after"}


def test_a_read_does_not_wait_out_an_unreachable_primary(tmp_path, proxy):
    volume = Volume(tmp_path / "store", proxy.url, tmp_path / "replica")
    volume.save("a", noise(MIB))
    with volume.store() as store, proxy.outage():
        reader = open_reader(store, float("inf"))
        assert reader.read(store.catalog.chunks.extents(volume.version("a").id), 0, MIB) == noise(MIB)
        reader.close()
