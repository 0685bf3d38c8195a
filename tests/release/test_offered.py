"""All that the release offers is still there. The lists in offered/ may only be added to.

With RECORD_RELEASE=1 these tests also add to the lists what they find, which is for the day of a release.
"""

import ast
import os
from pathlib import Path

import pytest
from release import command_line, lists, python_api, settings
from release.tour import Tour, keys_of
from support.live import need_fuse
from support.mounts import Node

import ckptfs_api


def require(name, found):
    found, listed = set(found), lists.read(name)
    if os.environ.get("RECORD_RELEASE") and found - listed:
        lists.write(name, listed := listed | found)
    assert listed
    gone = "\n".join(f"{subject}: {fact}" for subject, fact in sorted(listed - found))
    assert not gone, f"The release offers these, as offered/{name}.txt says, and this code does not:\n{gone}"


def test_commands_flags_and_arguments(tmp_path):
    require("commands", command_line.observe(tmp_path))


def test_config_keys_variables_and_fstab_options(tmp_path):
    require("settings", settings.observe(tmp_path, lists.read("settings")))


def test_the_python_api():
    require("python-api", python_api.observe())


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    need_fuse()
    top = tmp_path_factory.mktemp("tour")
    node = Node(top / "mnt", top / "store", top / "remote")
    try:
        return Tour(node, top).take()
    finally:
        node.clear()


@pytest.mark.parametrize("name", ["json", "exit-codes", "monitoring", "variables", "python-results"])
def test_what_real_runs_show(seen, name):
    require(name, seen[name])


def test_the_status_of_a_cluster(new_node, catalog_url):
    node = new_node(env={"CKPTFS_CATALOG": catalog_url})
    node.mount()
    keys = keys_of(node.json("status"))
    require("cluster", (("status --json", key) for key in keys if key.startswith(("nodes", "catalog"))))


def test_a_removal_is_noticed(monkeypatch):
    monkeypatch.delenv("RECORD_RELEASE", raising=False)
    monkeypatch.delattr(ckptfs_api.Volume, "unpin")
    with pytest.raises(AssertionError, match=r"Volume\.unpin: takes checkpoint in place 1"):
        require("python-api", python_api.observe())


def test_these_tests_import_nothing_internal():
    """So they need no change when the code behind the command is rearranged."""
    imported = set()
    for path in Path(__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            imported |= {each.name for each in node.names} if isinstance(node, ast.Import) else set()
            imported |= {node.module} if isinstance(node, ast.ImportFrom) else set()
    assert {name for name in imported if name.startswith("ckptfs")} == {"ckptfs_api"}
