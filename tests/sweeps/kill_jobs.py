"""The jobs of the kill sweep, and a server that forks them, so that each framework is imported once.

A job is `save(directory)` and `check(directory, *steps)`, with a step for each file that a resume reads.
"""

import argparse
import ctypes
import gc
import importlib
import json
import os
import shutil
import signal
import sys
import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path

import _common

TRACKER = "latest_checkpointed_iteration.txt"


def workload(program, variant=None):
    module = importlib.import_module(program)
    if variant:
        module.VARIANTS = {variant: True if variant == "copy" else variant}  # Lightning's `save_last`
    return module.save, CHECKS.get(program, module.check)


def states(count):
    """Yield the step and the state after each step of a small training run."""
    from _torch_common import build_model, build_optimizer, train_step

    model = build_model()
    optimizer = build_optimizer(model)
    for step in range(1, count + 1):
        train_step(model, optimizer, step)
        yield step, {"step": step, "model": model.state_dict(), "optimizer": optimizer.state_dict()}


def state_at(step):
    return list(states(step))[-1][1]


def check_torch_save(directory, numbered, latest):
    import torch

    for path, step in ((max(directory.glob("step_*.pt")), numbered), (directory / "latest.pt", latest)):
        for mmap in (False, True):
            _common.require_identical(torch.load(path, mmap=mmap), state_at(step))


def check_h5_npz(directory, numbered, latest, archive):
    import numpy as np
    from h5_npz import read_h5, weights_at

    _common.require_identical(read_h5(max(directory.glob("epoch-*.h5"))), weights_at(numbered))
    _common.require_identical(read_h5(directory / "latest.weights.h5"), weights_at(latest))
    with np.load(max(directory.glob("epoch-*.npz"))) as arrays:
        _common.require_identical(arrays, weights_at(archive))


CHECKS = {"torch_save": check_torch_save, "h5_npz": check_h5_npz}


def write_files(place, state):
    import torch

    place.mkdir(exist_ok=True)
    for name, value in state.items():
        torch.save(value, place / f"{name}.pt")


def read_files(place, like):
    import torch

    return {name: torch.load(place / f"{name}.pt") for name in like}


def write_dcp(place, state):
    import torch.distributed.checkpoint as dcp

    dcp.save({"step": state["step"], "model": state["model"]}, checkpoint_id=place, no_dist=True)


def read_dcp(place, like):
    import torch.distributed.checkpoint as dcp

    loaded = {"step": 0, "model": {name: value * 0 for name, value in like["model"].items()}}
    dcp.load(loaded, checkpoint_id=place, no_dist=True)
    return like | loaded


def write_megatron(place, state):
    write_dcp(place, state)
    (place / "metadata.json").write_text('{"sharded_backend": "torch_dist", "sharded_backend_version": 1}')


def write_legacy_megatron(place, state):
    import torch

    arguments = argparse.Namespace(tensor_model_parallel_size=2, pipeline_model_parallel_size=1)
    for rank, part in enumerate(("model", "optimizer")):
        (place / f"mp_rank_{rank:02d}").mkdir(parents=True)
        contents = {"args": arguments, "step": state["step"], part: state[part]}
        torch.save(contents, place / f"mp_rank_{rank:02d}/model_optim_rng.pt")


def read_legacy_megatron(place, like):
    import torch

    first, second = (torch.load(path, weights_only=False) for path in sorted(place.glob("*/*.pt")))
    return {name: (first | second)[name] for name in like}


def own_loop(habit, form):
    write, read = {
        "files": (write_files, read_files),
        "dcp": (write_dcp, read_dcp),
        "torch_dist": (write_megatron, read_dcp),
        "legacy": (write_legacy_megatron, read_legacy_megatron),
    }[form]

    def save(directory):
        for step, state in states(3):
            if habit == "megatron":
                write(directory / f"iter_{step * 100:07d}", state)
                (directory / TRACKER).write_text(str(step * 100))
            elif habit == "same_directory":
                write(directory / "last", state)
            else:
                shutil.rmtree(directory / f"step_{step - 1}", ignore_errors=True)
                write(directory / f"step_{step}", state)

    def check(directory, step):
        place = max(directory.iterdir())
        if habit == "megatron":
            place = directory / f"iter_{int((directory / TRACKER).read_text()):07d}"
        _common.require_identical(read(place, state_at(step)), state_at(step))

    return save, check


def job(name):
    program, _, variant = name.partition("-")
    own = program in ("megatron", "same_directory", "deletes_first")
    return own_loop(program, variant) if own else workload(program, variant)


def save(name, directory, log, pattern, count, tear, pause):
    os.mkdir(directory)
    ctypes.CDLL(None).killer_arm(*map(os.fsencode, (directory, log, pattern)), count, ctypes.c_bool(tear))
    if pause:
        ctypes.CDLL(None).killer_pause(*map(os.fsencode, pause[:2]), pause[2])
    job(name)[0](Path(directory))


def check(name, cases):
    """Return why each resume failed, or None."""
    failures = []
    for directory, steps in cases:
        try:
            failures.append(job(name)[1](Path(directory), *steps))
        except (Exception, SystemExit):
            failures.append(traceback.format_exc()[-600:])
    return failures


def in_child(work):
    """Return the exit code and the result. Whatever the child had to import, the next one finds imported."""
    with open(os.memfd_create("result"), "w+") as answer:
        if (pid := os.fork()) == 0:
            try:
                os.setpgid(0, 0)
                signal.alarm(900)
                json.dump([work(), list(sys.modules)], answer)
                answer.flush()
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        with suppress(ChildProcessError, ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
            while True:
                os.waitpid(-pid, 0)  # Its ranks, whose files are closed only once they have gone.
        answer.seek(0)
        result, modules = json.load(answer) if code == 0 else (None, [])
    for module in (name for name in modules if name not in sys.modules):
        with suppress(Exception):
            importlib.import_module(module)
    gc.freeze()
    return code, result


def serve():
    ctypes.CDLL(None).prctl(36, 1)  # PR_SET_CHILD_SUBREAPER
    gc.disable()
    answers = open(os.dup(1), "w")  # noqa: SIM115
    os.dup2(2, 1)
    for line in sys.stdin:
        action, name, *arguments = json.loads(line)
        job(name)
        importlib.import_module("torch._dynamo")
        work = partial({"save": save, "check": check}[action], name, *arguments)
        print(json.dumps(in_child(work)), file=answers, flush=True)


if __name__ == "__main__":
    serve()
