"""Small checkpoints that exercise every way of sharing: equal tensors, deltas, and bf16 copies of fp32."""

import json

import numpy as np

ELEMENTS = 1 << 15


def safetensors(tensors):
    header, offset = {}, 0
    for name, array in tensors.items():
        dtype = "F32" if array.dtype == np.float32 else "BF16"
        header[name] = {
            "dtype": dtype,
            "shape": [array.size],
            "data_offsets": [offset, offset + array.nbytes],
        }
        offset += array.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text + b"".join(array.tobytes() for array in tensors.values())


class Model:
    """Each call of `train` moves the weights a little and returns a checkpoint's files, by name."""

    def __init__(self, seed=0, rate=1e-4, thaw=0.0):
        self._random, self._rate, self._thaw = np.random.default_rng(seed), rate, thaw
        self._frozen, self._weights = self._noise(), self._noise()

    def _noise(self):
        return self._random.standard_normal(ELEMENTS, np.float32)

    def train(self):
        if self._thaw and self._random.random() < self._thaw:
            self._frozen = self._noise()
        self._weights = self._weights + self._noise() * np.float32(self._rate)
        bits = self._weights.view(np.uint32)
        rounded = ((bits + (bits >> 16 & 1) + 0x7FFF) >> 16).astype(np.uint16)
        return {
            "model.safetensors": safetensors({"frozen": self._frozen, "layer": rounded}),
            "optimizer.safetensors": safetensors({"master": self._weights, "moment": self._noise()}),
        }


def write(directory, files):
    directory.mkdir(parents=True)
    for name, data in files.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_bytes(data)
    return files
