"""A checkpoint that is one file. It is whole when its structure is complete."""

from ckptfs.formats import structure_fault, torch_files
from ckptfs.formats.base import Unreadable
from ckptfs.formats.pickles import fields
from ckptfs_lifecycle.layouts import contents, names
from ckptfs_lifecycle.layouts.frameworks import LAYOUTS
from ckptfs_lifecycle.layouts.model import Case, Fault, Layout, Summary

_STEP_KEYS = ("global_step", "step", "iteration", "iter_num")
_METRIC = names.words("loss|acc|accuracy|ppl|perplexity|score|metric|reward")


def describe(case: Case) -> Summary:
    try:
        source = contents.source(case.files[""])
        file = torch_files.load(source)
        state = fields(file.value)
        for layout in LAYOUTS:
            if summary := layout.describe_file(source, file):
                return summary
    except Unreadable:
        return Summary(case.found.layout)
    steps = (case.found.step, *(contents.count(state.get(key)) for key in _STEP_KEYS))
    metrics = {key: value for key, value in contents.numbers(state).items() if _METRIC.search(key)}
    return Summary(case.found.layout, next((step for step in steps if step is not None), None), metrics)


def check(case: Case) -> set[str]:
    name, node = contents.base(case.found.path), case.files[""]
    if node.kind == "file":
        fault = structure_fault(name, node.read, node.size) if node.size else f"{name} is empty"
        if fault:
            raise Fault(fault)
    return set()


LAYOUT = Layout("file", check=check, describe=describe)
