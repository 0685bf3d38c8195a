"""What format 2 stored still opens, plain and encrypted: a remote, and a store with files not yet uploaded.

tests/fixtures/format-2/make.py wrote them.
"""

import json

import pytest
from release.stored import FIXTURES, listing, require_shown, restored, unpack
from support.mounts import ckptfs

FOLDER = FIXTURES.with_name("format-2")
KEYS = {"plain": [], "encrypted": ["--key-file", FOLDER / "for-tests-only.key"]}
CHECKPOINTS = {
    "ended/step-1": ("durable", "finished", False),
    "failed/step-1": ("durable", "unconfirmed", False),
    "run/step-1": ("durable", "finished", True),
    "run/step-3": ("durable", "finished", False),
    "run/step-4": ("quarantined", "broken", False),
}
SETTINGS = {"grace": "30y", "keep_last": "10", "layout.pattern": r"save-(?P<step>\d+)"}


def answer(*arguments):
    return json.loads(ckptfs(*arguments, "--json").stdout)


def checkpoints(*where):
    return {c["path"]: (c["state"], c["verdict"], c["pinned"]) for c in answer("ls", *where)}


@pytest.mark.parametrize("name", KEYS)
def test_the_remote_alone_gives_back_the_files_the_verdicts_and_the_settings(name, tmp_path):
    expected, where = unpack(name, tmp_path, FOLDER), ["--remote", tmp_path / "remote", *KEYS[name]]
    assert restored(tmp_path / "remote", ".", tmp_path / "out", *KEYS[name]) == expected["published"]
    assert checkpoints(*where) == CHECKPOINTS
    settings = answer("config", "show", *where)["settings"]
    assert {each["key"]: each["value"] for each in settings if each["source"] == "volume"} == SETTINGS
    report = answer("verify", "--read-data", *where)
    assert report["ok"] and report["checked"]["sha256"]


@pytest.mark.slow
@pytest.mark.parametrize("name", KEYS)
def test_a_new_store_takes_the_remote_over_and_brings_hidden_checkpoints_back(name, tmp_path):
    expected, remote = unpack(name, tmp_path, FOLDER), tmp_path / "remote"
    for path, files in expected["hidden"].items():
        ckptfs("undelete", "--store", tmp_path / "new", "--remote", remote, "--takeover", path, *KEYS[name])
        assert restored(remote, path, tmp_path / path, *KEYS[name]) == files


@pytest.mark.parametrize("name", KEYS)
def test_the_store_shows_every_file_whole_and_uploads_what_it_had_not(name, new_node, tmp_path):
    node = new_node()
    expected = unpack(name, node.store.parent, FOLDER)["shown"]
    node.remote = node.store.parent / "remote"
    assert "Upgrading" not in node.mount(*KEYS[name]).stderr
    require_shown(node, expected)
    shown = listing(node.dir)
    node.umount()
    assert restored(node.remote, ".", tmp_path / "out", *KEYS[name]) == shown
    assert checkpoints("--remote", node.remote, *KEYS[name]).items() > CHECKPOINTS.items()
