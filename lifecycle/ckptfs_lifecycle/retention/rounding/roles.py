"""Find the tensors that are known to be Adam's moments, and those that are named as fp32 masters.

A name alone proves nothing, since a model may have a buffer called `exp_avg`. Both moments must lie side by
side, with one shape, in what the file or its keys call an optimizer. A storage that anything else refers to
is left out.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum, auto
from itertools import pairwise
from typing import NamedTuple

from ckptfs.formats import safetensors, torch_files, zips
from ckptfs.formats.base import Source, Unreadable, contained
from ckptfs.formats.detect import tidy
from ckptfs.formats.pickles import Call, Global
from ckptfs.formats.shapes import DCP_INDEX, Shaped, Span, shapes_in
from ckptfs.formats.torch_files import Storage, storage_of
from ckptfs_accel import DType
from ckptfs_lifecycle.layouts import contents, names

_PAIR = ("exp_avg", "exp_avg_sq")
_MOMENTS = (*_PAIR, "max_exp_avg_sq")
_MASTERS = re.compile(
    r"master_(weight|param)s?|fp32_params?|fp32_from_fp16(_params)?"
    r"|(single_partition_of_)?fp32_groups(_flat)?|fp32_flat_groups"
)
_MODEL = names.words("model|module|weights|state_dict|ema|adapter")
_AVERAGED = names.words("(model)?(ema|swa)(model|params?|weights)?|averaged?|shadow|teacher")
_FLOATS = {"float64": DType.F64, "float32": DType.F32, "float16": DType.F16, "bfloat16": DType.BF16}
_FLOAT_STORAGES = {
    "DoubleStorage": DType.F64,
    "FloatStorage": DType.F32,
    "HalfStorage": DType.F16,
    "BFloat16Storage": DType.BF16,
}


class Role(Enum):
    MOMENT = auto()
    MASTER = auto()
    MODEL = auto()
    """It is, or may be, part of the model."""
    AVERAGE = auto()
    """It lies under a key for averaged weights. No later key changes that."""
    OPTIMIZER = auto()
    """It is somewhere in an optimizer's state."""
    OPTIMIZER_FILE = auto()
    """It is the top of a file that is named for the optimizer."""
    UNKNOWN = auto()


class Part(NamedTuple):
    """The bytes of a moment or of a master."""

    offset: int
    size: int
    dtype: DType
    role: Role
    crcs: tuple[int, ...] = ()
    """The offsets at which its file records the CRC-32 of those bytes."""


def optimizer_state(files: Mapping[str, Source]) -> dict[str, list[Part]]:
    """Return the parts of each of a save's files, in order. A file that is not understood has none."""
    found = defaultdict[str, set[Part]](set)
    for name, source in files.items():
        with suppress(Unreadable), contained():
            for file, part in list(_parts(name, source.rationed(), files)):
                found[file].update([part] if part.size else ())
    ordered = {name: sorted(parts, key=lambda part: part.offset) for name, parts in found.items()}
    return {name: parts for name, parts in ordered.items() if parts and _are_apart(parts)}


def is_averaged(name: object) -> bool:
    """Whether a name or a key stands for averaged weights. They are the model's, wherever they are kept."""
    return isinstance(name, str) and _AVERAGED.search(name) is not None


def _are_apart(parts: list[Part]) -> bool:
    return all(a.offset + a.size <= b.offset for a, b in pairwise(parts))


def _parts(name: str, source: Source, files: Mapping[str, Source]) -> Iterator[tuple[str, Part]]:
    if name.endswith(".distcp") or not contents.may_be_state(name) or contents.is_extra(name):
        return
    if is_averaged(name):
        return
    head, top = source.head(32), _role_of_file(name)
    if DCP_INDEX.fullmatch(contents.base(name)):
        yield from _of_dcp(name, source, top, files)
    elif head.startswith(zips.MAGIC):
        if (archive := zips.only_archive(source)).start == 0:
            yield from ((name, part) for part in _of_archive(source, archive, top))
    elif torch_files.LEGACY_MAGIC in head:
        value, places = torch_files.legacy_storages(source)
        for key, (role, dtype) in _storages(value, top).items():
            yield name, Part(*places[key], dtype, role)
    elif safetensors.matches(head):
        tidy(safetensors.tensors(source))  # It refuses tensors that overlap.
        for (start, end, _), dtype, role in _flat(shapes_in(name, *source) or (), top):
            if not (end - start) % dtype.width:
                yield name, Part(start, end - start, dtype, role)


def _role_of_file(name: str) -> Role:
    if _MODEL.search(contents.base(name)):
        return Role.MODEL
    return Role.OPTIMIZER_FILE if contents.is_optimizer(name) else _below(Role.UNKNOWN, name.split("/")[0])


def _below(role: Role, key: object) -> Role:
    """Return the role of what lies under a key. The first key that says anything decides."""
    if role not in (Role.UNKNOWN, Role.OPTIMIZER_FILE):
        return role
    if isinstance(key, str) and (key == "opt" or contents.is_optimizer(key)):
        return Role.OPTIMIZER
    if isinstance(key, str) and _MODEL.search(key):
        return Role.MODEL
    return Role.OPTIMIZER if role is Role.OPTIMIZER_FILE else role


def _of_archive(source: Source, archive: zips.Archive, top: Role) -> Iterator[Part]:
    orders = (member for name, member in archive.members.items() if name.endswith("/byteorder"))
    if any(source.take(zips.data_offset(source, each), each.size) != b"little" for each in orders):
        return
    if opened := torch_files.open_zip(source, archive):
        for key, (role, dtype) in _storages(opened.value, top).items():
            if (member := opened.storages[key]).plain and not member.size % dtype.width:
                offset = zips.data_offset(source, member)
                yield Part(offset, member.size, dtype, role, zips.crc_offsets(source, member))


