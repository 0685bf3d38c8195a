"""The rule that rounds old optimizer state, on a volume without a mount."""

import io
import os
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import safetensors.torch
import torch
from support.adam import Training, dumps, loads, require_rounded, rounded
from support.runs import files_of
from support.saved import saved
from support.stress_models import write

from ckptfs.config.retention import make_policy
from ckptfs.errors import Unreachable, UsageError
from ckptfs.repository.codecs.rounded import ROUNDED
from ckptfs.repository.judgement import Evidence
from ckptfs_accel import Codec
from ckptfs_lifecycle.checkpoints import history, reports
from ckptfs_lifecycle.checkpoints.finished import save_of
from ckptfs_lifecycle.heal import healer
from ckptfs_lifecycle.heal.rollback.rollback import roll_back
from ckptfs_lifecycle.retention import pins
from ckptfs_lifecycle.retention.rounding import rounder
from ckptfs_lifecycle.tools.verify.report import verify
from ckptfs_lifecycle.transfer.following import finished_saves
from ckptfs_lifecycle.transfer.importer import import_tree
from ckptfs_lifecycle.transfer.restorer import restore
from ckptfs_lifecycle.transfer.selection import Selection

pytestmark = pytest.mark.slow(on="postgres")
DAY = 86400
RULE = {"round_optimizer_after": "1d"}


def save_steps(volume, count, training=None):
    training = training or Training()
    return {n: volume.save(f"run/step-{n}", training.files(), 9 * DAY - n) for n in range(1, count + 1)}


def round_steps(volume, **more):
    """Return the steps that the rule rounded."""
    done = volume.prune(**RULE | more)
    volume.writer.sync()
    assert not done.problems
    return [each.generation.info.step for each in done.decisions if each.action == "round"]


def listed(volume):
    return reports.list_checkpoints(volume.store)


def codecs(volume, path):
    chunks, version = volume.store.catalog.chunks, volume.store.catalog.tree.resolve(path.encode()).version
    hashes = [extent.hash for extent in chunks.extents(version)]
    return {chunks.locate(hashes)[hash].chunk.codec for hash in hashes}


def sound(volume):
    return not verify(volume.store, b"", 1, print).exit_code


@pytest.mark.parametrize("masters", [False, True])
def test_old_checkpoints_are_rounded_and_stay_the_same_saves(volume, masters):
    saves, store = save_steps(volume, 4), volume.store
    before, size, objects = listed(volume), volume.packed(), volume.objects()
    promised = volume.prune(**RULE, round_masters=masters, dry_run=True).freed_bytes
    assert (listed(volume), volume.objects()) == (before, objects)
    assert round_steps(volume, round_masters=masters) == [1, 2]
    marked = [replace(each, rounded_bits=3, rounded_masters=masters) for each in before[:2]]
    assert listed(volume) == marked + before[2:]
    news = finished_saves(store.catalog.generations.under(), b"")
    assert [save_of(g) for g in news] == [each.save for each in before] and len(history.saves(store)) == 4
    assert not healer.heal(store, print) and not round_steps(volume, round_masters=masters)
    volume.gc()
    assert size - volume.packed() == pytest.approx(promised, rel=0.1) and promised > size / 5
    for step in (1, 2):
        require_rounded(files := volume.restored(f"run/step-{step}"), saves[step], masters=masters)
        assert zipfile.ZipFile(io.BytesIO(files["optimizer.pt"])).testzip() is None
    assert volume.restored("run/step-3") == saves[3]
    said = verify(store, b"run/step-2", 1, print).as_json()
    assert said["ok"] and said["rounded"] == [{"path": "run/step-2", "bits": 3, "masters": masters}]


def test_undelete_brings_back_the_exact_one_until_gc_frees_it(volume):
    saves = save_steps(volume, 4)
    round_steps(volume)
    assert volume.gc(grace=3600).expired == []
    volume.undelete("run/step-1")
    assert volume.restored("run/step-1") == saves[1] and listed(volume)[0].rounded_bits is None
    assert round_steps(volume) == []
    volume.save("run/step-1", {"notes.json": b"{}"})
    assert round_steps(volume) == []
    assert sorted(volume.gc().expired) == ["run/step-1", "run/step-2"]
    with pytest.raises(UsageError, match="No deleted checkpoint"):
        volume.undelete("run/step-2")


