"""Installed as a user would, outside the checkout, ckptfs mounts and restores."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
UNOPTIMISED = """sh -c 'exec cc "$@" -O0' cc"""
"""Optimising would be most of the build, and every other test runs the optimised codec."""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=400, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.timeout(600)
@pytest.mark.parametrize("origin", ["wheel", "git"])
@pytest.mark.slow(on="git")
def test_an_installed_copy(new_node, tmp_path, origin):
    """It installs the last commit. Dependencies come from this environment, so no index is needed."""
    requirement = f"git+file://{REPOSITORY}"
    if origin == "wheel":
        run("git", "clone", "-q", REPOSITORY, tmp_path / "clone")
        build = [sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path / "dist"]
        run(*build, tmp_path / "clone", env=os.environ | {"CC": UNOPTIMISED})
        (requirement,) = (tmp_path / "dist").glob("*.whl")
    target = tmp_path / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", target)
    pip = [sys.executable, "-m", "pip", "--python", target / "bin/python"]
    (packages,) = target.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    run(*pip, "install", "--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed", requirement)

    node, options = new_node(), {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": ""}}
    where = "import ckptfs, ckptfs_accel; print(ckptfs.__file__, ckptfs_accel.__file__)"
    assert all(
        path.startswith(str(target)) for path in run(target / "bin/python", "-c", where, **options).split()
    )
    ckptfs = target / "bin/ckptfs"
    job = ["sh", "-c", f"seq 100000 > {node.dir}/numbers"]
    run(ckptfs, "run", node.dir, "--store", node.store, "--remote", node.remote, "--", *job, **options)
    run(ckptfs, "restore", "numbers", tmp_path / "out", "--remote", node.remote, **options)
    assert (tmp_path / "out").read_text() == run("seq", 100000)


@pytest.mark.slow
def test_the_demo(new_node):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    said = run(REPOSITORY / "scripts/demo", env=os.environ | {"CKPTFS_DEMO_READY": "1", "PATH": path})
    assert "bit-identical" in said and said.count("durable") == 8 and "% saved" in said
