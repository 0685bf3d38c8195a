"""Pick the layout that a checkpoint's files belong to, and combine its findings with the general ones."""

from ckptfs_lifecycle.layouts import compare, contents, deepspeed, hf, megatron, names, orbax, plain, single
from ckptfs_lifecycle.layouts.custom import Custom
from ckptfs_lifecycle.layouts.model import Case, Fault, Layout, MissingFiles, Verdict


def judge(case: Case, custom: Custom | None) -> Verdict:
    layout = _layout(case, custom)
    foreign = layout is plain and _is_foreign(case)
    fault: Fault | None = None
    leftovers: set[str] = set()
    try:
        if not foreign:
            _require_data(case, custom is not None or layout is single)
            compare.require_nothing_deleted(case)
            thinned = contents.base(case.found.run) == names.WEIGHTS_ONLY and layout is not single
            leftovers = _check_thinned(case) if thinned else layout.check(case)
    except Fault as error:
        fault = error
    mix = compare.mix(case, leftovers, custom.marker if custom else None)
    facts = layout.describe(case)
    return Verdict(
        fault=mix or (str(fault) if fault else None),
        mixed=mix is not None,
        step=case.found.step if facts.step is None else facts.step,
        metrics=contents.numbers(names.parse(contents.base(case.found.path)).metrics) | dict(facts.metrics),
        best=facts.best,
        layout=facts.layout,
        by_comparison=isinstance(fault, MissingFiles) and mix is None,
        foreign=foreign,
    )


def _layout(case: Case, custom: Custom | None) -> Layout:
    if "" in case.files:
        return single
    if custom:
        return custom
    if hf.matches(case):
        return hf
    if megatron.matches(case):
        return megatron
    if any(map(deepspeed.FILE.fullmatch, (*case.files, *case.before))):
        return deepspeed
    if case.found.layout == "orbax" or contents.directories(case.files, orbax.FILE):
        return orbax
    return plain


def _check_thinned(case: Case) -> set[str]:
    """Its layout would miss the optimizer, which was dropped on purpose."""
    contents.require_intact(case.files, (name for name in case.files if not contents.is_extra(name)))
    return set()


def _is_foreign(case: Case) -> bool:
    """Samples and evaluations are often filed under step_N too."""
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
