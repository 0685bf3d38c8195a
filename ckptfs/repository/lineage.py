"""Records which snapshots a snapshot descends from.

A file that a newer snapshot lacks may have been deleted, or the snapshot may come from a replica that never
had it, or from a bucket that was rolled back. Only the first allows a store to drop its own copy. So each
writer records the snapshot that it started from.
"""

from typing import NamedTuple

from msgspec import msgpack
from msgspec.structs import asdict

from ckptfs.repository import schema
from ckptfs.repository.keys import epoch_in

KEY = b"e"
MAX_TERMS = 1000


class Term(NamedTuple):
    """One writer's time with the lease."""

    epoch: int
    store: str
    base: str
    """The key of the snapshot that the writer started from. It is empty in a new volume."""


def decode(record: bytes | None) -> list[Term]:
    """Return the terms, oldest first. A record that cannot be read proves nothing, and so has none."""
    try:
        return [Term(**asdict(term)) for term in msgpack.decode(record or b"", type=list[schema.Term])]
    except ValueError:
        return []


def extended(record: bytes | None, term: Term) -> bytes | None:
    """Return the record with `term` added, or None if it has that epoch already."""
    terms = decode(record)
    if terms and terms[-1].epoch == term.epoch:
        return None
    return msgpack.encode([schema.Term(**each._asdict()) for each in [*terms, term][-MAX_TERMS:]])


def descends(new: str, new_terms: list[Term], old: str, old_terms: list[Term]) -> bool:
    """Say whether the writers of the snapshot `new` are known to have seen all of the snapshot `old`."""
    if epoch_in(new) == epoch_in(old):
        return new >= old and new_terms == old_terms
    return any(
        epoch_in(term.base) == epoch_in(old) and term.base >= old and new_terms[:n][-1:] == old_terms[-1:]
        for n, term in enumerate(new_terms)
    )
