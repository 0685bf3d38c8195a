"""A sample of `scripts/chaos`, and that it notices a bug."""

import os
import subprocess
from contextlib import ExitStack

import pytest
from support.live import need_fuse

from sweeps.chaos import Chaos
from sweeps.chaos_runs import Broken

TRUSTS_UNSYNCED_FILES = """
from ckptfs.catalog.versions import Versions
Versions.unsynced = lambda *_: []
"""


@pytest.fixture
def start(tmp_path, s3):
    need_fuse()
    if os.geteuid() or subprocess.run(["losetup", "--find"], capture_output=True, timeout=30).returncode:
        pytest.skip("needs root and a loop device, for a disk that can lose power")
    with ExitStack() as stack:
        yield lambda seed, env=None: stack.enter_context(Chaos(tmp_path, s3, seed, env))


def test_no_promise_breaks(start):
    chaos = start(1)
    chaos.round("S3 errors", ["worker", "mover", "command"], "power", large=0)
    chaos.round("full disk", ["worker"], "relay")
    chaos.round("expired keys", ["worker"], "primary", large=20 << 20)
    chaos.round("bad disk", ["worker"], "catalog", large=0)
    assert chaos.kills["worker"] == 4 and chaos.counts["S3 faults"]


@pytest.mark.slow
def test_it_catches_a_mount_that_takes_unsynced_files_for_whole(start, tmp_path):
    (plant := tmp_path / "plant").mkdir()
    (plant / "sitecustomize.py").write_text(TRUSTS_UNSYNCED_FILES)
    chaos = start(
        1, {"PYTHONPATH": os.pathsep.join(filter(None, [str(plant), os.environ.get("PYTHONPATH")]))}
    )
    with pytest.raises(
        Broken, match=r"promise [58]: .*(cannot load|no save wrote|was written|lost|only copy)"
    ):
        for _ in range(20):
            chaos.round("outage", ["worker"], "power", large=0)