@pytest.mark.parametrize("since", ["edited", "rounded again"])
def test_the_exact_one_is_what_comes_back_whatever_was_done_since(volume, tmp_path, since):
    saves = save_steps(volume, 3)
    round_steps(volume, round_bits=7)
    if since == "edited":
        for text in (b"{}", b"{ }"):
            volume.save("run/step-1", {"notes.json": text})
        volume.remove("run/step-1/notes.json")
    else:
        assert round_steps(volume, round_bits=2) == [1]
    restore(volume.store, b"run/step-1", tmp_path / "back", print, selection=Selection(deleted=True))
    volume.undelete("run/step-1")
    assert volume.restored("run/step-1") == files_of(tmp_path / "back") == saves[1]


def test_rounding_the_archive_does_not_hide_what_was_last_overwritten(volume):
    training, rules = Training(), {"keep_last": 9, "archive": True}
    volume.set(retention=(make_policy(rules),))
    for number in range(4):
        volume.save("run", {"last.pt": dumps(dict(enumerate(training.step())))}, 9 * DAY - number)
    last_but_one = listed(volume)[-2].save
    assert len(round_steps(volume, **rules)) == 2
    assert save_of(healer.undelete(volume.store, b"run/last.pt")) == last_but_one


def test_the_masters_in_a_directory_of_averaged_weights_stay_exact(volume):
    training = Training()
    saves = {n: volume.save(f"run/ema-checkpoint-{n}", training.files(), 9 * DAY - n) for n in (1, 2, 3)}
    assert round_steps(volume, round_masters=True) == [1]
    require_rounded(volume.restored("run/ema-checkpoint-1"), saves[1], masters=False)


def test_what_is_young_protected_or_linked_stays_exact(volume):
    training = Training()
    with volume.importing() as source:
        for step in range(1, 9):
            files = training.files() | ({"SHA256SUMS": b"..."} if step == 4 else {})
            write(source / f"run/step-{step}", files)
            for name in files if step < 6 else ():
                os.utime(source / f"run/step-{step}" / name, (step, step))
        os.link(source / "run/step-3/optimizer.pt", source / "spare.bak")
        (source / "run/best").symlink_to("step-2")
    pins.pin(volume.store, b"run/step-1")
    assert round_steps(volume) == [5]
    assert [each.step for each in listed(volume) if each.rounding] == [5] and len(listed(volume)) == 8
    volume.watched.calls.clear()
    assert not volume.prune(**RULE).changed and not volume.watched.calls


def test_checkpoints_with_nans_do_not_count_as_the_two_newest_good_ones(volume):
    save_steps(volume, 3, training := Training())
    training.masters["up"][0, 0] = torch.nan
    volume.save("run/step-4", training.files(), 2 * DAY)
    assert round_steps(volume) == [1]


@pytest.mark.slow
def test_a_stronger_rule_rounds_again_and_a_weaker_one_does_not(volume):
    saves = save_steps(volume, 3)
    assert round_steps(volume, round_bits=7) == [1] and round_steps(volume, round_bits=9) == []
    assert round_steps(volume, round_bits=9, round_masters=True) == [1]
    require_rounded(volume.restored("run/step-1"), saves[1], 7, masters=True)
    assert round_steps(volume, round_bits=2) == [1]
    assert listed(volume)[0].rounding == "moments rounded to 2 bits, masters rounded to bf16"


def test_the_mark_outlives_an_edit_and_a_rollback_warns_of_it(volume):
    save_steps(volume, 3)
    before = listed(volume)[0]
    round_steps(volume)
    volume.gc()
    volume.save("run/step-1", {"notes.json": b"{}"})
    after = listed(volume)[0]
    assert (after.rounded_bits, after.verdict, after.save) == (3, before.verdict, before.save)
    assert reports.latest(volume.store, b"run").step == 3
    assert "run/step-1 is not exact" in roll_back(volume.store, b"run", 1).notes[0]
    assert reports.latest(volume.store, b"run").rounded_bits == 3


def test_thinning_and_deleting_come_first(volume):
    save_steps(volume, 4)
    done = volume.prune(**RULE, keep_last=3, weights_only_after="2d")
    assert [each.action for each in done.decisions] == ["delete", "thin", "keep", "keep"]


def test_a_rounded_checkpoint_that_its_job_deletes_is_archived(volume):
    saves = save_steps(volume, 3)
    volume.set(retention=(make_policy({"keep_every": 1, "archive": True}),))
    round_steps(volume)
    volume.remove("run/step-1")
    volume.gc()
    assert (listed(volume)[0].state, listed(volume)[0].rounded_bits) == ("archived", 3)
    require_rounded(volume.restored("run/step-1"), saves[1])


