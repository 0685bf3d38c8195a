"""Real mounts for tests and benchmarks, driven through the `ckptfs` command."""

import hashlib
import json
import os
import shutil
import signal
import stat
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from ckptfs.linux import mounttable
from ckptfs.linux.locks import is_locked, locked
from support.strict import watch_log

CKPTFS = str(Path(sys.executable).with_name("ckptfs"))


def ckptfs(*arguments, code=0, env=None, timeout=120, **options):
    """Run the command and require its exit code, unless `code` is None."""
    done = subprocess.run(
        [CKPTFS, *map(str, arguments)],
        capture_output=True,
        text=True,
        errors="surrogateescape",
        timeout=timeout,
        env=os.environ | (env or {}),
        **options,
    )
    for sign in ("Traceback", "Internal error", "Error in sitecustomize"):
        assert sign not in done.stderr, done.stderr
    assert code in (None, done.returncode), f"exit {done.returncode}: {done.stdout}{done.stderr}"
    return done


def eventually(condition, seconds=30):
    """A costly condition, such as one that runs a command, is asked less often, to spare the CPU."""
    deadline = (asked := time.monotonic()) + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(min(max(0.02, time.monotonic() - asked), 0.5))
        asked = time.monotonic()
    return result


def tree_of(top):
    """All that must survive of each name: type and mode, mtime, and content or link target."""
    found = {}
    for directory, directories, files in os.walk(top):
        for name in directories + files:
            path = Path(directory, name)
            status, content = path.lstat(), None
            if stat.S_ISLNK(status.st_mode):
                content = os.readlink(path)
            elif stat.S_ISREG(status.st_mode):
                with path.open("rb") as file:
                    content = hashlib.file_digest(file, "sha256").hexdigest(), status.st_nlink
            found[str(path.relative_to(top))] = (status.st_mode, status.st_mtime_ns, content)
    return found


class Node:
    """One machine's store and mount point."""

    def __init__(self, directory, store, remote, env=None):
        self.dir, self.store, self.remote, self.env = Path(directory), Path(store), remote, env or {}
        watch_log(self.store / "ckptfs.log")

    def __truediv__(self, name):
        return self.dir / name

    def __call__(self, command, *arguments, **options):
        return ckptfs(command, "--store", self.store, *arguments, env=self.env, **options)

    def json(self, command, *arguments, **options):
        return json.loads(self(command, "--json", *arguments, **options).stdout)

    def mount(self, *flags, **options):
        return self("mount", self.dir, "--remote", self.remote, *flags, **options)

    def sync(self, **options):
        return self("sync", "--timeout", "100s", **options)

    def umount(self, **options):
        return self("umount", self.dir, "--timeout", "100s", **options)

    def states(self, *arguments):
        return {checkpoint["path"]: checkpoint["state"] for checkpoint in self.json("ls", *arguments)}

    def configure(self, text):
        self.store.mkdir(parents=True, exist_ok=True)
        (self.store / "config.toml").write_text(text)

    @property
    def log(self):
        path = self.store / "ckptfs.log"
        return path.read_text(errors="replace") if path.exists() else ""

    def hot_file(self, content):
        """The hot file that has these bytes, or None."""
        return next((hot for hot in (self.store / "hot").iterdir() if hot.read_bytes() == content), None)

    def set_aside(self):
        """The content of each file in set-aside/, by its name there."""
        folders = self.store.glob("set-aside/*")
        return {
            str(p.relative_to(top)): p.read_bytes() for top in folders for p in top.rglob("*") if p.is_file()
        }

    def pids(self):
        """The processes of this store's mount, by role: daemon, worker and mover."""
        found = {}
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError, ValueError, IndexError, KeyError, TypeError):
                *_, module, details, _ = (process / "cmdline").read_text().split("\0")
                if module.startswith("ckptfs_lifecycle.service.") and json.loads(details)["store"] == str(
                    self.store
                ):
                    found[module.rpartition(".")[2]] = int(process.name)
        return found

    def pause(self, role):
        """SIGSTOP a process at a moment when it holds no lock that a save would wait for. Return its pid."""
        pid = self.pids()[role]
        with locked(self.store / "reap.lock"), locked(self.store / "catalog.lock"):
            os.kill(pid, signal.SIGSTOP)
            tasks = Path(f"/proc/{pid}/task")
            eventually(lambda: all(") T " in (task / "stat").read_text() for task in tasks.iterdir()))
        return pid

    def kill(self):
        """SIGKILL every process, which leaves a dead mount."""
        while pids := self.pids():
            for role in sorted(pids):
                with suppress(ProcessLookupError):
                    os.kill(pids[role], signal.SIGKILL)
            time.sleep(0.02)
        if (self.store / "owner.lock").exists():
            eventually(lambda: not is_locked(self.store / "owner.lock"))

    def clear(self):
        self.kill()
        while mounttable.ckptfs_at(self.dir):
            subprocess.run(["fusermount3", "-uz", self.dir], check=True, timeout=30)

    def destroy(self):
        """Lose the node. The next `mount` is a new store on the same path, and needs `--takeover`."""
        self.clear()
        shutil.rmtree(self.store)


@pytest.fixture
def new_node(tmp_path):
    """Makes nodes, on one directory remote unless told."""
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        pytest.skip("needs /dev/fuse")
    nodes = []

    def make(remote=None, env=None):
        name = f"node{len(nodes)}"
        nodes.append(
            Node(tmp_path / name / "mnt", tmp_path / name / "store", remote or tmp_path / "remote", env)
        )
        return nodes[-1]

    yield make
    for node in nodes:
        node.clear()


@pytest.fixture
def node(new_node):
    """A mounted node."""
    mounted = new_node()
    mounted.mount()
    return mounted
