"""Have a save copied again from its start if a watcher died in the middle of it.

Each watcher records a job of its own, and the judge does not add what one job wrote to what another left in
a crash. So a whole save that two watchers had each copied a part of would seem to lack the first part.
"""

import os
from typing import NamedTuple

from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints.survey import survey
from ckptfs_lifecycle.layouts import Layouts
from ckptfs_lifecycle.plain.directory import Directory
from ckptfs_lifecycle.plain.journal import is_side_file
from ckptfs_lifecycle.plain.planner import Group
from ckptfs_lifecycle.plain.record import Record


class _Copied(NamedTuple):
    group: Group
    path: bytes
    recorded_as: bytes
    """Its name when it was copied. The job may have renamed it since."""
    version: int


def mark_changed(store: Store, directory: Directory, record: Record, *, is_job_alive: bool) -> set[bytes]:
    """Make the next scan find the copied files of such saves changed, and return their paths.

    That leaves out what an earlier `run` copied, and any fixed name, where the rest may be of another save.
    """
    survey(store)
    copied, unfinished = _look(store, directory, record)
    versions = _of_dead_watchers(store, {file.version for file in copied}, record.started)
    having = store.catalog.generations.having(versions)
    whole = {version for g in having if g.whole for version in g.versions().values()}
    partial = {version for g in having if g.visible for version in g.versions().values()} - whole

    def is_of_half_a_save(file: _Copied) -> bool:
        if file.version in whole and file.path == file.recorded_as:
            return False
        return file.group in unfinished or (is_job_alive and file.version in partial)

    again = [file for file in copied if file.version in versions and is_of_half_a_save(file)]
    with record.changing():
        for file in again:
            record.put(file.recorded_as, record.known[file.recorded_as].outdated())
    return {file.path for file in again}


def _look(store: Store, directory: Directory, record: Record) -> tuple[list[_Copied], set[Group]]:
    """Return the copied files of saves under a step's name, and the saves that have others too."""
    locate = directory.locator(Layouts(store.settings.layouts))
    copied, unfinished = list[_Copied](), set[Group]()
    for path, stamp in directory.walk():
        found = locate(path, False) if stamp.is_file else None
        if not found or (group := Group.of(found, is_loose=found.path == os.fsdecode(path))).is_fixed:
            continue
        names = (name for name in record.names_of(stamp) if name == path or not directory.stamp(name))
        same = [
            _Copied(group, path, name, was.version)
            for name in names
            if (was := record.known[name]).version
            and (was.stamp.size, was.stamp.mtime) == (stamp.size, stamp.mtime)
        ]
        copied += same
        if not (same or is_side_file(path)):
            unfinished.add(group)
    return copied, unfinished


def _of_dead_watchers(store: Store, versions: set[int], since: int) -> set[int]:
    """Return those of these versions that were copied by watchers which have died since then.

    One with a mark is left out. That is evidence against the file, which a new copy would not have.
    """
    origins = store.catalog.jobs.origins_of_versions(versions)
    lost = store.catalog.jobs.lost_since({origin.job for origin in origins.values()}, since)
    return {version for version, origin in origins.items() if origin.job in lost and not origin.marks}
