import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.mounts import CKPTFS, eventually, tree_of
from support.runs import weights
from support.volumes import Volume, flip

from ckptfs.remote import RemoteSpec, open_remote
from ckptfs_lifecycle.checkpoints import drill_history
from ckptfs_lifecycle.tools.drill.load_command import arguments
from ckptfs_lifecycle.transfer import restorer

NEWEST = "run/step-30.safetensors"


@pytest.fixture
def scratch(tmp_path):
    (path := tmp_path / "scratch").mkdir()
    yield path
    assert os.listdir(path) == []


@pytest.fixture
def drill(command, scratch):
    return lambda *given, code=0: command("drill", "--scratch", scratch, *given, code=code)


def last_drill(volume):
    with volume.store() as store:
        return drill_history.last_drill(store)


def test_a_sound_remote_passes_quietly_and_is_only_read(drill, volume, remote):
    before = tree_of(remote)
    done = drill("--remote", remote)
    assert (done.stdout, done.stderr) == ("", "")
    found = drill("--remote", remote, "--json", "--rto", "1h")
    assert (found["ok"], found["rto_met"], found["checkpoint"]["path"]) == (True, True, NEWEST)
    assert found["seconds"] == pytest.approx(sum(found["phases"].values()))
    said = drill("run/step-10.safetensors", "--remote", remote, "-v").stdout
    assert "Restored and verified run/step-10.safetensors" in said and "No RTO is set" in said
    assert tree_of(remote) == before


def test_on_s3_it_passes_until_a_pack_is_lost(drill, s3, tmp_path):
    volume = Volume(tmp_path / "store", s3.url)
    volume.save(NEWEST, weights(30))
    assert drill("--remote", s3.url, "--json")["ok"]
    open_remote(RemoteSpec(s3.url)).delete(volume.places(NEWEST)[-1].pack)
    assert NEWEST in drill("--remote", s3.url, "--json", code=1)["problems"][0]["message"]


def lose_newest_snapshot(volume, remote):
    newest = max(path.name for path in (remote / "snapshots").iterdir()).split(".")[0]
    for path in (remote / "snapshots").glob(f"{newest}*"):
        path.unlink()


HARM = {
    "a flipped bit": lambda volume, remote: volume.damage(remote, NEWEST),
    "a lost pack": lambda volume, remote: (remote / volume.places(NEWEST)[-1].pack).unlink(),
    "damaged metadata": lambda _, remote: [flip(path) for path in (remote / "meta").iterdir()],
    "a lost snapshot": lose_newest_snapshot,
    "an emptied remote": lambda _, remote: (shutil.rmtree(remote), remote.mkdir()),
}


@pytest.mark.parametrize("harm", HARM)
def test_a_damaged_remote_fails_though_the_store_has_a_good_copy(drill, volume, remote, harm):
    volume.hot_file(NEWEST)
    HARM[harm](volume, remote)
    assert f"The drill of {remote} failed" in drill("--store", volume.path, code=1).stderr
    assert not last_drill(volume).passed


def test_only_the_chosen_remote_is_read(drill, volume, remote, tmp_path):
    volume.sync(remote, replica := tmp_path / "replica")
    volume.damage(remote, NEWEST)
    assert NEWEST in drill("--store", volume.path, code=1).stderr
    drill("--remote", remote, code=1)
    drill("--store", volume.path, "--remote", replica)
    assert (last_drill(volume).passed, last_drill(volume).details["remote"]) == (True, str(replica))
    assert "one remote alone" in drill("--remote", remote, "--remote", replica, code=2).stderr


def test_damage_that_verify_has_noted_is_not_passed_over(drill, command, volume, remote):
    volume.damage(remote, NEWEST)
    command("verify", "--store", volume.path, "--read-data", "--repair", code=1)
    assert NEWEST in drill("--remote", remote, code=1).stderr


def test_a_remote_that_is_gone_or_has_no_checkpoint_fails(drill, volume, remote, tmp_path):
    Volume(tmp_path / "other", tmp_path / "notes").save("notes.txt", b"no checkpoint")
    assert "no good checkpoint" in drill("--remote", tmp_path / "notes", code=1).stderr
    shutil.rmtree(remote)
    drill("--store", volume.path, code=3)
    assert not remote.exists() and not last_drill(volume).passed


def test_a_copy_that_goes_bad_in_scratch_fails(drill, volume, remote, monkeypatch):
    def restore(store, path, copy, *rest, real=restorer.restore):
        found = real(store, path, copy, *rest)
        flip(copy)
        return found

    monkeypatch.setattr(restorer, "restore", restore)
    assert "does not match its hashes" in drill("--remote", remote, code=1).stderr


def test_the_time_is_held_against_the_configured_rto(drill, volume):
    (volume.path / "config.toml").write_text('rto = "1ms"\n')
    found = drill("--store", volume.path, "--json", code=1)
    assert (found["ok"], found["rto_met"]) == (False, False) and "RTO" in found["problems"][0]["message"]
    assert last_drill(volume)[1:3] == (True, found["seconds"])


def test_the_load_command_gets_the_copy_and_decides(drill, volume, remote, tmp_path):
    drill("--remote", remote, "--", "cp", "{}", tmp_path / "seen")
    assert (tmp_path / "seen").read_bytes() == weights(30)
    done = drill("run", "--remote", remote, "--", "sh", "-c", 'echo "no $(basename "$0")"; exit 4', code=1)
    assert "no step-30.safetensors" in done.stderr and "exited with 4" in done.stderr
    assert "cannot be run" in drill("--remote", remote, "--", tmp_path / "absent", code=1).stderr
    slow = drill("--remote", remote, "--timeout", "0.1", "--", "sh", "-c", "sleep 60", code=1)
    assert "stopped after" in slow.stderr


def test_a_name_never_becomes_part_of_a_script():
    name = "/s/$(touch x); {}"
    assert arguments(["sh", "-c", "cat {}"], Path(name)) == ["sh", "-c", "cat {}", name]
    assert arguments(["load", "--from={}", "{}", "-v"], Path(name)) == ["load", f"--from={name}", name, "-v"]


def test_unfit_scratch_space_is_refused(command, drill, volume, remote, monkeypatch, tmp_path):
    for place, words in ((remote / "packs", "inside the remote"), (tmp_path / "absent", "not a directory")):
        assert words in command("drill", "--remote", remote, "--scratch", place, code=2).stderr
    monkeypatch.setattr(
        shutil, "disk_usage", lambda path, real=shutil.disk_usage: real(path)._replace(free=9)
    )
    assert "has 9 B free" in drill("--store", volume.path, code=2).stderr
    assert last_drill(volume) is None


def test_a_stopped_drill_cleans_up_and_a_killed_one_is_cleaned_up(drill, volume, remote, scratch, tmp_path):
    (abandoned := scratch / "ckptfs-drill-killed/restored/step-1").mkdir(parents=True)
    script = f"import os, time; open({str(tmp_path / 'pid')!r}, 'w').write(str(os.getpid())); time.sleep(60)"
    line = [CKPTFS, "drill", "--remote", remote, "--scratch", scratch, "--", sys.executable, "-c", script]
    with subprocess.Popen(line) as first:
        try:
            pid = eventually(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
            drill("--remote", remote)
            assert not abandoned.exists() and len(list(scratch.glob("*/restored/step-30.safetensors"))) == 1
        finally:
            first.terminate()
    assert first.returncode == 128 + signal.SIGTERM and not Path(f"/proc/{pid}").exists()
