"""A seeded sample of scripts/kill-sweep, with two kills that users of the frameworks have reported."""

import os
import random

import pytest
from support.saved import PROGRAMS

from sweeps.kill_sweep import JOBS, Kill, Outcome, Sweep
from sweeps.plain_kill_sweep import PlainSweep

pytestmark = pytest.mark.timeout(900)
REPORTED = {
    "hf_trainer-full": Kill("close full/checkpoint-8/rng_state.pth", 1, torn=False),  # transformers#35525
    "lightning_fit-copy": Kill("write copy/last.ckpt", 4, torn=True),  # pytorch-lightning#19970
}
QUICK = {
    *REPORTED,
    "torch_save",
    "safetensors_io",
    "megatron-legacy",
    "deletes_first-files",
    "same_directory-files",
}


def sample(job, every):
    chosen = random.Random(job.name).sample(every, 1)
    return dict.fromkeys([*chosen, REPORTED.get(job.name, chosen[0])])


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory, pytestconfig):
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        pytest.skip("needs /dev/fuse")
    sweep = Sweep(tmp_path_factory.mktemp("sweep"))
    try:
        return sweep.sweep(
            [job for job in JOBS if job.name in QUICK or pytestconfig.getoption("--all")], sample
        )
    finally:
        sweep.close()


def test_every_workload_is_swept():
    assert set(PROGRAMS) <= {job.name.partition("-")[0] for job in JOBS}


@pytest.mark.parametrize(
    "name", [pytest.param(job.name, marks=() if job.name in QUICK else pytest.mark.slow) for job in JOBS]
)
def test_a_killed_job_resumes_from_the_newest_whole_checkpoint(outcomes, name):
    failures = {str(kill): outcome.failures for (job, kill), outcome in outcomes.items() if job == name}
    assert failures and not any(failures.values()), failures


@pytest.mark.parametrize("name", REPORTED)
def test_a_reported_kill_resumes_from_the_checkpoint_before(outcomes, name):
    assert outcomes[name, REPORTED[name]] == Outcome(steps=[6], failures=[])


@pytest.mark.slow
def test_without_fuse_too(tmp_path_factory):
    sweep = PlainSweep(tmp_path_factory.mktemp("plain"))
    try:
        outcomes = sweep.sweep([job for job in JOBS if job.name in QUICK], sample)
    finally:
        sweep.close()
    assert len(outcomes) >= len(QUICK)
    assert not {(job, str(kill)): each.failures for (job, kill), each in outcomes.items() if each.failures}
