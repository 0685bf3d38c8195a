"""Cluster nodes that all mount at the same path, each in a mount namespace of its own."""

import os
import subprocess
from pathlib import Path

import pytest

from ckptfs.linux.mounttable import FS_TYPE
from support.cluster import Cluster, ClusterNode
from support.mounts import CKPTFS

_UNSHARE = ["unshare", "--mount", "--uts", "--propagation", "private"]
# Its copies of other tests' mounts would keep those alive. JAX listens on the address of the host's name.
_HOLD = (
    f"umount --all --lazy --no-canonicalize --types {FS_TYPE}; hostname localhost && echo ready && exec cat"
)


def require_namespaces():
    if subprocess.run([*_UNSHARE, "true"], capture_output=True, timeout=30).returncode:
        stop = pytest.fail if os.environ.get("CI", "").lower() in ("true", "1") else pytest.skip
        stop("needs the right to make mount namespaces")


class IsolatedNode(ClusterNode):
    more_namespaces = ()

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._holder = subprocess.Popen(
            [*_UNSHARE, *self.more_namespaces, "sh", "-c", _HOLD],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline() == b"ready\n"

    @property
    def view(self):
        """Its mount, as this process can reach it."""
        return Path(f"/proc/{self._holder.pid}/root{self.dir}")

    def inside(self, *command):
        """The command line that runs `command` on this node."""
        namespaces = "--mount", "--uts", *self.more_namespaces
        return ["nsenter", *namespaces, f"--target={self._holder.pid}", *map(str, command)]

    def __call__(self, command, *arguments):
        line = self.inside(CKPTFS, command, "--store", self.store, *arguments)
        done = subprocess.run(line, capture_output=True, text=True, timeout=120, env=os.environ | self.env)
        assert done.returncode == 0 and "Traceback" not in done.stderr, done.stdout + done.stderr
        return done

    def clear(self):
        """The mount goes with the last process of its namespace."""
        super().clear()
        if self._holder.returncode is None:
            self._holder.communicate(timeout=30)


class IsolatedCluster(Cluster):
    def new(self, env=None):
        env = self.env | {"CKPTFS_CATALOG": self.catalog} | (env or {})
        self.nodes.append(
            IsolatedNode(self.top / "mnt", self.top / f"store{len(self.nodes)}", self.remote, env)
        )
        return self.nodes[-1]
