"""The first writer upgrades what the release stored, and the release then refuses it and changes nothing."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from release.old_ckptfs import OldCkptfs
from release.stored import listing, load_catalog, restored, unpack
from support.dataplane import noise
from support.mounts import ckptfs

UPGRADING = "Upgrading the volume"
KILLED_AT_STEP = """
import itertools, os, signal, sys
from ckptfs_cli.main import main

steps, last, top = itertools.count(1), int(sys.argv.pop(1)), sys.argv.pop(1)

def hook(event, arguments):
    if event in ("os.rename", "os.link", "os.remove") and str(arguments[0]).startswith(top):
        if next(steps) == last:
            os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(hook)
main()
"""
"""The command, killed before it names or removes its Nth file. A put to a directory does one of each."""


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return OldCkptfs(tmp_path_factory.mktemp("release"))


def objects(top):
    return {str(path.relative_to(top)): path.read_bytes() for path in top.rglob("*") if path.is_file()}


def packs(remote):
    return {path: (path.stat().st_ino, path.read_bytes()) for path in remote.glob("packs/*")}


def format_of(remote):
    return json.loads((remote / "ckptfs.json").read_text())["format"]


def refuses(old, remote, *arguments, **options):
    before, done = objects(remote), old(*arguments, **options)
    assert done.returncode == 2 and "Upgrade ckptfs" in done.stderr, done.stderr
    assert objects(remote) == before


def test_old_and_new_data_share_a_volume_that_the_release_refuses(old, tmp_path):
    expected, remote = unpack("one-node", tmp_path), tmp_path / "remote"
    (new := tmp_path / "new").write_bytes(noise(5000, seed=9))
    assert old("ls", "--remote", remote).returncode == 0
    untouched, before = objects(remote), packs(remote)
    assert UPGRADING not in ckptfs("ls", "--remote", remote).stderr
    assert objects(remote) == untouched

    said = ckptfs("import", new, "new", "--remote", remote, "--takeover").stderr
    assert said.count(UPGRADING) == 1 and "from format 1 to 2" in said
    assert packs(remote).items() > before.items()
    found = restored(remote, ".", tmp_path / "out")
    assert found.pop("new") and found == expected["published"]
    assert (tmp_path / "out/new").read_bytes() == new.read_bytes()

    refuses(
        old, remote, "mount", tmp_path / "mnt", "--store", tmp_path / "s", "--remote", remote, "--takeover"
    )
    refuses(old, remote, "gc", "--store", tmp_path / "store", "--remote", remote, "--takeover")
    (remote / "ckptfs.json").unlink()  # The snapshots ask for an upgrade too.
    refuses(old, remote, "verify", "--repair", "--remote", remote, "--takeover")


@pytest.mark.slow
def test_the_release_refuses_an_upgraded_store_and_replica_whatever_it_is_asked(old, tmp_path):
    unpack("one-node", tmp_path)
    store, remote, replica = tmp_path / "store", tmp_path / "remote", tmp_path / "replica"
    where = ["--store", store, "--remote", remote, "--remote", replica]
    assert old("sync", *where).returncode == 0 and format_of(replica) == 1
    before = packs(replica)
    assert UPGRADING in ckptfs("sync", *where).stderr
    assert UPGRADING not in ckptfs("sync", *where).stderr
    assert format_of(replica) == 2 and packs(replica) == before
    hot, catalog = objects(store / "hot"), (store / "catalog.db").read_bytes()
    refuses(old, remote, "sync", *where)
    assert (objects(store / "hot"), (store / "catalog.db").read_bytes()) == (hot, catalog)
    commands = ["ls", "status", "gc", "heal", "verify --read-data --repair", "prune --keep-last 1"]
    commands += ["pin run/step-3", "undelete run/step-2", f"restore . {tmp_path}/out", f"import {__file__} x"]
    for place, command in itertools.product((remote, replica), commands):
        refuses(old, place, *command.split(), "--remote", place, "--takeover")


@pytest.mark.slow
def test_a_new_node_upgrades_the_volume_of_a_dead_cluster(old, new_node, postgres, tmp_path):
    expected, env = unpack("cluster", tmp_path), {"CKPTFS_CATALOG": load_catalog(postgres)}
    node = new_node(env=env)
    assert UPGRADING in node.mount().stderr
    assert listing(node / "run") == {
        name.removeprefix("run/"): each for name, each in expected["shown"].items() if name.startswith("run/")
    }
    node.clear()
    refuses(old, node.remote, "ls", "--remote", node.remote)
    refuses(old, node.remote, "sync", "--store", tmp_path / "store", "--remote", node.remote, env=env)


def kill_and_go_on(top, step, env):
    """Kill an upgrade at this step, then finish it. Return the formats at the kill, or None if none came."""
    store, remote, replica = top / "store", top / "remote", top / "replica"
    where, before = (
        ["--store", store, "--remote", remote, "--remote", replica],
        packs(remote) | packs(replica),
    )
    command = [sys.executable, "-c", KILLED_AT_STEP, str(step), top, "sync", *where]
    done = subprocess.run(command, env=env, capture_output=True, timeout=120)
    if done.returncode == 0:
        return None
    assert done.returncode == -signal.SIGKILL, done.stderr
    formats = format_of(remote), format_of(replica)
    for place, format in zip((remote, replica), formats, strict=True):
        assert format == 2 or all(path.read_bytes()[8] == 1 for path in place.glob("[ms]*/*"))
    assert (UPGRADING in ckptfs("sync", *where, env=env).stderr) == (formats[0] == 1)
    assert (format_of(remote), format_of(replica)) == (2, 2)
    assert (packs(remote) | packs(replica)).items() >= before.items()
    return formats


def with_replica(top):
    """Make a replica as the release would have: the same objects, and a role in place of the leases."""
    remote, replica = top / "remote", top / "replica"
    shutil.copytree(remote, replica, ignore=lambda folder, names: names * (Path(folder).name == "epochs"))
    volume = json.loads((remote / "ckptfs.json").read_text())["volume"]
    role = {"format": 1, "volume": volume, "replica_of": str(remote)}
    (replica / "epochs/00000001").write_text(json.dumps(role))


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", ["one-node", "cluster"])
def test_a_kill_at_every_step_of_the_upgrade_loses_nothing(name, request, tmp_path):
    seen = set()
    for step in itertools.count(1):
        env = dict(os.environ)
        if name == "cluster":
            env |= {"CKPTFS_CATALOG": load_catalog(request.getfixturevalue("postgres"))}
            env |= {"CKPTFS_LEASE_TIME": "1s"}
        shown = unpack(name, top := tmp_path / str(step))["shown"]
        with_replica(top)
        if (formats := kill_and_go_on(top, step, env)) is None:
            break
        seen.add(formats)
        found = restored(top / "replica", ".", top / "out")
        assert found | {"never closed": None} == shown | {"never closed": None}
        shutil.rmtree(top)
    assert seen == {(1, 1), (2, 1), (2, 2)}


@pytest.mark.slow
@pytest.mark.parametrize("store", ["store", "new"])
def test_prune_and_gc_free_what_the_release_stored_and_keep_the_rest(store, tmp_path):
    expected, remote = unpack("one-node", tmp_path), tmp_path / "remote"
    where, before = ["--store", tmp_path / store, "--remote", remote], packs(remote)
    ckptfs("sync", *where, "--takeover")
    ckptfs("restore", "run/step-3", tmp_path / "step-5", *where)
    ckptfs("import", tmp_path / "step-5", "run/step-5", *where)  # Its chunks are all in the old packs.
    (tmp_path / "latest").write_text("step-5")
    ckptfs("import", tmp_path / "latest", "run/latest", *where)
    kept = restored(remote, ".", tmp_path / "before")

    ckptfs("prune", "run", "--keep-last", "1", *where)
    ckptfs("gc", "--grace", "0", "--max-unused", "0", *where)
    assert format_of(remote) == 2 and before.keys() - packs(remote).keys()
    found = restored(remote, ".", tmp_path / "after")
    gone = {path for path in kept if path.startswith("run/step-3")}
    assert found | {"run": None} == {p: each for p, each in kept.items() if p not in gone} | {"run": None}
    ckptfs("undelete", "run/step-4", *where)
    assert restored(remote, "run/step-4", tmp_path / "step-4") == expected["hidden"]["run/step-4"]
    assert json.loads(ckptfs("verify", "--read-data", "--json", "--remote", remote).stdout)["ok"]
