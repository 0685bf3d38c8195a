"""Nodes that share a catalog in PostgreSQL, each with its own store and mount."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from ckptfs.catalog.db import retrying
from ckptfs.store.store import Store
from ckptfs_lifecycle.cluster import hosting
from ckptfs_lifecycle.publish import sync
from support.mounts import Node, eventually
from support.runs import weights


class ClusterNode(Node):
    """Its `opened` store looks into the catalog from this process, which is quicker than the command."""

    _opened = None

    @property
    def opened(self):
        self._opened = self._opened or Store(self.store)
        return self._opened

    def quick_sync(self, *, own_runs=False):
        sync.wait_for_mover(self.opened, 100, own_runs=own_runs)
        return sync.outcome(self.opened, own_runs=own_runs)

    def state_of(self, other):
        nodes = retrying(self.opened.catalog.nodes.all)
        return next((node.state for node in nodes if node.id == other.opened.catalog.node), None)

    def await_burial(self, other):
        eventually(lambda: self.state_of(other) == "dead", 60)

    def postgres_pids(self):
        """The processes of this store's private catalog. The first is the parent of the others."""
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if os.readlink(process / "cwd").startswith(f"{self.store}/catalog.server"):
                    is_child = not (process / "cmdline").read_text().startswith("/")
                    found.append((is_child, int(process.name)))
        return [pid for _, pid in sorted(found)]

    def logs(self):
        """The mount's log, and on a host that of the private catalog."""
        paths = filter(Path.exists, (self.store / "ckptfs.log", self.store / "catalog.log"))
        return {path: path.read_text(errors="replace") for path in paths}

    @property
    def log(self):
        return "".join(self.logs().values())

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

    def kill(self):
        """A private catalog's server is not signalled, and must end by itself."""
        super().kill()
        eventually(lambda: not hosting.is_serving(self.store))

    def clear(self):
        self.close()
        super().clear()


class Cluster:
    def __init__(self, top, catalog, remote=None, env=None, **settings):
        self.top, self.catalog, self.remote = Path(top), catalog, remote or Path(top) / "remote"
        self.env = (env or {}) | {f"CKPTFS_{name.upper()}": str(value) for name, value in settings.items()}
        if catalog == "auto":
            self.env.setdefault("CKPTFS_CATALOG_ADDRESS", "127.0.0.1")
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

    def servers(self):
        """The nodes that have any process of a private catalog."""
        return [node for node in self.nodes if "host" in node.pids() or node.postgres_pids()]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for node in self.nodes:
            node.clear()
        if self.catalog == "auto":
            eventually(lambda: not self.servers())
        for node in self.nodes:
            assert "Traceback" not in node.log, node.log


def save(nodes, step, run="run"):
    for rank, node in enumerate(nodes):
        (node / run / f"step_{step}").mkdir(parents=True, exist_ok=True)
        (node / run / f"step_{step}" / f"shard-{rank}.safetensors").write_bytes(weights((run, step, rank)))
    (nodes[-1] / run / "latest").write_text(f"step_{step}")


def outlive(postgres, cluster, node):
    """As if the node had been silent for a lease, and all others heard throughout."""
    silent = f"CASE WHEN id = {node.opened.catalog.node} THEN 1000 ELSE 0 END"
    postgres.sql(f"UPDATE nodes SET steady_at = 0, seen_at = seen_at - {silent}", cluster.catalog)
