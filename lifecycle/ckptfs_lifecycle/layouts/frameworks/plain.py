"""Any other directory. Only the checks that apply to every layout apply to it."""

import re

from ckptfs_lifecycle.layouts import contents, names
from ckptfs_lifecycle.layouts.frameworks import dcp
from ckptfs_lifecycle.layouts.model import Case, Directory, Evidence, Layout, Summary

_COUNTER = r"(?:checkpoint|ckpt|chkpt|snapshot|(?:global[-_]?)?step|iter|iteration|epoch|update)[-_=.]?\d+"
_STEP_DIRECTORY = re.compile(
    rf"(?:(?:checkpoint|ckpt|model|best|last)[-_])*{_COUNTER}"
    rf"(?:[-_]{_COUNTER}|[-_][a-z_]*(?:loss|acc|ppl|score)[-_=]?-?\d+\.\d+|-last)*",
    re.IGNORECASE,
)
_PREFIXED = re.compile(r".+[-_](?:checkpoint|ckpt)[-_]\d+")
_REUSED = re.compile(
    r"(?:(?:checkpoint|ckpt)[-_])?(?:last|latest|best)(?:[-_](?:checkpoint|ckpt|model))?"
    r"|(?:checkpoint|ckpt)[-_]final"
)
_WEIGHTS = ("model.", "model-00001-of-", "optim", "pytorch_model", "adapter_model.")
_SURE_WEIGHTS = (
    *("model.safetensors", "model.pt", "model.rank", "model-00001-of-", "pytorch_model", "adapter_model."),
    *("net.pt", "weights.", ".tmp"),
)
_PARTS = ("net.", "weights.", "state.", "opt.", "ema.", "rank", "shard")
# A long number that is neither padded nor round is as likely a job's id.
_BARE_STEP = re.compile(r"[0-9]{1,3}|0[0-9]+|[0-9]+00")
_TRIALS = names.words(r"seeds?|folds?|ranks?|shards?|trials?|jobs?|runs|sweeps?")


def recognize(directory: Directory) -> Evidence:
    name = directory.final_name
    if _STEP_DIRECTORY.fullmatch(name):
        return Evidence.GENERIC_NAME
    if (_PREFIXED.fullmatch(name) or _REUSED.fullmatch(name)) and any(map(directory.holds, _WEIGHTS)):
        return Evidence.GENERIC_NAME
    return Evidence.GENERIC_NAME if _is_bare_step(directory) or _is_reused(directory) else Evidence.NONE


def _is_reused(directory: Directory) -> bool:
    """Whether a directory is named for one save, and nothing says that it holds several."""
    name, holds = directory.final_name, directory.holds
    fits = (name in ("last", "latest") and any(map(holds, _PARTS))) or (
        name == "checkpoint" and (_has_one_model(directory) or _has_ranks(directory))
    )
    return fits and not any(map(holds, ("model_", "model-", "best"))) and not directory.may_be_run()


def _has_one_model(directory: Directory) -> bool:
    holds = directory.holds
    is_pair = holds("net.pt") and holds("opt") and not (holds("net_") or holds("net-"))
    return is_pair or holds("model.safetensors") or holds("model.pt")


def _has_ranks(directory: Directory) -> bool:
    """Whether the first rank has a folder in it, with a file whose name has no step."""
    folders = filter(directory.holds, ("rank0", "rank_0", "rank-0"))
    return any(directory.has(f"{directory.path}/{f}", name) for f in folders for name in ("model.", "state."))


def _is_bare_step(directory: Directory) -> bool:
    """Whether a directory whose name is only a number holds weights, and nothing says that it is a run."""
    if not _BARE_STEP.fullmatch(directory.final_name) or _TRIALS.search(contents.base(directory.run)):
        return False
    return any(map(directory.holds, _SURE_WEIGHTS)) and not directory.may_be_run()


def describe(case: Case) -> Summary:
    return Summary("dcp" if contents.directories(case.files, dcp.FILE) else "directory")


LAYOUT = Layout("directory", recognize, lambda _: True, describe=describe)
