"""Release 0.1.0 itself, built from this repository's history, to run beside today's code."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

COMMIT = "fa2850ab61b65818e6d38b57c446ce74570e0644"
FOLDERS = ["ckptfs", "accel", "cli", "lifecycle"]


class OldCkptfs:
    def __init__(self, top):
        git = ["git", "-C", Path(__file__).parents[2], "-c", "safe.directory=*"]
        source = subprocess.run([*git, "archive", COMMIT, *FOLDERS], capture_output=True)
        if source.returncode:
            pytest.skip("needs a clone with the release's commit")
        subprocess.run(["tar", "-x", "-C", top], input=source.stdout, check=True)
        accel = top / "accel/ckptfs_accel"
        compiler = ["cc", "-std=gnu11", "-shared", "-fPIC", f"-I{sysconfig.get_path('include')}"]
        subprocess.run([*compiler, *accel.glob("native/*.c"), "-lm", "-o", accel / "_native.so"], check=True)
        self._top, self._path = top, os.pathsep.join(str(top / each) for each in ["", *FOLDERS[1:]])

    def __call__(self, *arguments, env=None):
        own = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
        return subprocess.run(
            [sys.executable, "-c", "from ckptfs_cli.main import main; main()", *map(str, arguments)],
            env=own | (env or {}) | {"PYTHONPATH": self._path},
            cwd=self._top,
            capture_output=True,
            text=True,
            timeout=120,
        )
