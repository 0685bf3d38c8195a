"""Find the stretches of fp32 masters of which a save also has a bf16 copy.

Only those may be rounded. Where there is no copy, as under ZeRO 3, or where the model itself is in fp32, what
is called a master is the model's weights.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ckptfs.data.write.matches import Array, Match, Stretch, find_matches
from ckptfs.data.write.sources import StreamedPath
from ckptfs.formats import find_tensors
from ckptfs.formats.base import Source
from ckptfs.formats.chunker import ELEMENTS
from ckptfs_accel import DType, narrow, same
from ckptfs_lifecycle.layouts import contents
from ckptfs_lifecycle.retention.rounding.roles import Part, Role

_SAMPLED = 64


def copied_masters(
    files: Mapping[str, Source], state: Mapping[str, Sequence[Part]]
) -> dict[str, list[Match]]:
    """Return the matches in each file, in order. Every element of each has been compared."""
    if not any(part.role is Role.MASTER for parts in state.values() for part in parts):
        return {}
    masters, copies, in_fp32 = defaultdict[str, list[Array]](list), list[Array](), 0
    for name, source in files.items():
        roles = {part[:3]: part.role for part in state.get(name, ())}
        (file := StreamedPath(name)).read = source.read
        for tensor in find_tensors(*source) if contents.may_be_state(name) else ():
            role = roles.get((tensor.offset, tensor.size, tensor.dtype))
            if role is Role.MASTER:
                masters[name].append(Array(file, tensor))
            elif role is None and tensor.dtype == DType.BF16:
                copies.append(Array(file, tensor))
            elif role is None and tensor.dtype == DType.F32 and not contents.is_optimizer(name):
                in_fp32 += tensor.size
    if not copies or 2 * in_fp32 >= sum(each.tensor.size for arrays in masters.values() for each in arrays):
        return {}
    by_start = defaultdict[tuple[int, bytes], list[Array]](list)
    counts = {master.count for arrays in masters.values() for master in arrays}
    for copy in (copy for copy in copies if copy.count in counts):
        by_start[copy.count, copy.take(_read, 0, _SAMPLED)].append(copy)
    return {
        name: sorted(
            [*_whole(arrays, by_start), *filter(_is_exact, find_matches(_read, [arrays], copies))],
            key=lambda match: (match.master.array.tensor.offset, match.master.first),
        )
        for name, arrays in masters.items()
    }


def _read(file: Path, offset: int, length: int) -> bytes:
    assert isinstance(file, StreamedPath)
    return file.read(offset, length)


def _whole(masters: Sequence[Array], by_start: Mapping[tuple[int, bytes], list[Array]]) -> Iterator[Match]:
    """Match the masters that are as long as their copies. `find_matches` passes over those."""
    for master in masters:
        start = bytes(narrow(master.take(_read, 0, _SAMPLED), DType.BF16))
        alike = by_start.get((master.count, start), ())
        matches = (Match(Stretch(master, 0), Stretch(copy, 0), master.count) for copy in alike)
        if match := next(filter(_is_exact, matches), None):
            yield match


def _is_exact(match: Match) -> bool:
    def take(side: Stretch, at: int) -> bytes:
        return side.array.take(_read, side.first + at, min(ELEMENTS, match.elements - at))

    return all(
        same(narrow(take(match.master, at), DType.BF16), take(match.copy, at))
        for at in range(0, match.elements, ELEMENTS)
    )
