"""The two stages that run in parallel: reading with hashing, and encoding with its proof."""

import logging
import time
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from ckptfs.data.read.reader import ChunkReader
from ckptfs.data.write.bases import Base, load
from ckptfs.data.write.sketches import sketch_of, twin_of
from ckptfs.data.write.sources import Batch, Item, read_exactly
from ckptfs.repository.chunks import Chunk
from ckptfs.repository.codecs import decode_chunk
from ckptfs.repository.codecs.rounded import ROUNDED, round_to_bf16
from ckptfs_accel import (
    DELTA_THRESHOLD,
    Backend,
    Buffer,
    Codec,
    DecodeError,
    Encoded,
    Job,
    delta_ratio,
    is_zero,
    same,
)

log = logging.getLogger(__name__)


class Result(NamedTuple):
    chunk: Chunk  # with no place yet
    payload: Buffer
    retires: bytes | None  # a keyframe that was the best on offer, and not good enough


def read(batch: Batch, backend: Backend) -> Batch:
    for task, items in groupby(batch.items, key=lambda item: item.task):
        if task.error:
            continue
        try:
            with task.opened() as fd:
                for item in items:
                    data = read_exactly(fd, item.piece.size, item.piece.offset)
                    item.data = b"" if is_zero(data) else data
        except OSError as error:
            task.fail(error)
    filled = [item for item in batch.items if item.data]
    for item, hash in zip(filled, backend.hash([item.data for item in filled]), strict=True):
        item.hash = hash
        if item.slot is not None:
            item.sketch = sketch_of(item.data, item.piece.dtype)
            item.twin = twin_of(item.sketch, item.piece.dtype, item.piece.size)
    return batch


def encode(work: Sequence[tuple[Item, Base | None]], backend: Backend, reader: ChunkReader) -> list[Result]:
    loaded = load((base for _, base in work if base), reader)
    inputs = [(item, base, loaded.get(base.chunk.hash) if base else None) for item, base in work]
    with reader.cpu:
        encodings = backend.encode([_job(*each) for each in inputs])
        results = [_proven(*each, encoded) for each, encoded in zip(inputs, encodings, strict=True)]
    for item, _ in work:
        item.data = b""
    return results


def _job(item: Item, base: Base | None, reference: Buffer | None) -> Job:
    data, dtype = item.data, item.piece.dtype
    if base is None or reference is None or base.codec == ROUNDED:
        return Job(data, dtype)
    if base.codec == Codec.PAIR:
        return Job(data, dtype, twin=reference)
    # The back end applies the common threshold itself.
    pays = base.limit >= DELTA_THRESHOLD or delta_ratio(data, reference, dtype) < base.limit
    return Job(data, dtype, base=reference if pays else None)


def _proven(item: Item, base: Base | None, reference: Buffer | None, encoded: Encoded) -> Result:
    """Decode what was encoded. The hot file may be the only other copy, and it will go."""
    codec: int = encoded.codec
    payload = encoded.payload
    if base and base.codec == ROUNDED and reference and same(round_to_bf16(reference), item.data):
        codec, payload = ROUNDED, b""
    rests_on = base.chunk.hash if base and codec == base.codec else None
    chunk = Chunk(
        item.hash,
        start=0,
        length=len(payload),
        size=len(item.data),
        codec=codec,
        base=rests_on,
        standalone=encoded.standalone,
        nans=encoded.nans,
        born=time.time_ns() // 1000,
        twin=item.twin,
    )
    if not _decodes_to(chunk, payload, reference if rests_on else None, item.data):
        name = item.task.source.path.decode(errors="replace")
        log.error(
            "Part of %s did not decode to itself, and is stored as it is. Check this machine's RAM.", name
        )
        payload = item.data
        chunk = chunk._replace(codec=Codec.RAW, base=None, length=chunk.size, standalone=chunk.size)
    if chunk.base:
        return Result(chunk, payload, None)
    retires = base.chunk.hash if base and base.codec == Codec.DELTA else None
    return Result(chunk._replace(slot=item.slot, sketch=item.sketch), payload, retires)


def _decodes_to(chunk: Chunk, payload: Buffer, reference: Buffer | None, data: bytes) -> bool:
    try:
        return same(decode_chunk(chunk, payload, reference), data)
    except DecodeError:
        return False
