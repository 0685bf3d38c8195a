"""Lightning: one torch file, whose pickle holds the step and what ModelCheckpoint thinks best."""

import struct
from collections.abc import Iterator

from ckptfs.formats import torch_files, zips
from ckptfs.formats.base import Source, Unreadable
from ckptfs.formats.pickles import Call, fields
from ckptfs_lifecycle.layouts import contents
from ckptfs_lifecycle.layouts.model import Case, Directory, Evidence, Lack, Layout, PointerFile, Summary

_SCALARS = {"FloatStorage": struct.Struct("<f"), "DoubleStorage": struct.Struct("<d")}
_MAX_BEST = 10
"""With save_top_k=-1, which the file does not record, `best_k_models` lists every checkpoint."""


def recognize(directory: Directory) -> Evidence:
    """The sharded strategies write a directory where the file would be."""
    return Evidence.NAME if directory.final_name.endswith(".ckpt") else Evidence.NONE


def expect(case: Case) -> Iterator[Lack]:
    if ".metadata" in case.files and "meta.pt" not in case.files:
        yield Lack("meta.pt is missing", is_commit=True)


def describe_file(source: Source, file: torch_files.TorchZip) -> Summary | None:
    state = fields(file.value)
    if "pytorch-lightning_version" not in state:
        return None
    layout, best, metrics = "lightning", set(), {}
    for callback in map(fields, fields(state.get("callbacks")).values()):
        if callback.get("last_model_path"):
            layout = "lightning-last"
        if isinstance(monitor := callback.get("monitor"), str):
            top_k = fields(callback.get("best_k_models"))
            paths = [callback.get("best_model_path"), *(top_k if len(top_k) <= _MAX_BEST else ())]
            best |= {contents.base(path) for path in paths if isinstance(path, str) and path}
            metrics[monitor] = _scalar(source, file, callback.get("current_score"))
    return Summary(
        layout, contents.count(state.get("global_step")), contents.numbers(metrics), tuple(sorted(best))
    )


def _scalar(source: Source, file: torch_files.TorchZip, value: object) -> object:
    """Return the number in a tensor of no dimensions. Other values stay as they are."""
    match value:
        case Call(_, (reference, int(index), (), *_)):
            storage = torch_files.storage_of(reference)
            if storage and storage.kind in _SCALARS:
                member, element = file.storages[storage.key], _SCALARS[storage.kind]
                if not member.plain or not 0 <= index < member.size // element.size:
                    raise Unreadable("a score lies outside its storage")
                offset = zips.data_offset(source, member) + index * element.size
                return element.unpack(source.take(offset, element.size))[0]
    return value


LAYOUT = Layout(
    "lightning",
    recognize,
    lambda case: case.found.layout == "lightning",
    expect=expect,
    describe_file=describe_file,
    pointers=(PointerFile("last.ckpt", required_by="lightning-last"),),
    run_entries=("lightning_logs", "last.ckpt"),
)
