"""safetensors: the length of a JSON header, the header, then packed data."""

import json

from ckptfs.formats.base import MAX_ENTRIES, Source, Tensor, Torn, Unreadable
from ckptfs_accel import DType

_DTYPES = {
    "F64": DType.F64,
    "F32": DType.F32,
    "C64": DType.F32,
    "BF16": DType.BF16,
    "F16": DType.F16,
    "F8_E4M3": DType.F8_E4M3,
    "F8_E5M2": DType.F8_E5M2,
    "BOOL": DType.I8,
    **{f"{sign}{bits}": DType[f"I{bits}"] for sign in "IU" for bits in (8, 16, 32, 64)},
}


def matches(head: bytes) -> bool:
    return head[4:9] == b"\0\0\0\0{"


def tensors(source: Source) -> list[Tensor]:
    start = 8 + int.from_bytes(source.take(0, 8), "little")
    text = source.take(8, start - 8)
    try:
        header = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Torn("has a garbled safetensors header") from error
    if not isinstance(header, dict) or len(header) > MAX_ENTRIES:
        raise Unreadable("its header is too large")
    header.pop("__metadata__", None)
    found = []
    for name, entry in header.items():
        match entry:
            case {"dtype": str(dtype), "data_offsets": [int(begin), int(end)]} if 0 <= begin <= end:
                found.append(Tensor(name, _DTYPES.get(dtype, DType.BYTES), start + begin, end - begin))
            case _:
                raise Unreadable("its header has an unknown kind of entry")
    source.require(max((tensor.offset + tensor.size for tensor in found), default=start))
    return found
