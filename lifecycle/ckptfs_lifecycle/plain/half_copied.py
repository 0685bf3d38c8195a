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
from ckptfs_lifecycle.plain.record import Record


def forget(store: Store, directory: Directory, record: Record, *, is_job_alive: bool) -> None:
    """Take the copied files of such saves out of the record, so that the next scan finds them new.

    Under a fixed name they stay, since the rest may be of a later save.
    """
    survey(store)
    locate = directory.locator(Layouts(store.settings.layouts))
    copied, unfinished = list[tuple[Group, bytes, int]](), set[Group]()
    for path, stamp in directory.walk():
        if stamp.is_file and (found := locate(path, False)):
            group, known = Group.of(found, is_loose=found.path == os.fsdecode(path)), record.known.get(path)
            if not (known and known.stamp == stamp):
                unfinished.add(group)
            elif known.version and not group.is_fixed:
                copied.append((group, path, known.version))
    catalog, last_copy = store.catalog, record.earlier.last_id if record.earlier else 0
    doubted = {
        version
        for run in {group.run for group, _, _ in copied}
        for generation in catalog.generations.in_run(run)
        if generation.visible and not generation.whole
        for version in generation.versions().values()
    }
    origins = catalog.jobs.origins_of_versions(doubted)
    jobs = catalog.jobs.among({origin.job for origin in origins.values()})
    with record.changing():
        for group, path, version in copied:
            origin = origins.get(version)
            # A mark is evidence against the file, which a new copy would not have.
            if origin and not origin.marks and (job := jobs.get(origin.job)) and job.ending is Ending.LOST:
                may_go_on = is_job_alive and (job.ended or 0) > last_copy
                if group in unfinished or may_go_on:
                    record.forget(path)
