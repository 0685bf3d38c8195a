"""Rounding through the command: under a mount, in a cluster, without FUSE, encrypted, and killed."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
from support.adam import Training, require_rounded
from support.cluster import Cluster
from support.mounts import ckptfs, eventually, tree_of
from support.plain import PlainNode
from support.runs import files_of
from support.stress_models import write

from ckptfs_api import open_volume
from ckptfs_lifecycle.tools import holders

pytestmark = pytest.mark.slow
RULE = ("--round-optimizer-after", "0")


def save_steps(top, count=3):
    training = Training()
    return {step: write(top / f"run/step-{step}", training.files()) for step in range(1, count + 1)}


def restored(remote, top, *flags):
    ckptfs("restore", "run/step-1", top, "--remote", remote, *flags)
    files = files_of(top)
    shutil.rmtree(top)
    return files


def test_beside_a_mount_a_reader_keeps_the_exact_file_and_no_time_changes(node):
    saves = save_steps(node.dir)
    node.sync()
    times = {name: found[:2] for name, found in tree_of(node.dir).items()}
    assert (
        "Would delete 0 and round 1 of 3 checkpoints. gc would free"
        in node("prune", *RULE, "--dry-run").stdout
    )
    node("evict")
    with open(node / "run/step-1/optimizer.pt", "rb") as reader:
        node("prune", *RULE, "--round-bits", "5", "--round-masters")
        require_rounded(files_of(node / "run/step-1"), saves[1], 5, masters=True)
        node("gc", "--grace", "0")
        assert reader.read() == saves[1]["optimizer.pt"]
    assert {name: found[:2] for name, found in tree_of(node.dir).items()} == times
    (node / "run/step-1/optimizer.pt").open("ab").close()
    node.sync()
    (node / "run/step-1").rename(node / "run/step-0")
    for command in (["ls"], ["show", "run/step-0"], ["verify"]):
        assert node(*command).stdout.count("moments rounded to 5 bits, masters rounded to bf16") == 1
    assert [each.rounded_bits for each in open_volume(node.dir).checkpoints()] == [5, None, None]


@pytest.mark.slow
def test_healing_does_not_bring_back_the_exact_form_of_what_the_user_deleted(node, tmp_path):
    def run(script, code=0):
        flags = "--store", node.store, "--remote", node.remote
        return ckptfs("run", node.dir, *flags, "--", "sh", "-c", f"cd {node.dir}; {script}", code=code).stdout

    save_steps(tmp_path)
    run(f"mkdir run; for step in {tmp_path}/run/*; do cp -r $step run; done")
    node.sync()
    assert "rounded 1" in node("prune", *RULE, "-v").stdout
    run("rm -r run/*")
    node.sync()
    torn = "run/step-2/optimizer.pt"
    run(f"mkdir run/step-2; head -c 999 {tmp_path}/{torn} > {torn}; exit 1", 1)
    assert run("ls run") == ""
    assert "with moments rounded to 3 bits" in node("undelete", "run/step-1").stdout


def test_a_cluster_follows_the_volumes_rule(tmp_path, postgres):
    with Cluster(tmp_path, postgres.catalog(), maintenance_interval="0.5s") as cluster:
        first, second = cluster.mount(1) + cluster.mount(1)
        saves, where = save_steps(second.dir), ("--store", second.store)
        second.sync()
        with open(second / "run/step-1/optimizer.pt", "rb") as reader:
            ckptfs("config", "set", "round_optimizer_after", "0", "round_masters", "true", *where)
            eventually(lambda: "Rounded run/step-1" in first.log, 100)
            assert reader.read() == saves[1]["optimizer.pt"]
        for node in (first, second):
            require_rounded(files_of(node / "run/step-1"), saves[1], masters=True)
        ckptfs("config", "unset", "retention", *where)
        second("undelete", "run/step-1")
        assert files_of(first / "run/step-1") == saves[1]


def test_without_fuse_the_directory_gets_the_rounded_file_and_nothing_is_fetched_in_vain(tmp_path):
    node, training = PlainNode(tmp_path / "dir", tmp_path / "store", tmp_path / "remote"), Training()
    saves = {step: write(tmp_path / f"old/step-{step}", training.files()) for step in (1, 2)}
    ckptfs("import", tmp_path / "old", "run", "--remote", node.remote)
    command = [*node.command(*RULE, "--maintenance-interval", "0.5s"), "sh", "-c", "echo; cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        try:
            job.stdout.readline()
            saves |= {step: write(node / f"run/step-{step}", training.files()) for step in (3, 4)}
            eventually(lambda: "Rounded run/step-2" in node.log, 100)
            require_rounded(files_of(node / "run/step-2"), saves[2])
            node("heal")
            job.stdin.close()
            assert job.wait(100) == 0
        finally:
            job.kill()
            node.clear()
    assert sorted(os.listdir(node / "run")) == ["step-2", "step-3", "step-4"] and not node.set_aside()
    require_rounded(restored(node.remote, tmp_path / "back"), saves[1])


def test_an_encrypted_replica_gets_the_rounded_checkpoint_and_shrinks(tmp_path, primary, replica):
    holders.generate(tmp_path / "key")
    training, key = Training(pace=0.02), ("--key-file", tmp_path / "key")
    flags = "--remote", primary, "--remote", replica, *key
    for step in (1, 2, 3):
        saves = write(tmp_path / f"run/step-{step}", training.files())
        ckptfs("import", tmp_path / f"run/step-{step}", f"run/step-{step}", *flags)
    size = sum(map(len, files_of(replica).values()))
    ckptfs("prune", *RULE, "--round-masters", *flags)
    ckptfs("gc", "--grace", "0", "--max-unused", "0", *flags)
    ckptfs("verify", "--read-data", "100%", *flags)
    shutil.rmtree(primary)
    assert sum(map(len, files_of(replica).values())) < 0.85 * size
    exact = files_of(tmp_path / "run/step-1")
    require_rounded(restored(replica, tmp_path / "back", *key), exact, masters=True)
    ckptfs("restore", "run/step-3", tmp_path / "last", "--remote", replica, *key)
    assert files_of(tmp_path / "last") == saves


KILLER = """
import os, pkgutil, signal, sys
from ckptfs_cli.main import main
owner, _, name = sys.argv.pop(1).rpartition(".")
real = getattr(owner := pkgutil.resolve_name(owner), name)
setattr(owner, name, lambda *a, **k: (real(*a, **k), os.kill(os.getpid(), signal.SIGKILL)))
main()
"""
MOMENTS = [
    "ckptfs_lifecycle.retention.rounding.rounder:Rounder._source",
    "ckptfs.repository.repository:Repository.write_pack",
    "ckptfs_lifecycle.retention.rounding.rounder:Rounder.upload",
    "ckptfs.catalog.tree:Tree.remove",
    "ckptfs_lifecycle.retention.rounding.driver._swap_if_still_due",
]


@pytest.mark.parametrize("after", MOMENTS)
def test_a_kill_leaves_the_exact_checkpoint_or_the_rounded_one(tmp_path, after):
    saves, remote = save_steps(tmp_path), tmp_path / "remote"
    flags = "--store", tmp_path / "store", "--remote", remote
    ckptfs("import", tmp_path / "run", "run", *flags)
    killed = subprocess.run([sys.executable, "-c", KILLER, after, "prune", *RULE, *flags], timeout=120)
    assert killed.returncode == -signal.SIGKILL
    assert restored(remote, tmp_path / "back") == saves[1]
    ckptfs("sync", *flags)
    first = json.loads(ckptfs("ls", "--json", "--remote", remote).stdout)[0]
    assert (first["state"], first["rounded_bits"]) == ("durable", 3 if after == MOMENTS[-1] else None)
    for command in (["prune", *RULE], ["gc", "--grace", "0"], ["verify", "--read-data", "100%"]):
        ckptfs(*command, *flags)
    require_rounded(restored(remote, tmp_path / "back"), saves[1])
