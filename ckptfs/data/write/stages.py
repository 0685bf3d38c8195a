"""The two stages that run in parallel: reading with hashing, and encoding with its proof."""

import logging
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from typing import NamedTuple

from ckptfs.data.read.reader import ChunkReader
from ckptfs.data.write.bases import Base, load
from ckptfs.data.write.recipes import Form, choose, describe, form_of, job_for
from ckptfs.data.write.sources import Batch, Item, read_for
from ckptfs.repository.chunks import Chunk
from ckptfs.repository.codecs import DELTAS, decode_chunk
from ckptfs_accel import Backend, Buffer, Codec, Coder, DecodeError, Encoded, is_zero, same

log = logging.getLogger(__name__)

_Input = tuple[Item, Base | None, Buffer | None]  # with the base's bytes


class Result(NamedTuple):
    chunk: Chunk  # with no place yet
    payload: Buffer
    retires: bytes | None  # a keyframe that was the best on offer, and not good enough
    crc32: int | None = None  # of the payload, if that is just as a device made it


def read(batch: Batch, backend: Backend) -> Batch:
    batch.coder = coder = backend.begin(batch.size)
    for task, items in groupby(batch.items, key=lambda item: item.task):
        if task.error:
            continue
        try:
            with task.opened() as fd:
                for item in items:
                    data = read_for(coder, fd, item.piece.size, item.piece.offset)
                    item.data = b"" if is_zero(data) else data
        except OSError as error:
            task.fail(error)
    filled = [item for item in batch.items if item.data]
    for item, hash in zip(filled, coder.hash([item.data for item in filled]), strict=True):
        item.hash = hash
        describe(item)
    return batch


def encode(
    batch: Batch, work: Sequence[tuple[Item, Base | None]], backend: Backend, reader: ChunkReader
) -> list[Result]:
    """Encode those of a batch's items that must be stored, and let go of its bytes and its coder."""
    coder, batch.coder = batch.coder, None
    assert coder
    bases = [each for _, base in work if base for each in base.choices]
    loaded = _load_for(coder, bases)
    loaded |= load((base for base in bases if base.chunk.hash not in loaded), reader)
    with reader.cpu:
        inputs = [(item, *choose(item, base, loaded)) for item, base in work]
        jobs = [job_for(*each) for each in inputs]
        results = [
            _proven(*each, encoded) or _second_try(*each, encoded, backend)
            for each, encoded in zip(inputs, coder.encode(jobs), strict=True)
        ]
        doubted = _doubted(batch, inputs, results, coder)
    for item in batch.items:
        item.release()
    return [result for (item, _), result in zip(work, results, strict=True) if item not in doubted]


def _doubted(batch: Batch, inputs: Sequence[_Input], results: Sequence[Result], coder: Coder) -> set[Item]:
    """Return the items of which, or of whose bases, a device hashed a wrong copy."""
    unshown: dict[Item, list[Buffer]] = {item: [item.data] for item in batch.items}
    for (item, _, reference), result in zip(inputs, results, strict=True):
        if result.crc32 is not None:
            del unshown[item]
        elif reference and result.chunk.base:
            unshown[item].append(reference)
    return {item for item, buffers in unshown.items() if not all(map(coder.confirms, buffers))}


def _load_for(coder: Coder, bases: Sequence[Base]) -> dict[bytes, Buffer]:
    """Read bases from their likeliest local copies into the coder's memory, and have it check them."""
    read = {}
    for base in bases:
        if base.limit and base.copies and base.chunk.hash not in read:
            file, offset = base.copies[0]
            with suppress(OSError):
                fd = os.open(file, os.O_RDONLY | os.O_NONBLOCK)
                try:
                    read[base.chunk.hash] = read_for(coder, fd, base.chunk.size, offset)
                finally:
                    os.close(fd)
    return {
        hash: read[hash]
        for hash, found in zip(read, coder.hash([*read.values()]), strict=True)
        if hash == found
    }


def _proven(item: Item, base: Base | None, reference: Buffer | None, encoded: Encoded) -> Result | None:
    """Decode what was encoded, or return None. The hot file may be the only other copy, and it will go."""
    form = form_of(item, base, encoded)
    rests_on = base.chunk.hash if base and form.codec == base.codec else None
    chunk, payload = _chunk(item, form, rests_on, encoded.nans), form.payload
    if not _decodes_to(chunk, payload, reference if rests_on else None, item.data):
        return None
    crc32 = encoded.crc32 if payload is encoded.payload else None
    if payload is item.data:
        payload = bytes(payload)  # A pack must not hold on to a coder's memory.
    if chunk.base:
        return Result(chunk, payload, None, crc32)
    retires = base.chunk.hash if base and base.codec in DELTAS else None
    return Result(chunk._replace(slot=item.slot, sketch=item.sketch), payload, retires, crc32)


def _second_try(
    item: Item, base: Base | None, reference: Buffer | None, failed: Encoded, backend: Backend
) -> Result:
    """Have the CPU encode what a device got wrong, and store as it is what the CPU got wrong."""
    if failed.crc32 is not None:
        backend.distrust("a chunk that it encoded did not decode to itself")
        (failed,) = backend.begin(0).encode([job_for(item, base, reference)])
        if result := _proven(item, base, reference, failed):
            return result
    name = item.task.source.path.decode(errors="replace")
    log.error("Part of %s did not decode to itself, and is stored as it is. Check this machine's RAM.", name)
    chunk = _chunk(item, Form(Codec.RAW, item.data, len(item.data)), None, failed.nans)
    return Result(chunk._replace(slot=item.slot, sketch=item.sketch), bytes(item.data), None)


def _chunk(item: Item, form: Form, base: bytes | None, nans: int) -> Chunk:
    return Chunk(
        item.hash,
        start=0,
        length=len(form.payload),
        size=len(item.data),
        codec=form.codec,
        base=base,
        standalone=form.standalone,
        nans=nans,
        born=time.time_ns() // 1000,
        twin=item.twin,
    )


def _decodes_to(chunk: Chunk, payload: Buffer, reference: Buffer | None, data: Buffer) -> bool:
    try:
        return same(decode_chunk(chunk, payload, reference), data)
    except DecodeError:
        return False
