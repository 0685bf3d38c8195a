"""A checkpoint that is one file. It cannot load if it is empty or cut short."""

from ckptfs.formats import torch_files
from ckptfs.formats.base import Unreadable
from ckptfs.formats.pickles import fields
from ckptfs_lifecycle.layouts import contents, names
from ckptfs_lifecycle.layouts.frameworks import LAYOUTS
from ckptfs_lifecycle.layouts.model import Case, Fault, Layout, Summary

_STEP_KEYS = ("global_step", "step", "iteration", "iter_num")


def describe(case: Case) -> Summary:
    try:
        source = contents.source(case.files[""])
        file = torch_files.load(source)
        state = fields(file.value)
        has_optimizer = any(contents.mentions_optimizer(key) and value for key, value in state.items())
        for layout in LAYOUTS:
            if summary := layout.describe_file(source, file):
                return summary._replace(has_optimizer=has_optimizer or summary.has_optimizer)
    except Unreadable:
        return Summary(case.found.layout)
    counted = [contents.count(state.get(key)) for key in _STEP_KEYS]
    step = next((step for step in counted if step is not None), None)
    if (named := case.found.step) is not None:  # The name has the last word, and the file can only agree.
        step = named if named in (*counted, contents.count(state.get("epoch"))) else None
    metrics = {key: value for key, value in contents.numbers(state).items() if names.METRIC_WORDS.search(key)}
    return Summary(case.found.layout, step, metrics, has_optimizer=has_optimizer)


def check(case: Case) -> set[str]:
    name, node = contents.base(case.found.path), case.files[""]
    if node.kind == "file":
        fault = contents.torn(name, node) if node.size else f"{name} is empty"
        if fault:
            raise Fault(fault)
    return {""}


LAYOUT = Layout("file", check=check, describe=describe)
