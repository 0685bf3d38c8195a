"""Files from torch.save: a pickle that refers to storages, in a zip or in the legacy stream."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ckptfs.formats import pickles, zips
from ckptfs.formats.base import Source, Tensor, Torn, Unreadable, contained
from ckptfs.formats.pickles import Call, Global, Persistent
from ckptfs_accel import DType

LEGACY_MAGIC = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
_MAX_NAME = 400
_MAX_DEPTH = 1000
_BOOKKEEPING = {"version", "byteorder", "serialization_id", ".format_version", ".storage_alignment"}

_STORAGES = {
    "DoubleStorage": DType.F64,
    "FloatStorage": DType.F32,
    "BFloat16Storage": DType.BF16,
    "HalfStorage": DType.F16,
    "LongStorage": DType.I64,
    "IntStorage": DType.I32,
    "ShortStorage": DType.I16,
    "CharStorage": DType.I8,
    "ByteStorage": DType.I8,
    "BoolStorage": DType.I8,
    "ComplexFloatStorage": DType.F32,
    "ComplexDoubleStorage": DType.F64,
}
# Newer types have an untyped storage, and the tensor names the type. The fnuz types have other NaNs.
_UNTYPED = {
    "float8_e4m3fn": DType.F8_E4M3,
    "float8_e5m2": DType.F8_E5M2,
    "uint16": DType.I16,
    "uint32": DType.I32,
    "uint64": DType.I64,
}


class Storage(NamedTuple):
    key: str
    kind: str
    elements: int


class TorchZip(NamedTuple):
    value: object
    storages: dict[str, zips.Member]


def storage_of(value: object) -> Storage | None:
    match value:
        case Persistent(("storage", Global(_, kind), str(key), _, int(count), *_)):
            return Storage(key, kind, count)
    return None


def open_zip(source: Source, archive: zips.Archive) -> TorchZip | None:
    """Read the pickle and check that its storages are there. Return None if torch did not write the archive.

    An interrupted torch.save still closes its archive properly, so the zip alone proves nothing.
    """
    names = archive.members
    prefix = next(iter(names), "").partition("/")[0]
    member = names.get(f"{prefix}/data.pkl")
    if member is None:
        if names and all(name.rpartition("/")[2] in _BOOKKEEPING for name in names):
            raise Torn("is a torch archive with nothing in it")
        return None
    if not member.plain:
        raise Unreadable("its pickle is compressed")
    pickle = pickles.walk(source, zips.data_offset(source, member), member.size)
    keys = {storage.key for storage in map(storage_of, pickle.persistent) if storage}
    found = {key: names[name] for key in keys if (name := f"{prefix}/data/{key}") in names}
    if len(found) < len(keys):
        raise Torn(f"holds only {len(found)} of its {len(keys)} storages")
    return TorchZip(pickle.value, found)


def zip_tensors(source: Source, opened: TorchZip) -> Iterator[Tensor]:
    """Yield each storage once, under the key path of the first tensor that uses it."""
    left = dict(opened.storages)
    for name, storage, dtype in _named_storages(opened.value):
        member = left.pop(storage.key, None)
        if member and member.plain:
            yield Tensor(name, dtype, zips.data_offset(source, member), member.size)


def _named_storages(root: object) -> Iterator[tuple[str, Storage, DType]]:
    for path, value in named_tensors(root):
        if storage := storage_of(value):
            yield path, storage, _STORAGES.get(storage.kind, DType.BYTES)
        elif tensor := _plain_tensor(value):
            yield path, *tensor


def named_tensors(root: object) -> Iterator[tuple[str, object]]:
    """Yield, under its key path, each call that rebuilds a plain tensor, and each storage outside those."""
    seen: set[int] = set()
    pending = [iter([("", root)])]
    while pending:
        for path, value in pending[-1]:
            if isinstance(value, Persistent) and storage_of(value):
                yield path, value
            elif isinstance(value, dict | list | tuple | Call) and id(value) not in seen:
                seen.add(id(value))
                if _plain_tensor(value):
                    yield path, value
                else:
                    if len(pending) > _MAX_DEPTH:
                        raise Unreadable("its pickle is nested too deeply")
                    pending.append(_children(path, value))
                    break
        else:
            pending.pop()


def _plain_tensor(value: object) -> tuple[Storage, DType] | None:
    match value:
        case Call(Global(_, "_rebuild_tensor_v2"), (first, *_)) if storage := storage_of(first):
            return storage, _STORAGES.get(storage.kind, DType.BYTES)
        case Call(Global(_, "_rebuild_tensor_v3"), (first, _, _, _, _, _, Global(_, dtype), *_)):
            if storage := storage_of(first):
                return storage, _UNTYPED.get(dtype, DType.BYTES)
    return None


def _children(path: str, value: object) -> Iterator[tuple[str, object]]:
    entries: Iterable[tuple[object, object]] = ()
    if isinstance(value, Call):
        if value.name.startswith("_rebuild") and isinstance(value.args, tuple):
            yield from ((path, argument) for argument in value.args[:8])
        yield from ((path, part) for part in (value.items, value.state, value.args))
    elif isinstance(value, dict):
        entries = value.items()
    elif isinstance(value, list | tuple):
        entries = enumerate(value)
    for position, (key, child) in enumerate(entries):
        if isinstance(child, dict | list | tuple | Call | Persistent):
            label = key[:_MAX_NAME] if isinstance(key, str) else key if isinstance(key, int) else position
            yield (f"{path}/{label}" if path else str(label))[-_MAX_NAME:], child


def check_legacy(source: Source) -> None:
    _open_legacy(source)


def _open_legacy(source: Source) -> tuple[list[pickles.Pickle], dict[str, Storage]]:
    """Read a legacy file's five pickles, and check that it has each storage, after its 8-byte length."""
    found: list[pickles.Pickle] = []
    for _ in range(5):
        found.append(pickles.walk(source, found[-1].end if found else 0))
    references = (reference for pickle in found for reference in pickle.persistent)
    storages = {storage.key: storage for storage in map(storage_of, references) if storage}
    source.require(found[-1].end + sum(8 + _bytes_of(storage) for storage in storages.values()))
    return found, storages


def _bytes_of(storage: Storage) -> int:
    return storage.elements * _STORAGES.get(storage.kind, DType.I8).width


def legacy_storages(source: Source) -> tuple[object, dict[str, tuple[int, int]]]:
    """Return the inert value, and each storage's offset and size. The last pickle gives their order."""
    (*_, saved, order), storages = _open_legacy(source)
    if not isinstance(order.value, list):
        raise Unreadable("it does not list its storages")
    places, end = {}, order.end
    for storage in map(storages.__getitem__, order.value):
        if int.from_bytes(source.take(end, 8), "little") != storage.elements or storage.key in places:
            raise Unreadable("a storage is not of the size that its pickle says")
        places[storage.key], end = (end + 8, _bytes_of(storage)), end + 8 + _bytes_of(storage)
    source.require(end)
    return saved.value, places


def legacy_tensors(source: Source) -> Iterator[Tensor]:
    """Yield each storage once, as `zip_tensors` does."""
    value, places = legacy_storages(source)
    for name, storage, dtype in _named_storages(value):
        if place := places.pop(storage.key, None):
            yield Tensor(name, dtype, *place)


@contained()
def load(source: Source) -> TorchZip:
    """Return the inert value of a torch zip, and its storages by key."""
    opened = open_zip(source, zips.only_archive(source)) if source.head(4) == zips.MAGIC else None
    if opened is None:
        raise Unreadable("it is not a torch archive")
    return opened
