"""Which tensors are rounded, to what, and that the files stay valid."""

import io
import random
import zipfile
from itertools import pairwise

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from support.adam import Training, dumps, loads, rounded

from ckptfs.formats.base import Source
from ckptfs_accel import DType
from ckptfs_lifecycle.retention.rounding.edits import MANTISSA, Edit, round_in_place, with_crcs
from ckptfs_lifecycle.retention.rounding.masters import copied_masters
from ckptfs_lifecycle.retention.rounding.roles import Role, optimizer_state

TYPES = {
    DType.F64: torch.float64,
    DType.F32: torch.float32,
    DType.F16: torch.float16,
    DType.BF16: torch.bfloat16,
}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def sources(files):
    return {name: Source.of(data) for name, data in files.items()}


def edited(files):
    found = sources(files)
    return {
        name: with_crcs(found[name], [(p, [Edit(*p[:3], 3)]) for p in parts if p.role is Role.MOMENT])
        for name, parts in optimizer_state(found).items()
    }


def with_rounded_moments(files):
    return files | {name: new.read(0, len(files[name])) for name, new in edited(files).items()}


def moments(shape=(64,), dtype=torch.float32):
    return {"exp_avg": torch.randn(shape, dtype=dtype), "exp_avg_sq": torch.rand(shape, dtype=dtype)}


def adam(*entries):
    return {"state": dict(enumerate(entries)), "param_groups": []}


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("bits", [1, 3, 6, 22])
def test_numbers_round_to_nearest_even_and_odd_ones_stay(dtype, bits):
    limits = torch.finfo(TYPES[dtype])
    odd = [0.0, -0.0, np.inf, -np.inf, np.nan, limits.max, -limits.max, limits.tiny, limits.tiny / 64]
    ties = [1 + (2 * k + 1) / 2 ** (bits + 1) for k in range(2)]
    noise = bytearray(np.random.default_rng(0).bytes(1 << 15))
    exact = torch.cat(
        [torch.tensor(odd + ties, dtype=TYPES[dtype]), torch.frombuffer(noise, dtype=TYPES[dtype])]
    )
    raw = exact.clone().view(torch.uint8)
    round_in_place(memoryview(raw.numpy()), dtype, bits)
    wanted = rounded(exact, min(bits, MANTISSA[dtype]))
    usual = (exact.abs() >= limits.tiny) & wanted.isfinite() & (exact.double().abs() < 1e300)
    got = raw.view(TYPES[dtype])
    usual &= exact.double().abs() > 1e-290  # The check's own arithmetic would leave the range of a double.
    assert torch.equal(got[usual], wanted[usual])
    stays = ~(exact.abs() >= limits.tiny) | ~exact.isfinite()
    assert torch.equal(got[stays].view(torch.uint8), exact[stays].view(torch.uint8))
    assert torch.equal(got.isfinite(), exact.isfinite()) and torch.equal(got == 0, exact == 0)


@pytest.mark.parametrize("kind", ["zip", "legacy", "no crcs", "zipped again"])
def test_a_torch_file_keeps_its_format_and_has_valid_crcs(kind):
    state = adam(moments() | {"max_exp_avg_sq": torch.rand(64), "step": torch.tensor(1001.0)})
    state["state"][1] = moments((9, 7), torch.bfloat16) | {"momentum_buffer": torch.randn(5)}
    value = {"model": {"weight": torch.randn(64)}, "optimizer": state}
    torch.serialization.set_crc32_options(kind != "no crcs")
    try:
        data = dumps(value, _use_new_zipfile_serialization=kind != "legacy")
    finally:
        torch.serialization.set_crc32_options(True)
    if kind == "zipped again":  # Python puts a CRC in the member's header, and torch after its data.
        with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(file := io.BytesIO(), "w") as new:
            for name in old.namelist():
                new.writestr(name, old.read(name))
        data = file.getvalue()
    new = edited({"step_1.pt": data})["step_1.pt"]
    whole = new.read(0, len(data))
    for entry in state["state"].values():
        entry |= {name: rounded(tensor) for name, tensor in entry.items() if "exp_avg" in name}
    torch.testing.assert_close(loads(whole), value, rtol=0, atol=0)
    assert b"".join(new.read(at, 7) for at in range(0, len(data) + 20, 7)) == whole
    if kind in ("zip", "zipped again"):
        with zipfile.ZipFile(io.BytesIO(whole)) as archive:
            assert archive.testzip() is None
            assert all(whole.count(each.CRC.to_bytes(4, "little")) >= 2 for each in archive.infolist())


