"""A marker that was still open and empty when its mount died."""

import os
from contextlib import suppress

import pytest
from support.runs import weights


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
    marker = os.open(node / "run/step_3/DONE", os.O_WRONLY | os.O_CREAT)
    node.clear()
    with suppress(OSError):
        os.close(marker)
    node.mount()
    assert sorted(os.listdir(node / "run")) == ["step_1", "step_2", "step_3"][: 2 + is_kept]
