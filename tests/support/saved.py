"""The real output of the programs in tests/workloads, made once and shared by all tests."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

WORKLOADS = Path(__file__).parent.parent / "workloads"
PROGRAMS = sorted(path.stem for path in WORKLOADS.glob("[!_]*.py"))
FRAMEWORKS = ("torch", "transformers", "lightning", "orbax-checkpoint", "deepspeed", "safetensors")


def _key(program):
    digest = hashlib.sha256()
    for source in [WORKLOADS / f"{program}.py", *sorted(WORKLOADS.glob("_*.py"))]:
        digest.update(source.read_bytes())
    for name in FRAMEWORKS:
        digest.update(repr([found.version for found in metadata.distributions(name=name)]).encode())
    return digest.hexdigest()[:12]


def saved(program):
    """Return the directory that `program save` wrote. It is shared: copy it before changing it."""
    home = Path(tempfile.gettempdir(), f"ckptfs-saved-{os.getuid()}", f"{program}-{_key(program)}")
    home.mkdir(parents=True, exist_ok=True)
    output, done = home / "run", home / "done"
    with open(home / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not done.exists():
            shutil.rmtree(output, ignore_errors=True)
            command = [sys.executable, WORKLOADS / f"{program}.py", "save", output]
            result = subprocess.run(command, capture_output=True, text=True, timeout=280)
            assert result.returncode == 0, result.stderr[-4000:]
            done.touch()
    return output
