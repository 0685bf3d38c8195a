"""A simulated node for the cluster's benchmarks: a mount's rules and a mover's steps, called one at a time.

Each tensor of its shards is one chunk, of 2 MiB as in a real shard or of 16 KiB in a miniature.
"""

import itertools
import json
import math
import os
import stat
from collections.abc import Callable
from concurrent.futures import wait
from pathlib import Path
from typing import TypeVar

import numpy as np

from ckptfs.catalog.handles import HOT_SHIFT
from ckptfs.catalog.nodes import State
from ckptfs.data.write import uploads
from ckptfs.formats.chunker import SMALL_TENSOR
from ckptfs.model import ROOT, Inode
from ckptfs.mount.vfs.filesystem import FileSystem
from ckptfs.mount.vfs.rules import Caller, NotReady
from ckptfs.store.store import Store
from ckptfs_accel import cpu
from ckptfs_lifecycle.cluster import uploader
from ckptfs_lifecycle.cluster.node_failure import fail_overdue_nodes
from ckptfs_lifecycle.heal.healer import heal
from ckptfs_lifecycle.hot_tier.tier import HotTier
from ckptfs_lifecycle.service.hooks import MountHooks
from ckptfs_lifecycle.session.writer_session import WriterSession

T = TypeVar("T")
RUN, SHARDS = b"run", 8
REAL_CHUNK = 2 << 20
_LEASE = 86400


def scale_to_miniatures() -> None:
    """Shrink batches and packs as the chunks are, so that each has as many chunks as at full size."""
    scale = REAL_CHUNK // SMALL_TENSOR
    for owner, names in (
        (uploads, ("END_PACK", "MIN_PACK", "MAX_PACK")),
        (uploader, ("SMALL_BYTES", "BATCH_BYTES")),
        (cpu.CpuBackend, ("batch_bytes",)),
    ):
        for name in names:
            setattr(owner, name, getattr(owner, name) // scale)


def shard(rank: int, step: int, chunks: int, size: int) -> bytes:
    """A safetensors file. Every rank has the same names, and each step moves the values a little."""
    values = np.random.default_rng(rank).standard_normal(chunks * size // 4, np.float32)
    values = values.view(np.uint32) + np.random.default_rng([rank, step]).integers(
        256, size=len(values), dtype="u4"
    )
    tensor = {"dtype": "F32", "shape": [size // 4]}
    index = {f"t{n}": tensor | {"data_offsets": [n * size, (n + 1) * size]} for n in range(chunks)}
    header = json.dumps({"__metadata__": {"of": f"{rank} {step}"}} | index).encode()
    return len(header).to_bytes(8, "little") + header + values.tobytes()


def _name(rank: int) -> bytes:
    return b"rank-%d.safetensors" % rank


def _rule(rule: Callable[..., T], *arguments: object) -> T:
    while True:
        try:
            return rule(*arguments)
        except NotReady as waiting:
            waiting.work()


class Node:
    def __init__(self, number: int, top: Path, catalog: str, chunks: int, size: int = SMALL_TENSOR) -> None:
        flags = {"catalog": catalog, "remote": [str(top / "remote")], "lease_time": _LEASE, "grace": 0}
        flags["threads"] = 2
        self.store = store = Store(top / f"store{number}", flags, create=True)
        self.ranks, self._shape = range(number * SHARDS, (number + 1) * SHARDS), (chunks, size)
        store.catalog.nodes.join(_LEASE, impatient=False)
        if not number:
            WriterSession(store).claim(lambda _: None, create=True)
        store.catalog.nodes.set_state(State.JOINED)
        fs = FileSystem(store, MountHooks(store))
        self._names, self._files, self._node_rules = fs.names, fs.files, fs.node_rules
        self._uploader, self._tier = uploader.Uploader(store), HotTier(store)
        self._callers = (Caller(request, 0, 0) for request in itertools.count(1))
        self._handles: list[int] = []

    def _lookup(self, *path: bytes) -> Inode:
        """The kernel keeps no names in a cluster, so it asks for each part of each path."""
        parent = ROOT
        for name in (RUN, *path):
            with self.store.catalog.read():
                found = self._node_rules.numbered(self._names.lookup(parent, name))
            parent = found.id
        return found

    def make_directory(self, name: bytes) -> None:
        if not self.store.catalog.tree.lookup(ROOT, RUN):
            _rule(self._names.mknod, next(self._callers), ROOT, RUN, stat.S_IFDIR | 0o755)
        _rule(self._names.mknod, next(self._callers), self._lookup().id, name, stat.S_IFDIR | 0o755)

    def begin_save(self, directory: bytes, step: int) -> None:
        for rank in self.ranks:
            parent = self._lookup(directory).id
            assert not self.store.catalog.tree.lookup(parent, _name(rank))
            place = parent, _name(rank), stat.S_IFREG | 0o644
            opened, _ = _rule(self._files.create, next(self._callers), *place, os.O_WRONLY | os.O_CREAT)
            self.store.hot_files.path(opened.handle >> HOT_SHIFT).write_bytes(shard(rank, step, *self._shape))
            self._handles.append(opened.handle)

    def end_save(self) -> None:
        while self._handles:
            self._files.closer.flush(handle := self._handles.pop(0))
            self._files.closer.release(handle)

    def sync_locally(self) -> None:
        for version in self.store.catalog.versions.unsynced(math.inf):
            self.store.hot_files.sync_version(version)

    def upload(self) -> None:
        while self._uploader.step() != uploader.IDLE_SECONDS:
            wait([batch.future for batch in self._uploader._batches.values()])

    def poll(self) -> None:
        """One turn of each loop that a mount runs, whether or not there is work."""
        self.store.catalog.nodes.beat(mounted=True, lease=_LEASE)
        fail_overdue_nodes(self.store)
        self._uploader.step()
        self._tier.maintain()
        self.store.catalog.versions.unsynced(0)
        self.store.collect_garbage(wait=False)
        self._files.clean_up()

    def delete(self, directory: bytes) -> None:
        parent = self._lookup(directory).id
        for _, name, _ in self._names.readdir(parent, 2, 1 << 30):
            self._lookup(directory, name)
            _rule(self._names.remove, next(self._callers), parent, name)
        _rule(self._names.remove, next(self._callers), self._lookup().id, directory)

    def remove_run(self) -> None:
        _rule(self._names.remove, next(self._callers), ROOT, RUN)

    def look_for_damage(self) -> None:
        """What `ckptfs run` does before it starts a job."""
        assert not heal(self.store, print, dry_run=True, starting=True)

    def resume(self, directory: bytes, step: int, ranks: range) -> None:
        for rank in ranks:
            found = self._lookup(directory, _name(rank))
            handle = _rule(self._files.open, next(self._callers), found.id, os.O_RDONLY).handle
            _rule(self._files.before_read, handle, 0, None)
            assert self.store.hot_files.path(handle >> HOT_SHIFT).read_bytes() == shard(
                rank, step, *self._shape
            )
            self._files.closer.release(handle)
