"""Finds what is inside a checkpoint file, without importing a framework or running a pickle."""

from ckptfs.formats.base import ReadAt, Tensor
from ckptfs.formats.chunker import MAX_PIECE, Piece, pieces
from ckptfs.formats.detect import checked_type, find_tensors, is_complete, structure_fault

__all__ = [
    "MAX_PIECE",
    "Piece",
    "ReadAt",
    "Tensor",
    "checked_type",
    "find_tensors",
    "is_complete",
    "pieces",
    "structure_fault",
]
