"""Restoring a part, what was deleted, or one file as a stream."""

import io
import json
import os
import random

import numpy as np
import pytest
import safetensors.numpy
from support.live import MIB, noise
from support.runs import files_of, weights

from ckptfs_api import Damaged, UsageError
from ckptfs_lifecycle.retention.gc.collector import collect
from ckptfs_lifecycle.transfer import restorer
from ckptfs_lifecycle.transfer.selection import matches


@pytest.mark.parametrize(
    ("name", "pattern", "expected"),
    [
        ("a/b/model.pt", "*.pt", True),
        ("a/b/model.pt", "b", True),
        ("a/b/model.pt", "b/", True),
        ("a/b/model.pt", "a/b", True),
        ("a/b/model.pt", "./a/*.pt", True),
        ("a/b/model.pt", "b/*.pt", False),
        ("a/b/model.pt", "/b", False),
        ("a/b/model.pt", "model", False),
        ("a/b/model.pt", "", False),
    ],
)
def test_globs(name, pattern, expected):
    assert matches(name.encode(), pattern) == expected


def test_only_the_chosen_files_are_fetched(lab, run, tmp_path, fetched):
    saved = lab.save(1)
    lab.put("run", {"latest": "step-1", "logs/a.log": b"log", "optimizer-7.safetensors": weights(7)})

    def restored(path, *flags):
        out = tmp_path / f"out-{len(list(tmp_path.iterdir()))}"
        counts = json.loads(run("restore", path, out, "--json", *flags, *lab.flags).stdout)
        assert not [p for p in out.rglob("*") if p.is_dir() and not any(p.iterdir())]
        assert counts["files"] == sum(p.is_file() for p in out.rglob("*"))
        return files_of(out)

    fetched.clear()
    assert restored("run/latest", "--weights-only") == {
        name: saved[name] for name in ("config.json", "model.safetensors", "DONE")
    }
    assert 0 < sum(fetched) < len(saved["model.safetensors"]) * 1.2
    assert restored("run", "--include", "*.json", "--include", "logs").keys() == {
        "step-1/config.json",
        "logs/a.log",
    }
    assert restored("run", "--include", "*.safetensors", "--exclude", "opt*").keys() == {
        "step-1/model.safetensors"
    }
    assert not [name for name in restored(".", "--weights-only") if "optimizer" in name]
    with pytest.raises(UsageError, match="No file in run is selected"):
        restored("run", "--include", "*.typo")


def test_an_optimizer_that_may_hold_the_weights_is_kept(lab, tmp_path, caplog):
    saved = lab.put("run/step-1", {"optimizer.safetensors": weights(1), "config.json": b"{}"})
    assert files_of(lab.open().restore("run/step-1", tmp_path / "out", weights_only=True)) == saved
    assert "copied too" in caplog.text


def test_what_was_deleted_is_restored_without_the_lease_until_its_grace_is_over(encrypted, run, tmp_path):
    lab = encrypted
    saved = {step: lab.save(step) for step in (1, 2, 3)}
    before = lab.save(4, name="last")
    lab.save(5, name="last")
    volume = lab.open()
    listed = volume.checkpoints("run/step-1")[0]
    lab.delete("run/step-1/optimizer.safetensors")
    for step in (1, 2):
        lab.delete(f"run/step-{step}")
    with lab.writer.writing(grace="0") as writing:
        with pytest.raises(UsageError, match="Add --deleted"):
            run("restore", "run/step-1", tmp_path / "no", *lab.flags)
        run("restore", "--deleted", "run/step-1", tmp_path / "one", *lab.flags)
        assert files_of(tmp_path / "one") == files_of(volume.restore(listed, tmp_path / "again")) == saved[1]
        assert files_of(volume.restore("run/last", tmp_path / "last", deleted=True)) == before
        every = volume.restore(".", tmp_path / "all", deleted=True)
        assert sorted(os.listdir(every / "run")) == ["last", "step-1", "step-2"]
        piped = run("restore", "--deleted", "run/step-2/model.safetensors", "-", *lab.flags)
        assert piped.stdout_bytes == saved[2]["model.safetensors"]
        collect(writing.store, writing.publisher())
    for path in ("run/step-1", "run/step-3"):
        with pytest.raises(UsageError, match="No deleted checkpoint"):
            volume.restore(path, tmp_path / "no", deleted=True)
    assert not (tmp_path / "no").exists()


def test_a_file_goes_to_standard_output(lab, run, tmp_path, monkeypatch):
    data = noise(9 * MIB) + bytes(9 * MIB) + noise(9 * MIB) + bytes(5 * MIB)
    lab.put("", {"d/big": data, "empty": b"", "link": "d/../d/big", "out": "../x", "loop": "loop"})
    monkeypatch.chdir(tmp_path)
    assert run("restore", "link", "-", *lab.flags).stdout_bytes == data
    assert run("restore", "empty", "-", *lab.flags).stdout_bytes == b""
    for words, fault in [
        (["d"], "not one file"),
        (["out"], "leaves"),
        (["loop"], "loops"),
        (["empty", "--json"], "JSON"),
    ]:
        with pytest.raises(UsageError, match=fault):
            run("restore", *words, "-", *lab.flags)
    assert not os.path.lexists("-")
    lab.writer.damage(lab.remote, "d/big")
    monkeypatch.setattr("ckptfs.data.read.reader.RECHECK_PAUSES", (0,))
    with pytest.raises(Damaged, match="link could not be fetched"):
        run("restore", "link", "-", *lab.flags)


def test_an_open_file_reads_as_its_bytes_would_and_fetches_little(lab, fetched):
    rng = np.random.default_rng(0)
    tensors = {f"t{n:02}": rng.integers(0, 256, MIB, np.uint8) * (n % 7 != 3) for n in range(56)}
    data = safetensors.numpy.save(tensors)
    lab.put("", {"model.safetensors": data})
    with lab.open().open("model.safetensors") as file:
        fetched.clear()
        length = int.from_bytes(file.read(8), "little")
        start, end = json.loads(file.read(length))["t40"]["data_offsets"]
        file.seek(8 + length + start)
        assert file.read(end - start) == tensors["t40"].tobytes()
        assert sum(fetched) < 2.2 * MIB
        file.seek(0)
        fetched.clear()
        assert b"".join(iter(lambda: file.read(300_000), b"")) == data
        assert sum(fetched) < len(data)
        model, choose = io.BytesIO(data), random.Random(0)
        for _ in range(40):
            place = choose.choice([(choose.randrange(len(data) + 9), 0), (-choose.randrange(9), 2), (77, 1)])
            assert file.seek(*place) == model.seek(*place)
            buffer = bytearray(b"x" * (size := choose.choice([0, 1, 999, 3 * MIB])))
            assert buffer[: file.readinto(buffer)] == model.read(size)


@pytest.mark.parametrize(("source", "destination"), [("step-1/DONE", "out/DONE"), ("step-1", "out")])
def test_a_file_that_appears_during_a_restore_is_kept(lab, tmp_path, monkeypatch, source, destination):
    lab.save(1)
    (out := tmp_path / "out").mkdir()
    fill = restorer.fill
    monkeypatch.setattr(restorer, "fill", lambda *given: (fill(*given), (out / "DONE").write_text("theirs")))
    with pytest.raises(UsageError, match="overwrites nothing"):
        lab.open().restore(f"run/{source}", tmp_path / destination)
    assert files_of(out) == {"DONE": b"theirs"}