def test_the_archive_is_rounded_but_for_its_pins_and_the_runs_two_newest(volume):
    saves, rules = save_steps(volume, 5), {"keep_every": 1, "archive": True}
    volume.set(retention=(make_policy(rules),))
    pins.pin(volume.store, b"run/step-1")
    for step in (1, 2, 3, 4):
        volume.remove(f"run/step-{step}")
    assert round_steps(volume, **rules, round_masters=True) == [2, 3] and not round_steps(volume, **rules)
    volume.undelete("run/step-3")
    assert volume.restored("run/step-3") == saves[3]
    volume.prune(**rules)
    volume.remove("run/step-3")
    volume.gc()
    states = [(each.state, each.rounded_bits) for each in listed(volume)]
    assert states == [("archived", bits) for bits in (None, 3, None, None)] + [("durable", None)]
    require_rounded(volume.restored("run/step-2"), saves[2], masters=True)
    assert volume.restored("run/step-3") == saves[3]


@pytest.mark.slow
def test_archived_saves_of_one_name_are_rounded_each_by_itself(volume):
    training, rules = Training(), {"keep_last": 9, "archive": True}
    volume.set(retention=(make_policy(rules),))
    for number in range(4):
        volume.save("run", {"last.pt": dumps(dict(enumerate(training.step())))}, 9 * DAY - number)
    assert len(round_steps(volume, **rules)) == 2
    volume.gc()
    assert [each.rounded_bits for each in listed(volume)] == [3, 3, None, None]


def test_what_version_0_1_0_saved_keeps_its_place(volume):
    save_steps(volume, 3)
    generations = volume.store.catalog.generations
    for g in generations.under():
        generations.save(replace(g, evidence=Evidence()))
    volume.writer.sync()
    before = listed(volume)
    assert round_steps(volume) == [1]
    assert listed(volume) == [replace(before[0], rounded_bits=3), *before[1:]]


def test_a_keyframe_is_freed_though_exact_checkpoints_were_deltas_against_it(volume):
    saves = save_steps(volume, 3, training := Training(pace=0.02))
    assert Codec.DELTA in codecs(volume, "run/step-3/optimizer.pt")
    chunks, inode = volume.store.catalog.chunks, volume.store.catalog.tree.resolve(b"run/step-1/optimizer.pt")
    exact = {extent.hash for extent in chunks.extents(inode.version) if extent.size > 50_000}
    round_steps(volume, round_masters=True)
    saves[4] = volume.save("run/step-4", training.files())
    assert volume.gc().rewritten_bytes
    assert not chunks.known_among(exact) and sound(volume)
    assert [volume.restored(f"run/step-{step}") for step in (2, 3, 4)] == [saves[2], saves[3], saves[4]]


def test_a_lightly_rounded_file_is_no_delta_against_its_exact_self(volume):
    save_steps(volume, 3)
    round_steps(volume, round_bits=20)
    assert Codec.DELTA not in codecs(volume, "run/step-1/optimizer.pt")


def test_a_copy_that_was_derived_from_its_master_lets_that_go(volume):
    training, saves = Training(), {}
    for step in (1, 2, 3):
        saves[step] = training.files()
        for name in ("optimizer.pt", "model.safetensors"):
            volume.save(f"run/step-{step}", {name: saves[step][name]}, 9 * DAY - step)
    assert ROUNDED in codecs(volume, "run/step-1/model.safetensors")
    size = volume.packed()
    assert round_steps(volume, round_masters=True) == [1]
    volume.gc()
    assert size - volume.packed() > 0.65 * size / 3
    require_rounded(volume.restored("run/step-1"), saves[1], masters=True)
    assert sound(volume)


@pytest.mark.parametrize("masters", [False, True])
def test_flat_masters_stay_paired_with_their_copies(volume, masters):
    training = Training()
    for step in (1, 2, 3):
        model, optimizer = training.step()
        flat = torch.cat([each.flatten() for each in reversed(optimizer["master_weights"].values())])
        buffers = {"param": flat, "exp_avg": flat.flip(0) / 9, "exp_avg_sq": flat**2}
        files = {"model.safetensors": safetensors.torch.save(model), "distrib_optim.pt": dumps({0: buffers})}
        volume.save(f"run/step-{step}", files, 9 * DAY - step)
    size = volume.packed()
    assert round_steps(volume, round_masters=masters) == [1]
    assert volume.packed() - size < 2.3 * len(flat)  # Each rounded moment takes about a byte.
    got = loads(volume.restored("run/step-1")["distrib_optim.pt"])[0]["param"][200:]
    assert torch.equal(got, got.bfloat16().float()) == masters


