"""A run's pointers, such as `latest`, as the catalog has them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from ckptfs.catalog.db import retrying
from ckptfs.errors import Damaged
from ckptfs.model import Entry, join, lineage, split, within
from ckptfs.store.contents import Contents
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints.finding import listing
from ckptfs_lifecycle.layouts import Layouts, Pointer

_MAX_LINKS = 40  # in one lookup, as in Linux
Links = Mapping[bytes, Sequence[bytes]]
"""For a path, the symbolic links that lead to it or into it."""


def _follow(links: Mapping[bytes, bytes], start: bytes, target: bytes) -> Iterator[bytes]:
    """Yield every path that a lookup of `target` from the directory `start` passes through."""
    path, parts, followed = start, target.split(b"/")[::-1], 0
    while parts and followed < _MAX_LINKS:
        if (part := parts.pop()) == b"..":
            path = split(path)[0]
        elif part not in (b"", b"."):
            yield (path := join(path, part))
            if (onward := links.get(path)) and not onward.startswith(b"/"):
                path, followed = split(path)[0], followed + 1
                parts += onward.split(b"/")[::-1]


def reached_by(links: Mapping[bytes, bytes]) -> Links:
    """Given each link's target, return for each path the links that lead to it or into it.

    The volume may since have been mounted elsewhere, so any tail of an absolute target may be the path.
    """
    reached = defaultdict[bytes, list[bytes]](list)
    for link, target in sorted(links.items()):
        parts = target.split(b"/")
        lookups = [(split(link)[0], target)]
        if target.startswith(b"/") or parts.count(b"..") >= len(lineage(link)):
            lookups += [(b"", b"/".join(parts[skip:])) for skip in range(1, len(parts))[-_MAX_LINKS:]]
        for path in {path for lookup in lookups for path in _follow(links, *lookup)}:
            if not within(link, path):
                reached[path].append(link)
    return reached


class LenientContents(Contents):
    """Reads a file that has no good copy as empty, which lets healing replace a damaged pointer.

    `prune` uses plain `Contents`, so that such a pointer stops it.
    """

    def read(self, version_id: int, offset: int, size: int) -> bytes:
        try:
            return super().read(version_id, offset, size)
        except Damaged:
            return b""


def pointers_in(
    store: Store, contents: Contents, run: bytes, seen: Mapping[bytes, Entry] | None = None
) -> list[Pointer]:
    """Return the pointers among a run's children. The entries in `seen` override the tree's."""
    catalog = store.catalog

    def read() -> list[Pointer]:
        with catalog.read():
            directory = catalog.tree.resolve(run)
            children = catalog.tree.children(directory.id) if directory else []
            files = {name: inode.entry() for _, name, inode in children if inode.version or not inode.is_file}
            nodes = listing(store, contents, files | dict(seen or {}))
        return Layouts.pointers(nodes)

    return retrying(read)
