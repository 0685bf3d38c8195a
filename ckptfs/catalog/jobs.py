"""The jobs that have written through this catalog, and which of them wrote each version."""

from collections.abc import Collection

from ckptfs.catalog.db import Database
from ckptfs.repository.evidence import Ending, Job, Origin


class Jobs:
    def __init__(self, db: Database) -> None:
        self._db = db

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
