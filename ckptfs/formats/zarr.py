"""Zarr's chunks, as Orbax writes them: each in a file of its own, or many in the files of an OCDBT database.

A chunk has no header. Its type is in its array's metadata, which is in another file.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from ckptfs.formats import ocdbt
from ckptfs.formats.base import Source, Tensor, Unreadable, contained
from ckptfs.formats.detect import tidy
from ckptfs_accel import DType

_MAX_METADATA = 64 << 10
_CHUNK = re.compile(r"(.*?)(?:(/c(?:/\d+)*)|/\d+(?:\.\d+)*)")
_DTYPES = {
    **dict.fromkeys(("<f8", "float64", "<c16", "complex128"), DType.F64),
    **dict.fromkeys(("<f4", "float32", "<c8", "complex64"), DType.F32),
    **dict.fromkeys(("<f2", "float16"), DType.F16),
    **dict.fromkeys(("|b1", "bool", "|i1", "|u1"), DType.I8),
    "bfloat16": DType.BF16,
    "float8_e4m3fn": DType.F8_E4M3,
    "float8_e5m2": DType.F8_E5M2,
    **{f"<{sign}{bits // 8}": DType[f"I{bits}"] for sign in "iu" for bits in (16, 32, 64)},
    **{f"{sign}int{bits}": DType[f"I{bits}"] for sign in ("", "u") for bits in (8, 16, 32, 64)},
}


class Array(NamedTuple):
    dtype: DType
    chunk_bytes: int  # before compression
    compressed: bool
    trailer: int = 0  # bytes that follow the data in each chunk

    def tensor(self, name: str, offset: int, length: int) -> Tensor:
        size = max(0, length - self.trailer)
        if not self.compressed and size > self.chunk_bytes:
            raise Unreadable("a chunk is larger than its array says")
        return Tensor(name, self.dtype, offset, size, self.chunk_bytes * self.compressed)


@dataclass
class DataFile:
    """What one file of a database holds."""

    tensors: list[Tensor] = field(default_factory=list)
    inline: list[tuple[Tensor, bytes]] = field(default_factory=list)
    """Small chunks inside its tree nodes, each with the bytes to which its offset refers."""


def metadata_of(key: str) -> str | None:
    """Return the key of the metadata of a chunk's array, or None if that is not the key of a chunk."""
    found = _CHUNK.fullmatch(key)
    return found and f"{found[1]}/{'zarr.json' if found[2] else '.zarray'}"


@contained()
def read_array(source: Source) -> Array:
    """Read `.zarray` or `zarr.json`."""
    metadata = json.loads(source.head(_MAX_METADATA))
    if metadata["zarr_format"] == 3:
        return _version_3(metadata)
    if metadata.get("filters") or (metadata["compressor"] or {"id": "zstd"})["id"] != "zstd":
        raise Unreadable("its chunks have an unknown encoding")
    return _array(metadata["dtype"], metadata["chunks"], bool(metadata["compressor"]))


def _version_3(metadata: Any) -> Array:
    shape, codecs, trailer = metadata["chunk_grid"]["configuration"]["chunk_shape"], metadata["codecs"], 0
    if [codec["name"] for codec in codecs] == ["sharding_indexed"]:
        shard = codecs[0]["configuration"]
        if shard.get("index_location", "end") != "end":
            raise Unreadable("its shards begin with their index")
        trailer = 16 * (_elements(shape) // _elements(shard["chunk_shape"]))
        trailer += 4 * any(codec["name"] == "crc32c" for codec in shard["index_codecs"])
        codecs = shard["codecs"]
    names = [codec["name"] for codec in codecs if codec["name"] != "transpose"]
    big_endian = any(codec.get("configuration", {}).get("endian") == "big" for codec in codecs)
    if names not in (["bytes"], ["bytes", "zstd"]) or big_endian:
        raise Unreadable("its chunks have an unknown encoding")
    return _array(metadata["data_type"], shape, "zstd" in names)._replace(trailer=trailer)


def _array(name: str, shape: list[int], compressed: bool) -> Array:
    parts = 2 if name.startswith(("<c", "complex")) else 1
    return Array(_DTYPES[name], _elements(shape) * parts * _DTYPES[name].width, compressed)


def _elements(shape: list[int]) -> int:
    if len(shape) > 32 or not all(type(side) is int and 0 < side < 1 << 48 for side in shape):
        raise Unreadable("its shape is not one")
    return min(math.prod(shape), 1 << 48)


@contained()
def data_files(open_file: Callable[[str], Source]) -> dict[str, DataFile]:
    """Return what is in each file that the newest version of an OCDBT database uses."""
    values = dict(ocdbt.values(open_file))

    @cache
    def array(key: str | None) -> Array | None:
        if key and (value := values.get(key)):
            with suppress(Unreadable):
                text = value.inline
                if text is None:
                    text = open_file(value.path).take(value.offset, min(value.length, _MAX_METADATA))
                return read_array(Source.of(text))
        return None

    files = defaultdict[str, DataFile](DataFile)
    for key, value in values.items():
        file = files[value.path]
        if known := array(metadata_of(key)):
            tensor = known.tensor(key, value.offset, value.length)
            if value.inline is None:
                file.tensors.append(tensor)
            else:
                file.inline.append((tensor, value.inline))
    return {path: DataFile(tidy(file.tensors), file.inline) for path, file in files.items()}
