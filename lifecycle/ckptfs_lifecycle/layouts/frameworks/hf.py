"""Hugging Face Trainer: `trainer_state.json` is written last, except for slower ranks' RNG files."""

import math
import re
from contextlib import suppress

from ckptfs.formats.base import Unreadable
from ckptfs.formats.pickles import fields
from ckptfs_lifecycle.layouts import contents, parts
from ckptfs_lifecycle.layouts.frameworks import deepspeed
from ckptfs_lifecycle.layouts.model import (
    Case,
    Directory,
    Evidence,
    Fault,
    Layout,
    Listing,
    MissingFiles,
    Summary,
)

STATE = "trainer_state.json"
_DIRECTORY = re.compile(r"checkpoint-\d+")
_MAX_METRICS = 10_000
_ARGUMENTS = "training_args.bin"
_RNG = re.compile(r"rng_state(?:_(\d+))?\.pth")
_OWN = re.compile(
    r"(adapter_|pytorch_)?model[^/]*|[^/]+/adapter_model\.\w+|optimizer\.\w+|scheduler\.pt|scaler\.pt"
    r"|rng_state[^/]*|training_args\.bin"
)
_BESIDE_WEIGHTS = re.compile(r"rng_state.*|scheduler\.pt|scaler\.pt|training_args\.bin|latest|.*\.metadata")
_CUSTOM_LOOP_FILE = re.compile(r"optim|scheduler|states?[._]")


def recognize(directory: Directory) -> Evidence:
    if not _DIRECTORY.fullmatch(directory.final_name):
        return Evidence.NONE
    nested = directory.holds_numbered("checkpoint-") and not directory.holds_own_number("checkpoint-")
    return Evidence.RUN if nested else Evidence.CERTAIN


def matches(case: Case) -> bool:
    """Accelerate and hand-written loops use the name checkpoint-N too, so look for the Trainer's files."""
    if STATE in case.files or _ARGUMENTS in case.files:
        return True
    others = any(name.startswith("random_states_") for name in case.files)
    return not others and (STATE in case.earlier or STATE in case.replaced)


def require_not_first_attempt(case: Case) -> None:
    """Fail if the checkpoint may be the start of a run's first Trainer save.

    The Trainer begins with `save_pretrained`, so a torn save looks like an export. Only an earlier
    checkpoint of the same shape shows that it is one.
    """
    files = case.files
    pretrained = "transformers_version" in (contents.json_object(files.get("config.json")) or {})
    adapter = any(name.startswith("adapter_") for name in files)
    own = any(contents.is_done_marker(name) or _CUSTOM_LOOP_FILE.search(name) for name in files)
    if case.found.layout == "hf" and (pretrained or adapter) and not own and not case.before:
        raise MissingFiles(f"{STATE} is missing, and no other checkpoint of the run does without it")


def describe(case: Case) -> Summary:
    state = contents.json_object(case.files.get(STATE)) or {}
    step = contents.count(state.get("global_step"))
    metrics: dict[str, float] = {}
    with suppress(Unreadable):
        for entry in contents.json_entries(case.files[STATE], "log_history") if state else ():
            if isinstance(entry, dict) and entry.get("step") == step and len(metrics) < _MAX_METRICS:
                metrics |= contents.numbers(entry)
    metrics.pop("step", None)
    best: tuple[str, ...] = ()
    if isinstance(path := state.get("best_model_checkpoint"), str) and path:
        best = (contents.base(path.rstrip("/")),)
    elif best_step := contents.count(state.get("best_global_step")):
        best = (f"checkpoint-{best_step}",)
    return Summary(_flavour(case.files), step, metrics, best)


def _flavour(files: Listing) -> str:
    if contents.directories(files, deepspeed.FILE):
        return "hf-deepspeed"
    if any(name.startswith("pytorch_model_fsdp") for name in files):
        return "hf-fsdp"
    return "hf-lora" if any(contents.base(name).startswith("adapter_") for name in files) else "hf"


def check(case: Case) -> set[str]:
    files = case.files
    if "checkpoint-is-incomplete.txt" in files:
        raise Fault("checkpoint-is-incomplete.txt is still there")
    state = contents.require_json(files, STATE)
    if not any(_may_be_weights(name) for name in files):
        raise Fault("the model's weights are missing")
    arguments = contents.torch_fields(files.get(_ARGUMENTS))
    leftovers = parts.check(case)
    if arguments.get("save_only_model") is not True:
        _check_training_state(case, promised=arguments.get("save_only_model") is False)
        leftovers |= _check_ranks(case, state, arguments)
    contents.require_intact(files, (name for name in files.keys() - leftovers if _OWN.fullmatch(name)))
    return leftovers


def _may_be_weights(name: str) -> bool:
    if contents.is_extra(name) or contents.is_optimizer(name) or _BESIDE_WEIGHTS.fullmatch(name):
        return False
    return contents.may_be_state(name) and not name.startswith(("tokenizer", "spiece"))


def _training_state(files: Listing) -> set[str]:
    found = {
        "optimizer": any(contents.is_optimizer(name) or deepspeed.FILE.search(name) for name in files),
        "scheduler": "scheduler.pt" in files,
        "RNG": any(map(_RNG.fullmatch, files)),
    }
    return {what for what, present in found.items() if present}


def _check_training_state(case: Case, promised: bool) -> None:
    """Require the optimizer, scheduler and RNG state. The Trainer would silently resume without them."""
    have = _training_state(case.files)
    if promised:
        wanted = {"optimizer", "RNG"} | ({"scheduler"} if "optimizer.pt" in case.files else set())
        if wanted - have:
            raise Fault(f"the {min(wanted - have)} state is missing")
    elif have and (lacking := _training_state(case.before) - have):
        raise MissingFiles(f"the {min(lacking)} state is missing, which the checkpoint before had")


def _ranks(files: Listing) -> dict[int, str]:
    return {int(match[1]): name for name in files if (match := _RNG.fullmatch(name)) and match[1]}


def _check_ranks(case: Case, state: dict[str, object], arguments: dict[object, object]) -> set[str]:
    ranks, alone = _ranks(case.files), {"rng_state.pth"} & case.files.keys()
    world = contents.count(fields(arguments.get("distributed_state")).get("num_processes"))
    if world == 1 and alone:
        return set(ranks.values())
    if not ranks:
        return set()
    wanted = world or max(ranks) + 1
    for rank in range(wanted):
        if rank not in ranks:
            raise Fault(f"rng_state_{rank}.pth is missing")
    if world is None and wanted < len(_ranks(case.before)) and not _resized(state, case.before):
        raise MissingFiles(f"rng_state_{wanted}.pth is missing, which the checkpoint before had")
    return alone | {name for rank, name in ranks.items() if rank >= wanted}


def _resized(state: dict[str, object], before: Listing) -> bool:
    """Whether the number of ranks changed, as a new batch size or number of steps in an epoch shows."""
    now, then = contents.numbers(state), contents.numbers(contents.json_object(before.get(STATE)) or {})
    if now.get("train_batch_size") != then.get("train_batch_size"):
        return True
    paces = [one.get("global_step", 0) / one["epoch"] for one in (now, then) if one.get("epoch")]
    return len(paces) == 2 and not math.isclose(paces[0], paces[1], rel_tol=0.05)


LAYOUT = Layout("hf", recognize, matches, check, describe)
