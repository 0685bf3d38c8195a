"""Hugging Face Trainer: `trainer_state.json` is written last, except for slower ranks' RNG files."""

import re
from collections.abc import Iterator
from contextlib import suppress

from ckptfs.formats.base import Unreadable
from ckptfs.formats.pickles import fields
from ckptfs_lifecycle.layouts import contents
from ckptfs_lifecycle.layouts.frameworks import deepspeed
from ckptfs_lifecycle.layouts.model import Case, Directory, Evidence, Lack, Layout, Listing, Summary

STATE = "trainer_state.json"
_DIRECTORY = re.compile(r"checkpoint-\d+")
_MAX_METRICS = 10_000
_ARGUMENTS = "training_args.bin"
_RNG = re.compile(r"rng_state(?:_(\d+))?\.pth")
_PRETRAINED = re.compile(
    r"(adapter_|generation_)?config\.json|(adapter_|pytorch_)?model[-.].*|[^/]+/adapter_(config|model)\.\w+"
    r"|(tokenizer|vocab|merges|special_tokens|added_tokens|chat_template|preprocessor|spiece).*"
)
_BESIDE_WEIGHTS = re.compile(r"rng_state.*|scheduler\.pt|scaler\.pt|training_args\.bin|latest|.*\.metadata")


def recognize(directory: Directory) -> Evidence:
    if not _DIRECTORY.fullmatch(directory.final_name):
        return Evidence.NONE
    nested = directory.holds_numbered("checkpoint-") and not directory.holds_own_number("checkpoint-")
    return Evidence.RUN if nested else Evidence.CERTAIN


def matches(case: Case) -> bool:
    """Accelerate and hand-written loops use the name checkpoint-N too, so look for the Trainer's files."""
    return STATE in case.files or _ARGUMENTS in case.files or _is_only_pretrained(case)


def _is_only_pretrained(case: Case) -> bool:
    """Whether it holds only what `save_pretrained` writes, with which the Trainer begins a save."""
    wanted = [name for name in case.files if not contents.is_extra(name)]
    configured = "config.json" in wanted or any(name.startswith("adapter_") for name in wanted)
    return case.found.layout == "hf" and configured and all(map(_PRETRAINED.fullmatch, wanted))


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
    """Require that the state parses. Return the files of ranks that the job does not have."""
    if STATE in case.files:
        contents.require_json(case.files, STATE)
    world = _world(contents.torch_fields(case.files.get(_ARGUMENTS)))
    return {name for rank, name in _ranks(case.files).items() if world and (world == 1 or rank >= world)}


def expect(case: Case) -> Iterator[Lack]:
    files = case.files
    if "checkpoint-is-incomplete.txt" in files:
        yield Lack("checkpoint-is-incomplete.txt is still there", is_commit=True)
    if STATE not in files:
        yield Lack(f"{STATE} is missing", is_commit=True)
    if not any(map(_may_be_weights, files)):
        yield Lack("the model's weights are missing")
    arguments = contents.torch_fields(files.get(_ARGUMENTS))
    have = _training_state(files)
    if arguments.get("save_only_model") is False or "scheduler" in have:
        wanted = {"optimizer", "RNG"} | ({"scheduler"} if "optimizer.pt" in files else set())
        yield from (Lack(f"the {what} state is missing") for what in sorted(wanted - have, key=str.lower))
    ranks, world = _ranks(files), _world(arguments)
    if ranks and world != 1 and (absent := contents.first_absent(ranks, world or max(ranks))) is not None:
        yield Lack(f"rng_state_{absent}.pth is missing")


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


def _ranks(files: Listing) -> dict[int, str]:
    return {int(match[1]): name for name in files if (match := _RNG.fullmatch(name)) and match[1]}


def _world(arguments: dict[object, object]) -> int | None:
    return contents.count(fields(arguments.get("distributed_state")).get("num_processes"))


LAYOUT = Layout("hf", recognize, matches, check, expect, describe)
