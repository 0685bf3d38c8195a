import os

import pytest

from ckptfs.linux.capacity import usable_cpus, usable_memory

VERSION_2 = {"job/memory.max": "1000", "job/step/memory.max": "max", "job/step/cpu.max": "50000 100000"}
VERSION_1 = {
    "memory/job/memory.limit_in_bytes": "1000",
    "cpu,cpuacct/cpu.cfs_quota_us": "50000",
    "cpu,cpuacct/cpu.cfs_period_us": "100000",
}


@pytest.mark.parametrize(
    ("groups", "files"), [("0::/job/step", VERSION_2), ("4:memory:/job\n3:cpu,cpuacct:/hidden", VERSION_1)]
)
def test_the_tightest_cgroup_counts(tmp_path, groups, files):
    assert usable_cpus(tmp_path) == len(os.sched_getaffinity(0)) and usable_memory(tmp_path) > 1 << 28
    for name, text in {
        "proc/self/cgroup": groups,
        **{f"sys/fs/cgroup/{n}": t for n, t in files.items()},
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert (usable_memory(tmp_path), usable_cpus(tmp_path)) == (1000, 1)
