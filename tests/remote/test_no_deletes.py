"""Credentials that may not delete."""

from support.live import noise
from support.mounts import ckptfs, eventually
from support.volumes import Volume

from ckptfs_lifecycle.retention.gc.collector import collect
from ckptfs_lifecycle.transfer.importer import import_tree


def test_doctor_warns_and_a_mount_with_a_replica_works(new_node, proxy):
    proxy.inject(403, times=10**6, method="DELETE")
    node, replica = new_node(proxy.url), f"{proxy.url}-replica"
    said = node("doctor", "--remote", proxy.url).stdout
    assert "not deleted from" in said and sum(proxy.bucket.objects().values()) < 100
    node.configure('grace = 0\nmaintenance_interval = "0.5s"\n[[retention]]\nkeep_last = 1\n')
    node.mount("--remote", replica)
    for step in (1, 2):
        (node / f"step-{step}.bin").write_bytes(noise(100_000, step))
        node.sync()
    eventually(lambda: "could not be deleted" in node.log)
    assert "could not be deleted" in node("status", "--check").stdout
    node.umount()
    ckptfs("restore", "step-2.bin", copy := node.dir.with_name("copy"), "--remote", replica)
    assert copy.read_bytes() == noise(100_000, 2)


def test_gc_neither_repacks_nor_asks_for_each_object_until_it_may_delete(proxy, tmp_path):
    volume, source = Volume(tmp_path / "store", proxy.url, grace=0, max_unused=0), tmp_path / "source"
    source.mkdir()
    for number in range(2):
        (source / f"shared-{number}").write_bytes(noise(100_000, number))
    proxy.inject(403, times=10**6, method="DELETE")
    with volume.writing() as writing:
        import_tree(writing, source, b"")
        volume.files["shared-0"] = None
        for number in range(5):
            volume.save(f"own-{number}", noise(1000, 9 + number), writing)
            volume.remove_and_collect(f"own-{number}", writing)
        proxy.requests.clear()
        volume.remove_and_collect("shared-0", writing)
        assert not proxy.seen("PUT", "packs/")
        assert len(proxy.seen("DELETE")) <= 5
        proxy.heal()
        assert not collect(writing.store, writing.publisher()).problems
    assert sum(size for key, size in proxy.bucket.objects().items() if key.startswith("packs/")) < 110_000
