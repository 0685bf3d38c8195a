"""Asking in every way what a job would resume from."""

import json

from ckptfs_api import open_volume
from support.mounts import ckptfs


def answers(node, run):
    """Return each answer as a path from the volume's root. The volume must have been synced."""
    drill = node.json("drill", run, "--scratch", node.store.parent)
    return {
        "latest": node("latest", run).stdout.rstrip("\n").removeprefix(f"{node.dir}/"),
        "latest --remote": json.loads(ckptfs("latest", run, "--json", "--remote", node.remote).stdout)[
            "path"
        ],
        "status": {each["run"]: each["path"] for each in node.json("status")["runs"]}.get(run),
        "drill": drill["checkpoint"]["path"],
        "the API": open_volume(node.dir).latest(run).path,
    }


def require_answer(node, run, name):
    found = answers(node, run)
    assert found == dict.fromkeys(found, f"{run}/{name}"), found
