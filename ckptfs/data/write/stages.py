"""The two stages that run in parallel: reading with hashing, and encoding with its proof."""

import logging
import time
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from ckptfs.data.read.reader import ChunkReader
from ckptfs.data.write.bases import Base, load
from ckptfs.data.write.recipes import choose, describe, form_of, job_for
from ckptfs.data.write.sources import Batch, Item, read_exactly
from ckptfs.repository.chunks import Chunk
from ckptfs.repository.codecs import DELTAS, decode_chunk
from ckptfs_accel import Backend, Buffer, Codec, DecodeError, Encoded, is_zero, same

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
        describe(item)
    return batch


def encode(work: Sequence[tuple[Item, Base | None]], backend: Backend, reader: ChunkReader) -> list[Result]:
    loaded = load((each for _, base in work if base for each in base.choices), reader)
    with reader.cpu:
        inputs = [(item, *choose(item, base, loaded)) for item, base in work]
        encodings = backend.encode([job_for(*each) for each in inputs])
        results = [_proven(*each, encoded) for each, encoded in zip(inputs, encodings, strict=True)]
    for item, _ in work:
        item.release()
    return results


def _proven(item: Item, base: Base | None, reference: Buffer | None, encoded: Encoded) -> Result:
    """Decode what was encoded. The hot file may be the only other copy, and it will go."""
    codec, payload, standalone = form_of(item, base, encoded)
    rests_on = base.chunk.hash if base and codec == base.codec else None
    chunk = Chunk(
        item.hash,
        start=0,
        length=len(payload),
        size=len(item.data),
        codec=codec,
        base=rests_on,
        standalone=standalone,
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
    retires = base.chunk.hash if base and base.codec in DELTAS else None
    return Result(chunk._replace(slot=item.slot, sketch=item.sketch), payload, retires)


def _decodes_to(chunk: Chunk, payload: Buffer, reference: Buffer | None, data: bytes) -> bool:
    try:
        return same(decode_chunk(chunk, payload, reference), data)
    except DecodeError:
        return False
