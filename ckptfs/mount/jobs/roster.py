"""The jobs that are writing through a mount: which one a process belongs to, and what the catalog is told."""

import os
from collections.abc import Callable

from ckptfs.catalog.catalog import Catalog
from ckptfs.linux import processes
from ckptfs.linux.processes import Process, Watch
from ckptfs.mount.jobs.job import LiveJob, Run, Writer

_MAX_PIDFDS = 1024
"""Further processes are watched as on an old kernel, since the relay needs its descriptors for files."""
_OUT_OF_SIGHT = -1
"""The group of the processes that this pid namespace does not show."""


class Roster:
    def __init__(self, catalog: Catalog, on_pidfd: Callable[[int], None]) -> None:
        """`on_pidfd` is given each descriptor that will signal the end of a process."""
        self._catalog, self._on_pidfd = catalog, on_pidfd
        self.jobs: list[LiveJob] = []
        self.runs: list[Run] = []

    def writer(self, thread: int) -> Writer:
        """Return the writer that a thread is part of, and enter it in a job if it is new."""
        process = processes.of_thread(thread)
        pid = process.pid if process else 0
        if known := next((job.writers[pid] for job in self.jobs if pid and pid in job.writers), None):
            return known
        group = self._group_of(process)
        job = next((job for job in self.jobs if job.group == group and job.takes(process)), None)
        if job is None:
            leader = group if isinstance(group, Run) else self._watch(processes.find(group))
            self.jobs.append(job := LiveJob(group, leader))
        job.is_idle = False
        return job.writers.setdefault(pid, Writer(job.id, pid, self._watch(process)))

    def _group_of(self, process: Process | None) -> Run | int:
        if process is None:
            unseen = [run for run in self.runs if run.process is None]
            return unseen[0] if len(unseen) == 1 else _OUT_OF_SIGHT
        runs = {run.process.pid: run for run in self.runs if run.process}
        above: Process | None = process
        while runs and above and above.pid != os.getpid():  # The mount's hooks are no part of its `run`.
            if above.parent in runs:
                return runs[above.parent]
            above = processes.find(above.parent)
        return process.group

    def _watch(self, process: Process | None) -> Watch | None:
        if process is None:
            return None
        watch = Watch(process, use_pidfd=sum(len(job.writers) + 1 for job in self.jobs) < _MAX_PIDFDS)
        if watch.fd is not None:
            self._on_pidfd(watch.fd)
        return watch

    def note_idle(self) -> None:
        for job in self.jobs:
            job.is_idle = not job.writers

    def record(self, *, unmounted: bool) -> None:
        """Write the endings that have changed, and forget the jobs that are over."""
        endings = ((job, job.ending(unmounted=unmounted)) for job in self.jobs)
        if not (changed := [(job, ending) for job, ending in endings if ending is not job.recorded]):
            return

        def write() -> None:
            for job, ending in changed:
                self._catalog.jobs.record(job.id, ending, job.process_name(), is_new=job.recorded is None)

        self._catalog.concurrently(write)
        for job, ending in changed:
            job.recorded = ending
            if ending.is_final and not unmounted:
                self.jobs.remove(job)
                if isinstance(job.leader, Watch):
                    job.leader.close()
