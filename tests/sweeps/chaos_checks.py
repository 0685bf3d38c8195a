"""What the chaos sweep requires of the mount and of the remote."""

import shutil
import sqlite3
from contextlib import closing, contextmanager, suppress

from support.mounts import eventually, tree_of
from support.runs import files_of

from ckptfs.errors import CkptfsError, TimedOut
from ckptfs.remote import RemoteSpec
from ckptfs.store.deadlines import Deadline
from ckptfs.store.store import Store
from ckptfs_lifecycle.heal.healer import heal
from ckptfs_lifecycle.publish import sync
from ckptfs_lifecycle.replication import replicator
from ckptfs_lifecycle.session import stores
from ckptfs_lifecycle.transfer.restorer import restore
from sweeps.chaos_runs import Broken, file_digest, require


def quiet(_message):
    pass


def _digests(paths):
    found = set()
    for path in paths:
        with suppress(FileNotFoundError):
            if path.is_file() and path.stat().st_size:
                found.add(file_digest(path))
    return found


class Checks:
    def __init__(self, chaos):
        self.node, self.job, self.bucket, self.chance = chaos.node, chaos.job, chaos.bucket, chaos.chance
        self.directory, self.trail, self.counts = chaos.directory, chaos.trail, chaos.counts
        self._durable_notes = set()

    def check_resume(self, ending):
        job, ending = self.job, "node" if ending in ("catalog", "primary") else ending
        job.check_large(job.top, wanted=ending not in ("node", "power"))
        for run in job.runs:
            least = run.durable if ending in ("node", "power") else run.saved
            found = run.resume(job.top)[0]
            require(4, found >= least, f"{run.name} resumes from save {found}, not {least}")
            if ending == "power":
                require(1, run.keeps(job.top, run.fsynced), f"{run.name} lost the fsynced save {run.fsynced}")
        durable = self._durable_notes
        if ending == "node":
            job.drop_captured_notes(durable)
        wanted = {"node": durable, "power": job.safe_notes | durable}.get(ending, job.notes)
        job.check_notes(job.top, wanted, 8 if ending == "power" else 2)
        job.restart()

    def check_remote(self, *, synced=False):
        """What a new node would find, as it is and once it is healed."""
        flags = {"remote": [RemoteSpec(self.bucket.url, endpoint=self.bucket.endpoint)]}
        shutil.rmtree(copy := self.directory / "copy", ignore_errors=True)
        try:
            with stores.reading(None, flags, quiet) as store:
                restore(store, b"", copy, quiet)
                for run in self.job.runs:
                    run.check_state(copy)
                self.job.check_large(copy, wanted=synced, healed=False)
                if synced:
                    ours, theirs = tree_of(self.job.top), tree_of(copy)
                    wrong = {name for name in ours | theirs if ours.get(name) != theirs.get(name)}
                    require(6, not wrong, f"after a sync, the remote differs in {sorted(wrong)}")
                if heal(store, self.trail.append):
                    shutil.rmtree(copy)
                    restore(store, b"", copy, quiet)
        except CkptfsError as error:
            raise Broken(6, f"the remote does not restore: {error}") from error
        for run in self.job.runs:
            found = run.resume(copy)[0]
            require(4, found >= run.durable, f"in the remote, {run.name} fell from {run.durable} to {found}")
            run.durable = found
        self.counts["restores from the remote"] += 1

    @contextmanager
    def no_hot_file_lost(self):
        """Each file that the dead mount showed must afterwards be shown, be hot, or be set aside."""
        store = self.node.store
        shutil.rmtree(scratch := self.directory / "catalog", ignore_errors=True)
        scratch.mkdir()
        for path in store.glob("catalog.db*"):  # To open the real one would empty its log into it.
            shutil.copy(path, scratch)
        with closing(sqlite3.connect(scratch / "catalog.db")) as catalog:
            shown = catalog.execute(
                "SELECT COALESCE(work, hot) FROM inodes LEFT JOIN residents USING (version) "
                "LEFT JOIN hot_files ON hot_files.id = hot WHERE nlink > 0 AND (work OR complete)"
            ).fetchall()
        before = _digests(store / "hot" / str(hot) for (hot,) in shown)
        yield
        aside = _digests(store.glob("set-aside/**/*"))
        lost = before - aside - _digests(store.glob("hot/*")) - _digests(self.job.top.rglob("*"))
        require(7, not lost, f"{len(lost)} hot files were deleted that the remote lacks")
        self.counts["files set aside"] += len(aside)

    def await_replica(self):
        """Wait until it has all that is durable now, which it must then give back."""
        with Store(self.node.store) as store:
            eventually(lambda: replicator.drain(store, Deadline(60), self.trail.append), 120)
        self._replicated = [run.durable for run in self.job.runs], set(self._durable_notes)

    def fall_back_to_replica(self):
        saves, self._durable_notes = self._replicated
        for run, number in zip(self.job.runs, saves, strict=True):
            run.durable = number
        self.check_remote()

    def check_imports(self, source):
        for copy in self.job.top.glob("imported*"):
            require(8, files_of(copy) == files_of(source), f"{copy} is neither all nor nothing")
            shutil.rmtree(copy)

    def refuse_to_sync(self):
        self.job.note()
        with Store(self.node.store) as store, suppress(TimedOut):
            sync.wait_for_mover(store, 0.3)
            raise Broken(1, "a sync succeeded in an outage")

    def sync(self):
        """It covers the saves that had returned when it began."""
        saved, notes = [run.saved for run in self.job.runs], set(self.job.notes)
        try:
            with Store(self.node.store) as store:
                sync.wait_for_mover(store, 100)
                sync.outcome(store)
        except CkptfsError as error:
            raise Broken(8, f"the mount does not sync: {error}") from error
        for run, number in zip(self.job.runs, saved, strict=True):
            run.durable = max(run.durable, number)
        self._durable_notes = notes

    def check_cold(self):
        """Evict about half of what may be evicted, and sometimes read it all back."""
        with Store(self.node.store) as store:
            for hot in store.catalog.versions.hot_files():
                if self.chance.random() < 0.5:
                    store.catalog.versions.evict(hot)
            store.collect_garbage()
        if self.chance.random() < 0.3:
            try:
                self.job.check_notes(self.job.top, self.job.notes, 7)
                for run in self.job.runs:
                    require(7, run.resume(self.job.top)[0] == run.saved, f"eviction changed {run.name}")
            except OSError as error:
                raise Broken(7, f"an evicted file cannot be read: {error}") from error
