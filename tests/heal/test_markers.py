"""A marker that was still open and empty when its mount died."""

import os
import subprocess
from contextlib import suppress

import pytest
from support.runs import weights


def crash_with_open(node, path):
    marker = os.open(node / path, os.O_WRONLY | os.O_CREAT)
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
        (node / f"run/step_{step}").mkdir(parents=True)
        (node / f"run/step_{step}/model.safetensors").write_bytes(weights(step))
        if step < 3:
            (node / f"run/step_{step}/DONE").write_bytes(content)
        if step < 3 and is_synced:
            node.sync()
    crash_with_open(node, "run/step_3/DONE")
    assert sorted(os.listdir(node / "run")) == ["step_1", "step_2", "step_3"][: 2 + is_kept]


@pytest.mark.parametrize(("usual", "edit"), [("", "evaluated"), ("done", "")])
@pytest.mark.parametrize(("edited", "by_another_job"), [(1, False), (3, True)])
def test_an_edit_to_an_old_marker_changes_nothing(new_node, usual, edit, edited, by_another_job):
    node = new_node()
    node.mount()
    for step in range(1, 5):
        (node / f"run/step_{step}").mkdir(parents=True)
        (node / f"run/step_{step}/model.safetensors").write_bytes(weights(step))
        if step < 4:
            (node / f"run/step_{step}/DONE").write_text(usual)
        if step == 3:
            node.sync()
            command = ["sh", "-c", 'printf "$0" > "$1"', edit, node / f"run/step_{edited}/DONE"]
            subprocess.run(command, start_new_session=by_another_job, check=True, timeout=30)
            node.sync()
    crash_with_open(node, "run/step_4/DONE")
    assert (node / "run/step_4").exists() == (not usual)
