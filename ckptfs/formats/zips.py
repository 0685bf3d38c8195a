"""Zip directories, ZIP64 included.

A .distcp file is many archives end to end, of which `zipfile` sees only the last; and it reports a
failed read as a bad archive, which would make an outage look like damage.
"""

import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from ckptfs.formats.base import MAX_ENTRIES, Source, Torn, Unreadable

MAGIC = b"PK\3\4"
_END = struct.Struct("<4s6xHIIH")
_END64 = struct.Struct("<4s28xQQQ")
_LOCATOR_SIZE = 20
_MAX_EXTRA = 128
_HAS_DESCRIPTOR = 8
_ENTRY = struct.Struct("<4s6xH8xIIHHH8xI")
_LOCAL = struct.Struct("<4s22xHH")
_NO_DIRECTORY = "is cut short: its zip directory is missing"
_GARBLED = "has a garbled zip directory"


class Member(NamedTuple):
    header: int  # offset in the file
    size: int  # as stored
    plain: bool  # not compressed
    entry: int  # the offset of its entry in the directory
    unpacked: int


class Archive(NamedTuple):
    start: int
    members: dict[str, Member]


def data_offset(source: Source, member: Member) -> int:
    magic, name, extra = _LOCAL.unpack(source.take(member.header, _LOCAL.size))
    if magic != MAGIC:
        raise Torn("has a garbled zip member")
    offset: int = member.header + _LOCAL.size + name + extra
    source.require(offset + member.size)
    return offset


def opening(source: Source, member: Member, length: int) -> Source:
    """Return a member as a file of its full size, of which only the first `length` bytes can be read."""
    start = data_offset(source, member)
    if member.plain:
        return Source(lambda offset, size: source.take(start + offset, size), member.size)
    packed = source.take(start, min(member.size, 2 * length))
    head = zlib.decompressobj(-zlib.MAX_WBITS).decompress(packed, length)
    if len(head) < min(length, member.unpacked):
        raise Unreadable("a member is compressed in an unusual way")
    return Source(Source.of(head).read, member.unpacked)


def crc_offsets(source: Source, member: Member) -> tuple[int, ...]:
    """Return where a member's CRC is: in the directory, and in its header or in a descriptor after it."""
    if not source.take(member.header + 6, 1)[0] & _HAS_DESCRIPTOR:
        return member.entry + 16, member.header + 14
    end = data_offset(source, member) + member.size
    return member.entry + 16, end + 4 * (source.take(end, 4) == b"PK\7\10")


def only_archive(source: Source) -> Archive:
    """Read a file that is one archive, which a comment or padding may follow."""
    try:
        return archive_ending_at(source, source.size)
    except Torn:
        start = max(0, source.size - _END.size - 0xFFFF)
        found = source.take(start, source.size - start).rfind(b"PK\5\6")
        if found < 0:
            raise
        return archive_ending_at(source, start + found + _END.size)


def archives_backwards(source: Source) -> Iterator[Archive]:
    """Read archives that lie end to end. Each one's directory says where it starts."""
    yield (archive := only_archive(source))
    while archive.start:
        try:
            archive = archive_ending_at(source, archive.start)
        except Torn:
            return  # something other than an archive comes before
        yield archive


def archive_ending_at(source: Source, end: int) -> Archive:
    length = min(end, _END64.size + _LOCATOR_SIZE + _END.size)
    tail = source.take(end - length, length)
    if length < _END.size or not tail.startswith(b"PK\5\6", length - _END.size):
        raise Torn(_NO_DIRECTORY)
    _, count, size, offset, _ = _END.unpack(tail[-_END.size :])
    directory_end = end - _END.size
    if tail[-_END.size - _LOCATOR_SIZE :].startswith(b"PK\6\7"):
        if length < _END64.size or not tail.startswith(b"PK\6\6"):
            raise Unreadable("its ZIP64 record has extensions")
        _, count, size, offset = _END64.unpack_from(tail)
        directory_end = end - length
    start = directory_end - size - offset
    if start < 0:
        raise Torn(_GARBLED)
    if count > MAX_ENTRIES:
        raise Unreadable("it has too many members")
    try:
        members = dict(_members(source.take(start + offset, size), count, start, offset))
    except struct.error as error:
        raise Torn(_GARBLED) from error
    if any(member.header + member.size > start + offset for member in members.values()):
        raise Torn(_GARBLED)
    return Archive(start, members)


def _members(directory: bytes, count: int, start: int, offset: int) -> Iterator[tuple[str, Member]]:
    at = 0
    for _ in range(count):
        magic, method, stored, raw, name, extra, comment, header = _ENTRY.unpack_from(directory, at)
        if magic != b"PK\1\2":
            raise Torn(_GARBLED)
        entry, at = start + offset + at, at + _ENTRY.size + name
        if 0xFFFFFFFF in (raw, stored, header):
            raw, stored, header = _widen([raw, stored, header], directory[at : at + extra])
        member = Member(start + header, stored, method == 0, entry, raw)
        yield directory[at - name : at].decode(errors="replace"), member
        at += extra + comment


def _widen(values: list[int], extra: bytes) -> list[int]:
    """Replace the values that did not fit 32 bits with those in the ZIP64 extra field."""
    at = 0
    while (field := struct.unpack_from("<HH", extra, at))[0] != 1:
        at += 4 + field[1]
        if at > _MAX_EXTRA:
            raise Unreadable("a member has too many extra fields")
    wide = iter(struct.unpack_from(f"<{values.count(0xFFFFFFFF)}Q", extra, at + 4))
    return [next(wide) if value == 0xFFFFFFFF else value for value in values]
