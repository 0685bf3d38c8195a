import io
import json
import os
import pickle
import random
import struct
import zipfile

import h5py
import numpy as np
import pytest
import safetensors.torch
import torch
from support.saved import saved

from ckptfs.errors import Unreachable
from ckptfs.formats import find_tensors, is_complete, pickles, structure_fault
from ckptfs.formats.base import MAX_INDEX, Source, Unreadable
from ckptfs_accel import DType

DTYPES = {
    torch.float64: DType.F64,
    torch.float32: DType.F32,
    torch.bfloat16: DType.BF16,
    torch.float16: DType.F16,
    torch.float8_e4m3fn: DType.F8_E4M3,
    torch.float8_e5m2: DType.F8_E5M2,
    torch.int64: DType.I64,
    torch.int32: DType.I32,
    torch.uint32: DType.I32,
    torch.int16: DType.I16,
    torch.uint8: DType.I8,
}


def reader(data):
    return lambda offset, length: data[offset : offset + length], len(data)


def contents(data):
    return {one.name: (one.dtype, data[one.offset :][: one.size]) for one in find_tensors(*reader(data))}


def raw(tensor):
    return tensor.detach().reshape(-1).view(torch.uint8).numpy().tobytes()


def written(write):
    buffer = io.BytesIO()
    write(buffer)
    return buffer.getvalue()


def torch_bytes(value, **options):
    return written(lambda file: torch.save(value, file, **options))


def zip_of(members):
    def write(file):
        with zipfile.ZipFile(file, "w") as archive:
            for name, data in members.items():
                archive.writestr(name, data)

    return written(write)


def samples():
    state = {"model": {"w": torch.arange(40.0), "b": torch.ones(3).to(torch.float8_e5m2)}, "step": 4}
    array = np.arange(30, dtype="f4")

    def hdf5(file):
        with h5py.File(file, "w") as root:
            root["w"] = array

    return {
        "a.pt": torch_bytes(state),
        "legacy.pt": torch_bytes({"w": torch.arange(40.0)}, _use_new_zipfile_serialization=False),
        "a.safetensors": safetensors.torch.save(state["model"]),
        "a.npy": written(lambda file: np.save(file, array)),
        "a.npz": written(lambda file: np.savez(file, w=array, b=array)),
        "a.h5": written(hdf5),
    }


def test_a_legacy_file_has_the_tensors_of_a_zip():
    flat = torch.arange(10.0)
    state = {str(dtype): torch.arange(24.0).to(dtype) for dtype in DTYPES}
    state |= {"views": [flat[:4], flat[4:]], "empty": torch.ones(0), "module": torch.nn.Linear(3, 2)}
    found = contents(torch_bytes(state, _use_new_zipfile_serialization=False))
    assert found == contents(torch_bytes(state)) and len(found) == len(DTYPES) + 3


@pytest.mark.parametrize("save", [torch_bytes, safetensors.torch.save])
def test_every_dtype(save):
    tensors = {str(dtype): torch.arange(24.0).to(dtype) for dtype in DTYPES}
    assert contents(save(tensors)) == {name: (DTYPES[one.dtype], raw(one)) for name, one in tensors.items()}


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_names_are_key_paths(protocol):
    model = torch.nn.Linear(3, 2)
    flat = torch.arange(10.0)
    state = {"model": model.state_dict(), "views": [flat[:4], flat[4:]], 7: torch.nn.Parameter(flat * 2)}
    state |= {"a/b": flat * 3, "a": {"b": flat * 4}, "odd": ({1, 2}, frozenset("x"), b"y", {(1, 2): None})}
    state["self"] = state
    assert {
        name: data for name, (_, data) in contents(torch_bytes(state, pickle_protocol=protocol)).items()
    } == {
        "model/weight": raw(model.weight),
        "model/bias": raw(model.bias),
        "views/0": raw(flat),
        "7": raw(flat * 2),
        "a/b": raw(flat * 3),
        "a/b#2": raw(flat * 4),
    }


def test_a_pickled_module():
    model = torch.nn.Linear(3, 2)
    assert contents(torch_bytes(model))["_parameters/weight"] == (DType.F32, raw(model.weight))


