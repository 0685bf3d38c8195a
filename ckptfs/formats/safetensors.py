"""safetensors: the length of a JSON header, the header, then packed data."""

from collections.abc import Iterator

from ckptfs.formats import json_text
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
    if start > source.size:
        raise Torn("is cut short")
    try:
        found = list(_listed(source, start))
    except Torn as error:
        raise Torn("has a garbled safetensors header") from error
    source.require(max((tensor.offset + tensor.size for tensor in found), default=start))
    return found


def _listed(source: Source, start: int) -> Iterator[Tensor]:
    for count, (name, entry) in enumerate(json_text.read(source, 8, start - 8)):
        if count > MAX_ENTRIES:
            raise Unreadable("it has too many tensors")
        match entry:
            case _ if name == "__metadata__":
                continue
            case {"dtype": str(dtype), "data_offsets": [int(begin), int(end)]} if 0 <= begin <= end:
                yield Tensor(name or "", _DTYPES.get(dtype, DType.BYTES), start + begin, end - begin)
            case _:
                raise Unreadable("its header has an unknown kind of entry")
