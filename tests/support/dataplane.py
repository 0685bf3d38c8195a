"""A catalog, hot files and a remote with nothing above them, and tensors that drift like weights."""

import json
import os
import struct

import numpy as np

from ckptfs.catalog.db import Database
from ckptfs.catalog.lazy_index import LazyIndex
from ckptfs.data.read.download import Download
from ckptfs.data.read.reader import ChunkReader
from ckptfs.data.write import Packer, Source
from ckptfs.remote import RemoteSpec, open_remote
from ckptfs.repository.packs import decode_record
from ckptfs.repository.repository import Repository
from ckptfs_accel import open_backend

MIB = 1 << 20


def noise(size, seed=0):
    return np.random.default_rng(seed).bytes(size)


def weights(seed, count=40_000):
    return np.random.default_rng(seed).normal(0, 0.02, count).astype("<f4")


def drift(tensor, seed, scale=1e-5):
    return tensor + np.random.default_rng(10_000 + seed).normal(0, scale, len(tensor)).astype("<f4")


def bf16(tensor):
    high, low = np.divmod(tensor.view("<u4"), 1 << 16)
    return (high + ((low > 0x8000) | (low == 0x8000) & (high % 2 == 1))).astype("<u2")


def safetensors(**tensors):
    header, position = {}, 0
    for name, tensor in tensors.items():
        offsets = [position, position := position + tensor.nbytes]
        dtype = {"float32": "F32", "uint16": "BF16", "float16": "F16"}[tensor.dtype.name]
        header[name] = {"dtype": dtype, "shape": [len(tensor)], "data_offsets": offsets}
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + b"".join(tensor.tobytes() for tensor in tensors.values())


class Watched:
    """A real remote that logs its calls, and runs `before(verb, key)` ahead of each."""

    def __init__(self, remote):
        self.remote, self.url = remote, remote.url
        self.list, self.delete = remote.list, remote.delete
        self.gets, self.puts = [], []
        self.before = lambda verb, key: None

    def get(self, key, offset=0, length=None):
        self.before("get", key)
        if length != 1:  # That only asks whether a pack still exists.
            self.gets.append((key, offset, length))
        return self.remote.get(key, offset, length)

    def put(self, key, data, **options):
        self.before("put", key)
        self.remote.put(key, data, **options)
        self.puts.append((key, len(data)))


def directory(path):
    return Watched(open_remote(RemoteSpec(str(path)), create=True, retry_timeout=0))


class Node:
    def __init__(self, root, remote, url=None):
        if url:
            from ckptfs.catalog.postgres import Postgres  # scripts/gpu-check runs where there is no psycopg.
        (root / "hot").mkdir(parents=True)
        self.root, self.remote = root, remote
        self.db = Database(root, url and Postgres(url, root.name, lease=600, retry_timeout=5))
        self.index = LazyIndex(self.db)
        self.reader = ChunkReader(self.index, [Repository(remote)], threads=2)

    def close(self):
        self.reader.close()
        self.db.close()

    def add(self, data, size=None):
        size = len(data) if size is None else size
        with self.db.write() as tx:
            version, hot = tx.next_id(), tx.next_id()
            tx.run("INSERT INTO versions (id, size, node) VALUES (?, ?, @node)", version, size)
            tx.run("INSERT INTO residents VALUES (?, @node, ?)", version, hot)
            tx.run("INSERT INTO hot_files VALUES (?, @node, 1, 0)", hot)
        file = self.root / "hot" / str(hot)
        file.write_bytes(data)
        return Source(version, hot, file, size, f"run/{version}".encode())

    def packer(self, backend=None, **options):
        return Packer(self.db, Repository(self.remote), 7, backend or open_backend(), threads=2, **options)

    def save(self, *contents):
        sources = [self.add(data) for data in contents]
        assert self.packer().pack(sources) == {}
        assert all(self.column(source, "stored") for source in sources)
        return sources

    def evict(self, *sources):
        for source in sources:
            self.sql("DELETE FROM residents WHERE version = ?", source.version)
            source.file.unlink()

    def load_pack_of(self, other, name):
        self.index.load_pack(name, decode_record(name, other.index.pack_records([name])[name]))

    def sql(self, statement, *args):
        with self.db.write() as tx:
            return (tx.rows if statement.startswith("SELECT") else tx.run)(statement, *args)

    def column(self, source, name):
        return self.sql(f"SELECT {name} FROM versions WHERE id = ?", source.version)[0][0]

    def chain(self, source):
        """The places of a version's last chunk and of what it rests on."""
        hash = self.index.extents(source.version)[-1].hash
        return list(self.index.locate([hash]).values())

    def codecs(self, source):
        return [place.chunk.codec for place in self.chain(source)]

    def download(self, source, reader=None, progress=None, local=False):
        """Start a download, from the remote alone unless told. Returns it and its file."""
        target = self.root / f"out-{source.version}"
        with target.open("wb") as file:
            os.ftruncate(file.fileno(), source.size)
            extents = self.index.extents(source.version)
            return Download(reader or self.reader, extents, file.fileno(), progress, local=local), target

    def restore(self, source, reader=None):
        download, target = self.download(source, reader)
        download.wait()
        return target.read_bytes()


def flip(remote, place):
    data = bytearray(remote.remote.get(place.pack))
    data[place.chunk.start + place.chunk.length // 2] ^= 0x10
    remote.remote.put(place.pack, data)
