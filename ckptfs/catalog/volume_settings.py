"""The catalog's copy of the volume's settings, through which every process and node learns of a change."""

from typing import NamedTuple

from ckptfs.catalog.db import Database
from ckptfs.catalog.state import SETTINGS, VOLUME
from ckptfs.repository import settings
from ckptfs.repository.settings import Revision


class Known(NamedTuple):
    """A later state compares as greater."""

    number: int = 0
    """The newest revision that was read."""
    unreadable: int = 0
    """A later revision, which exists and could not be read."""
    text: str = "{}"
    cause: str = ""


def known(db: Database) -> Known:
    return Known(*db.get(SETTINGS) or ())


def newest_read(db: Database) -> Revision | None:
    now = known(db)
    return Revision(now.number, db.get(VOLUME) or "", now.text) if now.number else None


def note(db: Database, revision: Revision) -> None:
    """Keep a revision, unless a later one is known."""
    with db.write() as tx:
        if revision.number > (now := known(db)).number:
            now = now._replace(unreadable=0, cause="") if revision.number >= now.unreadable else now
            tx.set(SETTINGS, now._replace(number=revision.number, text=revision.text))


def note_unreadable(db: Database, number: int, cause: str) -> None:
    with db.write() as tx:
        if number > max((now := known(db))[:2]):
            tx.set(SETTINGS, now._replace(unreadable=number, cause=cause))


def note_record(db: Database, record: bytes) -> None:
    """Keep what a snapshot has. A bad record is no reason to refuse the checkpoints beside it."""
    try:
        note(db, settings.decode(record))
    except ValueError:
        note_unreadable(db, 1, "The snapshot's copy of them is malformed.")
