"""The same as a user who is not root, in a private mount namespace that has its own /dev/fuse."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support.mounts import Node
from support.nobody import NOBODY, as_nobody

TESTS = Path(__file__).parents[1]

JOB = """
import json, os, subprocess, sys
from support.mounts import Node, tree_of
home, remote, *programs = sys.argv[1:]
node = Node(f"{home}/mnt", f"{home}/store", remote)
def train(action):
    for program in programs:
        script = os.path.join(os.environ["WORKLOADS"], f"{program}.py")
        subprocess.run([sys.executable, script, action, node / program], check=True, stdout=sys.stderr)
try:
    node.mount()
    train("save")
    saved, status = tree_of(node.dir), node.json("status")
    node.sync()
    node.destroy()
    node.mount("--takeover")
    train("check")
    assert tree_of(node.dir) == saved
    node.umount()
finally:
    node.clear()
print(json.dumps({"uid": os.getuid(), "files": len(saved), "why": status["why_no_passthrough"]}))
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="then every other test runs unprivileged")
@pytest.mark.timeout(1200)
def test_a_user_without_root_resumes_on_a_new_node(s3):
    """UNPRIVILEGED_PROGRAMS=all runs every workload."""
    programs = ["safetensors_io", "h5_npz"]
    if os.environ.get("UNPRIVILEGED_PROGRAMS") == "all":
        programs = [path.stem for path in (TESTS / "workloads").glob("[a-z]*.py")]
    scratch = Path(tempfile.mkdtemp(prefix="ckptfs-user-"))
    home = scratch / "home"
    try:
        scratch.chmod(0o755)
        home.mkdir()
        os.chown(home, NOBODY, NOBODY)
        environment = {"HOME": home, "PYTHONPATH": TESTS, "WORKLOADS": TESTS / "workloads", "USER": "nobody"}
        environment |= {"LOGNAME": "nobody", "PATH": "/usr/bin:/bin:/usr/sbin:/sbin"}
        done = subprocess.run(
            [*as_nobody(scratch), sys.executable, "-c", JOB, home, s3.url, *programs],
            env=os.environ | environment,
            cwd=home,
            capture_output=True,
            text=True,
            timeout=1100,
        )
        assert done.returncode == 0, done.stderr[-3000:]
        result = json.loads(done.stdout)
        assert result["uid"] == NOBODY and result["files"] > 10
        assert result["why"] in ("it needs root", "the kernel does not offer it")
    finally:
        Node(home / "mnt", home / "store", s3.url).kill()
        shutil.rmtree(scratch)
