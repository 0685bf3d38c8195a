"""`show --tensors`."""

import io
import json

import numpy as np
import pytest
import safetensors.numpy

from ckptfs.formats.shapes import shapes_in


def arrays():
    rng = np.random.default_rng(0)
    found = {
        "big": rng.standard_normal((1200, 1000), np.float32),
        "clean": rng.standard_normal((100, 1000)).astype(np.float16),
        "norm": np.ones(64, np.float32),
        "ids": np.arange(6).reshape(2, 3),
        "loss": np.array(np.nan, np.float32),
    }
    found["big"][[0, 700, 1199], 5] = found["norm"][:2] = np.nan
    return found


EXPECTED = {
    "big": ("float32", (1200, 1000), 3),
    "clean": ("float16", (100, 1000), 0),
    "norm": ("float32", (64,), 2),
    "ids": ("int64", (2, 3), 0),
    "loss": ("float32", (), None),
}


def described(lab, path):
    return {t.name: (t.dtype, t.shape, t.nans) for t in lab.open().tensors(path)}


def test_names_types_shapes_and_nans_come_without_the_data(lab, run, fetched, caplog):
    np.savez(packed := io.BytesIO(), **arrays())
    files = {"model.safetensors": safetensors.numpy.save(arrays()), "ema.npz": packed.getvalue()}
    lab.put("step-1", files | {"params.msgpack": b"\x81" * 99, "config.json": b"{}"})
    fetched.clear()
    for name in files:
        assert described(lab, f"step-1/{name}") == EXPECTED
    assert sum(fetched) < 20_000
    listed = json.loads(run("show", "--tensors", "--json", "step-1", *lab.flags).stdout)["tensors"]
    assert {"file": "ema.npz", "name": "big", "dtype": "float32", "shape": [1200, 1000], "nans": 3} in listed
    shown = run("show", "--tensors", "step-1", *lab.flags)
    assert ["model.safetensors", "norm", "float32", "[64]", "2"] in map(str.split, shown.stdout.splitlines())
    assert "params.msgpack are not listed" in shown.stderr


@pytest.mark.parametrize("shape", ['"x"', "[-1]", "[1.5]", str([1] * 65), "null"])
def test_a_garbled_header_is_not_listed(shape):
    header = b'{"a": {"dtype": "F32", "shape": %s, "data_offsets": [0, 0]}}' % shape.encode()
    data = len(header).to_bytes(8, "little") + header
    assert shapes_in("a.safetensors", lambda at, size: data[at : at + size], len(data)) is None
