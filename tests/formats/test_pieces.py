import os
import random
from itertools import accumulate

import numpy as np
from support.saved import PROGRAMS, saved

from ckptfs.formats import MAX_PIECE, pieces
from ckptfs_accel import DType

MIB = 1 << 20


def cut(path, size=None):
    with open(path, "rb") as file:
        return list(pieces(file.fileno(), path.stat().st_size if size is None else size))


def assert_tiles(found, size):
    assert all(0 < piece.size <= MAX_PIECE for piece in found)
    assert [*(piece.offset for piece in found), size] == [0, *accumulate(piece.size for piece in found)]


def test_pieces_cover_every_real_file():
    for path in (path for program in PROGRAMS for path in saved(program).rglob("*") if path.is_file()):
        data = bytearray(path.read_bytes())
        end = 0
        for piece in cut(path):
            assert end <= piece.offset and 0 < piece.size <= MAX_PIECE
            end = piece.offset + piece.size
            data[piece.offset : end] = bytes(piece.size)
        assert data == bytes(path.stat().st_size)


def test_tensors_are_cut_by_elements_and_small_ones_merge(tmp_path):
    path, count = tmp_path / "a.npz", (512 << 10) + 10
    np.savez(path, wide=np.ones(count, "f8"), a=np.ones(9), b=np.ones(9), half=np.ones(count, "f2"))
    found = cut(path)
    assert_tiles(found, path.stat().st_size)
    assert [piece.tensor for piece in found] == [None, "wide", "wide", None, "half", "half", None]
    assert [(piece.dtype, piece.index, piece.size) for piece in found if piece.tensor] == [
        (DType.F64, 0, 4 * MIB),
        (DType.F64, 1, 80),
        (DType.F16, 0, MIB),
        (DType.F16, 1, 20),
    ]


def test_an_insertion_spoils_few_pieces(tmp_path):
    data, chunks = random.Random(0).randbytes(20 * MIB), []
    for content in (data, data[:MIB] + b"inserted" + data[MIB:]):
        (tmp_path / "image").write_bytes(content)
        found = cut(tmp_path / "image")
        assert_tiles(found, len(content))
        chunks.append({content[piece.offset : piece.offset + piece.size] for piece in found})
    assert len(chunks[0]) > 20 and len(chunks[1] - chunks[0]) <= 2


def test_width_is_guessed_in_an_unknown_format(tmp_path):
    np.random.default_rng(0).standard_normal(MIB, "f4").tofile(tmp_path / "raw")
    assert {piece.dtype.width for piece in cut(tmp_path / "raw")[:-1]} == {4}


def test_holes_are_skipped(tmp_path):
    with open(tmp_path / "sparse", "wb") as file:
        file.truncate(1 << 40)
        os.pwrite(file.fileno(), b"x", 1 << 39)
    [piece] = cut(tmp_path / "sparse")
    assert piece.offset <= 1 << 39 < piece.offset + piece.size


def test_holes_in_a_tensor_are_skipped_and_keep_its_indexes(tmp_path):
    array = np.lib.format.open_memmap(tmp_path / "a.npy", "w+", "f4", (1 << 32,))
    array[1000 * (512 << 10) + 200_000] = 1
    array.flush()
    indexes = [piece.index for piece in cut(tmp_path / "a.npy") if piece.tensor]
    assert 1000 in indexes and len(indexes) < 20


def test_what_was_truncated_away_is_not_taken_for_a_hole(tmp_path):
    (tmp_path / "a").write_bytes(b"x" * 5000)
    assert_tiles(cut(tmp_path / "a", 9 * MIB), 9 * MIB)
