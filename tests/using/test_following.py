"""`wait` and `follow`, from the remote alone."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.mounts import eventually
from support.runs import files_of, weights

from ckptfs.store.remotes import open_repository
from ckptfs_api import TimedOut, UsageError, open_volume


def test_wait_outlasts_a_volume_and_a_run_that_do_not_exist(encrypted, run):
    lab = encrypted
    with pytest.raises(TimedOut, match="does not exist"):
        run("wait", "run", "--timeout", "0", *lab.flags)
    lab.remote.mkdir()
    with pytest.raises(TimedOut, match="no ckptfs volume"):
        run("wait", "run", "--timeout", "0.05s", *lab.flags)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(lab.open(missing_ok=True).wait, "run", after=9, timeout=60)
        lab.put("other", {"step-50/model.safetensors": weights(1)})
        lab.save(9)
        assert not waiting.done()
        lab.save(10)
        assert waiting.result().path == "run/step-10"
    assert run("wait", "run", *lab.flags).stdout == "run/step-9\n"
    found = json.loads(run("wait", "run", "--after", "9", "--json", *lab.flags).stdout)
    assert (found["step"], found["state"]) == (10, "durable")
    with pytest.raises(UsageError, match="encrypted"):
        open_volume(remote=lab.remote, missing_ok=True).wait("run", timeout=60)


def test_a_slow_follower_gets_each_checkpoint_once_though_it_was_rotated(lab, run, tmp_path):
    lab.save(1)
    lab.delete("run/step-1")
    saved = {2: lab.save(2)}
    volume = lab.open()
    following = volume.follow("run", timeout=0.1)
    found = [next(following)]
    for step in (3, 4, 10):
        saved[step] = lab.save(step)
    lab.put("run/step-11", {"model.safetensors": weights(11)[:999]})
    lab.put("run/step-3", {"eval_results.json": b"{}"})
    lab.delete("run/step-2")
    lab.delete("run/step-4/model.safetensors")
    lab.delete("run/step-4")
    found += following
    assert [(c.step, c.state) for c in found] == [
        (2, "durable"),
        (3, "durable"),
        (4, "deleted"),
        (10, "durable"),
    ]
    for checkpoint in found:
        copy = files_of(volume.restore(checkpoint, tmp_path / str(checkpoint.step), exclude="eval*"))
        assert copy == saved[checkpoint.step]
    assert [c.step for c in volume.follow("run", after=0, timeout=0)] == [1, 2, 3, 4, 10]
    late = run("wait", "run", "--after", "3", *lab.flags)
    assert late.stdout == "run/step-4\n" and "restore --deleted" in late.stderr
    with pytest.raises(TimedOut, match="step-11 is not finished"):
        volume.wait("run", after=10, timeout=0)


def test_each_save_under_a_fixed_name_keeps_its_own_bytes(lab):
    lab.put("run", {"last.safetensors": weights(1)})
    volume = lab.open()
    following = volume.follow("run", timeout=0.1)
    found = [next(following)]
    for seed in (2, 3):
        lab.put("run", {"last.safetensors": weights(seed)})
    for seed, checkpoint in zip((1, 2, 3), [*found, *following], strict=True):
        with volume.open(checkpoint) as file:
            assert file.read() == weights(seed)


def test_a_step_that_is_saved_again_comes_again_and_loose_optimizers_never(lab):
    lab.put("run", {"model-5.safetensors": weights(1), "optimizer-5.safetensors": weights(2)})
    following = lab.open().follow("run", timeout=0.1)
    assert next(following).path == "run/model-5.safetensors"
    lab.put("run", {"model-5.safetensors": weights(3), "optimizer-5.safetensors": weights(4)})
    assert [c.path for c in following] == ["run/model-5.safetensors"]


def test_a_store_that_has_fallen_behind_is_left_alone(lab, new_lab, tmp_path):
    lab.save(1)
    following = open_volume(store=tmp_path / "store").follow("run", timeout=0.1)
    assert next(following).step == 1
    new_lab(tmp_path / "other", lab.remote).save(2)
    assert [c.step for c in following] == [2]
    with lab.writer.store() as store:
        assert store.catalog.tree.resolve(b"run/step-2") is None


def test_an_outage_is_waited_out(lab, tmp_path, caplog, monkeypatch):
    monkeypatch.setitem(open_repository.__kwdefaults__, "retry_timeout", 0)
    lab.save(1)
    following = lab.open().follow("run", timeout=60)
    next(following)
    lab.save(2)
    shutil.move(lab.remote, tmp_path / "away")
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(next, following)
        eventually(lambda: "Still waiting" in caplog.text)
        shutil.move(tmp_path / "away", lab.remote)
        assert waiting.result().step == 2
    following.close()
