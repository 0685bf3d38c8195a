"""The benchmarks that scripts/benchmark leaves out still run to their end, on tiny sizes."""

import subprocess
import sys
from pathlib import Path

import pytest
from support.live import need_fuse
from support.s3 import find_tool

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
CASES = {  # The arguments, and words from the end of the report.
    "scale": ("--only large --file 4MB --files 5 --checkpoints 3 --idle 0.1", "Requests while idle"),
    "index": ("--chunks 20000 --checkpoints 20 --rounds 1", "It deleted"),
    "cluster_locks": ("--nodes 2", "| 2 | 1 |"),
    "cluster_catalog": ("--nodes 2 --chunks 4", "The save adds"),
    "cluster_readers": ("--nodes 2 --size 8MiB", "| A mapping |"),
}


@pytest.mark.slow
@pytest.mark.skipif(not find_tool("minio"), reason="needs MinIO")
@pytest.mark.usefixtures("postgres")  # It skips where PostgreSQL is not installed, or fails in CI.
@pytest.mark.parametrize("name", CASES)
def test_it_reports_to_the_end(name):
    """The exit status is not checked, since a benchmark's bounds mean nothing at these sizes."""
    need_fuse()
    arguments, last_words = CASES[name]
    command = [sys.executable, BENCHMARKS / f"{name}.py", *arguments.split()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert last_words in done.stdout and "Traceback" not in done.stderr, done.stdout + done.stderr
