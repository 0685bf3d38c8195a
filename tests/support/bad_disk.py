"""A disk whose reads, writes and fsyncs fail on demand, for the processes that are given its `env`."""

import os
import subprocess
from collections import Counter
from pathlib import Path

import pytest


class BadDisk:
    """It is the disk of every store in a directory named `store`."""

    def __init__(self, directory):
        self._rules, library = directory / "rules", directory / "bad_disk.so"
        self._rules.mkdir(parents=True)
        compiler = [os.environ.get("CC", "cc"), "-shared", "-fPIC", "-O1", "-U_FORTIFY_SOURCE", "-o", library]
        subprocess.run([*compiler, Path(__file__).with_suffix(".c"), "-ldl"], check=True)
        preloaded = f"{library} {os.environ.get('LD_PRELOAD', '')}".strip()
        self.env = {"LD_PRELOAD": preloaded, "BAD_DISK": str(self._rules)}

    def fail(self, call, target="hot", *, once=False):
        """`call` is read, write or fsync. `target` is a hot file's name, `hot` for any, or `catalog`."""
        (self._rules / f"{call}-{target}{'-once' * once}").touch()

    def mend(self):
        for rule in self._rules.glob("*-*"):
            rule.unlink(missing_ok=True)

    @property
    def failures(self):
        """How many calls of each kind have failed."""
        log = self._rules / "failures"
        return Counter(log.read_text().split() if log.exists() else ())


@pytest.fixture
def bad_disk(tmp_path):
    return BadDisk(tmp_path / "disk")
