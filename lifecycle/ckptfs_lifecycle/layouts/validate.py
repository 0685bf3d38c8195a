"""Pick the layout that a checkpoint's files belong to, and combine its checks with the general ones."""

from ckptfs_lifecycle.layouts import compare, contents, names, single
from ckptfs_lifecycle.layouts.custom import Custom
from ckptfs_lifecycle.layouts.frameworks import LAYOUTS, plain
from ckptfs_lifecycle.layouts.model import Case, Fault, Layout, MissingFiles, Summary, Verdict


def judge(case: Case, custom: Custom | None) -> Verdict:
    layout = _layout(case, custom)
    is_file = layout is single.LAYOUT
    foreign = layout is plain.LAYOUT and _is_foreign(case)
    fault: Fault | None = None
    leftovers: set[str] = set()
    try:
        if not foreign:
            _require_data(case, custom is not None or is_file)
            compare.require_nothing_deleted(case)
            thinned = contents.base(case.found.run) == names.WEIGHTS_ONLY and not is_file
            leftovers = _check_thinned(case) if thinned else layout.check(case)
    except Fault as error:
        fault = error
    mix = compare.mix(case, leftovers, custom.marker if custom else None)
    summary = layout.describe(case) if layout.describe else Summary(layout.name)
    return Verdict(
        fault=mix or (str(fault) if fault else None),
        mixed=mix is not None,
        step=case.found.step if summary.step is None else summary.step,
        metrics=contents.numbers(names.parse(contents.base(case.found.path)).metrics) | dict(summary.metrics),
        best=summary.best,
        layout=summary.layout,
        by_comparison=isinstance(fault, MissingFiles) and mix is None,
        foreign=foreign,
    )


def _layout(case: Case, custom: Custom | None) -> Layout:
    if "" in case.files:
        return single.LAYOUT
    return custom.layout if custom else next(layout for layout in LAYOUTS if layout.matches(case))


def _check_thinned(case: Case) -> set[str]:
    """Check only that the files are intact. The layout would require the optimizer that retention removed."""
    contents.require_intact(case.files, (name for name in case.files if not contents.is_extra(name)))
    return set()


def _is_foreign(case: Case) -> bool:
    """Whether the directory holds no training state. Samples and evaluations go under step_N too."""
    if not case.files or case.found.staging or any(map(contents.may_be_state, (*case.files, *case.before))):
        return False
    return case.found.layout != "hf" or not any(name.endswith(("config.json", ".md")) for name in case.files)


def _require_data(case: Case, any_file_counts: bool) -> None:
    if case.found.staging:
        raise Fault("it never got its final name")
    if not case.files:
        raise Fault("it is empty")
    data = (name for name in case.files if contents.base(name) not in ("commit_success.txt", "metrics"))
    if not any_file_counts and not any(map(contents.may_be_state, data)):
        raise Fault("it holds no weights or other training state")
