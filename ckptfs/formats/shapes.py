"""List a file's tensors with their types and shapes, for people. Only headers and indexes are read.

Types have PyTorch's names, whatever the format.
"""

import math
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from ckptfs.formats import arrays, json_text, pickles, safetensors, torch_files, zips
from ckptfs.formats.base import MAX_ENTRIES, ReadAt, Source, Unreadable, contained
from ckptfs.formats.pickles import Call, Global, fields

DCP_INDEX = re.compile(r"(__\d+)?\.metadata")
_MAX_RANK = 64
_SAFETENSORS = {"BF16": "bfloat16", "BOOL": "bool", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
_KINDS = {"f": "float", "i": "int", "u": "uint", "c": "complex"}
_STORAGES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Bool": "bool",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}


class Span(NamedTuple):
    """A range in which a tensor's bytes lie, and no other tensor's start."""

    start: int
    end: int
    file: str = ""
    """The name of a file beside the one that was read, if it is another."""


class Shaped(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    spans: tuple[Span, ...]
    """Empty if it is not known where its bytes are."""
    is_view: bool = False
    """Its span holds more than its own elements."""


def shapes_in(name: str, read: ReadAt, size: int) -> list[Shaped] | None:
    """Return the tensors of the file with this name, or None if it is not understood."""
    with suppress(Unreadable), contained():
        return list(islice(_shapes(name, Source(read, size).rationed()), MAX_ENTRIES))
    return None


def _shapes(name: str, source: Source) -> Iterator[Shaped]:
    head = source.head(32)
    if DCP_INDEX.fullmatch(name):
        yield from _of_dcp(source)
    elif head.startswith(zips.MAGIC):
        archive = zips.only_archive(source)
        opened = torch_files.open_zip(source, archive)
        yield from _of_torch(opened, archive, source.size) if opened else _of_npz(source, archive)
    elif head.startswith(arrays.NPY_MAGIC):
        yield _of_npy(source, 0, "array")
    elif safetensors.matches(head):
        yield from _of_safetensors(source)
    elif torch_files.LEGACY_MAGIC in head:
        end = 0
        for _ in range(4):  # Three pickles about the format come first.
            value, _, end = pickles.walk(source, end)
        yield from _of_torch(torch_files.TorchZip(value, {}), zips.Archive(0, {}), source.size)
    else:
        raise Unreadable("its format is not known")


def _shape(value: object) -> tuple[int, ...]:
    if isinstance(value, Call) and isinstance(value.args, tuple) and value.args:  # A torch.Size.
        value = value.args[0]
    if not isinstance(value, list | tuple) or len(value) > _MAX_RANK:
        raise Unreadable("a shape is not a short list")
    if not all(type(each) is int and 0 <= each < 1 << 63 for each in value):
        raise Unreadable("a shape is not a list of lengths")
    return tuple(value)


def _of_safetensors(source: Source) -> Iterator[Shaped]:
    start = 8 + int.from_bytes(source.take(0, 8), "little")
    for name, entry in json_text.read(source, 8, start - 8):
        match entry:
            case {"dtype": str(kind), "shape": shape, "data_offsets": [int(begin), int(end)]}:
                plain = re.fullmatch(r"([FIUC])(\d+)", kind)
                dtype = _KINDS[plain[1].lower()] + plain[2] if plain else _SAFETENSORS.get(kind, kind.lower())
                yield Shaped(name or "", dtype, _shape(shape), (Span(start + begin, start + end),))


def _of_torch(opened: torch_files.TorchZip, archive: zips.Archive, size: int) -> Iterator[Shaped]:
    starts = [*sorted(member.header for member in archive.members.values()), size]
    for name, value in torch_files.named_tensors(opened.value):
        if not (isinstance(value, Call) and isinstance(args := value.args, tuple)):
            continue
        storage, shape = torch_files.storage_of(args[0]), _shape(args[2])
        assert storage is not None
        kind = storage.kind.removesuffix("Storage")
        dtype = args[6].name if value.name.endswith("v3") else _STORAGES.get(kind, kind.lower())
        if (member := opened.storages.get(storage.key)) is None or not member.plain:
            yield Shaped(name, dtype, shape, ())
            continue
        bits = re.search(r"\d+", dtype)
        is_view = math.prod(shape) * int(bits[0] if bits else 8) != 8 * member.size
        span = Span(member.header, starts[bisect_right(starts, member.header)])
        yield Shaped(name, dtype, shape, (span,), is_view)


def _of_npy(source: Source, offset: int, name: str) -> Shaped:
    order, kind, width, shape, start = arrays.npy_header(source, offset)
    dtype = f"{_KINDS[kind]}{8 * width}" if kind in _KINDS else "bool" if kind == "b" else f"void{8 * width}"
    spans = () if order == ">" else (Span(start, start + width * math.prod(shape)),)
    return Shaped(name, dtype, _shape(shape), spans)


def _of_npz(source: Source, archive: zips.Archive) -> Iterator[Shaped]:
    arrays_in = {name: member for name, member in archive.members.items() if name.endswith(".npy")}
    if not arrays_in or not all(member.plain for member in arrays_in.values()):
        raise Unreadable("it is compressed, or holds no arrays")
    for name, member in arrays_in.items():
        with suppress(Unreadable):  # Objects or strings.
            yield _of_npy(source, zips.data_offset(source, member), name.removesuffix(".npy"))


def _of_dcp(source: Source) -> Iterator[Shaped]:
    """Yield each tensor once, with the shape of all its shards together."""
    index, spans = fields(pickles.walk(source, 0, source.size).value), defaultdict[object, list[Span]](list)
    for key, place in fields(index.get("storage_data")).items():
        match fields(key).get("fqn"), fields(place):
            case str(name), {"relative_path": str(file), "offset": int(offset), "length": int(length)}:
                if not fields(place).get("transform_descriptors"):
                    spans[name].append(Span(offset, offset + length, file))
    for label, entry in fields(index.get("state_dict_metadata")).items():
        match label, fields(entry):
            case str(name), {"properties": Call(state=(Global(_, dtype), *_)), "size": shape}:
                yield Shaped(name, dtype, _shape(shape), tuple(spans[name]))
