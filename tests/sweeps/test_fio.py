"""fio writes and verifies in three ways, and verifies again on a new store. FIO_SIZE makes it larger."""

import json
import os
import shutil
import subprocess

import pytest
from support.live import MODES

from sweeps.upheavals import troubled_volume

JOBS = {
    "buffered": ["--ioengine=psync", "--bsrange=512-256k", "--fsync=64"],
    "mapped": ["--ioengine=mmap", "--bs=16k"],
    "direct": ["--ioengine=libaio", "--direct=1", "--iodepth=8", "--bs=64k"],
}


def verified_bytes(directory, *flags):
    command = ["fio", "--output-format=json", f"--size={os.environ.get('FIO_SIZE', '8m')}", "--rw=randwrite"]
    command += ["--verify=crc32c", "--verify_fatal=1", "--verify_state_save=0", "--randseed=1", *flags]
    command += [flag for name, own in JOBS.items() for flag in (f"--name={name}", *own)]
    done = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=250)
    assert done.returncode == 0, done.stderr
    return [job["read"]["io_bytes"] for job in json.loads(done.stdout)["jobs"]]


@pytest.mark.skipif(not shutil.which("fio"), reason="needs fio")
@pytest.mark.parametrize("mode", MODES)
def test_fio_finds_no_wrong_byte(tmp_path, mode):
    with troubled_volume(tmp_path, *MODES[mode]) as volume:
        written = verified_bytes(volume.node.dir)
        volume.lose_node()
        assert all(written) and verified_bytes(volume.node.dir, "--verify_only") == written
