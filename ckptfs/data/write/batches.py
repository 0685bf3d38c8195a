"""Cut the sources into pieces, put those in order, and gather them into batches."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from ckptfs.catalog.packing import PackingIndex
from ckptfs.data.write.neighbours import Neighbours
from ckptfs.data.write.partners import COPIES, Paired, Partners
from ckptfs.data.write.shifts import realigned
from ckptfs.data.write.sketches import slot_of
from ckptfs.data.write.sources import Batch, Item, Rewrite, Task, read_exactly
from ckptfs.formats import Piece, Tensor, pieces
from ckptfs.formats.chunker import SMALL_TENSOR, tensors_in
from ckptfs.formats.nans import inline_nans, small_nans
from ckptfs.formats.zarr import DataFile
from ckptfs.repository.chunks import Extent, overlapping
from ckptfs_accel import DType

BATCH_ITEMS = 256

_Step = tuple[Task, Paired | None]
"""A task's next piece, or None after its last."""


def batches(tasks: Iterable[Task], index: PackingIndex, enough: int, most: int) -> Iterator[Batch]:
    """Every piece, fp32 tensors last so that each finds its copy. No piece has its base in its batch.

    A batch ends once it holds `enough` bytes, or before it would hold over `most`.
    """
    neighbours, partners = Neighbours(index), Partners(index.db.directory)
    deferred: list[tuple[Task, list[Tensor], list[Piece]]] = []

    def first_pass() -> Iterator[_Step]:
        for task in tasks:
            masters: list[Tensor] = []
            later: list[Piece] = []
            for piece, partner in _pieces(task, index, neighbours, partners, masters):
                # What lies between fp32 tensors stays with them, so that one GET reads it all back.
                if piece.dtype == DType.F32 or (later and piece.dtype not in COPIES):
                    later.append(piece)
                else:
                    yield task, (piece, partner)
            if later:
                deferred.append((task, masters, later))
            else:
                yield task, None

    def second_pass() -> Iterator[_Step]:
        for task, masters, later in deferred:
            yield from ((task, paired) for paired in partners.with_copies(task.source, masters, later))
            yield task, None

    yield from _gather(first_pass(), enough, most)
    yield from _gather(second_pass(), enough, most)


def _gather(steps: Iterable[_Step], enough: int, most: int) -> Iterator[Batch]:
    batch, slots, held = Batch(), set[int](), 0
    for task, paired in steps:
        family = task.source.rewrite.family if task.source.rewrite else b""
        item = paired and Item(task, paired[0], slot_of(paired[0], family), paired[1])
        size = item.piece.size + (item.piece.content if item.piece.run else 0) if item else 0
        if (
            (item and item.slot in slots)
            or held >= enough
            or (held and held + size > most)
            or len(batch.items) + len(batch.ends) >= BATCH_ITEMS
        ):
            yield batch
            batch, slots, held = Batch(), set(), 0
        if item is None:
            batch.ends.append(task)
            continue
        batch.items.append(item)
        batch.size += item.piece.size
        held += size
        if item.slot is not None:
            slots.add(item.slot)
    yield batch


def _pieces(
    task: Task, index: PackingIndex, neighbours: Neighbours, partners: Partners, masters: list[Tensor]
) -> Iterator[Paired]:
    """Yield a file's pieces, and add its fp32 tensors to `masters`."""
    if task.repairs == {}:
        return
    source = task.source
    try:
        with task.opened() as fd:
            found = neighbours.contents(source) or DataFile(tensors_in(fd, source.size))
            cut = pieces(fd, source.size, found.tensors)
            if task.repairs:
                yield from ((piece, None) for piece in _stored(task.repairs.values(), cut, found.tensors))
                return
            masters += [tensor for tensor in found.tensors if tensor.dtype == DType.F32]
            if source.rewrite:
                same = _unchanged(source.rewrite, found.tensors)
                task.extents += (extent for extents in same.values() for extent in extents)
                yield from ((piece, None) for piece in cut if piece.tensor not in same)
            else:
                yield from partners.with_masters(source, found.tensors, realigned(index, fd, cut))
            task.nans = small_nans(partial(_read, fd), found.tensors) + inline_nans(found.inline)
    except OSError as error:
        task.fail(error)


def _unchanged(rewrite: Rewrite, tensors: Iterable[Tensor]) -> dict[str | None, list[Extent]]:
    """Return the stored extents of each tensor that is as it was. Cut afresh, it might be stored again."""
    found: dict[str | None, list[Extent]] = {}
    for name, _, offset, size, _ in tensors:
        if size >= SMALL_TENSOR and not overlapping(rewrite.changes, offset, size):
            extents = [rewrite.extents[at] for at in overlapping(rewrite.extents, offset, size)]
            if all(offset <= extent.offset and extent.end <= offset + size for extent in extents):
                found[name] = extents
    return found


def _read(fd: int, offset: int, size: int) -> bytes:
    return read_exactly(fd, size, offset)


def _stored(extents: Iterable[Extent], cut: Iterable[Piece], tensors: Sequence[Tensor]) -> Iterator[Piece]:
    """Yield a piece for each of a stored version's extents, however the file would be cut today."""
    known = {(piece.offset, piece.size): piece for piece in cut}
    for offset, size, _ in extents:
        dtype = DType.BYTES
        if after := bisect_right(tensors, offset, key=lambda tensor: tensor.offset):
            tensor = tensors[after - 1]
            into, width = offset - tensor.offset, tensor.dtype.width
            if into + size <= tensor.size and not (tensor.unpacked or into % width or size % width):
                dtype = tensor.dtype
        yield known.get((offset, size)) or Piece(offset, size, dtype, None, 0)
