"""Have a save copied again from its start if a watcher died in the middle of it.

Each watcher records a job of its own, and the judge does not add what one job wrote to what another left in
a crash. So a whole save that two watchers had each copied a part of would seem to lack the first part.
"""

import os

from ckptfs.repository.evidence import Ending
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints.survey import survey
from ckptfs_lifecycle.layouts import Layouts
from ckptfs_lifecycle.plain.directory import Directory
from ckptfs_lifecycle.plain.planner import Group
from ckptfs_lifecycle.plain.record import Known, Record


def mark_changed(store: Store, directory: Directory, record: Record, *, is_job_alive: bool) -> None:
    """Make the next scan find the copied files of such saves changed.

    That leaves out what an earlier `run` copied, and any fixed name, where the rest may be of another save.
    """
    survey(store)
    locate = directory.locator(Layouts(store.settings.layouts))
    copied, unfinished = list[tuple[Group, bytes, Known]](), set[Group]()
    for path, stamp in directory.walk():
        if stamp.is_file and (found := locate(path, False)):
            group, known = Group.of(found, is_loose=found.path == os.fsdecode(path)), record.known.get(path)
            if not (known and known.stamp == stamp):
                unfinished.add(group)
            elif not group.is_fixed:
                copied.append((group, path, known))
    doubted = _copied_in_vain(store, {group.run for group, _, _ in copied}, record.started)
    with record.changing():
        for group, path, known in copied:
            if known.version in doubted and (is_job_alive or group in unfinished):
                record.put(path, known.outdated())


def _copied_in_vain(store: Store, runs: set[bytes], since: int) -> set[int]:
    """Return the versions that watchers which died since then copied into checkpoints that are not whole.

    One with a mark is left out. That is evidence against the file, which a new copy would not have.
    """
    shown = (g for run in runs for g in store.catalog.generations.in_run(run) if g.visible)
    versions = {version for g in shown if not g.whole for version in g.versions().values()}
    origins = store.catalog.jobs.origins_of_versions(versions)
    jobs = store.catalog.jobs.among({origin.job for origin in origins.values()})
    lost = {id for id, job in jobs.items() if job.ending is Ending.LOST and job.started > since}
    return {version for version, origin in origins.items() if origin.job in lost and not origin.marks}
