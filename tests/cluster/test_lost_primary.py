"""A cluster on an encrypted volume loses its primary, and goes on from the replica."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.cluster import save
from support.mounts import ckptfs, eventually
from support.runs import files_of, weights

from ckptfs.repository.encryption import new_key_text


def on_each(nodes, work):
    with ThreadPoolExecutor() as pool:
        list(pool.map(work, nodes))


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("catalog", ["auto", None], ids=["auto", "server"])
def test_the_job_resumes_from_the_replica_and_keeps_what_that_lacked(
    new_cluster, postgres, tmp_path, catalog
):
    (key := tmp_path / "key").write_text(new_key_text())
    cluster = new_cluster(catalog=catalog, key_file=key, lease_time=15)
    replica, behind = tmp_path / "replica", tmp_path / "behind"
    nodes = cluster.mount(2, "--remote", replica)
    save(nodes, 1)
    nodes[1].sync()
    eventually(lambda: [each["lag"] for each in nodes[1].json("status")["replicas"]] == [0], 100)
    first = files_of(nodes[0] / "run")
    shutil.copytree(replica, behind)
    save(nodes, 2)
    nodes[1].sync()
    for node in nodes:
        node.clear()
    eventually(lambda: not cluster.servers(), 100)
    for lost in (cluster.remote, replica):
        shutil.rmtree(lost)
    behind.rename(replica)

    cluster.remote = nodes[0].remote = replica
    if not catalog:  # It knows of a later snapshot, so the replica needs an empty database.
        assert "has not caught up" in nodes[0].mount("--takeover", code=2).stderr
        cluster.catalog = nodes[0].env["CKPTFS_CATALOG"] = postgres.catalog()
    nodes[1] = cluster.new()
    on_each(nodes, lambda node: node.mount("--takeover"))
    assert [files_of(node / "run") for node in nodes] == [first, first]
    assert weights(("run", 2, 0)) in nodes[0].set_aside().values()

    save(nodes, 3)
    last = files_of(nodes[0] / "run")
    on_each(nodes, lambda node: node.umount())
    ckptfs("restore", "run", tmp_path / "copy", "--remote", replica, "--key-file", key)
    ckptfs("verify", "--read-data", "--remote", replica, "--key-file", key)
    assert files_of(tmp_path / "copy") == last and len(last) == 5
    stored = b"".join(path.read_bytes() for path in replica.rglob("*") if path.is_file())
    assert b"shard-" not in stored and b"127.0.0.1" not in stored
