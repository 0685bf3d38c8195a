"""No file costs much memory to look into, and one that is past a limit is neither torn nor in the way."""

import io
import json
import pickletools
import random
import struct
import subprocess
import sys
import tracemalloc
import zipfile
from contextlib import contextmanager, suppress

import pytest
import zstandard
from support.listings import Node, as_json, inspect
from support.mounts import CKPTFS
from support.volumes import Volume, restored

from ckptfs.formats import find_tensors, ocdbt, structure_fault
from ckptfs.formats.base import Source, Unreadable

MB = 1_000_000


def reader(data):
    return lambda offset, length: data[offset : offset + length], len(data)


def safetensors_of(header, data=b""):
    return struct.pack("<Q", len(header)) + header + data


def zip_of(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def torch_of(body, storages=0):
    members = {f"a/data/{key}": b"data" for key in range(storages)}
    return zip_of({"a/data.pkl": b"\x80\x04" + body + b".", **members})


def lists(size, key=b"a"):
    return b'{"%s":[%s[]]}' % (key, b"[]," * (size // 3))


@contextmanager
def at_most(size):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < size
    finally:
        tracemalloc.stop()


AWKWARD = {
    "lists.safetensors": lambda: safetensors_of(lists(3 * MB)),
    "metadata.safetensors": lambda: safetensors_of(lists(3 * MB, b"__metadata__")),
    "deep.safetensors": lambda: safetensors_of(b'{"a":%s%s}' % (b"[" * 50_000, b"]" * 50_000)),
    "number.safetensors": lambda: safetensors_of(b'{"a":%s}' % (b"1" * 5000)),
    "tuples.pt": lambda: torch_of(b"N" + b"\x85" * (MB // 4)),
    "memoised.pt": lambda: torch_of(b"N" + b"\x85\x94" * 60_000),
    "dicts.pt": lambda: torch_of(b"}" * MB),
    "memo.pt": lambda: torch_of(b"Nr\xff\xff\xff\x7f"),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_an_awkward_file_is_passed_over_in_little_memory(name):
    data = AWKWARD[name]()
    with at_most(20 * MB):
        assert find_tensors(*reader(data)) == []
        assert structure_fault(name, *reader(data)) is None


def test_they_are_stored_as_plain_bytes_by_a_small_process(tmp_path):
    files = {
        "step-1/model.safetensors": safetensors_of(lists(60 * MB)),
        "step-1/optimizer.pt": torch_of(b"N" + b"\x85" * MB),
    }
    (tmp_path / "run" / "step-1").mkdir(parents=True)
    for name, data in files.items():
        (tmp_path / "run" / name).write_bytes(data)
    measured = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=2); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [CKPTFS, "import", tmp_path / "run", "run", "--remote", tmp_path / "remote"]
    assert (
        1024 * int(subprocess.check_output([sys.executable, "-c", measured, *command], timeout=200))
        < 300 * MB
    )
    assert restored(tmp_path / "remote", path=b"run") == files
    (listed,) = json.loads(subprocess.check_output([CKPTFS, "ls", "--json", *command[-2:]], timeout=60))
    assert listed["state"] == "durable"


@pytest.mark.parametrize("error", [MemoryError, RecursionError, AttributeError])
def test_a_reader_that_fails_costs_only_the_reading(tmp_path, monkeypatch, error):
    def fail(_):
        raise error

    monkeypatch.setattr(pickletools, "genops", fail)
    volume = Volume(tmp_path / "store", tmp_path / "remote")
    volume.save("model-1.pt", torch_of(b"K\1"))
    assert restored(tmp_path / "remote") == volume.files
    assert inspect("model-1.pt", {"": Node(torch_of(b"K\1"))}).fault is None


def test_members_that_share_one_large_header_are_not_read_without_end():
    array = b"\x93NUMPY\1\0" + struct.pack("<H", 60_000) + bytes(60_000)
    one = zip_of({"00000.npy": array})
    start, end = one.index(b"PK\1\2"), one.index(b"PK\5\6")
    directory = b"".join(one[start:end].replace(b"00000", b"%05d" % n) for n in range(8000))
    data = (
        one[:start] + directory + struct.pack("<4s4xHHIIH", b"PK\5\6", 8000, 8000, len(directory), start, 0)
    )
    lengths = []
    assert not find_tensors(lambda at, length: lengths.append(length) or data[at : at + length], len(data))
    assert 60_000 in lengths and sum(lengths) < 210 * MB


def test_an_ocdbt_table_of_long_paths_is_passed_over():
    count, long = 30_000, b"\xa0\x1f"  # 4,000
    table = b"\xb0\xea\x01" + long * (count - 1) + long + bytes(count - 1) + long * count + b"x" * 4000
    body = b"\0\1" + zstandard.compress(bytes(21) + table + b"\0") + bytes(4)
    data = bytes.fromhex("0cdb3a2a") + struct.pack("<Q", 12 + len(body)) + body
    with at_most(80 * MB), suppress(Unreadable):
        ocdbt.needed_sizes(lambda _: Source(*reader(data)))


def trainer(state):
    return {"trainer_state.json": state, "model.bin": Node(b"weights")}


@pytest.mark.parametrize("name", ["trainer_state.json", "pytorch_model.bin.index.json"])
def test_awkward_json_leaves_its_checkpoint_whole(name):
    files = trainer(as_json({})) | {name: Node(lists(3 * MB, b"log_history"))}
    with at_most(20 * MB):
        assert inspect("r/checkpoint-8", files).fault is None


def test_a_long_history_is_understood_and_seen_to_be_torn():
    history = [{"epoch": n / 7, "learning_rate": 1e-5, "loss": 1 / n, "step": n} for n in range(1, 50_001)]
    state = {"global_step": 50_000, "log_history": history, "best_model_checkpoint": "out/checkpoint-3"}
    text = json.dumps(state, indent=2).encode()
    verdict = inspect("r/checkpoint-8", trainer(Node(text)))
    assert (verdict.fault, verdict.step, verdict.best) == (None, 50_000, ("checkpoint-3",))
    assert verdict.metrics["loss"] == 1 / 50_000
    assert "cut short" in inspect("r/checkpoint-8", trainer(Node(text[:MB]))).fault


def test_a_long_index_names_its_missing_shard():
    weights = {f"model.layers.{n}.weight": f"part{n // 20_000}.bin" for n in range(60_000)}
    files = trainer(as_json({})) | {"pytorch_model.bin.index.json": as_json({"weight_map": weights})}
    files |= {f"part{n}.bin": Node(b"weights") for n in range(2)}
    assert inspect("r/checkpoint-8", files).fault == "part2.bin is missing"


def test_tens_of_thousands_of_tensors_are_found():
    import safetensors.torch
    import torch

    tensors = {f"layers.{n}.weight": torch.ones(1) for n in range(20_000)}
    torch.save(tensors, buffer := io.BytesIO())
    notes = {"workflow": json.dumps(["é\\"] * 200_000)}
    for data in (buffer.getvalue(), safetensors.torch.save(tensors, notes)):
        assert {tensor.name for tensor in find_tensors(*reader(data))} == tensors.keys()


def test_json_read_in_windows_agrees_with_the_standard_parser(monkeypatch):
    from ckptfs.formats import json_text
    from ckptfs.formats.base import Torn

    def built(value):
        if isinstance(value, str) and len(value) > 20:
            return None
        if value is None or isinstance(value, str | int | float):
            return value
        return [(key, built(each)) for key, each in json_text.entries(value)]

    def made(depth):
        if depth and (kind := rng.choice([list, dict, None])):
            values = {f"key é{n}": made(depth - 1) for n in range(rng.randrange(6))}
            return values if kind is dict else list(values.values())
        return rng.choice([123456, -1.5e-70, True, None, "sh😀rt", 'a "long" \\ text ' * 20])

    monkeypatch.setattr(json_text, "WINDOW", 128)
    rng = random.Random(0)
    for _ in range(300):
        value = {"first": made(4), "second": made(2)}
        text = json.dumps(value, indent=rng.choice([None, 3]), ensure_ascii=rng.random() < 0.5)
        data = text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))
        assert built(json_text.read(Source(*reader(data)), 0, len(data))) == built(value)
        with pytest.raises(Torn):
            built(json_text.read(Source(*reader(data)), 0, rng.randrange(len(data))))
