"""Find the saves to keep because the later ones have shrunk.

Ctrl-C closes an npz or an HDF5 file properly, with only the tensors written so far. A healthy save may shrink
too, so this is no evidence against it, and only keeps the larger one.
"""

import os
from collections.abc import Iterator, Sequence

from ckptfs.catalog.versions import Versions
from ckptfs.formats.detect import PICKLES
from ckptfs.repository.generation import Generation
from ckptfs_lifecycle.checkpoints.ranking import by_time
from ckptfs_lifecycle.layouts.contents import is_open_ended

_NOISE = 1.01
"""Healthy saves differ by this much, if they are compressed or hold text."""


def larger_before(
    versions: Versions, good: Sequence[Generation], newest: Sequence[Generation]
) -> Iterator[tuple[Generation, Generation]]:
    """Pair each of a series' newest saves with every earlier one that is larger than all from there on.

    The save just before it may be larger by any amount, and the others by more than noise.
    """
    sizes = _open_ended_sizes(versions, good)
    for last in newest:
        most, margin = sizes[last.id], 1.0
        for g in sorted((g for g in good if by_time(g) < by_time(last)), key=by_time, reverse=True):
            if sizes[g.id] > most * margin:
                most = sizes[g.id]
                yield g, last
            margin = _NOISE


def _open_ended_sizes(versions: Versions, series: Sequence[Generation]) -> dict[int, int]:
    """Count each save's bytes in files that can look whole and lack tensors.

    Pickles count only if the series' largest file is one. Otherwise they hold settings, of changing size.
    """
    names = {v: os.fsdecode(name or g.name).lower() for g in series for name, v in g.versions().items()}
    matters = any(is_open_ended(name) or name.endswith(PICKLES) for name in names.values())
    files = {version.id: version.size for version in versions.among(names if matters else ())}
    pickles = PICKLES if files and names[max(files, key=files.__getitem__)].endswith(PICKLES) else ()
    counted = {v: size for v, size in files.items() if is_open_ended(names[v]) or names[v].endswith(pickles)}
    return {g.id: sum(counted.get(v, 0) for v in g.versions().values()) for g in series}
