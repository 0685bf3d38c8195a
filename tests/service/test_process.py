"""Starting a mount's processes."""

import sys

from ckptfs.store.store import Store
from ckptfs_lifecycle.service import process

SIGNALLED_EARLY = """
import os, signal
from ckptfs_lifecycle.service import process
for number in process.JOB_SIGNALS:
    os.kill(os.getpid(), number)
process.start("mover")
assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
"""


def test_a_jobs_signal_does_not_end_a_process_that_is_still_starting(tmp_path, monkeypatch):
    with Store(tmp_path, create=True) as store:
        command = [sys.executable, "-c", SIGNALLED_EARLY, process.command("mover", store)[-1]]
        monkeypatch.setattr(process, "command", lambda *_: command)
        with process.spawn("mover", store, []) as child:
            assert child.wait(60) == 0
