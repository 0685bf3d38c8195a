"""What the release stored still opens: a remote, a store, and a catalog in PostgreSQL with its node's store.

Each mount was killed with files that it had not uploaded, and to the stores this machine is a later boot.
tests/fixtures/format-1/make.py wrote them.
"""

import json

import pytest
from release.stored import listing, load_catalog, require_shown, restored, unpack
from support.mounts import ckptfs

CHECKPOINTS = [
    ("run/step-1", 1, "durable", True),
    ("run/step-2", 2, "deleted", False),
    ("run/step-3", 3, "durable", False),
    ("run/step-4", 4, "quarantined", False),
]


def checkpoints(*where):
    listed = [json.loads(ckptfs("ls", "--json", *where, "run", *more).stdout) for more in ([], ["--deleted"])]
    return sorted((c["path"], c["step"], c["state"], c["pinned"]) for each in listed for c in each)


@pytest.mark.parametrize("name", ["one-node", "cluster"])
def test_the_remote_alone_gives_back_all_that_was_published(name, tmp_path):
    expected, remote = unpack(name, tmp_path), tmp_path / "remote"
    ckptfs("restore", "--remote", remote, ".", out := tmp_path / "out")
    assert {path: (out / path).stat().st_atime_ns for path in expected["atimes"]} == expected["atimes"]
    assert listing(out) == expected["published"]
    assert (out / "other/noise").samefile(out / "other/hard link")
    assert checkpoints("--remote", remote) == CHECKPOINTS
    report = json.loads(ckptfs("verify", "--remote", remote, "--read-data", "--json").stdout)
    assert report["ok"] and report["checked"]["sha256"]


def test_a_new_store_takes_the_remote_over_and_brings_hidden_checkpoints_back(tmp_path):
    expected, remote = unpack("one-node", tmp_path), tmp_path / "remote"
    for path, files in expected["hidden"].items():
        ckptfs("undelete", "--store", tmp_path / "new", "--remote", remote, "--takeover", path)
        assert restored(remote, path, tmp_path / path) == files


@pytest.mark.parametrize("name", ["one-node", "cluster"])
def test_the_store_shows_every_file_whole_and_uploads_what_it_had_not(name, new_node, request, tmp_path):
    env = {"CKPTFS_CATALOG": load_catalog(request.getfixturevalue("postgres"))} if name == "cluster" else {}
    # The fixtures grow older each day, and gc rightly takes a deleted checkpoint once its grace time is over.
    node = new_node(env=env | {"CKPTFS_GRACE": "30y"})
    expected = unpack(name, node.store.parent)["shown"]
    node.remote = node.store.parent / "remote"
    node.mount()
    shown = listing(node.dir)
    require_shown(node, expected)
    assert checkpoints("--store", node.store) == CHECKPOINTS
    node.sync()
    assert node.states("next") == {"next/step-1": "durable"}
    node("verify", "--read-data")
    node.umount()
    assert restored(node.remote, ".", tmp_path / "out") == shown
