"""A marker that was still open when its writer or its mount died."""

import os
import subprocess
import sys
import time
from contextlib import suppress

import pytest
from support.runs import weights


def save(node, name, step, shards=("model", "optimizer")):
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
    assert (directory / "optimizer.safetensors").read_bytes() == weights(3)


@pytest.mark.parametrize("flags", [os.O_APPEND, os.O_TRUNC], ids=["appended", "rewritten"])
@pytest.mark.parametrize(("name", "content"), [("step_{}", b"evaluated"), ("last", b"")])
def test_a_crash_while_a_note_is_written_leaves_the_save(mounted, flags, name, content):
    for step in (1, 2):
        os.close(open_marker(directory := save(mounted, name.format(step), step)))
    mounted.sync()
    crash(mounted, open_marker(directory, b"evaluated", flags))
    assert (directory / "optimizer.safetensors").read_bytes() == weights(2)
    assert (directory / "DONE").read_bytes() == content


@pytest.mark.parametrize("usual", [b"", b"done"])
def test_one_that_was_opened_first_does_not_vouch_for_a_missing_file(mounted, usual):
    for step in (1, 2):
        os.close(open_marker(save(mounted, f"step_{step}", step), usual))
    mounted.sync()
    marker = open_marker(mounted / "run/step_3")
    time.sleep(0.05)  # The kernel's clock for files moves in ticks.
    save(mounted, "step_3", 3, ["model"])
    crash(mounted, marker)
    assert sorted(os.listdir(mounted / "run")) == ["step_1", "step_2"]


JOB = """
import os, shutil, sys

def save(name, step, shards="model optimizer"):
    os.makedirs(name, exist_ok=True)
    for shard in shards.split():
        shutil.copyfile(f"{sys.argv[1]}/{step}", f"{name}/{shard}.safetensors")

def mark(name, content=b""):
    marker = os.open(f"{name}/DONE", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.write(marker, content)
    return marker

"""


@pytest.fixture
def run_and_kill(mounted, tmp_path):
    """Run a job that is killed after these lines, heal, and return its run."""

    def run(*lines):
        for step in range(1, 5):
            (tmp_path / str(step)).write_bytes(weights(step))
        (top := mounted / "run").mkdir()
        command = [sys.executable, "-c", JOB + "\n".join([*lines, "os.kill(os.getpid(), 9)"]), tmp_path]
        job = subprocess.run(command, cwd=top, start_new_session=True, timeout=60, check=False)
        assert job.returncode == -9
        mounted.sync()
        mounted("heal", mounted.dir)
        return top

    return run


@pytest.mark.parametrize("name", ["step_{}", "last"])
def test_one_that_was_opened_last_ends_a_save_with_fewer_files(run_and_kill, name):
    run = run_and_kill(
        "for step in 1, 2:",
        f"    save(at := {name!r}.format(step), step, 'model optimizer ema'); os.close(mark(at))",
        f"save(at := {name!r}.format(3), 3); mark(at)",
    )
    assert (run / name.format(3) / "model.safetensors").read_bytes() == weights(3)


def test_one_that_the_next_save_emptied_comes_back(run_and_kill):
    run = run_and_kill(
        "for step in 1, 2: save('last', step); os.close(mark('last', b'done'))", "mark('last')"
    )
    assert (run / "last/DONE").read_bytes() == b"done"
    assert (run / "last/model.safetensors").read_bytes() == weights(2)


@pytest.mark.parametrize(("last", "kept"), [("save(at, 4, 'model')", 3), ("save(at, 4); mark(at)", 4)])
def test_a_job_that_never_closes_its_markers_resumes_from_its_last_whole_save(run_and_kill, last, kept):
    run = run_and_kill(
        "for step in 1, 2, 3: save(at := f'step_{step}', step); mark(at)", "at = 'step_4'", last
    )
    assert sorted(os.listdir(run)) == [f"step_{step}" for step in range(1, kept + 1)]
