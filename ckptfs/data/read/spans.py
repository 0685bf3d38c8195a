"""Groups chunks, so that they can be read in a few large requests."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ckptfs.repository.chunks import Chunk, Extent, Place

MAX_GAP = 512 << 10  # Unwanted bytes that are cheaper to read than to skip with another request.
MAX_WASTE = 2 << 20  # The most unwanted bytes in all the spans of one call.
GROUP_BYTES = 8 << 20


@dataclass
class Span:
    """One ranged GET."""

    pack: str
    start: int
    end: int
    chunks: list[Chunk]


def coalesce(places: Iterable[Place]) -> list[Span]:
    spans: list[Span] = []
    waste = 0
    for pack, chunk in sorted(places, key=lambda place: (place.pack, place.chunk.start)):
        if not chunk.length:
            continue
        end = chunk.start + chunk.length
        last = spans[-1] if spans and spans[-1].pack == pack else None
        if last and (gap := chunk.start - last.end) <= min(MAX_GAP, MAX_WASTE - waste):
            waste += max(0, gap)
            last.end = max(last.end, end)
            last.chunks.append(chunk)
        else:
            spans.append(Span(pack, chunk.start, end, [chunk]))
    return spans


def groups(extents: Sequence[Extent], limit: int = GROUP_BYTES) -> list[range]:
    """Split extents into runs of at most `limit` bytes, given as positions. A larger extent goes alone."""
    runs, first, size = [], 0, 0
    for position, extent in enumerate(extents):
        if size and size + extent.size > limit:
            runs.append(range(first, position))
            first, size = position, 0
        size += extent.size
    return [*runs, range(first, len(extents))] if extents else []
