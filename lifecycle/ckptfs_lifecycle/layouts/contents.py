"""Classify a checkpoint's files, and read the small ones."""

import math
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

from ckptfs.formats import checked_type, is_complete, json_text, pickles, structure_fault, torch_files
from ckptfs.formats.base import Source, Torn, Unreadable
from ckptfs_lifecycle.layouts import names
from ckptfs_lifecycle.layouts.model import Fault, Listing, Node

_REPORTS = (".md", ".log", ".out", ".err", ".csv", ".tsv", ".jsonl", ".html", ".pdf", ".parquet")
_MEDIA = (".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp", ".wav", ".mp3", ".mp4")
_CONFIGS = (".json", ".json.gz", ".yaml", ".yml", ".toml", ".txt", ".py", ".sh", ".jinja")
_ADDED = names.words(
    r"evals?|evaluation|results?|preds?|predictions|samples?|logs?|tfevents|exports?|exported|merged|converted"
)
_DONE = re.compile(r"[._]?(done|success|completed?|finished|committed|ready)(\.txt|\.marker)?", re.IGNORECASE)
_OPTIMIZER = names.words(r"optim|optimizers?|opt_state|pdopt")
_WEIGHTS = names.words(r"model|weights")
_NEEDED = names.words(r"model|weights|params|optim|optimizer|scheduler|scaler|states?|ckpt|checkpoint")
_TENSORFLOW_DATA = re.compile(r"\.data-\d{5}-of-\d{5}$")
_RESUME_ONLY = names.words(r"scheduler|scaler|rng|random_states")
_OPEN_ENDED = (".npz", ".h5", ".hdf5", ".keras", ".msgpack", ".eqx", ".nemo")
_LARGE = 64 << 10
_MAX_KEYS = 10_000


def base(name: str) -> str:
    return name.rpartition("/")[2]


def is_extra(name: str) -> bool:
    """Whether no resume needs the file: a report, a temporary file, or derived output."""
    return name.lower().endswith(_REPORTS + _MEDIA) or bool(_ADDED.search(name)) or names.is_temporary(name)


def is_done_marker(name: str) -> bool:
    return _DONE.fullmatch(name) is not None


def may_be_state(name: str) -> bool:
    if name.lower().endswith(_REPORTS + _MEDIA + _CONFIGS) or "tfevents" in name:
        return False
    return not is_done_marker(name)


def holds_tensors(name: str, size: int) -> bool:
    """Whether the file holds training state, which each save writes anew."""
    if is_extra(name) or base(name) == "training_args.bin":
        return False
    is_known = name.lower().endswith(names.STATE_SUFFIXES) or _TENSORFLOW_DATA.search(name) is not None
    return is_known or (may_be_state(name) and size >= _LARGE)


def is_payload(name: str, node: Node) -> bool:
    return holds_tensors(name, node.size)


def proves_whole(name: str, node: Node) -> bool:
    """Whether the file's format shows that it is complete, even if its writer never closed it."""
    return node.kind == "file" and is_complete(name, node.read, node.size)


def is_open_ended(name: str) -> bool:
    """Whether an exception in its writer can leave a file that looks whole and lacks tensors."""
    return name.lower().endswith(_OPEN_ENDED) and not is_extra(name)


def torn(name: str, node: Node) -> str | None:
    """Say why the file is cut short or malformed, if it is."""
    return None if node.intact_as == checked_type(name) else structure_fault(name, node.read, node.size)


def is_training_state(name: str) -> bool:
    """Whether only a resume needs the file, so that people delete it to make a checkpoint smaller."""
    return is_optimizer(name) or bool(_RESUME_ONLY.search(name) and not _WEIGHTS.search(name))


def is_optimizer(name: str) -> bool:
    """Whether the file holds optimizer state and no weights. Megatron's model_optim_rng.pt holds both."""
    return any(_OPTIMIZER.search(part) and not _WEIGHTS.search(part) for part in name.split("/"))


def mentions_optimizer(name: object) -> bool:
    """Whether a file's name or a key in a file stands for optimizer state, perhaps among other things."""
    return isinstance(name, str) and (name == "opt" or _OPTIMIZER.search(name) is not None)


def directories(files: Iterable[str], pattern: re.Pattern[str]) -> list[str]:
    """Return the directories that hold a file of this name, each as a prefix of its files' names."""
    return sorted({name.removesuffix(base(name)) for name in files if pattern.fullmatch(base(name))})


def within(files: Listing, prefix: str) -> Listing:
    return {name.removeprefix(prefix): node for name, node in files.items() if name.startswith(prefix)}


def require(files: Listing, name: str, size: int = 0) -> Node:
    node = files.get(name)
    if node is None:
        raise Fault(f"{name} is missing")
    if node.kind == "file" and node.size < size:
        raise Fault(f"{name} is cut short: it has {node.size} of {size} bytes")
    return node


def require_intact(files: Listing, wanted: Iterable[str]) -> None:
    """Raise `Fault` if a file of tensors is cut short. An empty one counts if its name says it is needed."""
    for name in sorted(wanted):
        node = files[name]
        if node.kind != "file" or not name.lower().endswith(names.STATE_SUFFIXES):
            continue
        if not node.size and _NEEDED.search(base(name)):
            raise Fault(f"{name} is empty")
        if node.size and (fault := torn(name, node)):
            raise Fault(fault)


def source(node: Node) -> Source:
    if node.kind != "file":
        raise Unreadable("it is not a regular file")
    return Source(node.read, node.size)


def json_object(node: Node | None) -> dict[str, Any] | None:
    """Parse a JSON file. Return None if it is missing or torn, and no entries if it is unreadable.

    Of a large file, the lists and objects are left out. `json_entries` reads those.
    """
    if node is None:
        return None
    found: dict[str, Any] = {}
    try:
        for key, value in json_text.read(source(node), 0, node.size):
            is_plain = isinstance(value, str | int | float) and len(found) < _MAX_KEYS
            if key is not None and (is_plain or node.size <= json_text.WINDOW):
                found[key] = value
    except Torn:
        return None
    except Unreadable:
        pass
    return found


def json_entries(node: Node, key: str) -> Iterator[object]:
    """Yield the values in the list or object under a key of a JSON file. Raises `Unreadable`."""
    for name, value in json_text.read(source(node), 0, node.size):
        if name == key:
            yield from (each for _, each in json_text.entries(value))


def require_json(files: Listing, name: str) -> dict[str, Any]:
    value = json_object(require(files, name))
    if value is None:
        raise Fault(f"{name} is cut short or is not JSON")
    return value


def torch_fields(node: Node | None) -> dict[object, object]:
    """Return the top-level entries of a file from torch.save, or none if it cannot be read."""
    try:
        return pickles.fields(torch_files.load(source(node)).value) if node else {}
    except Unreadable:
        return {}


def count(value: object) -> int | None:
    return value if type(value) is int and 0 <= value < 1 << 63 else None


def first_absent(ranks: Container[int], total: int) -> int | None:
    return next((rank for rank in range(total) if rank not in ranks), None)


def numbers(values: Mapping[Any, object]) -> dict[str, float]:
    return {
        key: float(value)
        for key, value in values.items()
        if isinstance(key, str)
        and ((type(value) is int and abs(value) < 1 << 63) or (type(value) is float and math.isfinite(value)))
    }