def test_numpy():
    arrays = {"w": np.arange(6.0).reshape(2, 3), "h": np.ones(3, "f2"), "big": np.ones(3, ">f4")}
    data = written(lambda file: np.savez(file, objects=np.array([{}]), **arrays))
    kinds = {"w": DType.F64, "h": DType.F16, "big": DType.BYTES}
    assert contents(data) == {name: (kinds[name], array.tobytes()) for name, array in arrays.items()}
    assert contents(written(lambda file: np.savez_compressed(file, **arrays))) == {}
    assert contents(written(lambda file: np.save(file, arrays["w"]))) == {
        "array": (DType.F64, arrays["w"].tobytes())
    }


@pytest.mark.parametrize(
    ("program", "pattern"),
    [
        ("dcp", "step-*/__1_0.distcp"),
        ("deepspeed_zero", "*/zero_pp_rank_1_*"),
        ("deepspeed_zero", "*/mp_rank_00_*"),
        ("lightning_fit", "copy/*.ckpt"),
        ("hf_trainer", "full/*/optimizer.pt"),
        ("hf_trainer", "full/*/model.safetensors"),
        ("torch_save", "*.pt"),
        ("h5_npz", "*.npz"),
    ],
)
def test_real_checkpoints_have_stable_names(program, pattern):
    shapes = []
    for path in saved(program).glob(pattern):
        read, size = reader(path.read_bytes())
        large = [one for one in find_tensors(read, size) if one.size > 1000]
        assert sum(one.size for one in large) > 0.97 * size
        shapes.append([(one.name, one.dtype, one.size) for one in large])
    assert len(shapes) > 2 and all(shape == shapes[0] for shape in shapes)


def test_distcp_items_are_named_by_ordinal():
    items = [{"not": "a tensor"}, torch.arange(5.0), torch.arange(7)]
    data = b"".join(map(torch_bytes, items))
    assert contents(data) == {"1": (DType.F32, raw(items[1])), "2": (DType.I64, raw(items[2]))}
    assert structure_fault("__0_0.distcp", *reader(data)) is None
    assert structure_fault("__0_0.distcp", *reader(data[:-300]))


def test_a_torch_file_over_4_gib(tmp_path):
    huge = torch.empty((4 << 30) + 4096, dtype=torch.uint8)  # never touched, and left as a hole
    with torch.serialization.skip_data():
        torch.save({"huge": huge, "after": torch.ones(9)}, tmp_path / "a.pt")
    with open(tmp_path / "a.pt", "rb") as file, zipfile.ZipFile(file) as archive:
        found = find_tensors(lambda at, n: os.pread(file.fileno(), n, at), (tmp_path / "a.pt").stat().st_size)
        assert [(one.name, one.size) for one in found] == [("huge", huge.numel()), ("after", 36)]
        assert 0 < found[1].offset - archive.getinfo("a/data/1").header_offset < 200


@pytest.mark.parametrize("name", list(samples()))
def test_every_truncation_is_a_fault(name):
    data = samples()[name]
    assert structure_fault(name, *reader(data)) is None
    assert [end for end in range(len(data)) if not structure_fault(name, *reader(data[:end]))] == []
    assert all(find_tensors(*reader(data[:end])) == [] for end in range(0, len(data), 7))


@pytest.mark.parametrize("name", ["a.pt", "legacy.pt", "a.safetensors", "a.npz", "a.h5", "a.pkl", "a.json"])
def test_only_the_whole_file_is_proved_complete(name):
    data = (samples() | {"a.pkl": pickle.dumps(["a.", 1]), "a.json": b'{"a": [1, {}]}'})[name]
    assert [end for end in range(len(data) + 1) if is_complete(name, *reader(data[:end]))] == [len(data)]


def test_what_may_be_unfinished_is_no_fault_and_no_proof():
    unfilled = safetensors.torch.save({"w": torch.ones(5000)})[:-10_000] + bytes(10_000)
    files = {"a.safetensors": unfilled, "a.h5": samples()["a.h5"] + b"\n" * 6, "a.dat": b"unknown"}
    for name, data in (files | {"__0_0.distcp": samples()["a.pt"]}).items():
        assert (structure_fault(name, *reader(data)), is_complete(name, *reader(data))) == (None, False), name


