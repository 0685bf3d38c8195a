"""No hot file is unlinked unless the remote in use has its bytes, or the user has deleted them."""

import ast
import os
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from support.mounts import eventually
from support.runs import files_of, weights

import ckptfs
import ckptfs_lifecycle

SHARED = {"run/model-1.safetensors": weights(1)}
ONLY_HERE = {"run/model-2.safetensors": weights(2), "notes.txt": b"only in the lost primary"}


def write(node, files, *, fsync=False):
    for name, data in files.items():
        (node / name).parent.mkdir(exist_ok=True)
        with open(node / name, "wb", buffering=0) as file:
            file.write(data)
            if fsync:
                os.fsync(file.fileno())


def state_of(store):
    with closing(sqlite3.connect(store / "catalog.db")) as catalog:
        return list(catalog.iterdump()), files_of(store / "hot"), (store / "set-aside").exists()


@pytest.fixture
def old(new_node, primary, replica):
    """A store that has published ONLY_HERE to its primary, and not to the replica."""
    node = new_node(primary)
    node.mount("--remote", replica)
    write(node, SHARED)
    node.umount()
    node.mount()
    write(node, ONLY_HERE)
    node.umount()
    return node


def test_what_a_promoted_replica_lacks_is_set_aside_and_reading_changes_no_store(
    old, new_node, primary, replica, tmp_path
):
    shutil.rmtree(primary)
    new_node(replica)("heal", "--remote", replica, "--takeover")
    before = state_of(old.store)
    assert old.states("--remote", replica) == {"run/model-1.safetensors": "durable"}
    for command in (["status"], ["verify"], ["gc", "--dry-run"], ["restore", ".", tmp_path / "out"]):
        assert "behind the remote" in old(*command, "--remote", replica).stderr
    assert state_of(old.store) == before

    old.remote = replica
    assert "set-aside" in old.mount().stderr
    assert old.set_aside() == ONLY_HERE and old.hot_file(weights(1))
    assert files_of(old.dir) == SHARED and old.json("status")["set_aside"] >= len(weights(2))


def test_a_bucket_that_was_rolled_back_and_written_to_costs_nothing(new_node, primary, tmp_path):
    """The new writer counts through the very epochs that this store has used."""
    old, new = new_node(primary), new_node(primary)
    old.mount()
    write(old, SHARED)
    old.umount()
    shutil.copytree(primary, tmp_path / "backup")
    old.mount()
    write(old, ONLY_HERE)
    old.umount()
    shutil.rmtree(primary)
    (tmp_path / "backup").rename(primary)
    new.mount()
    for number in range(20):
        (new / str(number)).mkdir()
    new.umount()
    new("heal")
    old.mount()
    assert old.set_aside() == ONLY_HERE


def test_a_standby_keeps_what_only_it_has_when_it_follows_a_promoted_replica(old, new_node, primary, replica):
    standby = new_node(primary)
    standby.mount("--remote", replica, "--read-only", "--follow-interval", "0.1s")
    standby("prefetch")
    shutil.rmtree(primary)
    new_node(replica)("heal", "--remote", replica, "--takeover")
    eventually(lambda: os.listdir(standby.dir) == ["run"], 60)
    eventually(lambda: standby.set_aside() == ONLY_HERE, 5)
    assert files_of(standby.dir) == SHARED


def test_what_a_later_writer_deleted_is_not_hoarded(old, new_node, primary):
    other = new_node(primary)
    other.mount()
    (other / "notes.txt").unlink()
    other.umount()
    other("heal")
    old.mount()
    eventually(lambda: not old.hot_file(ONLY_HERE["notes.txt"]))
    assert not old.set_aside()
    assert old.hot_file(weights(2)), "what the remote still has stays hot"


@pytest.mark.parametrize("when", ["another node has written", "the remote is a copy", "nothing else"])
@pytest.mark.slow(on="a copy")
def test_a_file_is_not_evicted_once_its_pack_has_gone(old, new_node, primary, tmp_path, when):
    if when == "another node has written":
        new_node(primary)("heal", "--remote", primary)
    if when == "the remote is a copy":
        old.remote = shutil.copytree(primary, tmp_path / "copy")
    shutil.rmtree(old.remote / "packs")
    if when == "nothing else":
        old("evict")
    old.mount("--hot-size", "1kB")
    write(old, {"more": b"needs room"})
    assert files_of(old.dir) == SHARED | ONLY_HERE | {"more": b"needs room"}


