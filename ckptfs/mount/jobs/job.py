"""A job that a mount is watching, and the rule that gives its ending."""

from dataclasses import dataclass, field

from ckptfs.catalog.jobs import new_id
from ckptfs.linux import processes
from ckptfs.linux.processes import Process, Watch
from ckptfs.repository.evidence import Ending, Mark, Origin

_COPIERS = frozenset(
    {"cp", "mv", "install", "rsync", "scp", "sftp", "sftp-server", "tar", "bsdtar", "cpio", "unzip"}
    | {"rclone", "s5cmd", "aws", "gsutil", "gcloud", "azcopy", "mc", "wget", "curl"}
    | {"hf", "huggingface-cli", "git", "git-lfs"}
)


@dataclass(eq=False)
class Run:
    """A `ckptfs run`, which itself says how its command ended. It has no process if it is out of sight."""

    process: Process | None
    is_over: bool = False
    succeeded: bool | None = None


@dataclass
class Writer:
    job: int
    pid: int
    watch: Watch | None
    """None for the processes that are out of sight, which count as one writer."""
    last_call: int = 0
    only_logs: bool = True
    """Then its failure says nothing of any save. A monitor is usually ended with a signal."""

    def calls(self, *, logs: bool) -> Origin:
        """Note a call that writes, and return its origin. A process may be another program by now."""
        self.only_logs &= logs
        self.last_call = processes.ticks()
        return Origin(self.job, self.pid, Mark.COPIED.value * (processes.program(self.pid) in _COPIERS))


@dataclass
class LiveJob:
    group: Run | int
    """Its `ckptfs run`, or else the id of its process group."""
    leader: Run | Watch | None
    """None if the leader was gone before the first write, or is out of sight."""
    id: int = field(default_factory=new_id)
    writers: dict[int, Writer] = field(default_factory=dict)
    """Those that are alive, by pid."""
    failed_at: int | None = None
    """When the first writer to fail made its last call."""
    lost_track: bool = False
    """A writer has ended in an unknown way."""
    is_idle: bool = False
    recorded: Ending | None = None

    def poll(self) -> bool:
        """Take note of the processes that have ended. Return whether a writer has."""
        if isinstance(self.leader, Watch):
            self.leader.poll()
        ended = [(each, each.watch) for each in self.writers.values() if each.watch and each.watch.poll()]
        for writer, watch in ended:
            del self.writers[writer.pid]
            if writer.only_logs:
                continue
            self.lost_track |= watch.succeeded is None
            if watch.succeeded is False and self.failed_at is None:
                self.failed_at = writer.last_call
        return bool(ended)

    def takes(self, process: Process | None) -> bool:
        """Say whether a new writer in its group belongs to it, and is no restart after a failure."""
        is_restart = process and self.failed_at is not None and process.started >= self.failed_at
        return not (is_restart or self.ending(unmounted=False).is_final)

    def ending(self, *, unmounted: bool) -> Ending:
        leader, is_run = self.leader, isinstance(self.leader, Run)
        in_sight = any(writer.watch for writer in self.writers.values())
        if not unmounted and (in_sight if is_run else self.writers):
            return Ending.RUNNING
        if self.failed_at is not None or (leader and leader.succeeded is False):
            return Ending.FAILED
        if is_run and leader and leader.succeeded:
            return Ending.WELL
        if in_sight:
            return Ending.DETACHED
        is_unsure = self.lost_track or bool(self.writers)
        if leader is None or leader.is_over:
            return Ending.UNKNOWN if is_unsure or (leader and not leader.succeeded) else Ending.WELL
        if is_unsure:
            return Ending.UNKNOWN if unmounted else Ending.RUNNING
        return Ending.IDLE if self.is_idle or unmounted else Ending.RUNNING

    def process_name(self) -> str:
        """Name its leader or, if that is gone and a writer is not, the writer."""
        watches = [self.leader, *(writer.watch for writer in self.writers.values())]
        known = sorted((watch for watch in watches if watch), key=lambda watch: watch.is_over)
        return next((watch.process.name for watch in known if watch.process), "")
