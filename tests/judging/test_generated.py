"""A sample of scripts/judging-sweep."""

import pytest
from support.judging.stage import MODES, staged
from support.judging.sweep import CHECKS, report

SEEDS = {"well-ended": range(1, 21), "killed": range(1, 41)}


@pytest.mark.slow(on="run")
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", CHECKS)
def test_generated_jobs(tmp_path, kind, mode):
    with staged(tmp_path, mode) as stage:
        failures = CHECKS[kind](stage, SEEDS[kind])
    if failures:
        pytest.fail(report(kind, mode, failures), pytrace=False)
