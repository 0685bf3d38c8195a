"""A revision of the volume's settings, as it is stored. ckptfs/config/volume.py knows what the text means.

Each revision is an object of its own, which is created by an exclusive put. So it takes no lease, and of two
editors one has to start again. The writer also puts the newest in its snapshots, which shows a new node that
an object is missing, and stands in for one that is damaged.
"""

from typing import NamedTuple

from msgspec import msgpack

from ckptfs.repository import schema

KEY = b"g"
_REVISIONS_PER_PRIMARY = 10**6


class Revision(NamedTuple):
    number: int
    volume: str
    text: str


def next_number(newest: int, promotions: int) -> int:
    """Return a new revision's number. It outranks those of earlier primaries, which this one may lack."""
    return max(newest, promotions * _REVISIONS_PER_PRIMARY) + 1


def to_stored(revision: Revision) -> schema.Settings:
    return schema.Settings(**revision._asdict())


def from_stored(stored: schema.Settings) -> Revision:
    return Revision(stored.number, stored.volume, stored.text)


def encode(revision: Revision) -> bytes:
    return msgpack.encode(to_stored(revision))


def decode(record: bytes) -> Revision:
    return from_stored(msgpack.decode(record, type=schema.Settings))
