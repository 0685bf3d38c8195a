"""How much memory and how many CPUs this process may use: the machine's, or less under a cgroup."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def usable_memory(root: Path = Path("/")) -> int:
    files = ("memory.max", "memory.high", "memory.limit_in_bytes")
    limits = [
        int(text) for group in _groups(root) for name in files if (text := _read(group / name)).isdigit()
    ]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *limits])


def usable_cpus(root: Path = Path("/")) -> int:
    cpus = len(os.sched_getaffinity(0))
    for group in _groups(root):
        quota, _, period = _read(group / "cpu.max").partition(" ")
        quota, period = (
            quota or _read(group / "cpu.cfs_quota_us"),
            period or _read(group / "cpu.cfs_period_us"),
        )
        if quota.isdigit() and period.isdigit():
            cpus = min(cpus, math.ceil(int(quota) / int(period)))
    return cpus


def _groups(root: Path) -> Iterator[Path]:
    """Yield the directories of this process's cgroups, of version 1 or 2, and of all those above them."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if {"", "cpu", "memory"} & set(controllers.split(",")):
            inside = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / each for each in (inside, *inside.parents))


def _read(path: Path) -> str:
    with suppress(OSError, UnicodeError):
        return path.read_text().strip()
    return ""