class _Tensor(NamedTuple):
    storage: Storage
    shape: object
    attributes: object
    """They may hold other tensors."""


def _tensor(value: object) -> _Tensor | None:
    match value:
        case Call(Global(_, "_rebuild_tensor_v2"), (first, _, shape, *rest)) if storage := storage_of(first):
            return _Tensor(storage, shape, rest)
        case Call(Global(_, "_rebuild_parameter" | "_rebuild_parameter_with_state"), (inner, *rest)):
            pass
        case Call(Global(_, "_rebuild_from_type_v2"), (function, Global("torch", "Tensor"), args, *rest)):
            inner = Call(function, args)
        case _:
            return None
    found = _tensor(inner)
    return found and found._replace(attributes=[found.attributes, rest])


def _storages(root: object, top: Role) -> dict[str, tuple[Role, DType]]:
    """Return the storages of a pickle that only moments, or only masters, refer to."""
    uses = defaultdict[str, set[tuple[Role, DType | None]]](set)
    pending, seen = [(root, top)], dict[tuple[int, Role], object]()
    while pending:
        value, role = pending.pop()
        if storage := storage_of(value):
            uses[storage.key].add((Role.MODEL, None))
        elif isinstance(value, dict | list | tuple | Call) and (id(value), role) not in seen:
            seen[id(value), role] = value  # Keeping it keeps its id from being used again.
            if tensor := _tensor(value):
                uses[tensor.storage.key].add((role, _FLOAT_STORAGES.get(tensor.storage.kind)))
                pending.append((tensor.attributes, Role.MODEL))
            else:
                pending += _children(value, role)
    alone = ((key, *roles.pop()) for key, roles in uses.items() if len(roles) == 1)
    return {key: (role, dtype) for key, role, dtype in alone if dtype and _may_be_rounded(role, dtype)}


def _may_be_rounded(role: Role, dtype: DType) -> bool:
    return role is Role.MOMENT or (role is Role.MASTER and dtype == DType.F32)


def _children(value: object, role: Role) -> Iterator[tuple[object, Role]]:
    if isinstance(value, Call):
        yield value.items, role
        yield from ((part, Role.MODEL) for part in (value.function, value.args, value.state))
    elif isinstance(value, list | tuple):
        yield from ((child, _below(role, None)) for child in value)
    elif isinstance(value, dict):
        first, second = (_tensor(value.get(key)) for key in _PAIR)
        is_pair = first is not None and second is not None and first.shape == second.shape
        is_adam = is_pair and role in (Role.OPTIMIZER, Role.OPTIMIZER_FILE)
        for key, child in value.items():
            yield key, Role.MODEL
            is_master = isinstance(key, str) and _MASTERS.fullmatch(key) and role is not Role.MODEL
            if role is Role.AVERAGE or is_averaged(key):
                yield child, Role.AVERAGE
            elif is_adam and key in _MOMENTS and _tensor(child):
                yield child, Role.MOMENT
            elif is_master or (is_adam and key == "param"):
                yield child, Role.MASTER
            elif key == "state" and "param_groups" in value:
                yield child, Role.OPTIMIZER
            else:
                yield child, _below(role, key)


def _flat(tensors: Sequence[Shaped], top: Role) -> Iterator[tuple[Span, DType, Role]]:
    """Yield the moments and masters among tensors whose names are whole paths."""
    shapes = {tuple(re.split("[./]", tensor.name)): tensor.shape for tensor in tensors}
    uses = defaultdict[Span, set[tuple[Role, DType | None]]](set)
    for tensor in tensors:
        role = _flat_role(tuple(re.split("[./]", tensor.name)), shapes, top)
        for span in tensor.spans:
            uses[span].add((role, _FLOATS.get(tensor.dtype)))
    for span, roles in uses.items():
        role, dtype = roles.pop()
        if not roles and dtype and _may_be_rounded(role, dtype):
            yield span, dtype, role


def _flat_role(path: tuple[str, ...], shapes: Mapping[tuple[str, ...], object], top: Role) -> Role:
    def has(at: int, *keys: str) -> bool:
        return all(shapes.get((*path[:at], key, *path[at + 1 :])) == shapes[path] for key in keys)

    if any(map(is_averaged, path)):
        return Role.AVERAGE
    role: Role = Role.OPTIMIZER if top is Role.OPTIMIZER_FILE else top
    for at, key in enumerate(path):
        is_last = at == len(path) - 1
        # Megatron puts the moment's name before the parameter's.
        if role is Role.OPTIMIZER and has(at, *_PAIR) and (is_last or has(at, "fp32_param")):
            if key in _MOMENTS:
                return Role.MOMENT
            if key == "param":
                return Role.MASTER
        if role is not Role.MODEL and _MASTERS.fullmatch(key):
            return Role.MASTER
        role = _below(role, key)
    return role


def _of_dcp(name: str, index: Source, top: Role, files: Mapping[str, Source]) -> Iterator[tuple[str, Part]]:
    """Only the index names the tensors. Each piece of one is a torch archive of its own in some shard."""
    pieces = _flat(shapes_in(contents.base(name), *index) or (), top)
    for span, dtype, role in sorted(pieces, key=lambda piece: (piece[0].file, piece[0].start)):
        shard = files.get(file := posixpath.join(posixpath.dirname(name), span.file))
        if shard and file.endswith(".distcp"):
            source = shard.rationed()
            if (archive := zips.archive_ending_at(source, span.end)).start == span.start:
                yield from (
                    (file, part) for part in _of_archive(source, archive, role) if part.dtype == dtype
                )
