"""The oracle for the native code: docs/internals/codec-streams.md as a slow decoder in numpy and Python."""

import io
import struct

import numpy as np

from ckptfs_accel import Codec, DType

BLOCK = 65536
INTEGERS = {DType.BYTES, DType.I8, DType.I16, DType.I32, DType.I64}


def decode(codec, payload, size, base):
    stream = io.BytesIO(payload)
    if codec == Codec.DELTA and payload[0] & 0x40:
        return read_grouped(stream, base)
    first, lead = stream.read(2)
    dtype = DType(first & 0x7F)
    count, tail = divmod(size - lead, dtype.width)
    unsigned = np.dtype(f"<u{dtype.width}")
    before, after = stream.read(lead), stream.read(tail)
    predicted = read_grid(stream, count, unsigned) if first & 0x80 else None
    blocks = [
        np.stack([read_plane(stream, min(BLOCK, count - at)) for _ in range(dtype.width)], axis=1).tobytes()
        for at in range(0, count, BLOCK)
    ]
    assert not stream.read()
    r = np.frombuffer(b"".join(blocks), unsigned)
    if predicted is not None:
        elements = predicted + unzigzag(r)
    elif codec == Codec.PLANES:
        elements = r if dtype in INTEGERS else r >> 1 | r << 8 * dtype.width - 1
    elif codec == Codec.PAIR:
        low = r.astype("<u2")
        high = np.frombuffer(base, "<u2") - (low > 0x8000) + unzigzag((r >> 16).astype("<u2"))
        elements = high.astype("<u4") << 16 | low
    else:
        b = np.frombuffer(bytes(base)[lead : size - tail], unsigned)
        elements = b + unzigzag(r) if dtype in INTEGERS else ordered(ordered(b) + unzigzag(r))
    return before + elements.astype(unsigned).tobytes() + after


def read_grouped(stream, base):
    shift = 10 if stream.read(1)[0] & 0x3F == DType.F16 else 7
    elements = np.frombuffer(base, "<u2").copy()
    for first in range(0, len(elements), 1 << 19):
        segment = elements[first : first + (1 << 19)]
        groups = segment >> shift & 15
        for group in range(16):
            members, rank = np.flatnonzero(groups == group), -1
            for gap, step, flipped in read_changes(stream):
                rank += gap + 1
                old = int(segment[members[rank]])
                segment[members[rank]] = (old & 0x7FFF) + step | (old ^ flipped << 15) & 0x8000
    assert not stream.read()
    return elements.tobytes()


def read_changes(stream):
    while count := int.from_bytes(stream.read(2), "little"):
        bits, at = stream.read(int.from_bytes(stream.read(4), "little")), 0
        for gap_length, symbol in zip(*(read_plane(stream, count).tolist() for _ in range(2)), strict=True):
            word, low = int.from_bytes(bits[at // 8 :][:6], "little") >> at % 8, max(gap_length - 1, 0)
            flipped, length = divmod(symbol, 16)
            size, negative = divmod(1 << length | (word >> low) % (1 << length), 2)
            yield (1 << gap_length >> 1) + word % (1 << low), -size if negative else size, flipped
            at += low + length
        if count < 16384:
            return


def unzigzag(z):
    return np.where(z & 1, ~(z >> 1), z >> 1)


def ordered(bits):
    magnitude = np.iinfo(bits.dtype).max >> 1
    return np.where(bits > magnitude, bits ^ magnitude, bits)


def read_grid(stream, count, unsigned):
    period, level = struct.unpack("<HH", stream.read(4))
    rows, columns = (read_plane(stream, n).astype(int) for n in (-(-count // 128), period))
    i = np.arange(count)
    top = (level + 16 * (rows[i // 128] + columns[i % period] - 256)) % 65536
    return top.astype(unsigned) << 8 * unsigned.itemsize - 16


def read_plane(stream, n):
    (form,) = stream.read(1)
    if form == 0:
        return np.frombuffer(stream.read(n), np.uint8)
    if form == 2:
        return read_huffman(stream, n)
    plane = np.full(n, stream.read(1)[0], np.uint8)
    if form == 3:
        mask = np.unpackbits(read_plane(stream, -(-n // 8)), count=n, bitorder="little").astype(bool)
        plane[mask] = read_plane(stream, int(mask.sum()))
    return plane


def read_huffman(stream, n):
    first, last = stream.read(2)
    nibbles = [half for byte in stream.read((last - first + 2) // 2) for half in (byte & 15, byte >> 4)]
    table = []  # by the next 11 bits, with the first of them highest
    for length, symbol in sorted((length, first + i) for i, length in enumerate(nibbles) if length):
        table += [(symbol, length)] * (2048 >> length)
    assert len(table) == 2048
    plane = np.empty(n, np.uint8)
    for lane, size in enumerate(struct.unpack("<8H", stream.read(16))):
        bits = np.unpackbits(np.frombuffer(stream.read(size) + bytes(2), np.uint8), bitorder="little")
        windows = np.convolve(bits, 1 << np.arange(11), "valid").tolist()
        symbols, at = [], 0
        for _ in range(lane, n, 8):
            symbol, length = table[windows[at]]
            symbols.append(symbol)
            at += length
        assert -(-at // 8) == size
        plane[lane::8] = symbols
    return plane


def count_nans(data, dtype):
    if not dtype.is_float:
        return 0
    bits = np.frombuffer(data, f"<u{dtype.width}", len(data) // dtype.width)
    if dtype == DType.F8_E4M3:
        return int(np.isin(bits, (0x7F, 0xFF)).sum())
    if dtype in (DType.BF16, DType.F8_E5M2):  # the top halves of fp32 and fp16
        bits = bits.astype(f"<u{2 * dtype.width}") << 8 * dtype.width
    return int(np.isnan(bits.view(f"<f{bits.itemsize}")).sum())
