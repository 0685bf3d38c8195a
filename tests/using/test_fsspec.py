"""The fsspec file system."""

import errno
import gc
import os
import tomllib
from pathlib import Path

import fsspec
import pytest
from support.live import refused
from support.runs import files_of, weights

from ckptfs_api import UsageError


@pytest.fixture(autouse=True)
def registered():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    ((protocol, target),) = project["entry-points"]["fsspec.specs"].items()
    fsspec.register_implementation(protocol, target.replace(":", "."), clobber=True)
    yield
    fsspec.get_filesystem_class(protocol).clear_instance_cache()
    gc.collect()


def test_it_lists_reads_and_refuses_to_write(encrypted, tmp_path):
    saved = encrypted.save(1)
    encrypted.put("run", {"latest": "step-1", "dangling": "/nowhere", "notes.txt": "a\nbé\n".encode()})
    options = {"remote": str(encrypted.remote), **encrypted.keys}
    with fsspec.open("ckptfs://run/latest/model.safetensors", **options) as file:
        assert file.seek(-9, 2) and file.read(99) == saved["model.safetensors"][-9:] and file.read() == b""
    with fsspec.open("ckptfs://run/notes.txt", "r", **options) as file:
        assert list(file) == ["a\n", "bé\n"]
    fs = fsspec.filesystem("ckptfs", **options)
    assert fs.ls("/", detail=False) == ["run"] and fs.ls("run/notes.txt", detail=False) == ["run/notes.txt"]
    kinds = {each["name"]: each["type"] for each in fs.ls("run")}
    assert (kinds["run/latest"], kinds["run/dangling"]) == ("directory", "other")
    assert fs.glob("run/step-*/m*") == ["run/step-1/model.safetensors"]
    assert fs.cat_file("run/step-1/model.safetensors", 8, 20) == saved["model.safetensors"][8:20]
    fs.get("ckptfs://run/step-1", str(tmp_path / "copy"), recursive=True)
    assert files_of(tmp_path / "copy") == saved
    for code, call in [
        (errno.ENOENT, lambda: fs.open("run/none")),
        (errno.ENOENT, lambda: fs.open("../run/notes.txt")),
        (errno.EISDIR, lambda: fs.open("run")),
        (errno.EROFS, lambda: fs.open("run/new", "wb")),
        (errno.EROFS, lambda: fs.rm("run", recursive=True)),
        (errno.EROFS, lambda: fs.makedirs("new")),
    ]:
        with refused(code):
            call()
    with pytest.raises(UsageError, match="encrypted"):
        fsspec.filesystem("ckptfs", remote=str(encrypted.remote)).exists("run")


def test_it_follows_the_run_and_lets_a_reader_finish(lab, monkeypatch):
    saved = {step: lab.save(step) for step in (1, 2)}
    monkeypatch.setenv("CKPTFS_FOLLOW_INTERVAL", "1h")
    monkeypatch.setenv("CKPTFS_REMOTE", str(lab.remote))
    fs, whole = fsspec.filesystem("ckptfs"), fsspec.filesystem("ckptfs", whole_only=True)
    assert fs.cat_file("run/step-1/config.json") == b"{}"
    lab.save(3)
    lab.put("run/step-4", {"model.safetensors": weights(4)[:999]})
    for step in (1, 2):
        lab.delete(f"run/step-{step}")
    assert fs.exists("run/step-3") and not fs.exists("run/step-2")
    assert fs.ls("run", detail=False) == ["run/step-3", "run/step-4"]
    assert fs.cat_file("run/step-1/model.safetensors") == saved[1]["model.safetensors"]
    assert whole.ls("run", detail=False) == ["run/step-3"] and not whole.exists(
        "run/step-4/model.safetensors"
    )
    assert whole.cat_file("run/step-2/model.safetensors") == saved[2]["model.safetensors"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_reads_for_itself_and_leaves_its_parent_alone(lab):
    data = lab.save(1)["model.safetensors"]
    fs = fsspec.filesystem("ckptfs", remote=str(lab.remote))
    with fs.open("run/step-1/model.safetensors") as file:
        if (pid := os.fork()) == 0:
            try:
                with pytest.raises(UsageError, match="forked"):
                    file.read()
                is_right = fs.cat_file("run/step-1/model.safetensors") == data
                fs._files.close()
                os._exit(0 if is_right else 1)
            finally:
                os._exit(2)
        assert os.waitpid(pid, 0)[1] == 0
        assert file.read() == data


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_torch_loads_from_it_and_its_tensors_are_listed(lab, tmp_path):
    import torch
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader

    state = {
        "w": torch.randn(700, 900).bfloat16(),
        "b": torch.randn(9),
        "q": torch.ones(3, 2).to(torch.float8_e4m3fn),
    }
    state["w"][3, :4] = state["b"][0] = torch.nan
    (top := tmp_path / "saved").mkdir()
    torch.save({"model": state, "row": state["w"][1], "step": 1}, top / "model-1.pt")
    torch.save({"b": state["b"]}, top / "old-model.pt", _use_new_zipfile_serialization=False)
    dcp.save(state, checkpoint_id=top / "step-2")
    lab.put("run", files_of(top))
    with fsspec.open("ckptfs://run/model-1.pt", remote=str(lab.remote)) as file:
        loaded = torch.load(file)["model"]
    sharded = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    dcp.load(sharded, storage_reader=FsspecReader("ckptfs://run/step-2", remote=str(lab.remote)))
    for name, tensor in state.items():
        for other in (loaded, sharded):
            assert torch.equal(other[name].view(torch.uint8), tensor.view(torch.uint8))

    def described(path):
        return {t.name.removeprefix("model/"): (t.dtype, t.shape, t.nans) for t in lab.open().tensors(path)}

    expected = {
        "w": ("bfloat16", (700, 900), 4),
        "b": ("float32", (9,), 1),
        "q": ("float8_e4m3fn", (3, 2), 0),
    }
    assert described("run/step-2") == expected
    assert described("run/model-1.pt") == expected | {"row": ("bfloat16", (900,), None)}
    assert described("run/old-model.pt") == {"b": ("float32", (9,), None)}
