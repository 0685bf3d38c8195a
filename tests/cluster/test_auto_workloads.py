"""Real jobs under `ckptfs run --catalog auto`, each node with its own network, 1 ms from the others."""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
from support.mounts import CKPTFS, eventually
from support.namespaces import require_namespaces
from support.network import INTERFACE, NetworkedCluster

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2700)]
WORKLOADS = Path(__file__).parents[1] / "workloads"
SECONDS = 1200
IN_THE_LAST_SAVE = {
    "dcp": ("open:step-4/.metadata", 3),
    "deepspeed_zero": ("os.mkdir:global_step3 shutil.copyfile:zero_to_fp32", 2),
    "hf_trainer": ("open:checkpoint-8/trainer_state.json", 6),
    "orbax_manager": ("os.rename:4.orbax-checkpoint-tmp", 3),
}
"""Where rank 0 has written its data and not yet finished the save, and the step before."""


@pytest.fixture
def cluster(tmp_path):
    require_namespaces()
    with NetworkedCluster(tmp_path, settle_time="0s") as made:
        yield made


class Job:
    """One `ckptfs run` on each node. The first starts first, and so has the catalog."""

    def __init__(self, stack, nodes, program, *arguments, stop_at=""):
        self.scratch, self.runs = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        env |= {"RENDEZVOUS": str(self.scratch / "store"), "MASTER_PORT": "29500", "VARIANTS": "full"}
        env |= {"HEAD_ADDRESS": nodes[0].address, "NODE_INTERFACE": INTERFACE}
        for rank, node in enumerate(nodes):
            command = [CKPTFS, "run", node.dir, "--store", node.store, "--remote", node.remote, "--"]
            command += [sys.executable, WORKLOADS / f"{program}.py", *arguments, node / program]
            log = stack.enter_context((self.scratch / f"{rank}.log").open("w"))
            own = env | node.env | {"RANK": str(rank), "STOP_AT": "" if rank else stop_at}
            run = subprocess.Popen(node.inside(*command), env=own, stdout=log, stderr=log, process_group=0)
            self.runs.append(stack.enter_context(run))
            stack.callback(self.kill, rank)
            self.wait(lambda: "Serving the catalog" in self.output)

    @property
    def output(self):
        return "\n".join(log.read_text() for log in sorted(self.scratch.glob("*.log")))

    def wait(self, condition):
        eventually(lambda: condition() or any(run.poll() for run in self.runs), SECONDS)
        assert condition(), self.output

    def kill(self, rank):
        with suppress(ProcessLookupError):
            os.killpg(self.runs[rank].pid, signal.SIGKILL)


@contextmanager
def job(*arguments, **options):
    with ExitStack() as stack:
        yield Job(stack, *arguments, **options)


def finish(cluster, nodes, *arguments):
    with job(nodes, *arguments) as running:
        running.wait(lambda: [run.poll() for run in running.runs] == [0, 0])
        assert running.output.count("Serving the catalog") == 1 and not cluster.servers(), running.output
        assert f"of {nodes[0].address}." in running.output
        return running.output


@pytest.mark.parametrize("program", IN_THE_LAST_SAVE)
def test_a_job_saves_and_the_next_resumes_with_another_host(cluster, program):
    first, second = cluster.new(), cluster.new()
    finish(cluster, [first, second], program, "save")
    assert finish(cluster, [second, cluster.new()], program, "check").count("is bit-identical") == 2
    assert not second.set_aside()


@pytest.mark.parametrize("program", IN_THE_LAST_SAVE)
def test_a_job_resumes_after_the_node_with_the_database_is_killed_in_a_save(cluster, program):
    (stop_at, step), host, survivor = IN_THE_LAST_SAVE[program], cluster.new(), cluster.new()
    with job([host, survivor], program, "save", stop_at=stop_at) as running:
        running.wait((running.scratch / "store.stopped").exists)
        survivor.sync()
        assert cluster.servers() == [host]
        host.disconnect()
        running.kill(0)
        host.destroy()
        running.runs[1].terminate()  # As a scheduler does.
        assert running.runs[1].wait(SECONDS) != 0 and "If its node is lost" in running.output, running.output
    eventually(lambda: not (cluster.servers() or survivor.pids()), 120)
    output = finish(cluster, [cluster.new(), survivor], program, "check", "--step", step)
    assert output.count(f"step {step} is bit-identical") == 2
