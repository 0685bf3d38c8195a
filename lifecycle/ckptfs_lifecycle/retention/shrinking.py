"""Find the saves to keep because a later one has shrunk.

Ctrl-C closes an npz or an HDF5 file properly, with only the tensors written so far. A healthy save may shrink
too, so this is no evidence against it, and only keeps up to two more.
"""

import os
from collections.abc import Iterator, Sequence

from ckptfs.catalog.versions import Versions
from ckptfs.repository.generation import Generation
from ckptfs_lifecycle.checkpoints.ranking import by_time
from ckptfs_lifecycle.layouts.contents import is_open_ended

_PICKLES = (".pkl", ".pickle")
_NOISE = 1.01
"""Healthy saves differ by this much, if they are compressed or hold text."""


def larger_before(
    versions: Versions, good: Sequence[Generation], newest: Sequence[Generation]
) -> Iterator[tuple[Generation, Generation]]:
    """Pair each of the newest saves with the nearest larger save before it, and with the largest.

    The largest is needed when several saves in a row were interrupted.
    """
    sizes = {g.id: _open_ended_size(versions, g) for g in good}
    for last in newest:
        earlier = sorted((g for g in good if by_time(g) < by_time(last)), key=by_time, reverse=True)
        larger, most = [], sizes[last.id]
        for g in earlier:
            if sizes[g.id] > most * (1 if g is earlier[0] else _NOISE):
                larger.append(g)
                most = sizes[g.id]
        yield from ((g, last) for g in larger[:1] + larger[1:][-1:])


def _open_ended_size(versions: Versions, generation: Generation) -> int:
    """Count the bytes of the files that can look whole and lack tensors.

    Pickles count only if one is the largest file. Beside other formats they hold settings, of changing size.
    """
    names = {v: os.fsdecode(name or generation.name).lower() for name, v in generation.versions().items()}
    if not any(is_open_ended(name) or name.endswith(_PICKLES) for name in names.values()):
        return 0
    files = [(version.size, names[version.id]) for version in versions.among(names)]
    pickles = _PICKLES if max(files, default=(0, ""))[1].endswith(_PICKLES) else ()
    return sum(size for size, name in files if is_open_ended(name) or name.endswith(pickles))