def test_the_loose_files_of_a_save_are_rounded_together_or_not_at_all(volume):
    training = Training()
    for step in (10, 20, 30, 40):
        model, optimizer = training.step()
        files = {f"model_step{step}.pt": dumps(model), f"optimizer_step{step}.pt": dumps(optimizer)}
        volume.save("run", files, 9 * DAY - step)
    pins.pin(volume.store, b"run/model_step10.pt")
    assert round_steps(volume, round_masters=True) == [20]
    assert [each.path for each in listed(volume) if each.rounded_masters] == ["run/optimizer_step20.pt"]


@pytest.mark.parametrize("change", ["pinned", "newer one deleted", "saved again", "collected"])
def test_what_happens_during_the_upload_is_respected(volume, monkeypatch, change):
    saves, upload = save_steps(volume, 3), rounder.Rounder.upload

    def interrupted(*arguments):
        upload(*arguments)
        if change == "pinned":
            pins.pin(volume.store, b"run/step-1")
        elif change == "newer one deleted":
            volume.remove("run/step-3")
        elif change == "saved again":
            volume.remove("run/step-1/optimizer.pt")
            del saves[1]["optimizer.pt"]
        else:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(volume.gc).result()

    monkeypatch.setattr(rounder.Rounder, "upload", interrupted)
    assert round_steps(volume) == [1] * (change == "collected")
    volume.gc()
    assert (volume.restored("run/step-1") == saves[1]) == (change != "collected") and sound(volume)


def test_an_outage_leaves_the_exact_one_and_damage_stops_only_its_own(volume):
    saves = save_steps(volume, 4)

    def refuse(verb, key):
        if verb.startswith("put") and key.startswith("packs/"):
            raise Unreachable("The remote is down.")

    volume.watched.before = refuse
    done = volume.prune(**RULE)
    assert not done.changed and [each.exit_code for each in done.problems] == [3]
    volume.watched.before = lambda verb, key: None
    assert volume.restored("run/step-1") == saves[1]
    chunks, inode = volume.store.catalog.chunks, volume.store.catalog.tree.resolve(b"run/step-1/optimizer.pt")
    hashes = [extent.hash for extent in chunks.extents(inode.version)]
    pack, chunk = max(chunks.locate(hashes).values(), key=lambda place: place.chunk.length)
    with (volume.remote / pack).open("r+b") as file:
        os.pwrite(file.fileno(), bytes(99), chunk.start + 999)
    done = volume.prune(**RULE)
    assert "run/step-1 was not rounded" in str(done.problems[0])
    assert [each.step for each in listed(volume) if each.rounding] == [2]


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        ({"round_bits": 3}, "do nothing alone"),
        ({"keep_last": 3, "round_masters": True}, "do nothing alone"),
        (RULE | {"round_bits": 0}, "Give 1 to 22"),
        (RULE | {"round_bits": 23}, "Give 1 to 22"),
        ({"round_optimizer_after": 7}, "no unit"),
    ],
)
def test_a_rule_that_could_be_misread_is_refused(rules, words):
    with pytest.raises(UsageError, match=words):
        make_policy(rules)


def tensors(value, path=""):
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, dict | list | tuple):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from tensors(child, f"{path}/{key}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "run"),
    [
        ("torch_save", ""),
        ("hf_trainer", "lora"),
        ("lightning_fit", "copy"),
        ("deepspeed_zero", ""),
        ("dcp", ""),
    ],
)
def test_what_frameworks_save_in_fp32_loses_only_bits_of_its_moments(volume, tmp_path, program, run):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    def load(top):
        if program == "dcp":
            dcp_to_torch_save(top, top := tmp_path / "whole.pt")
        files = [top] if top.is_file() else sorted(top.rglob("*.pt"))
        return dict(tensors([torch.load(file, weights_only=False) for file in files]))

    output = shutil.copytree(saved(program) / run, tmp_path / "output", symlinks=True)
    for first in output.glob("*1-step=4.ckpt"):  # Lightning's oldest is its best, and so is protected.
        shutil.copy2(first, output / "epoch=0-step=2.ckpt")
    import_tree(volume.writer, output, b"run")
    done = volume.prune(round_optimizer_after=0.001, round_masters=True)
    changed = [each.generation for each in done.decisions if each.action == "round"]
    assert changed and not any(each.rounded_masters for each in listed(volume))
    restore(volume.store, changed[0].path, tmp_path / "back", print)
    exact = load(output / os.fsdecode(changed[0].path).removeprefix("run/"))
    wanted = {name: rounded(each) if "exp_avg" in name else each for name, each in exact.items()}
    torch.testing.assert_close(load(tmp_path / "back"), wanted, rtol=0, atol=0)