def test_an_interrupted_torch_save_leaves_a_valid_zip_that_is_torn(tmp_path):
    with zipfile.ZipFile(io.BytesIO(samples()["a.pt"])) as archive:
        data = zip_of({name: archive.read(name) for name in archive.namelist() if name != "archive/data/1"})
    assert structure_fault("a.pt", *reader(data)) == "a.pt holds only 1 of its 2 storages"
    with pytest.raises((AttributeError, pickle.PicklingError)):
        torch.save({"unpicklable": lambda: 0}, tmp_path / "b.pt")
    assert "nothing in it" in structure_fault("b.pt", *reader((tmp_path / "b.pt").read_bytes()))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("kept", [9, 100, 5000, 400_127])
def test_an_interrupted_savez_leaves_a_valid_zip_that_is_torn(save, kept, monkeypatch):
    arrays = {"b": np.ones(3), "w": np.random.default_rng(1).random(100_000, "f4")}
    assert is_complete("a.npz", *reader(written(lambda file: save(file, **arrays, odd=np.array([{}])))))
    assert is_complete("a.npz", *reader(written(lambda file: save(file, **arrays))))
    contents = {len(array): written(lambda file, a=array: np.save(file, a)) for array in arrays.values()}

    def write_array(file, array, **_):
        file.write(contents[len(array)][: None if len(array) == 3 else kept])
        if len(array) > 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(np.lib.format, "write_array", write_array)
    with pytest.raises(KeyboardInterrupt):
        save(buffer := io.BytesIO(), **arrays)
    assert zipfile.ZipFile(buffer).testzip() is None
    assert structure_fault("a.npz", *reader(buffer.getvalue())) == "a.npz is cut short in its array 'w'"


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("content", [b"", b"1", b"11 bytes...", b"no array" * 9])
def test_an_npz_may_end_with_a_member_that_is_no_array(method, content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
        archive.writestr("step.npy", content)
    with np.load(io.BytesIO(buffer.getvalue())) as loaded:
        assert loaded["step"] == content
    assert is_complete("a.npz", *reader(buffer.getvalue()))


def test_the_name_of_a_field_is_not_taken_for_the_type_of_its_array():
    array = np.zeros(100, [("'descr': '<f8'", "u1")])
    assert structure_fault("a.npy", *reader(written(lambda file: np.save(file, array)))) is None


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_bytes_may_follow_a_pickle_but_not_half_of_another(protocol):
    whole = pickle.dumps({"step": 3, "lr": 0.1, "w": np.arange(700), "seed": 1 << 99}, protocol)
    for trailer in (b"\n", b"\nsha256 of it" * 9, whole[:2] + bytes(62), b"\x80" * 256, whole + b"\n"):
        assert structure_fault("a.pkl", *reader(whole + trailer)) is None
    cuts = [*range(2, 300), *range(len(whole) - 300, len(whole))]
    for cut in (cut for cut in cuts if not whole[:cut].endswith(b".")):
        assert structure_fault("a.pkl", *reader(whole[:cut])), cut
        assert structure_fault("a.pkl", *reader(whole[:cut] + bytes(len(whole) - cut))), cut
        assert bool(structure_fault("a.pkl", *reader(whole + whole[:cut]))) == (cut > 64), cut


def test_a_pickle_of_millions_of_numbers_is_judged_by_its_frames():
    whole = pickle.dumps(list(range(200)) * 25_000)
    assert structure_fault("a.pkl", *reader(whole + b"\n")) is None
    assert structure_fault("a.pkl", *reader(whole[:-1001]))


def test_a_pickle_of_any_size_is_judged_without_reading_its_arrays():
    whole, asked = pickle.dumps([np.zeros(9 << 20), np.ones(1 << 20)]) + b"\n", []

    def read(offset, length):
        asked.append(length)
        return whole[offset : offset + length]

    assert structure_fault("a.pkl", read, len(whole)) is None
    assert structure_fault("a.pkl", read, len(whole) - (1 << 20))
    assert sum(asked) < 100_000


@pytest.mark.parametrize("version", ["earliest", "latest"])
def test_hdf5_is_torn_until_it_is_closed(tmp_path, version):
    path = tmp_path / "a.h5"
    with h5py.File(path, "w", libver=version) as file:
        assert structure_fault("a.h5", *reader(path.read_bytes()))
        file["w"] = np.ones(100_000)
        assert structure_fault("a.h5", *reader(path.read_bytes()))
    assert structure_fault("a.h5", *reader(path.read_bytes())) is None


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.pt", b"some format that we do not know"),
        ("a.safetensors", random.Random(0).randbytes(99)),
        ("a.pt", torch_bytes(torch.ones(3)) + bytes(500)),
        ("a.pkl", pickle.dumps({"a": 1})),
        ("tokens.bin", bytes(100)),
        ("__3_0.distcp", b""),
    ],
    ids=range(6),
)
def test_in_doubt_a_file_is_whole(name, data):
    assert structure_fault(name, *reader(data)) is None


