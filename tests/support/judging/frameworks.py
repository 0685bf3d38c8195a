"""Jobs of the real frameworks, and a server that forks them, so that each framework is imported once."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path

TESTS = Path(__file__).parents[2]
JOBS = {}


def job(*modules):
    """Register a job that needs these modules."""
    return lambda function: JOBS.setdefault(function.__name__, (modules, function))[1]


def on_two_nodes(function, *directories):
    """Call `function` on two ranks that each take themselves for a node, with that node's directory."""
    import _common
    import _torch_common
    import torch.multiprocessing as mp

    def on_rank():
        function(Path(directories[int(os.environ["RANK"])]))

    with tempfile.TemporaryDirectory() as scratch:
        _common.RENDEZVOUS = os.path.join(scratch, "store")
        mp.start_processes(
            _torch_common._rank_main, (_common.RENDEZVOUS, on_rank, ()), 2, start_method="fork"
        )


@job("hf_trainer")
def trainer(run, steps, resume=None, export=False, **options):
    """Save every second step and the last one, and keep them all."""
    from hf_trainer import build_trainer

    training = build_trainer(Path(run), "full", saving=True, steps=steps)
    vars(training.args).update(save_total_limit=None, metric_for_best_model=None, **options)
    training.train(resume_from_checkpoint=resume)
    if export:
        training.save_model()


@job("hf_trainer")
def trainer_on_each_node(*runs):
    on_two_nodes(partial(trainer, steps=4, save_on_each_node=True), *runs)


@job("deepspeed_zero")
def deepspeed_on_each_node(*runs):
    import deepspeed_zero

    deepspeed_zero.CONFIG["checkpoint"] = {"use_node_local_storage": True}
    on_two_nodes(deepspeed_zero.save_rank, *runs)


@job("deepspeed_zero")
def deepspeed(run):
    import_module("deepspeed_zero").save(Path(run))


@job("deepspeed_zero", "deepspeed.checkpoint.ds_to_universal")
def ds_to_universal(checkpoint):
    tool = import_module("deepspeed.checkpoint.ds_to_universal")
    folders = ["--input_folder", checkpoint, "--output_folder", f"{checkpoint}_universal"]
    sys.argv[1:] = [
        *folders,
        "--inject_missing_state",
        "--num_extract_workers",
        "2",
        "--num_merge_workers",
        "2",
    ]
    tool.main(tool.parse_arguments())


@job("deepspeed_zero")
def deepspeed_from_universal(run, step):
    import deepspeed_zero

    def load():
        engine = deepspeed_zero.build_engine()
        assert engine.load_checkpoint(run)[0] and engine.global_steps == step

    deepspeed_zero.CONFIG["checkpoint"] = {"load_universal": True}
    deepspeed_zero.run_ranks(load)


@job("lightning_fit")
def lightning(run, steps, resume=None):
    from lightning_fit import ModelCheckpoint, fit

    fit(steps, ModelCheckpoint(run, save_top_k=-1, save_last=True), resume)


@job("dcp")
def dcp_with_a_final_export(run):
    """As torchtitan with `last_save_in_hf`: each rank has other layers, and the first joins the shards."""
    import torch
    import torch.distributed.checkpoint as dcp
    from _torch_common import run_ranks

    def save():
        rank = torch.distributed.get_rank()
        layers = {f"layers.{rank}.weight": torch.randn(128, 128)}
        for step in (10, 20):
            dcp.save(layers, checkpoint_id=f"{run}/step-{step}")
        files = {"layers.0.weight": 1, "layers.1.weight": 2}
        writer = dcp.HuggingFaceStorageWriter(
            f"{run}/step-30", files, save_distributed=True, enable_consolidation=True
        )
        dcp.save(layers, storage_writer=writer)

    run_ranks(save)


@job("dcp")
def megatron_bridge(run):
    """Its shape only: a DCP directory with the training state, a copy of that state, and the tracker."""
    import torch
    import torch.distributed.checkpoint as dcp

    for step in (100, 200, 300):
        place = Path(run, f"iter_{step:07}")
        dcp.save({"weight": torch.randn(128, 128)}, checkpoint_id=place, no_dist=True)
        torch.save({"iteration": step}, place / "common.pt")
        (place / "metadata.json").write_text(
            '{"sharded_backend": "torch_dist", "sharded_backend_version": 1}'
        )
        state = {"step": torch.tensor(step), "consumed_train_samples": torch.tensor(8 * step)}
        torch.save(state, place / "train_state.pt")
        shutil.copy(place / "train_state.pt", Path(run, "latest_train_state.pt"))
        Path(run, "latest_checkpointed_iteration.txt").write_text(str(step))
        (place / "run_config.yaml").write_text("train:\n  train_iters: 1000\n")


@job("_torch_common", "accelerate")
def accelerate_killed_after_its_weights(checkpoint):
    import torch
    from _torch_common import build_model, build_optimizer
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), build_model()
    accelerator.prepare(model, build_optimizer(model))
    torch.save = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
    accelerator.save_state(checkpoint)


def serve():
    from sweeps.kill_jobs import in_child

    answers = open(os.dup(1), "w")  # noqa: SIM115
    os.dup2(2, 1)
    for name, arguments, options in map(json.loads, sys.stdin):
        modules, function = JOBS[name]
        for module in modules:
            import_module(module)
        print(in_child(partial(function, *arguments, **options))[0], file=answers, flush=True)


@contextmanager
def frameworks():
    """Yield a function that runs a job of this module, in a process group of its own."""
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (TESTS, TESTS / "workloads")))}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.NamedTemporaryFile("a") as log,
        subprocess.Popen([sys.executable, "-m", __name__], env=env, stderr=log, **pipes) as server,
    ):

        def run(function, *arguments, code=0, **options):
            print(
                json.dumps([function.__name__, arguments, options], default=str),
                file=server.stdin,
                flush=True,
            )
            assert server.stdout.readline() == f"{code}\n", Path(log.name).read_text(errors="replace")[-4000:]

        try:
            yield run
        finally:
            server.kill()


if __name__ == "__main__":
    serve()
