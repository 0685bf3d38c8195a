"""Make a run's history follow its directory through a rename, and end with its removal.

The call that moves the directory only leaves a note, since it cannot wait for a survey that is under way.
"""

from dataclasses import replace

from msgspec import structs

from ckptfs.catalog.catalog import Catalog
from ckptfs.catalog.event_log import EventLog
from ckptfs.repository.generation import State


def _notes(catalog: Catalog) -> EventLog:
    return EventLog(catalog, "move", 1)


def note(catalog: Catalog, directory: bytes, to: bytes | None) -> None:
    """Note that a directory is being renamed `to`, or removed."""
    if catalog.generations.any_below(directory) or are_pending(catalog):  # A history may be on its way here.
        _notes(catalog).put(catalog.tick(), [directory.hex(), to and to.hex()])


def are_pending(catalog: Catalog) -> bool:
    return bool(_notes(catalog).last())


def apply(catalog: Catalog) -> None:
    """Carry out the notes, in order. The caller holds the survey's lock."""
    notes = _notes(catalog)
    for number in notes.numbers():
        with catalog.write():
            directory, to = (path and bytes.fromhex(path) for path in notes.get(number))
            for g in catalog.generations.under(directory):
                is_later = g.state is State.FROZEN and g.id > number
                if g.path == directory or is_later or g.evidence.run_removed:
                    continue
                if to:
                    catalog.generations.save(replace(g, path=to + g.path[len(directory) :]))
                else:
                    catalog.generations.save(
                        replace(g, evidence=structs.replace(g.evidence, run_removed=number))
                    )
            notes.remove(number)
