"""Decide how a run's pointers must change, once it is known which checkpoints remain. This is pure."""

import os
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from ckptfs.model import join, split
from ckptfs.repository.generation import Generation
from ckptfs_lifecycle.checkpoints import ranking
from ckptfs_lifecycle.checkpoints.guard import LOST_POINTER
from ckptfs_lifecycle.checkpoints.run_evidence import names_it
from ckptfs_lifecycle.heal.run import Run
from ckptfs_lifecycle.layouts import Layouts, names, pointer_files

_RELINK_NS = 600 * 10**9
"""A `last` link removed this soon after a save was being replaced. Later, somebody meant it."""


class Repoint(NamedTuple):
    name: bytes
    kind: str
    was: bytes
    to: Generation | None
    """None if there is nothing left to point to, and the pointer goes."""
    content: bytes | int | None = None
    """What it is to hold, or the version to copy that from. By default it is made from the name of `to`."""


def alike(name: bytes, generations: Sequence[Generation]) -> list[Generation]:
    """Return those that a pointer or file of this name could stand for: `last.ckpt` means a `.ckpt`."""
    suffix = os.path.splitext(name)[1]
    return [g for g in generations if suffix in (b"", b".txt") or g.path.endswith(suffix)]


def repoint(
    run: Run, left: Sequence[Generation], set_aside: Sequence[Generation], there: Collection[bytes]
) -> list[Repoint]:
    """Return the changes that make broken pointers name a checkpoint that is left.

    `left` are the whole checkpoints after healing, and `there` all the names in the run.
    """
    known = {split(g.path)[1]: g for g in ranking.checkpoints(run.generations)}
    moved = {split(g.path)[1] for g in set_aside}

    def successor(name: bytes, was: bytes) -> Generation | None:
        options = alike(name, left)
        same_series = [g for g in options if was in known and g.info.series == known[was].info.series]
        return max(same_series or options, key=ranking.by_time, default=None)

    changes = []
    for pointer in run.pointers:
        name, was = os.fsencode(pointer.name), os.fsencode(pointer.target)
        in_series = any(g.info.series == names.parse(pointer.target).series for g in left)
        is_ours = was in known or in_series or pointer.kind == "text"  # A link may lead out of the volume.
        is_broken = is_ours and was not in there and (was in moved or run.crashed)
        if is_broken and ((to := successor(name, was)) or set_aside):
            changes.append(Repoint(name, pointer.kind, was, to))
    return completed(run, left, set_aside, there, changes)


def completed(
    run: Run,
    left: Sequence[Generation],
    set_aside: Sequence[Generation],
    there: Collection[bytes],
    turned: Sequence[Repoint],
) -> list[Repoint]:
    """Add to the pointers that are `turned` those that are missing, and the small files that follow them."""
    changes = list(turned)
    for name, kind in dict(missing(run, left)).items():
        if name not in there and kind != "copy" and (options := alike(name, left)):
            changes.append(Repoint(name, kind, b"", max(options, key=ranking.by_time)))
    return [*changes, *_copies(run, left, changes), *_companions(run, left, set_aside)]


def missing(run: Run, left: Sequence[Generation]) -> Iterator[tuple[bytes, str]]:
    """After a bad ending, yield the pointer that the framework needs, and any link that was being replaced.

    A job may write its next save into `last.ckpt`, so that is a copy unless it is known to have been a link.
    """
    for newest in ranking.newest(left) if run.crashed else ():
        if expected := Layouts.expected_pointer(newest.info.layout):
            yield os.fsencode(expected), "text" if Layouts.pointer_kind(expected) == "text" else "copy"
        for link in (g for g in run.generations if g.info.layout == LOST_POINTER):
            removed = link.state_at * 1e9
            if max(link.mtime, removed - _RELINK_NS) <= newest.mtime <= removed:
                yield split(link.path)[1], "link"


def _copies(run: Run, left: Sequence[Generation], changes: Sequence[Repoint]) -> Iterator[Repoint]:
    """Make the pointers that are copies of a file in the checkpoint agree with the others."""
    for name, inside in (map(os.fsencode, pair) for pair in pointer_files.copied_pointers().items()):
        is_cut = run.crashed and run.small_files.get(name) == b""
        targets = changes or [Repoint(name, "text", b"", g) for g in left if is_cut and run.points_to(g)]
        for change in targets[:1] if name in run.names else ():
            version = change.to and change.to.versions().get(inside)
            if version or change.to is None:
                yield Repoint(name, "text", change.was, change.to, version or None)


def _companions(run: Run, left: Sequence[Generation], set_aside: Sequence[Generation]) -> Iterator[Repoint]:
    """Bring back the earlier version of a file that named an earlier save, and now names one that goes."""
    for name, now in run.small_files.items():
        bad = next((g for g in set_aside if names_it(now, g)), None)
        earlier = [g for g in left if name in g.evidence.companions and join(run.path, name) != g.path]
        if earlier and (bad or (run.crashed and not now)):
            to = max(earlier, key=ranking.by_time)
            is_same = bad and (bad.path, bad.info.step) == (to.path, to.info.step)
            if not (is_same or now.startswith(old := to.evidence.companions[name])):
                yield Repoint(name, "text", split(bad.path)[1] if bad else b"", to, old)
        elif run.crashed and not now:
            yield from _as_for_a_rotated_save(run, left, name)


def _as_for_a_rotated_save(run: Run, left: Sequence[Generation], name: bytes) -> Iterator[Repoint]:
    """Fill an empty pointer with what it held for a save that is gone, under the newest one's name."""
    for gone in ranking.newest(g for g in run.generations if name in g.evidence.companions)[-1:]:
        old, was = gone.evidence.companions[name], split(gone.path)[1]
        for to in ranking.newest(g for g in left if g.info.series == gone.info.series and was in old)[-1:]:
            yield Repoint(name, "text", b"", to, old.replace(was, split(to.path)[1]))
