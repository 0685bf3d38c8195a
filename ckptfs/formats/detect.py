"""Tell a file's format from its first bytes, and hand it to that format's reader."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress

from ckptfs.formats import arrays, json_text, pickle_ends, pickles, safetensors, torch_files, zips
from ckptfs.formats.base import MAX_ENTRIES, ReadAt, Source, Tensor, Torn, Unreadable, contained
from ckptfs_accel import DType

_HEAD = 32
_TAIL = 4096
_MAX_PICKLED = 32 << 20
"""The most bytes of pickles in all the archives of one file. Each archive of a .distcp has about 200."""
PICKLES = (".pkl", ".pickle", ".pdparams", ".pdopt")
# Files of these types begin with a header, so one that is empty or begins with zeros was never written.
_HEADED = (*PICKLES, ".pt", ".pth", ".pth.tar", ".ckpt", ".safetensors", ".npz", ".npy", ".keras", ".zip")
_HDF5 = (".h5", ".hdf5")  # these may begin with a block of the user's
_PICKLE_STARTS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


def find_tensors(read: ReadAt, size: int) -> list[Tensor]:
    """Return the file's tensors, sorted, disjoint and uniquely named; none if it is not understood."""
    source = Source(read, size).rationed()
    with suppress(Unreadable), contained():
        head = source.head(_HEAD)
        if head.startswith(zips.MAGIC):
            return tidy(_zip_tensors(source))
        if head.startswith(arrays.NPY_MAGIC):
            return tidy([arrays.npy_tensor(source, name="array")])
        if head.startswith(_PICKLE_STARTS) and torch_files.LEGACY_MAGIC in head:
            return tidy(torch_files.legacy_tensors(source))
        if safetensors.matches(head):
            return tidy(safetensors.tensors(source))
    return []


def plain_members(read: ReadAt, size: int, least: int) -> list[Tensor]:
    """Return a zip's uncompressed members of `least` bytes or more, such as a .keras file's HDF5."""
    source = Source(read, size).rationed()
    with suppress(Unreadable), contained():
        if source.head(len(zips.MAGIC)) == zips.MAGIC:
            return tidy(
                Tensor(name, DType.BYTES, zips.data_offset(source, member), member.size)
                for name, member in zips.only_archive(source).members.items()
                if member.plain and member.size >= least
            )
    return []


def checked_type(name: str) -> str:
    """Return as much of a name's end as `structure_fault` goes by, besides the file's bytes."""
    return next((each for each in (*_HEADED, *_HDF5, ".distcp") if name.lower().endswith(each)), "")


def structure_fault(name: str, read: ReadAt, size: int) -> str | None:
    """Say why the file is torn, in a sentence that starts with `name`. In doubt, it is whole."""
    try:
        with contained():
            _check(name.lower(), Source(read, size).rationed())
    except Torn as error:
        return f"{name} {error}"
    except Unreadable:
        pass
    return None


def is_complete(name: str, read: ReadAt, size: int) -> bool:
    """Whether the format proves that the file was written to its end. In doubt, it was not."""
    with suppress(Unreadable), contained():
        _check(name.lower(), Source(read, size).rationed())
        return _has_its_end(name.lower(), Source(read, size).rationed())
    return False


def _has_its_end(name: str, source: Source) -> bool:
    """Whether a file that `_check` passed is of a format whose end cannot be mistaken."""
    head = source.head(_HEAD)
    if head.startswith(zips.MAGIC):
        return not name.endswith(".distcp")  # Another archive might have followed.
    if head.startswith(arrays.HDF5_MAGIC):
        return arrays.hdf5_length(source) == source.size
    if head.startswith(_PICKLE_STARTS):
        return torch_files.LEGACY_MAGIC in head or pickles.walk(source).end == source.size
    if safetensors.matches(head):  # Its writer sets the length first, so what is unwritten reads as zeros.
        last = max(safetensors.tensors(source), key=lambda tensor: (tensor.offset, tensor.size), default=None)
        if last is None or last.offset + last.size != source.size:
            return False
        tail = min(last.size, _TAIL)
        return any(source.take(source.size - tail, tail))
    if name.endswith(".json") and head.lstrip().startswith((b"{", b"[")):
        for _ in json_text.read(source, 0, source.size):
            pass
        return True
    return False