def test_a_tensor_that_does_not_match_its_crc_is_not_given_a_new_one():
    state = adam(entry := moments())
    data = bytearray(dumps(state))
    data[data.index(entry["exp_avg"].numpy().tobytes())] ^= 1
    whole = with_rounded_moments({"optimizer.pt": bytes(data)})["optimizer.pt"]
    assert whole != data and zipfile.ZipFile(io.BytesIO(whole)).testzip() == "archive/data/0"


def sharing_a_storage():
    weight, first, second = torch.randn(3, 64)
    return {"model": {"weight": weight}, "optimizer": adam({"exp_avg": first, "exp_avg_sq": second})}


def with_attributes(entry):
    weight = torch.nn.Parameter(torch.randn(64))
    weight.state = entry
    return {"optimizer": adam(entry), "weight": weight}


def flat(prefix):
    return safetensors.torch.save({prefix + name: tensor for name, tensor in moments().items()})


LEFT_ALONE = {
    "buffers of a model": lambda: {"step_1.pt": dumps(moments())},
    "buffers under model": lambda: {"optimizer.pt": dumps({"model": {"norm": moments()}})},
    "a module called optimizer": lambda: {"step_1.pt": dumps({"model": {"optimizer": moments()}})},
    "a module called state": lambda: {"step_1.pt": dumps({"state": {0: moments()}})},
    "in a model's file": lambda: {"optimizer/model.pt": dumps({"optimizer": moments()})},
    "one moment, as Lion has": lambda: {"optimizer.pt": dumps(adam({"exp_avg": torch.randn(64)}))},
    "of two shapes": lambda: {"optimizer.pt": dumps(adam(moments() | {"exp_avg_sq": torch.rand(8)}))},
    "quantised": lambda: {"optimizer.pt": dumps(adam({n: t.to(torch.int8) for n, t in moments().items()}))},
    "views of the weights' storage": lambda: {"step_1.pt": dumps(sharing_a_storage())},
    "also the model's": lambda: {"step_1.pt": dumps({"optimizer": adam(both := moments()), "model": both})},
    "also a weight's attribute": lambda: {"step_1.pt": dumps(with_attributes(moments()))},
    "flat, with no optimizer": lambda: {"step_1.safetensors": flat("layer.0.")},
    "flat, below model": lambda: {"step_1.safetensors": flat("model.optimizer.")},
    "flat, in a model's file": lambda: {"model.safetensors": flat("optimizer.state.0.")},
    "an optimizer's average": lambda: {
        "optimizer.pt": dumps(adam({"ema": {"fp32_params": torch.randn(64)}}))
    },
    "an average that is an optimizer": lambda: {
        "step_1.pt": dumps({"ema": adam({"master_param": torch.randn(64)})})
    },
    "an average among masters": lambda: {"step_1.pt": dumps({"master_weights": {"ema": torch.randn(64)}})},
    "a teacher's masters": lambda: {"step_1.pt": dumps({"teacher": {"master_weights": torch.randn(64)}})},
    "the ZeRO state of an average": lambda: {
        "ema/zero_optim_states.pt": dumps({"optimizer_state_dict": {"fp32_flat_groups": [torch.randn(64)]}})
    },
    "flat, an average": lambda: {"optimizer.safetensors": flat("fp32_params.EMAModel.")},
    "cut short": lambda: {"optimizer.pt": dumps(adam(moments()))[:-30], "optim.safetensors": flat("")[:-1]},
}


