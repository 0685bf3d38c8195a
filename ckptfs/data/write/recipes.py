"""How a chunk and its base become a job for the coder, and the job's result a stored chunk.

A coder knows planes, deltas and pairs of whole buffers. The other codecs are made from those here.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from ckptfs.data.write.bases import Base
from ckptfs.data.write.sketches import SKETCH_BYTES, sketch_of, twin_of
from ckptfs.data.write.sources import Item
from ckptfs.repository.codecs import frames as framed
from ckptfs.repository.codecs import parts
from ckptfs.repository.codecs.rounded import ROUNDED
from ckptfs_accel import (
    DELTA_THRESHOLD,
    Buffer,
    Codec,
    DecodeError,
    DType,
    Encoded,
    Job,
    delta_ratio,
    frames,
    same,
)


class Form(NamedTuple):
    """How a chunk is stored."""

    codec: int
    payload: Buffer
    standalone: int


def describe(item: Item) -> None:
    """Give an item that has been read the sketch and the key by which its base is found."""
    piece = item.piece
    if item.slot is None:
        return
    if piece.run is None:
        item.sketch = sketch_of(item.data, piece.sampled_as)
        item.twin = twin_of(item.sketch, piece.sampled_as, piece.size)
        return
    try:
        item.expanded = frames.expand(item.data, piece.run.start)
    except DecodeError:
        item.piece, item.slot = piece._replace(dtype=DType.BYTES, tensor=None, run=None), None
        return
    # Every save's run has what lies past the first block, wherever its blocks end.
    content, span = memoryview(item.expanded.content), piece.run.span
    shared = content[frames.MAX_BLOCK if span > 2 * frames.MAX_BLOCK else 0 : span]
    if whole := len(shared) - len(shared) % piece.dtype.width:
        item.sketch = sketch_of(shared[:whole], piece.dtype) + piece.run.start.encode()


def choose(
    item: Item, base: Base | None, loaded: Mapping[bytes, Buffer]
) -> tuple[Base | None, Buffer | None]:
    """Return an item's base and its bytes. A master serves only a copy that is exactly it, rounded."""
    if base and base.codec in (ROUNDED, parts.ROUNDED_PART):
        masters, first = loaded.get(base.chunk.hash, b""), item.partner.first if item.partner else 0
        if not same(parts.rounded(masters, item.piece.dtype, first, len(item.data)), item.data):
            base = base.otherwise
    return base, loaded.get(base.chunk.hash) if base else None


def job_for(item: Item, base: Base | None, reference: Buffer | None) -> Job:
    data: Buffer = item.data
    dtype, run = item.piece.dtype, item.piece.run
    if run and item.expanded:
        data, blocks, reference = framed.content_of(item.expanded, run.start), reference, None
        if base and blocks:
            with suppress(DecodeError):
                reference = framed.base_for(run.start, len(data), blocks, _start_of(base))
    if base is None or reference is None or base.codec in (ROUNDED, parts.ROUNDED_PART):
        return Job(data, dtype)
    if base.codec == Codec.PAIR:
        return Job(data, dtype, twin=reference)
    if item.partner and base.codec == parts.PAIR_PART:
        return parts.pair_job(data, reference, item.partner.dtype, item.partner.first)
    # The coder applies the common threshold itself.
    pays = base.limit >= DELTA_THRESHOLD or delta_ratio(data, reference, dtype) < base.limit
    return Job(data, dtype, base=reference if pays else None)


def form_of(item: Item, base: Base | None, encoded: Encoded) -> Form:
    """Return how to store an item whose job gave this. It rests on `base` if it has that one's codec."""
    rests = encoded.codec in (Codec.DELTA, Codec.PAIR)
    head = parts.HEAD.pack(item.partner.dtype, item.partner.first) if item.partner else b""
    form = Form(encoded.codec, encoded.payload, encoded.standalone)
    if item.piece.run and item.expanded:
        start = _start_of(base) if base and rests else None
        payload = framed.payload_of(item.expanded, item.piece.run.start, encoded, start)
        standalone = min(encoded.standalone + len(payload) - len(encoded.payload), len(item.data))
        form = Form(framed.FRAMES_DELTA if rests else framed.FRAMES, payload, standalone)
    elif base and base.codec in (ROUNDED, parts.ROUNDED_PART):
        form = Form(base.codec, head, encoded.standalone)
    elif base and base.codec == parts.PAIR_PART and rests:
        form = Form(base.codec, b"".join((head, encoded.payload)), encoded.standalone)
    if form.codec != encoded.codec and len(form.payload) >= len(item.data):
        return Form(Codec.RAW, item.data, len(item.data))
    return form


def _start_of(base: Base) -> frames.Start:
    return frames.Start.decode((base.chunk.sketch or b"")[SKETCH_BYTES:])
