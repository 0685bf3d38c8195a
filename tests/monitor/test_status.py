"""Recovery points, objectives and the history, on a real mount."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from support.mounts import CKPTFS, ckptfs, eventually
from support.runs import weights

from ckptfs.catalog.locks import Lock
from ckptfs.catalog.state import SAVES_WAITING
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import drill_history, history, job_history
from ckptfs_lifecycle.monitor.status import status


def look(run, **settings):
    """The status, and the part of it about this run."""
    run.store.settings = replace(run.store.settings, **settings)
    eventually(lambda: not run.store.catalog.tree.at_work())
    found = status(run.store)
    return found, next((each for each in found["runs"] if each["run"] == run.name), None)


@contextmanager
def stalled(run):
    with run.store.lock(Lock.PUBLISH):
        yield


def test_only_work_that_is_not_durable_is_at_risk(run):
    run.save("step-1")
    run.sync()
    found, own = look(run, rpo=1e-6)
    assert found["ok"] and found["backlog_eta"] == 0 and found["objectives"]["rpo_met"]
    assert (own["step"], own["active"], own["at_risk"]) == (1, False, 0)
    assert own["age"] > 0 and own["seconds_to_durable"] > 0 and own["save_seconds"] is not None
    with stalled(run):
        run.save("step-2")
        shutil.rmtree(run / "step-1")  # The remote still has it.
        found, own = look(run)
        assert (own["step"], own["waiting"], own["rpo_met"]) == (1, 1, False)
        assert own["at_risk"] == own["age"] and not found["ok"]
        assert found["backlog_eta"] == found["backlog"] / found["upload_rate"] > 0
        assert look(run, rpo=3600)[0]["ok"]
        said = run.node("status", "--check", "--watch", "--rpo", "1ms", code=1).stdout
        assert f"RPO missed: {run.name} has" in said and f"{run.name}/step-1" in said
    run.sync()
    found, own = look(run, rpo=1e-6)
    assert found["ok"] and own["step"] == 2
    afar = json.loads(ckptfs("status", "--json", "--remote", run.node.remote, "--tier", "gold").stdout)
    assert afar["runs"][0]["step"] == 2 and afar["objectives"]["rpo_met"] is None


def test_a_live_job_keeps_its_last_run_at_risk_and_no_other(run):
    def job():
        run.save("earlier/step-1")
        run.save("step-1")
        run.sync()
        found, _ = look(run, rpo=1e-6)
        assert [problem["run"] for problem in found["problems"]] == [run.name] and len(found["runs"]) == 2
        return 7

    assert job_history.record_job(run.store, job) == 7
    assert look(run)[0]["ok"]
    first, *_, last = job_history.starts(run.store)
    assert (first.kind, last.kind, last.code) == ("mount", "job", 7)


def test_nans_are_no_recovery_point_and_a_torn_save_fails_the_check(run):
    run.save("step-1")
    run.save("step-2", nans=3)
    run.sync()
    found, own = look(run, settle_time=0)
    assert found["ok"] and own["step"] == 1
    run.save("step-3", torn=True)
    run.sync()
    assert f"{run.name}/step-3 is damaged" in run.node("status", "--check", code=1).stdout
    run.heal()
    assert look(run)[0]["ok"]


def test_damage_that_verify_finds_moves_the_recovery_point_back(mount, run):
    run.save("step-1")
    run.sync()
    before = set((mount.node.remote / "packs").rglob("*"))
    run.write("step-2/model.safetensors", weights("model"))
    run.write("step-2/optimizer.safetensors", weights("optimizer"))
    mount.cool(*(run / "step-2").iterdir())
    for pack in set((mount.node.remote / "packs").rglob("*")) - before:
        if pack.is_file():
            pack.write_bytes(bytes(pack.stat().st_size))
    run.node("verify", run.name, "--read-data", code=1)
    found, own = look(run)
    assert own["step"] == 1 and [p["path"] for p in found["problems"]] == [f"{run.name}/step-2"]


def test_the_last_drill_is_held_against_the_rto(run):
    assert look(run, rto=60)[0]["objectives"]["rto_met"] is None
    for passed, seconds, met in ((True, 61, False), (False, 1, False), (True, 59, True)):
        drill_history.record_drill(run.store, passed=passed, seconds=seconds)
        found, _ = look(run)
        assert found["ok"] is found["objectives"]["rto_met"] is met


def test_history_has_each_save_once_and_outlives_the_checkpoints(run):
    began = []
    for seed in (1, 2):
        began.append(time.time())
        run.write("last.safetensors", weights(seed))
        run.sync()
    os.rename(run / "last.safetensors", run / "best.safetensors")
    began.append(time.time())
    run.write("step-3/model.safetensors", weights(3))
    run.sync()
    run.write("step-3/optimizer.safetensors", weights(4))
    run.sync()
    shutil.rmtree(run / "step-3")
    run.sync()
    run.node("gc", "--grace", "0")
    saves = history.saves(run.store, run.name.encode())
    assert [(os.path.basename(s.path), s.size // len(weights(1))) for s in saves] == [
        ("last.safetensors", 1),
        ("last.safetensors", 1),
        ("step-3", 2),
    ]
    assert run.store.catalog.generations.find(saves[0].generation) is None
    for save, start, end in zip(saves, began, [*began[1:], time.time()], strict=True):
        assert start <= save.started_at < save.durable_at <= end and save.whole_at < save.durable_at


def test_no_save_is_whole_before_it_starts(run):
    for step in range(10):
        run.write(f"step-{step}/model.safetensors", weights(step, count=10))
        run.sync()
    saves = [save for save in history.saves(run.store, run.name.encode()) if save.started_at]
    assert saves and all(save.started_at <= save.whole_at for save in saves)


def test_history_is_bounded(mount, run, monkeypatch):
    for step in range(4):
        run.save(f"step-{step}")
    run.sync()
    monkeypatch.setattr(history, "MAX_SAVES", 2)
    with stalled(run):
        mount.catalog.set(SAVES_WAITING, [1 << 60])  # One that has gone, so that there is something to write.
        history.observe(run.store)
        history.observe(run.store)
    monkeypatch.undo()
    timed = [save.step for save in history.saves(run.store, run.name.encode()) if save.durable_at]
    assert timed == [2, 3]


def test_a_remote_inside_the_store_meets_no_objective(tmp_path):
    (tmp_path / "step-1.safetensors").write_bytes(weights(1))
    ckptfs("import", tmp_path / "step-1.safetensors", "--store", tmp_path / "store")
    with Store(tmp_path / "store") as store:
        assert status(store)["ok"]
        store.settings = replace(store.settings, tier="bronze")
        found = status(store)
    assert [problem["kind"] for problem in found["problems"]] == ["rpo", "rto"]
    assert [(run["run"], run["step"], run["rpo_met"]) for run in found["runs"]] == [(".", 1, False)]


def test_watch_follows_the_mount_and_loads_nothing_heavy(run):
    command = [sys.executable, "-X", "importtime", CKPTFS, "status", run.dir, "--watch", "--json"]
    with (run.node.dir.parent / "imports").open("w+") as imports:
        with subprocess.Popen(
            [*command, "--interval", "0.1"], stdout=subprocess.PIPE, stderr=imports
        ) as watch:
            try:
                assert json.loads(watch.stdout.readline())["runs"] == []
                run.save("step-5")
                eventually(lambda: [r["step"] for r in json.loads(watch.stdout.readline())["runs"]] == [5])
            finally:
                watch.terminate()
        imports.seek(0)
        loaded = {line.rpartition("|")[2].strip() for line in imports}
    assert "click" in loaded and loaded.isdisjoint({"boto3", "botocore", "numpy", "prometheus_client"})


def test_a_mount_may_come_up_while_the_status_is_read(tmp_path, monkeypatch):
    with (
        Store(tmp_path / "store", {"remotes": [str(tmp_path / "remote")]}, create=True) as store,
        ExitStack() as held,
    ):
        saves = history.saves

        def mount_meanwhile(store):
            held.enter_context(store.lock(Lock.MOUNT))
            return saves(store)

        monkeypatch.setattr(history, "saves", mount_meanwhile)
        found = status(store)
        assert store.is_mounted and found["mount"] is None and found["ok"]
