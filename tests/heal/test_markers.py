"""A marker that was still open and empty when its mount died."""

import os
import subprocess
from contextlib import suppress

import pytest
from support.runs import weights


def save(node, step):
    (directory := node / f"run/step_{step}").mkdir(parents=True)
    (directory / "model.safetensors").write_bytes(weights(step))
    return directory


def crash_with_open(node, path):
    marker = os.open(path, os.O_WRONLY | os.O_CREAT)
    node.clear()
    with suppress(OSError):
        os.close(marker)
    node.mount()


@pytest.mark.parametrize("is_synced", [True, False], ids=["after judged saves", "after unjudged saves"])
@pytest.mark.parametrize(("usual", "is_kept"), [(b"", True), (b'{"done": true}', False)])
def test_it_counts_only_if_the_previous_marker_was_empty_too(new_node, usual, is_kept, is_synced):
    node = new_node()
    node.mount()
    if not is_synced:
        node.pause("mover")
    for step, content in ((1, b"" if usual else b"as it once was"), (2, usual), (3, None)):
        save(node, step)
        if step < 3:
            (node / f"run/step_{step}/DONE").write_bytes(content)
        if step < 3 and is_synced:
            node.sync()
    crash_with_open(node, node / "run/step_3/DONE")
    assert sorted(os.listdir(node / "run")) == ["step_1", "step_2", "step_3"][: 2 + is_kept]


@pytest.mark.parametrize(
    ("markers", "edit", "by_another_job", "is_kept"),
    [
        (["", "", ""], "echo evaluated > step_1/DONE", False, True),
        (["done", "done", "done"], ": > step_1/DONE", False, False),
        (["", "", ""], "echo evaluated >> step_3/DONE", True, True),
        (["done", "done", "done"], ": > step_3/DONE", True, False),
        (["done", "", ""], "cp step_2/model.safetensors step_1/ema.safetensors", True, True),
    ],
)
def test_an_edit_to_an_old_save_changes_nothing(new_node, markers, edit, by_another_job, is_kept):
    node = new_node()
    node.mount()
    for step, marker in enumerate(markers, 1):
        (save(node, step) / "DONE").write_text(marker)
    node.sync()
    subprocess.run(
        ["sh", "-c", edit], cwd=node / "run", start_new_session=by_another_job, check=True, timeout=30
    )
    node.sync()
    crash_with_open(node, save(node, 4) / "DONE")
    assert (node / "run/step_4").exists() == is_kept
