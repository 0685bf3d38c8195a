"""The jobs that have written through this catalog, and which of them wrote each version."""

import secrets
from collections.abc import Collection

from ckptfs.catalog.changes import Changes
from ckptfs.catalog.db import Database
from ckptfs.model import Inode
from ckptfs.repository.evidence import UNWATCHED, Ending, Job, Origin

NO_ORIGIN = (None, None, None)
_KEPT = 1000
"""This many of the jobs that ended last are kept even if nothing refers to them."""


def new_id() -> int:
    return secrets.randbits(62) or 1


def origin_of(inode: Inode, marks: int = 0) -> Origin | None:
    """Return an inode's origin, with these marks added."""
    return Origin(inode.job, inode.pid or 0, (inode.marks or 0) | int(marks)) if inode.job else None


def origin_fields(origin: Origin | None) -> dict[str, int | None]:
    """Return an origin as arguments for `Tree.update`."""
    return dict(zip(Origin._fields, origin or NO_ORIGIN, strict=True))


class Jobs:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._changes = Changes(db)

    def record(
        self, job: int, ending: Ending, process: str = "", *, is_new: bool = False, started: int | None = None
    ) -> None:
        """Add a job of this node, or change its ending unless that is final."""
        with self._db.write() as tx:
            now = tx.next_id()
            tx.run(
                "INSERT INTO jobs VALUES (?, @node, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE SET "
                "ending = excluded.ending, ended = excluded.ended, process = excluded.process "
                "WHERE jobs.ended IS NULL",
                *(job, ending.value, started or now, now if ending.is_final else None, process),
            )
            if not (is_new and ending is Ending.RUNNING):
                self._changes.note_ending()

    def lose(self, node: int) -> None:
        """End the jobs that a node's last mount was watching. Nothing more will be heard of them."""
        with self._db.write() as tx:
            for was, now in UNWATCHED.items():
                if jobs := tx.column("SELECT id FROM jobs WHERE node = ? AND ending = ?", node, was.value):
                    query = "UPDATE jobs SET ending = ?, ended = ? WHERE id IN ({})"
                    tx.run_among(query, jobs, now.value, tx.next_id())
                    self._changes.note_ending()

    def trim(self) -> None:
        """Forget the old jobs that nothing refers to. The search is slow, so it blocks no writer."""
        with self._db.read() as tx:
            query = "SELECT id FROM jobs WHERE ending <> ? ORDER BY COALESCE(ended, started) DESC"
            old = set(tx.column(query, Ending.RUNNING.value)[_KEPT:])
            if old:
                old -= set(tx.column("SELECT job FROM versions UNION SELECT job FROM inodes"))
        if old:
            with self._db.write() as tx:
                tx.run_among("DELETE FROM jobs WHERE ending <> ? AND id IN ({})", old, Ending.RUNNING.value)

    def lost_since(self, jobs: Collection[int], since: int) -> set[int]:
        """Return those of these jobs that started after the id `since`, and were not seen to end."""
        known = self.among(jobs).items()
        return {id for id, job in known if job.ending is Ending.LOST and job.started > since}

    def among(self, jobs: Collection[int]) -> dict[int, Job]:
        """Return those of these jobs that this catalog knows."""
        with self._db.read() as tx:
            rows = tx.rows_among(
                "SELECT id, ending, started, ended, process FROM jobs WHERE id IN ({})", jobs
            )
            return {id: Job(Ending(ending), *rest) for id, ending, *rest in rows}

    def origins_of_versions(self, versions: Collection[int]) -> dict[int, Origin]:
        """A version that was loaded from a snapshot, or that healing made, has none."""
        return self._origins("versions", versions)

    def origins_of_inodes(self, inodes: Collection[int]) -> dict[int, Origin]:
        return self._origins("inodes", inodes)

    def _origins(self, table: str, ids: Collection[int]) -> dict[int, Origin]:
        with self._db.read() as tx:
            query = f"SELECT id, job, pid, marks FROM {table} WHERE job IS NOT NULL AND id IN ({{}})"
            return {
                id: Origin(job, pid or 0, marks or 0) for id, job, pid, marks in tx.rows_among(query, ids)
            }
