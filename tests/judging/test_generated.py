"""A sample of scripts/judging-sweep."""

import pytest
from support.judging.stage import MODES, staged
from support.judging.sweep import CHECKS, report

QUICK = [("well-ended", "mount", range(9, 17)), ("killed", "run", range(10, 22))]
LONG = [(kind, mode, range(1, 51)) for kind in CHECKS for mode in MODES]


@pytest.mark.slow(on="range(1, 51)")
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("kind", "mode", "seeds"), QUICK + LONG, ids=str)
def test_generated_jobs(tmp_path, kind, mode, seeds):
    with staged(tmp_path, mode, 880) as stage:
        failures = CHECKS[kind](stage, seeds)
    if failures:
        pytest.fail(report(kind, mode, failures), pytrace=False)
