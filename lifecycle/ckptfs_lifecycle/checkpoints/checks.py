"""What a node of a cluster finds in its own files, so that others can judge a save without reading them."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import msgspec

from ckptfs.catalog.upload_queue import UploadQueue
from ckptfs.formats import checked_type, structure_fault
from ckptfs.model import Entry, Version
from ckptfs.store.contents import Contents
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints.finding import ListedFile, listing
from ckptfs_lifecycle.layouts import Found, Inspection, Layouts, Listing, contents, names


class Check(NamedTuple):
    intact_as: str | None = None
    alone: tuple[Found, Inspection] | None = None
    """If the file was a checkpoint by itself, which one, and what its layout found."""


def record(store: Store, layouts: Layouts, files: Iterable[tuple[Version, str, Found | None]]) -> None:
    """Check the files of tensors among these, each given with its path and the checkpoint that it is in."""
    found = {}
    for version, path, checkpoint in files:
        is_alone = checkpoint is not None and checkpoint.path == path
        name = path[len(checkpoint.path) + 1 :] if checkpoint and not is_alone else contents.base(path)
        if version.hot and (is_alone or contents.holds_tensors(name, version.size)):
            with suppress(OSError), store.hot_files.path(version.hot).open("rb", buffering=0) as file:
                node = ListedFile("file", version.size, 0, version.id, None, partial(_read, file.fileno()))
                check = _check(layouts, name, node, checkpoint if is_alone else None)
                found[version.id, version.hot] = json.dumps(msgspec.to_builtins(check))
    if found:
        UploadQueue(store.catalog).record_checks(found)


def _read(fd: int, offset: int, length: int) -> bytes:
    if len(data := os.pread(fd, length, offset)) < length:
        raise OSError("The file was cut short from outside.")
    return data


def _check(layouts: Layouts, name: str, node: ListedFile, alone: Found | None) -> Check:
    name = name if checked_type(name) else name.rpartition(".")[0]  # It may yet lose a suffix such as .tmp.
    if name.lower().endswith(names.STATE_SUFFIXES) and not structure_fault(name, node.read, node.size):
        node = replace(node, intact_as=checked_type(name))
    return Check(node.intact_as, alone and (alone, layouts.inspect(alone, {"": node})))


def awaited(store: Store, versions: Iterable[Version]) -> set[int]:
    """Return the versions that only another node has, and that must be uploaded before they are judged."""
    elsewhere = {version.id for version in versions if version.elsewhere}
    return elsewhere - UploadQueue(store.catalog).checks(elsewhere).keys() if elsewhere else set()


def checked_listing(
    store: Store, reader: Contents, checkpoint: Found, files: dict[bytes, Entry]
) -> tuple[Listing, Inspection | None]:
    """Return a checkpoint's files, and its inspection if the node that wrote it has made that."""
    nodes, inspection = listing(store, reader, files), None
    versions = [node.version for node in nodes.values()]
    texts = UploadQueue(store.catalog).checks(versions) if store.catalog.shared else {}
    for name, node in nodes.items():
        if text := texts.get(node.version):
            check = msgspec.convert(json.loads(text), Check)
            nodes[name] = replace(node, intact_as=check.intact_as)
            if not name and check.alone and check.alone[0] == checkpoint:
                inspection = check.alone[1]
    return nodes, inspection
