"""Real jobs save with each rank on its own node. Both nodes are lost, and two new ones resume."""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import pytest
from support.mounts import eventually, tree_of
from support.namespaces import IsolatedCluster, require_namespaces
from support.s3 import free_port

pytestmark = pytest.mark.timeout(900)
WORKLOADS = Path(__file__).parents[1] / "workloads"
CHECKPOINTS = {
    "dcp": ["step-1", "step-2", "step-3", "step-4"],
    "deepspeed_zero": ["global_step1", "global_step2", "global_step3"],
    "hf_trainer": [f"{variant}/checkpoint-{step}" for variant in ("full", "lora") for step in (4, 6, 8)],
    "orbax_manager": ["2", "3", "4"],
}
QUICK = ("dcp",)
EACH_PROGRAM = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in CHECKPOINTS]


class Lost(NamedTuple):
    """What the first two nodes had when they were lost, and the two that replace them."""

    states: dict
    writers: dict
    tree: dict
    heirs: list


def train(nodes, program, action):
    """Run rank 0 on the first node and rank 1 on the second. If one fails, the other is ended."""
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        env |= {"RENDEZVOUS": str(scratch / "store"), "MASTER_PORT": str(free_port())}
        ranks = []
        for rank, node in enumerate(nodes):
            command = node.inside(sys.executable, WORKLOADS / f"{program}.py", action, node / program)
            log = stack.enter_context((scratch / f"{rank}.log").open("w"))
            process = subprocess.Popen(command, env=env | {"RANK": str(rank)}, stdout=log, stderr=log)
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        try:
            eventually(lambda: any(codes := [rank.poll() for rank in ranks]) or None not in codes, 280)
        finally:
            output = "\n".join(log.read_text()[-3000:] for log in sorted(scratch.glob("*.log")))
            assert [rank.returncode for rank in ranks] == [0, 0], output


def writers_by_checkpoint(node):
    catalog = node.opened.catalog
    return {
        os.fsdecode(generation.path): {v.node for v in catalog.versions.among(generation.versions().values())}
        for generation in catalog.generations.under()
        if generation.visible
    }


@pytest.fixture(scope="module")
def lost(tmp_path_factory, postgres, s3_service, pytestconfig):
    """The jobs share the nodes, so that there is only one wait for a lease. The first to mount leads."""
    require_namespaces()
    top = tmp_path_factory.mktemp("workloads")
    with (
        s3_service.bucket() as bucket,
        IsolatedCluster(top, postgres.catalog(), bucket.url, bucket.env, lease_time="8s") as cluster,
    ):
        nodes = leader, follower = cluster.new(), cluster.new()
        leader.mount()
        follower.mount("--no-passthrough")
        for program in CHECKPOINTS if pytestconfig.getoption("--all") else QUICK:
            train(nodes, program, "save")
        assert follower.sync().stderr == "" and os.listdir(leader.dir) == []
        before = follower.states(), writers_by_checkpoint(leader), tree_of(leader.view)
        for node in nodes:
            assert "ERROR" not in node.log and "WARNING" not in node.log, node.log
            node.destroy()
        heirs = cluster.new(), cluster.new()
        for node in heirs:
            node.mount("--must-exist")
        yield Lost(*before, list(heirs))


@pytest.mark.parametrize("program", EACH_PROGRAM)
def test_every_checkpoint_is_the_work_of_both_nodes_and_is_durable(lost, program):
    states = {path: state for path, state in lost.states.items() if path.startswith(f"{program}/")}
    assert states == {f"{program}/{name}": "durable" for name in CHECKPOINTS[program]}
    assert [len(lost.writers[path]) for path in states] == [2] * len(states)


@pytest.mark.parametrize("program", EACH_PROGRAM)
def test_resumes_on_two_new_nodes_with_the_ranks_swapped(lost, program):
    train(lost.heirs[::-1], program, "check")


def test_a_new_node_shows_what_was_saved(lost):
    assert tree_of(lost.heirs[1].view) == lost.tree
