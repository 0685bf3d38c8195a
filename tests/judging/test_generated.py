"""A sample of scripts/judging-sweep."""

import pytest
from support.judging.stage import MODES, staged
from support.judging.sweep import CHECKS, failures_of, report

QUICK = [("well-ended", "mount", range(9, 13)), ("killed", "run", range(10, 16))]
LONG = [(kind, mode, range(1, 51)) for kind in CHECKS for mode in MODES]


@pytest.mark.slow(on="range(1, 51)")
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("kind", "mode", "seeds"), QUICK + LONG, ids=str)
def test_generated_jobs(tmp_path, kind, mode, seeds):
    with staged(tmp_path, mode, 880) as stage:
        failures = CHECKS[kind](stage, seeds)
    if failures:
        pytest.fail(report(kind, mode, failures), pytrace=False)


@pytest.mark.slow(on="range(100")
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("kind", "seeds"),
    [("killed", [*range(49, 55), 120]), ("well-ended", [15]), *((kind, range(100, 150)) for kind in CHECKS)],
    ids=str,
)
def test_generated_jobs_without_fuse(kind, seeds):
    if failures := failures_of(kind, "no-fuse", seeds):
        pytest.fail(report(kind, "no-fuse", failures), pytrace=False)
