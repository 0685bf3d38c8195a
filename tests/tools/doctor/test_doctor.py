"""`doctor`, on sound and on broken set-ups."""

import json
import os
import re
import subprocess

import pytest
from support.mounts import CKPTFS, ckptfs, tree_of
from support.old_kernel import old_kernel
from support.privileges import UNPRIVILEGED
from support.proxy import FLIP_DOWNLOAD

from ckptfs.linux import mounttable
from ckptfs.remote import RemoteSpec
from ckptfs.store.store import Store
from ckptfs_lifecycle.tools.doctor import checks, machine, remotes


@pytest.fixture(autouse=True)
def small_trials(monkeypatch):
    monkeypatch.setattr(machine, "_MAX_BLOCKS", 1)
    monkeypatch.setattr(remotes, "_LARGE", 1 << 20)
    monkeypatch.setattr(remotes, "_RETRY_TIMEOUT", 0)


def by_check(findings):
    found = {finding.check: finding for finding in findings}
    assert all(f.remedy for f in found.values() if f.state in ("warn", "fail")), found
    return found


def examine(store, **flags):
    return by_check(checks.examine(store, flags))


def try_remote(url, volume=None, *, is_primary=True, write=True):
    spec, keys = RemoteSpec(str(url)), remotes.Keys(None)
    return by_check(remotes.check_remote(spec, volume, keys, is_primary=is_primary, write=write))


def test_a_sound_machine_passes_and_keeps_no_trace(new_node, s3, tmp_path):
    (empty := tmp_path / "empty").mkdir()
    urls = [s3.url, tmp_path / "absent/deep", empty]
    arguments = ["--store", tmp_path / "store", *(word for url in urls for word in ("--remote", url))]
    report = json.loads(ckptfs("doctor", "--json", *arguments, env={"TMPDIR": str(tmp_path)}).stdout)
    assert report["ok"]
    states = {(each["subject"], each["check"]): each for each in report["checks"]}
    assert states[None, "fuse"]["state"] == "ok" and states[None, "disk speed"]["figures"]["write"] > 0
    for url in map(str, urls):
        assert states[url, "conditional writes"]["state"] == "ok"
        assert min(states[url, "remote speed"]["figures"].values()) > 0
    assert list(tree_of(tmp_path)) == ["empty"] and s3.objects() == {}
    assert not [mount for mount in mounttable.mounts() if mount.directory.is_relative_to(tmp_path)]


def test_beside_a_mount_it_agrees_with_it_and_changes_nothing(node):
    node.sync()
    before, found = set(tree_of(node.remote)), examine(node.store)
    assert (found["passthrough"].state == "ok") == node.json("status")["passthrough"]
    assert str(node.dir) in found["catalog"].found and "being written by" in found["remote"].found
    assert set(tree_of(node.remote)) == before
    assert checks.choose_store(str(node / "run7"), None, {}) == node.store
    assert checks.choose_store(None, None, {"remote": [str(node.remote)]}) == node.store

    (empty := node.store.parent / "empty").mkdir()
    for url, word in ((node.remote, "another volume"), (empty, "empty"), (empty / "gone", "does not exist")):
        finding = try_remote(url, "other")["remote"]
        assert finding.state == "fail" and word in finding.found
    assert try_remote(empty, "other", is_primary=False)["remote"].state == "ok"


def test_a_versioned_bucket_keeps_no_old_versions(s3):
    s3.client.put_bucket_versioning(Bucket=s3.name, VersioningConfiguration={"Status": "Enabled"})
    assert try_remote(s3.url)["remote writes"].state == "ok"
    left = s3.client.list_object_versions(Bucket=s3.name)
    assert not left.get("Versions") and not left.get("DeleteMarkers")


def test_what_is_wrong_with_a_remote_is_named(s3, proxy, monkeypatch):
    def faulty(check, *fault, **where):
        proxy.heal()
        proxy.inject(*fault, **where)
        finding = try_remote(s3.url)[check]
        assert s3.objects() == {}
        return finding.state, finding.found

    assert faulty("remote writes", 403, 99, method="PUT")[0] == "fail"
    assert "changed" in faulty("remote writes", FLIP_DOWNLOAD, 99, when=lambda r: r.key.endswith("01"))[1]
    assert faulty("conditional writes", 501, 99, when=lambda r: "if-none-match" in r.headers)[0] == "warn"
    assert "credentials" in faulty("remote", (403, "SignatureDoesNotMatch"), 99)[1]
    proxy.heal()
    proxy.bandwidth = remotes.SLOW_REMOTE * 0.8
    assert try_remote(s3.url)["remote speed"].state == "warn"
    proxy.requests.clear()
    assert try_remote(s3.url, write=False)["remote writes"].state == "skip"
    assert {request.method for request in proxy.requests} == {"GET"}
    with proxy.outage():
        assert try_remote(s3.url)["remote"].state == "fail"


@pytest.mark.parametrize("start", [0, 4096 * 5])
def test_a_damaged_catalog_fails(tmp_path, start):
    with Store(tmp_path / "store", create=True):
        pass
    assert examine(tmp_path / "store")["catalog"].state == "ok"
    with (tmp_path / "store/catalog.db").open("r+b") as file:
        file.seek(start)
        file.write(b"\xff" * 4096 * 20)
    assert examine(tmp_path / "store")["catalog"].state == "fail"


def test_no_mount_is_tried_for_a_job_without_fuse(tmp_path):
    found = examine(tmp_path / "store", fuse=False)
    assert found["fuse"].state == "skip" and not {"passthrough", "exit codes"} & found.keys()


def test_no_fusermount_an_unfit_store_no_remote_and_no_gpu(new_node, tmp_path):
    (tmp_path / "notes.txt").touch()
    flags = ("--store", tmp_path, "--accel", "cuda", "--gpu-device", "99")
    command = [*UNPRIVILEGED, "env", "PATH=/nonexistent", CKPTFS, "doctor", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    lines = done.stdout.splitlines()
    states = {line[6:24].strip(): line[:4] for line in lines if line[:4].strip()}
    del states["exit codes"]
    assert states == {"fuse": "fail", "disk": "fail", "catalog": "skip", "remote": "warn", "gpu": "fail"}
    assert lines[0].endswith("Install the fuse3 package.") and "--no-fuse" in lines[1]


def test_an_old_kernel_is_told_to_use_run(tmp_path):
    (tmp_path / "notes.txt").touch()  # An unfit store spares the trial of the disk.
    said = ckptfs("doctor", "--json", "--store", tmp_path, env=old_kernel(tmp_path / "kernel"), code=1).stdout
    (found,) = (each for each in json.loads(said)["checks"] if each["check"] == "exit codes")
    assert found["state"] == "warn" and "ckptfs run" in found["remedy"]
    if tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (6, 15):
        assert machine.check_exit_codes().state == "ok"


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to make a small disk")
def test_a_full_disk_fails(tmp_path):
    script = 'mount -t tmpfs -o size=4m small "$1" && exec "$0" doctor --store "$1/store"'
    command = ["unshare", "--mount", "sh", "-c", script, CKPTFS, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and "counts as full" in done.stdout