@pytest.mark.parametrize("harm", ["emptied", "no wal"])
def test_hot_files_that_the_catalog_has_forgotten_are_set_aside(new_node, harm):
    node = new_node()
    node.mount()
    write(node, SHARED | {"edited.bin": b"old" * 1000})
    node.sync()
    node.pause("mover")
    with closing(sqlite3.connect(node.store / "catalog.db")) as catalog:
        catalog.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    write(node, ONLY_HERE, fsync=True)
    with open(node / "edited.bin", "r+b", buffering=0) as file:
        file.write(b"new")
        os.fsync(file.fileno())
    node.clear()
    (node.store / "catalog.db-wal").unlink()
    if harm == "emptied":
        (node.store / "catalog.db").write_bytes(b"")

    hot = files_of(node.store / "hot")
    node("ls", "--remote", node.remote)
    assert files_of(node.store / "hot") == hot
    assert "set-aside" in node.mount("--takeover").stderr
    assert {*ONLY_HERE.values(), b"new" + b"old" * 999} <= {*node.set_aside().values()}
    assert files_of(node.dir) == SHARED | {"edited.bin": b"old" * 1000}


def test_a_file_whose_deletion_the_catalog_has_forgotten_is_reported_as_lost(new_node, proxy, s3):
    node = new_node(s3.url)
    node.mount()
    write(node, SHARED)
    node.sync()
    proxy.down = True
    write(node, {"notes.txt": b"deleted"}, fsync=True)
    hot = node.hot_file(b"deleted")
    with closing(sqlite3.connect(node.store / "catalog.db")) as catalog:
        catalog.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    (node / "notes.txt").unlink()
    eventually(lambda: not hot.exists())
    node.clear()
    (node.store / "catalog.db-wal").unlink()
    proxy.down = False

    node.mount("--takeover")
    with pytest.raises(OSError, match="Input/output error"):
        (node / "notes.txt").read_bytes()
    assert "notes.txt was lost before it reached the remote. Run `ckptfs heal`, or delete it." in node.log
    assert "notes.txt: lost before reaching the remote" in node.sync(code=1).stderr
    (node / "notes.txt").unlink()
    node.sync()
    assert files_of(node.dir) == SHARED


def test_a_fetch_never_writes_over_a_forgotten_file(node):
    write(node, SHARED)
    node.umount()
    node("evict")
    with closing(sqlite3.connect(node.store / "catalog.db")) as catalog:
        ((last,),) = catalog.execute("SELECT last FROM counter")
    forgotten = [node.store / "hot" / str(last + more) for more in range(1, 20)]
    for path in forgotten:
        path.write_bytes(b"a save")
    node("prefetch")
    assert node.hot_file(weights(1)) and all(path.read_bytes() == b"a save" for path in forgotten)


def test_one_module_removes_hot_files():
    def removes_hot_files(path):
        functions = (f for f in ast.walk(ast.parse(path.read_text())) if isinstance(f, ast.FunctionDef))
        for function in functions:
            names = {node.attr for node in ast.walk(function) if isinstance(node, ast.Attribute)}
            owner = "self" if path.name == "hot_files.py" else "hot_files"
            if re.search(rf"{owner}\.(dir|path)\b", ast.unparse(function)) and names & {"unlink", "rmtree"}:
                return True
        return False

    sources = [path for top in (ckptfs, ckptfs_lifecycle) for path in Path(top.__file__).parent.rglob("*.py")]
    assert [path.name for path in sources if removes_hot_files(path)] == ["disposal.py"]


def test_a_mount_that_began_in_an_outage_does_not_write_over_a_rollback(new_node, primary, tmp_path):
    node = new_node(primary)
    node.mount()
    write(node, SHARED)
    node.umount()
    shutil.copytree(primary, tmp_path / "backup")
    node.mount()
    write(node, ONLY_HERE)
    node.umount()
    shutil.rmtree(primary)
    node.mount()
    (tmp_path / "backup").rename(primary)
    write(node, {"more": b"a later save"})
    eventually(lambda: "older than this store" in (node.json("status")["error"] or ""), 60)
    assert "Kept" in node("evict").stderr and files_of(node.dir) == SHARED | ONLY_HERE | {
        "more": b"a later save"
    }
    assert node.states()["run/model-2.safetensors"] == "local"