def _zip_tensors(source: Source) -> Iterator[Tensor]:
    """Yield the tensors of each archive. Only one archive's directory and pickle are in memory at a time."""
    backwards: list[list[Tensor]] = []
    count = pickled = 0
    for archive in zips.archives_backwards(source):
        if count > MAX_ENTRIES or pickled > _MAX_PICKLED:
            raise Unreadable("it holds too many archives")
        backwards.append(_archive_tensors(source, archive))
        count += max(1, len(backwards[-1]))
        pickled += sum(member.size for name, member in archive.members.items() if name.endswith("/data.pkl"))
    for ordinal, found in enumerate(reversed(backwards)):
        for tensor in found:
            if len(backwards) > 1 or not tensor.name:
                yield tensor._replace(name=f"{ordinal}/{tensor.name}".removesuffix("/"))
            else:
                yield tensor


def _archive_tensors(source: Source, archive: zips.Archive) -> list[Tensor]:
    opened = torch_files.open_zip(source, archive)
    return list(torch_files.zip_tensors(source, opened) if opened else arrays.npz_tensors(source, archive))


def tidy(found: Iterable[Tensor]) -> list[Tensor]:
    """Sort a reader's tensors, give each a name of its own, and refuse them if they overlap."""
    tensors: list[Tensor] = []
    uses: Counter[str] = Counter()
    end = 0
    for tensor in sorted((one for one in found if one.size), key=lambda one: one.offset):
        name, dtype, offset, size, _ = tensor
        if offset < end or len(tensors) >= MAX_ENTRIES:
            raise Unreadable("its tensors overlap or are too many")
        end = offset + size
        # Names are stored as text, and "#" is kept for telling equal ones apart.
        name = name.encode(errors="replace").decode().replace("\0", "?").replace("#", "?")
        uses[name] += 1
        name += f"#{uses[name]}" if uses[name] > 1 else ""
        tensors.append(
            tensor._replace(name=name, dtype=DType.BYTES if tensor.content % dtype.width else dtype)
        )
    return tensors


def _check(name: str, source: Source) -> None:
    head = source.head(_HEAD)
    if head.startswith(zips.MAGIC):
        if name.endswith(".distcp"):
            torch_files.open_zip(source, zips.archive_ending_at(source, source.size))
        elif not torch_files.open_zip(source, archive := zips.only_archive(source)):
            arrays.check_npz(source, archive)
    elif head.startswith(arrays.NPY_MAGIC):
        arrays.npy_tensor(source)
    elif head.startswith(arrays.HDF5_MAGIC):
        arrays.hdf5_length(source)
    elif head.startswith(_PICKLE_STARTS) and torch_files.LEGACY_MAGIC in head:
        torch_files.check_legacy(source)
    elif head.startswith(_PICKLE_STARTS) and name.endswith(PICKLES):
        pickle_ends.check(source)
    elif name.endswith(".safetensors") and safetensors.matches(head):
        safetensors.tensors(source)
    elif name.endswith(_HEADED + _HDF5):
        _check_unrecognised(name, head)


def _check_unrecognised(name: str, head: bytes) -> None:
    if not head:
        raise Torn("is empty")
    if not any(head) and not name.endswith(_HDF5):
        raise Torn("has only zeros where its header should be")
    magics = (zips.MAGIC, arrays.NPY_MAGIC, arrays.HDF5_MAGIC, b"\x80\x02" + torch_files.LEGACY_MAGIC)
    if any(magic.startswith(head) for magic in magics) or (name.endswith(".safetensors") and len(head) < 9):
        raise Torn("is cut short")