@pytest.mark.parametrize("name", list(samples()))
def test_fuzz(name):
    original, rng = samples()[name], random.Random(name)
    for _ in range(int(os.environ.get("FUZZ_ROUNDS", 1000))):
        data = bytearray(original)
        for _ in range(rng.randint(1, 4)):
            at, length = rng.randrange(len(data)), rng.choice([1, 1, 1, 2, 4, 8])
            patch = rng.choice(
                [rng.randbytes(length), b"\xff" * length, bytes(length), data[at // 2 :][:length]]
            )
            data[at : at + (length if rng.random() < 0.9 else 0)] = patch
        structure_fault(name, *reader(bytes(data)))
        found, end = find_tensors(*reader(bytes(data))), 0
        for tensor in found:
            assert end <= tensor.offset and tensor.size > 0 and tensor.size % tensor.dtype.width == 0
            end = tensor.offset + tensor.size
        assert end <= len(data) and len({tensor.name.encode() for tensor in found}) == len(found)


def test_a_pickle_is_never_run(tmp_path):
    class Planted:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    assert list(contents(torch_bytes({"x": Planted(), "w": torch.ones(2)}))) == ["w"]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "body",
    [
        b"N" + b"\x85" * 20_000,  # deep
        b"}N" + b"\x85" * 200_000 + b"Ns",  # deep, as a key
        b"N" + b"2\x86" * 200,  # 2**200 leaves
        b"}N" + b"2\x86" * 200 + b"Ns",
        b"\x8e" + struct.pack("<Q", 1 << 62),
    ],
    ids=range(5),
)
def test_awkward_pickles(body):
    assert find_tensors(*reader(zip_of({"a/data.pkl": b"\x80\x04" + body + b"."}))) == []


def test_limits(monkeypatch):
    head = struct.pack("<Q", MAX_INDEX + 1) + b"{" + bytes(23)

    def read(offset, length):
        assert offset + length <= len(head)
        return head[offset : offset + length]

    assert find_tensors(read, 1 << 40) == []
    assert structure_fault("a.safetensors", read, 1 << 40) is None
    monkeypatch.setattr(pickles, "MAX_OPCODES", 100)
    with pytest.raises(Unreadable, match="too long"):
        pickles.walk(Source(*reader(pickle.dumps(list(range(200))))))


def test_overlapping_tensors_are_not_understood():
    header = json.dumps({name: {"dtype": "U8", "data_offsets": [0, 8]} for name in "ab"}).encode()
    assert find_tensors(*reader(struct.pack("<Q", len(header)) + header + bytes(8))) == []


@pytest.mark.parametrize("name", list(samples()))
def test_a_failed_read_is_not_taken_for_damage(name):
    data = samples()[name]

    def read(offset, length):
        if offset or length != 32:
            raise Unreachable("no answer")
        return data[:32]

    with pytest.raises(Unreachable):
        structure_fault(name, read, len(data))
