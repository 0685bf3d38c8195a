"""Nodes that share a catalog in PostgreSQL, each with its own store and mount."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from ckptfs.catalog.db import retrying
from ckptfs.store.store import Store
from ckptfs_lifecycle.publish import sync
from support.mounts import Node, eventually


class ClusterNode(Node):
    """Its `opened` store looks into the catalog from this process, which is quicker than the command."""

    _opened = None

    @property
    def opened(self):
        self._opened = self._opened or Store(self.store)
        return self._opened

    def quick_sync(self):
        sync.wait_for_mover(self.opened, 100)
        return sync.outcome(self.opened)

    def state_of(self, other):
        nodes = retrying(self.opened.catalog.nodes.all)
        return next((node.state for node in nodes if node.id == other.opened.catalog.node), None)

    def await_burial(self, other):
        eventually(lambda: self.state_of(other) == "dead", 60)

    def signal(self, number, *roles):
        for role, pid in self.pids().items():
            with suppress(ProcessLookupError):
                if role in roles or not roles:
                    os.kill(pid, number)

    @contextmanager
    def stopped(self, *roles):
        self.signal(signal.SIGSTOP, *roles)
        try:
            yield
        finally:
            self.signal(signal.SIGCONT, *roles)

    def close(self):
        if self._opened:
            self._opened.catalog.close()
            self._opened = None

    def clear(self):
        self.close()
        super().clear()


class Cluster:
    def __init__(self, top, catalog, remote=None, env=None, **settings):
        self.top, self.catalog, self.remote = Path(top), catalog, remote or Path(top) / "remote"
        self.env = (env or {}) | {f"CKPTFS_{name.upper()}": str(value) for name, value in settings.items()}
        self.nodes = []

    def new(self, env=None):
        place = self.top / f"node{len(self.nodes)}"
        env = self.env | {"CKPTFS_CATALOG": self.catalog} | (env or {})
        self.nodes.append(ClusterNode(place / "mnt", place / "store", self.remote, env))
        return self.nodes[-1]

    def mount(self, count, *flags):
        """They all start at once, as under a scheduler."""
        nodes = [self.new() for _ in range(count)]
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda node: node.mount(*flags), nodes))
        return nodes

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for node in self.nodes:
            node.clear()
        for node in self.nodes:
            assert "Traceback" not in node.log, node.log
