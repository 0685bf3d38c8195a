"""A volume that many jobs share, each in a directory of its own."""

import marshal
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from support.mounts import CKPTFS, Node, ckptfs, tree_of
from support.old_kernel import old_kernel

MODES = ("mount", "run")
"""Jobs are started on a plain mount, or each by `ckptfs run` on a kernel that keeps no exit status."""
PLAYER = Path(__file__).with_name("player.py")
CACHE_SECONDS = 1.2
"""The kernel may show a name for this long after a command has removed it."""


def tree(top):
    """Return the mode and the content of each name. Times are left out, since two directories' differ."""
    return {path: (mode, content) for path, (mode, _, content) in tree_of(top).items()}


def differences(found, expected):
    """Return a phrase for each name in which two trees differ."""
    return [
        f"{path} is {'missing' if path not in found else 'new' if path not in expected else 'changed'}"
        for path in sorted(found.keys() | expected.keys())
        if found.get(path) != expected.get(path)
    ]


def lines_about(name, said):
    return [line for line in said.splitlines() if re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", line)]


class Job:
    """A process group that pauses at its start, and wherever it wants a sync."""

    def __init__(self, stack, command, env):
        self._errors = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))  # noqa: SIM115
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._errors}
        self._process = subprocess.Popen(command, bufsize=0, env=env, start_new_session=True, **pipes)
        stack.enter_context(self._process)
        stack.callback(self._process.kill)
        assert self._is_paused(), self._said()

    def _said(self):
        self._errors.seek(0)
        return self._errors.read()

    def _is_paused(self):
        return self._process.stdout.readline() == b"paused\n"

    def advance(self):
        """Let it go on. Return whether it has paused again."""
        self._process.stdin.write(b"\n")
        if self._is_paused():
            return True
        code, said = self._process.wait(200), self._said()
        assert code in (0, 3, -9, 137) and "Traceback" not in said, f"exit {code}: {said}"
        return False


class Stage:
    def __init__(self, top, mode):
        self.top, self.mode, self.nodes = top, mode, []
        self.env = old_kernel(top) if mode == "run" else {}
        self.node = self._new_node(top / "remote", top / "mnt")
        self.dir = self.node.dir

    def _new_node(self, remote, directory):
        self.nodes.append(Node(directory, self.top / f"store{len(self.nodes)}", remote, self.env))
        return self.nodes[-1]

    def command(self, calls, name):
        """Return the command of a job that makes these calls in the directory `name`."""
        with tempfile.NamedTemporaryFile(dir=self.top, delete=False) as file:
            marshal.dump(calls, file)
        (self.dir / name).mkdir(exist_ok=True)
        return [sys.executable, "-I", "-S", PLAYER, file.name, self.dir / name]

    def play(self, commands, after_sync=lambda: None):
        """Run the jobs one at a time, with a sync whenever each has paused or ended.

        All are started before any goes on. Otherwise the healing at the start of one `ckptfs run` would mend
        what the others left, and a later mount would have nothing to do.
        """
        prefix = [CKPTFS, "run", self.dir, "--store", self.node.store, "--"] if self.mode == "run" else []
        with ExitStack() as stack:
            jobs = [Job(stack, [*prefix, *command], os.environ | self.env) for command in commands]
            while jobs:
                jobs = [job for job in jobs if job.advance()]
                self.node.sync()
                after_sync()

    def play_calls(self, histories):
        """Play each directory's list of jobs: the first job of each, then the second, and so on."""
        for turn in range(max(map(len, histories.values()))):
            self.play([self.command(jobs[turn], name) for name, jobs in histories.items() if jobs[turn:]])

    def restore(self):
        """Return a directory with what the remote alone gives."""
        copy = Path(tempfile.mkdtemp(dir=self.top))
        ckptfs("restore", ".", copy, "--remote", self.node.remote)
        return copy

    def remount(self, new_store=False):
        """Return what the mount said."""
        self.node.umount()
        if new_store:
            self.node = self._new_node(self.node.remote, self.dir)
        return self.node.mount().stderr

    def twin(self):
        """Return a new node with a copy of the remote, which this node's later healing cannot reach."""
        copy = self.top / f"remote{len(self.nodes)}"
        shutil.copytree(
            self.node.remote, copy, ignore=lambda folder, names: names if folder.endswith("/tmp") else []
        )
        return self._new_node(copy, self.top / f"mnt{len(self.nodes)}")

    def change(self, command, *arguments, **options):
        """Run a command that changes the tree, and wait until the mount shows that."""
        done = self.node(command, *arguments, **options)
        time.sleep(CACHE_SECONDS)
        return done


@contextmanager
def staged(top, mode="mount", seconds=280, mounted=True):
    """A call that hangs in a mount ignores signals, so a timer ends the mounts instead."""
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        pytest.skip("needs /dev/fuse")
    if mode == "mount" and tuple(map(int, re.findall(r"\d+", platform.release())[:2])) < (6, 15):
        pytest.skip("needs Linux 6.15, which tells a mount how its writers ended")
    top.mkdir(exist_ok=True)
    stage = Stage(top, mode)
    watchdog = threading.Timer(seconds, lambda: [node.kill() for node in stage.nodes])
    watchdog.start()
    try:
        if mounted:
            stage.node.mount()
        yield stage
    finally:
        watchdog.cancel()
        for node in stage.nodes:
            node.clear()
    for node in stage.nodes:
        assert "Traceback" not in node.log, node.log
