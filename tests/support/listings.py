"""Checkpoints in memory, in the form that layouts inspect."""

import io
import itertools
import json
import os
from dataclasses import dataclass, field

from ckptfs_lifecycle.layouts import Layouts

_versions = itertools.count(1)


@dataclass
class Node:
    data: bytes = b""
    kind: str = "file"
    target: str | None = None
    mtime: int = 0
    version: int = field(default_factory=_versions.__next__)
    intact_as: str | None = None

    @property
    def size(self):
        return len(self.data)

    def read(self, offset, length):
        return self.data[offset : offset + length]


def link(target):
    return Node(kind="link", target=target)


def as_json(value):
    return Node(json.dumps(value).encode())


def as_torch(value):
    import torch

    buffer = io.BytesIO()
    torch.save(value, buffer)
    return Node(buffer.getvalue())


def node_of(path):
    if path.is_symlink():
        return link(os.readlink(path))
    return Node(kind="dir") if path.is_dir() else Node(path.read_bytes(), mtime=path.stat().st_mtime_ns)


def listing_of(root):
    """Return the files of a checkpoint on disk, in the order in which they were written."""
    if root.is_file():
        return {"": node_of(root)}
    files = sorted(
        (path for path in root.rglob("*") if path.is_file()), key=lambda one: one.stat().st_mtime_ns
    )
    return {str(path.relative_to(root)): node_of(path) for path in files}


def rewritten(listing):
    return {name: Node(node.data, mtime=node.mtime) for name, node in listing.items()}


def without(listing, *names):
    return {name: node for name, node in listing.items() if name not in names}


def under(directory, listing):
    return {f"{directory}/{name}": node for name, node in listing.items()}


def has_in(paths):
    return lambda directory, prefix: any(
        path.startswith(start := f"{directory}/{prefix}" if directory else prefix)
        and (prefix or path != start)
        for path in paths
    )


def inspect(path, listing, custom=(), recognised_by=None):
    layouts = Layouts(custom)
    found = layouts.locate(path, "" not in listing, has_in(under(path, recognised_by or listing)))
    assert found and found.path == path
    return layouts.inspect(found, listing)
