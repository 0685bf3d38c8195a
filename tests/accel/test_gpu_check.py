"""scripts/gpu-check, on a machine that has little but Python."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

TOP = Path(__file__).parents[2]
SCRIPT = TOP / "scripts" / "gpu-check"
PACKAGES = re.search(r"PACKAGES=\((.*)\)", SCRIPT.read_text())[1].split()


def run(*command, timeout=60, **env):
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=timeout)


def test_it_says_what_to_bring(tmp_path):
    (bare := tmp_path / "python").write_text(f'#!/bin/sh\nexec {sys.executable} -S "$@"\n')
    bare.chmod(0o755)
    done = run(SCRIPT, PYTHON=str(bare), PYTHONPATH="")
    assert (done.returncode, done.stdout) == (2, "")
    assert "has no CuPy" in done.stderr
    assert re.search(rf"pip download .* -d wheels {' '.join(PACKAGES)}\n", done.stderr)
    assert "usage" in run(SCRIPT, "--wheel").stderr
    assert "not a directory" in run(SCRIPT, "--wheels", tmp_path / "absent").stderr


def test_what_it_runs_imports_only_the_packages_that_it_names():
    program = """
import sys, hypothesis, pytest, typing_extensions
before = set(sys.modules)
import gpu_packing, accel.conftest, accel.test_cuda, accel.test_packing, ckptfs_accel.cuda.backend
new = {name: getattr(sys.modules[name], "__file__", None) or "" for name in set(sys.modules) - before}
print(*{name.split(".")[0] for name, file in new.items() if "site-packages" in file})
"""
    done = run(sys.executable, "-c", f"import sys; sys.path.append({str(TOP / 'benchmarks')!r}){program}")
    assert "blake3" in done.stdout, done.stderr
    assert {name.replace("_", "-") for name in done.stdout.split()} <= set(PACKAGES)


@pytest.mark.slow
@pytest.mark.timeout(500)
def test_it_runs_to_the_end_on_the_stand_in(tmp_path):
    (tmp_path / "cupy.py").write_text(
        f"import sys\nsys.path.append({str(TOP / 'tests')!r})\n"
        "from accel.host_cupy import HostCupy\nsys.modules['cupy'] = HostCupy()\n"
    )
    (sanitizer := tmp_path / "compute-sanitizer").write_text('#!/bin/sh\n[ "$2" != racecheck ]\n')
    sanitizer.chmod(0o755)
    env = {"PYTHONPATH": str(tmp_path), "PATH": f"{tmp_path}:{os.environ['PATH']}", "GPU_CHECK_SIZE": "1"}
    done = run(SCRIPT, timeout=480, PYTHON=sys.executable, PYTEST_ADDOPTS="-k every_form", **env)
    summary = done.stdout.partition("== Summary")[2].splitlines()[1:]
    assert [line.split(": ")[1] for line in summary] == [*["passed"] * 7, "FAILED"], done.stdout + done.stderr
    assert done.returncode == 1
    assert done.stdout.index("| cuda | 1 | All |") < done.stdout.index("== compute-sanitizer")