@pytest.mark.parametrize("case", LEFT_ALONE)
def test_what_is_not_known_to_be_a_moment_is_left_alone(case):
    assert optimizer_state(sources(LEFT_ALONE[case]())) == {}


@pytest.mark.parametrize(
    ("name", "prefix"), [("optimizer.safetensors", "model.up."), ("step_1.safetensors", "optim/state/0/")]
)
def test_safetensors(name, prefix):
    others = {f"{prefix}step": torch.tensor(1001.0), "model.weight": torch.randn(64)}
    own = {prefix + key: tensor for key, tensor in moments().items()}
    got = safetensors.torch.load(with_rounded_moments({name: safetensors.torch.save(own | others)})[name])
    torch.testing.assert_close(got, others | {k: rounded(t) for k, t in own.items()}, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_dcp_names_its_tensors_in_its_index(tmp_path):
    state = {"app": {"model": {"norm": moments()}, "optim": {"state": {"up.weight": moments((8, 9))}}}}
    dcp.save(state, checkpoint_id=tmp_path, no_dist=True)
    exact = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    assert optimizer_state(sources({"__0_0.distcp": exact["__0_0.distcp"]})) == {}
    for name, data in with_rounded_moments(exact).items():
        (tmp_path / name).write_bytes(data)
    loaded = {"app": {"model": {"norm": moments()}, "optim": {"state": {"up.weight": moments((8, 9))}}}}
    dcp.load(loaded, checkpoint_id=tmp_path, no_dist=True)
    entry = state["app"]["optim"]["state"]["up.weight"]
    entry |= {name: rounded(tensor) for name, tensor in entry.items()}
    torch.testing.assert_close(loaded, state, rtol=0, atol=0)
    shard = (tmp_path / "__0_0.distcp").read_bytes()
    archives = [each + b"PK\5\6" + after[:18] for each, after in pairwise(shard.split(b"PK\5\6"))]
    assert [zipfile.ZipFile(io.BytesIO(each)).testzip() for each in archives] == [None] * 4


def matched(files):
    found = sources(files)
    return sum(
        each.elements for own in copied_masters(found, optimizer_state(found)).values() for each in own
    )


def test_a_master_counts_only_beside_its_bf16_copy():
    training = Training()
    earlier, _ = training.step()
    model, optimizer = training.step()
    masters, total = optimizer["master_weights"], sum(each.numel() for each in model.values())

    def beside(weights, **others):
        return matched({"model.pt": dumps(weights), "optimizer.pt": dumps(optimizer), **others})

    assert beside(model) == total
    assert beside({}) == beside(earlier) == beside({n: t.half() for n, t in masters.items()}) == 0
    assert beside(masters, **{"bf16.pt": dumps(model)}) == 0
    assert matched({"step_1.pt": dumps({"model": masters, "optimizer": optimizer, "bf16": model})}) == 0
    model["up"][77, 77] += 1
    assert beside(model) == total - model["up"].numel()


def test_flat_masters_are_found_stretch_by_stretch():
    model, optimizer = Training().step()
    masters = optimizer["master_weights"]
    buffer = torch.cat([masters["up"].flatten(), torch.randn(5000), masters["embed"].flatten()])
    zero = {"optimizer_state_dict": {"single_partition_of_fp32_groups": [buffer]}}
    files = {"mp_rank_00_model_states.pt": dumps({"module": model}), "zero_optim_states.pt": dumps(zero)}
    assert matched(files) == len(buffer) - 5000


def test_garbled_files_raise_nothing():
    chance, state = random.Random(0), adam(moments(), moments())
    files = {"optimizer.pt": dumps(state), "optimizer.safetensors": flat("0.")}
    files["old_optimizer.pt"] = dumps(state, _use_new_zipfile_serialization=False)
    for _ in range(150):
        name, data = chance.choice(sorted(files.items()))
        garbled = bytearray(data)
        garbled[chance.randrange(len(data))] = chance.randrange(256)
        assert len(with_rounded_moments({name: bytes(garbled)})[name]) == len(data)
