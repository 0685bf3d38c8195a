"""A checkpoint that is one file. It is whole when its format says so."""

from ckptfs.formats import structure_fault, torch_files
from ckptfs.formats.base import Unreadable
from ckptfs.formats.pickles import fields
from ckptfs_lifecycle.layouts import contents, lightning, names
from ckptfs_lifecycle.layouts.model import Case, Facts, Fault

_STEP_KEYS = ("global_step", "step", "iteration", "iter_num")
_METRIC = names.words("loss|acc|accuracy|ppl|perplexity|score|metric|reward")


def describe(case: Case) -> Facts:
    try:
        source = contents.source(case.files[""])
        file = torch_files.load(source)
        state = fields(file.value)
        if lightning.matches(state):
            return lightning.describe(source, file)
    except Unreadable:
        return Facts(case.found.layout)
    steps = (case.found.step, *(contents.count(state.get(key)) for key in _STEP_KEYS))
    metrics = {key: value for key, value in contents.numbers(state).items() if _METRIC.search(key)}
    return Facts(case.found.layout, next((step for step in steps if step is not None), None), metrics)


def check(case: Case) -> set[str]:
    name, node = contents.base(case.found.path), case.files[""]
    if node.kind == "file":
        fault = structure_fault(name, node.read, node.size) if node.size else f"{name} is empty"
        if fault:
            raise Fault(fault)
    return set()
