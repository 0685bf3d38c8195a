"""Pick the layout that a checkpoint's files belong to, and combine what it finds with the general checks."""

from collections.abc import Iterator

from ckptfs_lifecycle.layouts import contents, names, parts, single
from ckptfs_lifecycle.layouts.custom import Custom
from ckptfs_lifecycle.layouts.frameworks import LAYOUTS, plain
from ckptfs_lifecycle.layouts.model import Case, Fault, Inspection, Lack, Layout, Summary

_BOOKKEEPING = ("commit_success.txt", "metrics")
_LOADER = names.words("dataloader")


def inspect(case: Case, custom: Custom | None) -> Inspection:
    if "" in case.files:
        layout, lacks = single.LAYOUT, []
    else:
        layout = custom.layout if custom else next(layout for layout in LAYOUTS if layout.matches(case))
        lacks = [*_lacks_of_any(case, bool(custom)), *layout.expect(case), *parts.expect(case)]
    lack = max(lacks, key=lambda lack: lack.is_commit, default=None)
    summary = layout.describe(case) if layout.describe else Summary(layout.name)
    named = (name for name, node in case.files.items() if contents.is_payload(name, node))
    return Inspection(
        fault=_fault(case, layout),
        lacks=lack.text if lack else None,
        lacks_commit=bool(lack and lack.is_commit),
        has_optimizer=summary.has_optimizer
        or any(map(contents.mentions_optimizer, named))
        or ("" in case.files and contents.mentions_optimizer(contents.base(case.found.path))),
        step=case.found.step if summary.step is None else summary.step,
        records_step=summary.step is not None and summary.step == case.found.step,
        metrics=contents.numbers(names.parse(contents.base(case.found.path)).metrics) | dict(summary.metrics),
        best=summary.best,
        layout=summary.layout,
        foreign=layout is plain.LAYOUT and _is_foreign(case),
    )


def _fault(case: Case, layout: Layout) -> str | None:
    if case.found.staging:
        return "it never got its final name"
    try:
        settled = layout.check(case) | parts.check(case)
        rest = (name for name in case.files.keys() - settled if contents.is_payload(name, case.files[name]))
        contents.require_intact(case.files, rest)
    except Fault as error:
        return str(error)
    return None


def _lacks_of_any(case: Case, any_file_counts: bool) -> Iterator[Lack]:
    """Yield what is expected of a directory in every layout."""
    files = case.files
    data = [name for name in files if contents.base(name) not in _BOOKKEEPING and files[name].size]
    if not files:
        yield Lack("it is empty", is_commit=True)
    elif not any(any_file_counts or (contents.may_be_state(n) and not names.is_temporary(n)) for n in data):
        yield Lack("it holds no weights or other training state", is_commit=True)
    # A temporary file that is older than all else was left by an attempt that was then repeated.
    newest = max((node.version for name, node in files.items() if contents.is_payload(name, node)), default=0)
    for name, node in sorted(files.items()) if not any(map(contents.is_done_marker, files)) else ():
        if names.is_temporary(name) and node.version > newest:
            yield Lack(f"{name} never got its final name")
        elif node.kind == "file" and not node.size and name.endswith((".json", *names.STATE_SUFFIXES)):
            yield from () if contents.is_extra(name) else [Lack(f"{name} is empty")]


def _is_foreign(case: Case) -> bool:
    """Whether the directory holds no model. Samples and a data loader's state go under step_N too."""
    state = (name for name in case.files if contents.may_be_state(name) and not _LOADER.search(name))
    if not case.files or case.found.staging or any(state):
        return False
    return case.found.layout != "hf" or not any(name.endswith(("config.json", ".md")) for name in case.files)
