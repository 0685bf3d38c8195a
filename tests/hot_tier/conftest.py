import subprocess

import pytest


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=120m", "tmpfs", disk]
    if subprocess.run(command, capture_output=True, timeout=30).returncode:
        pytest.skip("cannot mount a tmpfs")
    yield disk
    subprocess.run(["umount", "-l", disk], check=True, timeout=30)
