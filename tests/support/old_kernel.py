"""A kernel that does not say how a process ended, except to its parent."""

import os
import subprocess
from pathlib import Path


def old_kernel(directory, *, pidfds=True):
    """The environment for the command that mounts: Linux before 6.13 or, without `pidfds`, before 5.3."""
    directory.mkdir(parents=True, exist_ok=True)
    if not (library := directory / "old_kernel.so").exists():
        compiler = [os.environ.get("CC", "cc"), "-shared", "-fPIC", "-O1", "-o", library]
        subprocess.run([*compiler, Path(__file__).with_suffix(".c"), "-ldl"], check=True)
    env = {"LD_PRELOAD": f"{library} {os.environ.get('LD_PRELOAD', '')}".strip()}
    return env if pidfds else env | {"OLD_KERNEL_NO_PIDFDS": "1"}
