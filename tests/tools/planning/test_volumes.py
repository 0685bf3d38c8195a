"""`volumes`, the main metric, and the history that travels with a volume."""

from datetime import UTC, datetime

import pytest
from support.runs import weights
from support.volumes import Volume

from ckptfs.config.retention import make_policy
from ckptfs.remote import ObjectInfo
from ckptfs_api import list_volumes, open_volume
from ckptfs_lifecycle.checkpoints import past_saves
from ckptfs_lifecycle.checkpoints.metrics import main_metric
from ckptfs_lifecycle.retention import pruner
from ckptfs_lifecycle.retention.gc.collector import collect
from ckptfs_lifecycle.tools.volumes import markers_in


def save(volume, writing, step, loss, run="run"):
    volume.save(f"{run}/step={step}-val_loss={loss}.safetensors", weights(step, count=500), writing)


@pytest.mark.parametrize("kind", ["directory", "s3"])
def test_every_volume_under_a_prefix_is_listed(kind, request, command, tmp_path):
    top = request.getfixturevalue("s3").url if kind == "s3" else str(tmp_path / "team")
    command("key", "generate", key := tmp_path / "key")
    secret = Volume(tmp_path / "secret", f"{top}/secret", key_file=str(key))
    save(secret, None, 7, 0.5)
    first = Volume(tmp_path / "first", f"{top}/a/first", f"{top}/a/first-copy")
    with first.writing() as writing:
        save(first, writing, 10, 2.5)
        save(first, writing, 20, 1.5)
        save(first, writing, 5, 9.5, run="run/small")
        writing.replicate(print)
        live, replica, locked = command("volumes", top, "--json")["volumes"]
    assert (live["url"], live["state"], replica["replica_of"]) == (first.remotes[0], "writing", live["url"])
    assert [(r["run"], r["step"], r["metric"], r["value"], r["checkpoints"]) for r in live["runs"]] == [
        ("run", 20, "val_loss", 1.5, 2),
        ("run/small", 5, "val_loss", 9.5, 1),
    ]
    assert live["runs"][0]["total_size"] == 2 * live["runs"][0]["size"] and live["writer"]
    assert (locked["state"], locked["runs"]) == ("locked", [])

    found = list_volumes(top, key_file=key)
    assert [(each.state, each.runs[0].step) for each in found] == [("idle", 20), ("replica", 20), ("idle", 7)]
    assert found[0].runs[0].saved_at == datetime.fromisoformat(live["runs"][0]["saved_at"])
    assert datetime.fromisoformat(live["seen_at"]) <= found[0].seen_at <= datetime.now(UTC)
    command("key", "generate", wrong := tmp_path / "wrong")
    said = command("volumes", top, "--key-file", wrong, code=1)
    assert "val_loss 1.5" in said.stdout and f"{top}/secret" in said.stderr
    assert [each.url for each in list_volumes(top, depth=1)] == [f"{top}/secret"]
    assert [each.url for each in list_volumes(f"{top}/secret")] == [f"{top}/secret"]


def test_no_volumes_and_no_such_place(command, tmp_path):
    assert "No volume was found" in command("volumes", tmp_path).stderr
    assert "not a directory" in command("volumes", tmp_path / "nothing", code=3).stderr
    assert "Give the place" in command("volumes", code=2).stderr


def test_the_search_does_not_list_all_of_a_volume_or_of_a_data_set():
    folders = ("a/packs", "a-b/packs", "a0/packs", "data/x/y/z")
    keys = [f"{folder}/{n:05}" for folder in folders for n in range(5000)]
    keys += [f"{folder}/ckptfs.json" for folder in ("a", "a-b", "a0", "data/x/y/z", "data/z")]
    listed = []

    class Bucket:
        def list(self, prefix="", start_after=""):
            for key in sorted(key for key in keys if key > start_after):
                listed.append(key)
                yield ObjectInfo(key, 0, 0)

    assert sorted(markers_in(Bucket(), 3)) == ["a", "a-b", "a0", "data/z"]
    assert len(listed) < len(keys) / 8


def test_the_main_metric_is_the_policys_or_else_a_loss():
    logged = dict.fromkeys(["epoch", "grad_norm", "learning_rate", "eval_runtime", "eval_bleu"], 1.0)
    best = make_policy({"keep_best": 1, "metric": "eval_bleu", "mode": "max"})
    assert main_metric([logged], "run", ()) == "eval_bleu"
    assert main_metric([logged | {"loss": 1}, logged], "run", ()) == "loss"
    assert main_metric([logged | {"loss": 1}, {"eval_loss": 1}], "run", ()) == "eval_loss"
    assert main_metric([logged | {"eval_loss": 1}], "run", [best]) == "eval_bleu"
    assert main_metric([{"epoch": 1}], "run", ()) is None


def test_a_report_has_the_saves_of_earlier_nodes_that_are_long_gone(command, remote, tmp_path, monkeypatch):
    monkeypatch.setattr(past_saves, "_PAGE", 2)
    monkeypatch.setattr(past_saves, "_PAGES", 4)
    for node in range(3):
        volume = Volume(tmp_path / f"store{node}", remote, grace=0)
        with volume.writing() as writing:
            for step in range(3 * node + 1, 3 * node + 4):
                save(volume, writing, step, 10.0 - step)
            pruner.prune(writing.store, b"", [make_policy({"keep_last": 1})])
            collect(writing.store, writing.publisher())
    assert [c.step for c in open_volume(remote=remote).checkpoints()] == [9]
    assert "val_loss 1" in command("ls", "--remote", remote).stdout
    for source in (("--remote", remote), ("--store", volume.path)):
        (run,) = command("report", *source, "--output", page := tmp_path / "page.html", "--json")["runs"]
        assert [(each["step"], each["value"]) for each in run["values"]] == [
            (n, 10 - n) for n in range(3, 10)
        ]
        assert "step=4-val_loss=6.0.safetensors: val_loss 6" in page.read_text()
