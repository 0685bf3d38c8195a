"""A marker that was still open when its writer or its mount died."""

import os
import subprocess
import sys
import time
from contextlib import suppress

import pytest
from support.runs import weights


def save(node, name, step, shards=("a", "b")):
    (directory := node / "run" / name).mkdir(parents=True, exist_ok=True)
    for shard in shards:
        (directory / f"{shard}.safetensors").write_bytes(weights(step))
    return directory


def open_marker(directory, content=b"", flags=os.O_TRUNC):
    directory.mkdir(exist_ok=True)
    marker = os.open(directory / "DONE", os.O_WRONLY | os.O_CREAT | flags)
    os.write(marker, content)
    return marker


def crash(node, marker):
    node.clear()
    with suppress(OSError):
        os.close(marker)
    node.mount()


@pytest.fixture
def mounted(new_node):
    node = new_node()
    node.mount()
    return node


@pytest.mark.parametrize(
    ("usual", "note", "last"),
    [(b"", b"", b""), (b"", b"evaluated", b""), (b"done", b"", b""), (b"done", b"", b"done")],
    ids=["always empty", "with a later note", "not yet written", "not yet closed"],
)
@pytest.mark.parametrize("is_fixed", [False, True], ids=["step names", "a fixed name"])
def test_a_save_with_all_its_files_stays(mounted, is_fixed, usual, note, last):
    names = ["last"] * 3 if is_fixed else ["step_1", "step_2", "step_3"]
    for step, name in enumerate(names[:2], 1):
        os.close(open_marker(directory := save(mounted, name, step), usual))
        mounted.sync()
        if note:
            os.close(open_marker(directory, note, os.O_APPEND))
            mounted.sync()
    crash(mounted, open_marker(directory := save(mounted, names[2], 3), last))
    assert sorted(os.listdir(mounted / "run")) == sorted(set(names))
    assert (directory / "b.safetensors").read_bytes() == weights(3)


@pytest.mark.parametrize("flags", [os.O_APPEND, os.O_TRUNC], ids=["appended", "rewritten"])
def test_a_crash_while_a_note_is_written_leaves_the_save(mounted, flags):
    for step in (1, 2):
        os.close(open_marker(directory := save(mounted, f"step_{step}", step)))
    mounted.sync()
    crash(mounted, open_marker(directory, b"evaluated", flags))
    assert (directory / "b.safetensors").read_bytes() == weights(2)
    assert (directory / "DONE").read_bytes() == b"evaluated"


@pytest.mark.parametrize("usual", [b"", b"done"])
def test_one_that_was_opened_first_does_not_vouch_for_a_missing_file(mounted, usual):
    for step in (1, 2):
        os.close(open_marker(save(mounted, f"step_{step}", step), usual))
    mounted.sync()
    marker = open_marker(mounted / "run/step_3")
    time.sleep(0.05)  # The kernel's clock for files moves in ticks.
    save(mounted, "step_3", 3, ["a"])
    crash(mounted, marker)
    assert sorted(os.listdir(mounted / "run")) == ["step_1", "step_2"]


KILLED_AT_THE_MARKER = """
import os, shutil, sys
for step, (name, shards) in enumerate(zip(sys.argv[2:], ["model optimizer ema"] * 2 + ["model optimizer"])):
    os.makedirs(name, exist_ok=True)
    for shard in shards.split():
        shutil.copyfile(f"{sys.argv[1]}/{step}", f"{name}/{shard}.safetensors")
    marker = os.open(f"{name}/DONE", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    if step < 2:
        os.close(marker)
os.kill(os.getpid(), 9)
"""


@pytest.mark.parametrize("names", [["step_1", "step_2", "step_3"], ["last"] * 3], ids=["steps", "fixed"])
def test_one_that_was_opened_last_ends_a_save_with_fewer_files(mounted, tmp_path, names):
    for step in range(3):
        (tmp_path / str(step)).write_bytes(weights(step))
    (mounted / "run").mkdir()
    command = [sys.executable, "-c", KILLED_AT_THE_MARKER, tmp_path, *names]
    job = subprocess.run(command, cwd=mounted / "run", start_new_session=True, timeout=60, check=False)
    assert job.returncode == -9
    mounted.sync()
    mounted("heal", mounted.dir)
    assert (mounted / "run" / names[2] / "model.safetensors").read_bytes() == weights(2)
