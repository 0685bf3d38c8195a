"""Array containers: numpy's npy and npz, and the length of an HDF5 file."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from ckptfs.formats import zips
from ckptfs.formats.base import Source, Tensor, Torn, Unreadable, contained
from ckptfs_accel import DType

NPY_MAGIC = b"\x93NUMPY"
HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"

_MAX_HEADER = 1 << 16
_DESCR = re.compile(rb"'descr': *(?:'([<>|])([biufcV])(\d{1,6})')?")
_SHAPE = re.compile(rb"'shape': *\(([\d, ]{0,700})\)")
_DTYPES = {
    b"f8": DType.F64,
    b"f4": DType.F32,
    b"f2": DType.F16,
    b"c8": DType.F32,
    b"c16": DType.F64,
    b"b1": DType.I8,
    b"V2": DType.I16,  # how numpy saves bfloat16; nothing says that it is one
    **{f"{sign}{width}".encode(): DType[f"I{8 * width}"] for sign in "iu" for width in (1, 2, 4, 8)},
}


class NpyHeader(NamedTuple):
    order: str
    kind: str
    width: int
    shape: tuple[int, ...]
    start: int


def npy_header(source: Source, offset: int) -> NpyHeader:
    lead = source.take(offset, 12)
    if not lead.startswith(NPY_MAGIC):
        raise Unreadable("it is not an array")
    start = 10 if lead[6] == 1 else 12
    length = int.from_bytes(lead[8:start], "little")
    if length > _MAX_HEADER:
        raise Unreadable("its header is too large")
    header = source.take(offset + start, length)
    descr, shape = _DESCR.search(header), _SHAPE.search(header)
    if not (descr and descr[1] and shape):
        raise Unreadable("it is not an array of numbers")
    lengths = tuple(map(int, re.findall(rb"\d+", shape[1])))
    return NpyHeader(descr[1].decode(), descr[2].decode(), int(descr[3]), lengths, offset + start + length)


def npy_tensor(source: Source, offset: int = 0, name: str = "") -> Tensor:
    order, kind, width, shape, start = npy_header(source, offset)
    source.require(start + (size := width * math.prod(shape)))
    dtype = DType.BYTES if order == ">" else _DTYPES.get(f"{kind}{width}".encode(), DType.BYTES)
    return Tensor(name, dtype, start, size)


def npz_tensors(source: Source, archive: zips.Archive) -> Iterator[Tensor]:
    for name, member in archive.members.items():
        if member.plain and name.endswith(".npy"):
            try:
                yield npy_tensor(source, zips.data_offset(source, member), name.removesuffix(".npy"))
            except Unreadable:
                continue  # objects or strings, beside arrays that we can read


def check_npz(source: Source, archive: zips.Archive) -> None:
    """Raise Torn if the last array is short. An interrupted np.savez still closes its archive properly."""
    if archive.members and all(name.endswith(".npy") for name in archive.members):
        name, member = max(archive.members.items(), key=lambda item: item[1].header)
        try:
            with contained():
                array = zips.opening(source, member, 2 * _MAX_HEADER)
                if array.head(len(NPY_MAGIC)) == NPY_MAGIC:
                    npy_tensor(array)  # np.load returns any other member as bytes.
        except Torn as error:
            raise Torn(f"is cut short in its array {name.removesuffix('.npy')!r}") from error
        except Unreadable:
            pass  # Objects or strings.


def hdf5_length(source: Source) -> int:
    """Return the length in the superblock, which HDF5 rewrites last. It ignores any bytes after that."""
    lead = source.take(0, 16)
    version = lead[8]
    if version > 3:
        raise Unreadable("its superblock is of an unknown version")
    width = lead[13] if version < 2 else lead[9]
    addresses = (24, 28, 12, 12)[version]
    length = int.from_bytes(source.take(addresses + 2 * width, width), "little")
    source.require(length)
    root_at = addresses + (5 if version < 2 else 3) * width
    root = int.from_bytes(source.take(root_at, width), "little")
    if root >= length or not any(source.take(root, 4)) or (version == 3 and lead[11] & 1):
        raise Torn("was never closed by HDF5")
    return length
