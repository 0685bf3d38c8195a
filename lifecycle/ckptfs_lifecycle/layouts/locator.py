"""Tell from names alone whether a directory is one checkpoint.

To take a run for a checkpoint is the worse mistake: its checkpoints would be pruned or set aside as one.
So a directory needs a name or a file that only checkpoints have, and nothing in it that runs have.
"""

import re
from collections.abc import Callable
from functools import partial
from string import digits

from ckptfs_lifecycle.layouts import names
from ckptfs_lifecycle.layouts.model import Found, Has
from ckptfs_lifecycle.layouts.pointer_files import TRACKER

Holds = Callable[[str], bool]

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
_TRAINER = re.compile(r"checkpoint-\d+")
_WEIGHTS = ("model.", "model-00001-of-", "optim", "pytorch_model", "adapter_model.")
_DEEPSPEED = ("mp_rank_00_model_states.pt", "zero_pp_rank_", "bf16_zero_pp_rank_")
_ORBAX = ("_CHECKPOINT_METADATA", "_METADATA", "manifest.ocdbt")
_ORBAX_ITEMS = ("default", "metrics", "items", "state", "params", "commit_success.txt")
_OF_RUNS = ("checkpoints", "ckpts", "events.out.", "lightning_logs", "wandb", "runs", "last.ckpt", TRACKER)
_COUNTED = ("checkpoint", "ckpt", "step", "global_step", "iter", "epoch")
_SIBLING_PROBES = 24


def directory(run: str, name: str, has: Has) -> Found | None:
    path = f"{run}/{name}" if run else name
    holds = partial(has, path)
    final = names.final_name(name)
    layout = _by_content(holds)
    if ".orbax-checkpoint-tmp" in name:
        layout = "orbax"
    elif _TRAINER.fullmatch(final):
        layout = None if _numbered(holds, "checkpoint-") and not _own(holds, "checkpoint-", final) else "hf"
    else:
        layout = _by_name(run, final, has, holds, layout) or layout
        if layout and _is_run(holds, final):
            return None
    if layout is None:
        return None
    series, step, _ = names.parse(final)
    return Found(path, run, layout, "global_step*" if layout == "deepspeed" else series, step, final != name)


def _by_content(holds: Holds) -> str | None:
    if holds("_"):
        if _numbered(holds, "__"):
            return "dcp"
        if any(map(holds, _ORBAX)):
            return "orbax"
    return "deepspeed" if any(map(holds, _DEEPSPEED)) else None


def _by_name(run: str, name: str, has: Has, holds: Holds, content: str | None) -> str | None:
    if re.fullmatch(r"iter_\d{7,}", name) or (name == "release" and has(run, TRACKER)):
        return "megatron"
    if name.endswith(".ckpt"):
        return "lightning"
    if content:
        return content
    if re.fullmatch(r"global_step\d+", name):
        return "deepspeed"
    if _STEP_DIRECTORY.fullmatch(name):
        return "directory"
    if _PREFIXED.fullmatch(name) or _REUSED.fullmatch(name):
        return "directory" if any(map(holds, _WEIGHTS)) else None
    # A bare number is as often a job's id. Orbax picks it even when it is empty or half deleted.
    if name.isascii() and name.isdigit() and (not holds("") or any(map(holds, _ORBAX_ITEMS))):
        return "orbax" if _has_orbax_step(run, has) else None
    return None


def _has_orbax_step(run: str, has: Has) -> bool:
    """Look at a few of the run's numbered directories, spelling their names digit by digit."""
    pending = [""]
    for _ in range(_SIBLING_PROBES):
        if not pending:
            break
        prefix = pending.pop()
        if prefix and has(f"{run}/{prefix}" if run else prefix, _ORBAX[0]):
            return True
        pending += [prefix + digit for digit in digits if has(run, prefix + digit)]
    return False


def _numbered(holds: Holds, prefix: str) -> bool:
    return holds(prefix) and any(holds(prefix + digit) for digit in digits)


def _own(holds: Holds, prefix: str, name: str) -> bool:
    """Whether it holds a file that repeats its own number, as step_5/step_5.pt does."""
    return any(holds(f"{prefix}{number}.") for number in re.findall(r"\d+", name))


def _is_run(holds: Holds, name: str) -> bool:
    if any(map(holds, _OF_RUNS)):
        return True
    for word in filter(holds, _COUNTED):
        for prefix in (word, f"{word}-", f"{word}_", f"{word}="):
            ranks = word in ("checkpoint", "ckpt") and holds(f"{prefix}0.")
            if _numbered(holds, prefix) and not ranks and not _own(holds, prefix, name):
                return True
    return False
