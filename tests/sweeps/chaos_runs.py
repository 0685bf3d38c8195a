"""Four ways of saving, and what a job may expect of each.

Saves are numbered in the order in which they began. What a directory holds is told from its bytes alone.
"""

import hashlib
import os
from contextlib import suppress

FILES = ("model.safetensors", "optimizer.safetensors")


class Broken(AssertionError):
    def __init__(self, promise, how):
        super().__init__(f"promise {promise}: {how}")
        self.promise = promise


def require(promise, holds, how):
    if not holds:
        raise Broken(promise, how)


def digest(data):
    return hashlib.blake2b(data, digest_size=16).digest()


def file_digest(path):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _step(path):
    return int(path.name.removeprefix("step-"))


class Style:
    """A run, with the newest save that had returned, that was fsynced, and that was in the remote."""

    names = FILES

    def __init__(self, job):
        self.job, self.name = job, type(self).__name__.lower()
        self.saved = self.fsynced = self.durable = self.step = 0

    def save(self):
        job, run = self.job, self.job.top / self.name
        number, files = job.train()
        job.fsyncing = job.chance.random() < 0.25
        self.write(run, {name: files[name] for name in self.names})
        if job.fsyncing:
            job.fsync(run)
            self.fsynced = number
        self.saved, self.step = number, self.step + 1

    def held_in(self, directory, promise):
        """The save that a directory has all of, or None if files are missing. Any other content is wrong."""
        there = [directory / name for name in self.names if (directory / name).exists()]
        saves = {self.job.saves.get(digest(path.read_bytes())) for path in there}
        require(promise, None not in saves, f"{directory} has a file that no save wrote")
        require(promise, len(saves) < 2, f"{directory} mixes the saves {saves}")
        return saves.pop() if len(there) == len(self.names) else None

    def finished(self, run):
        """The directories that say that they hold a finished save. A job resumes from the last."""
        return [run]

    def check_state(self, top):
        """Of a remote that nothing has healed."""
        for directory in self.finished(top / self.name):
            whole = self.held_in(directory, 3) or directory.name in self.job.deleting[self.name]
            require(3, whole, f"{directory} got there before its files")

    def resume(self, top):
        """The save that a job would load, and its directory."""
        found = self.finished(top / self.name)
        require(5, found, f"{top / self.name} has nothing to resume from")
        require(5, number := self.held_in(found[-1], 5), f"{found[-1]} would be loaded, and lacks a file")
        return number, found[-1]

    def keeps(self, top, number):
        return self.resume(top)[0] >= number

    def restart(self):
        self.saved, directory = self.resume(self.job.top)
        self.fsynced = min(self.fsynced, self.saved)
        self.step = _step(directory) if directory.name.startswith("step-") else 0


class Single(Style):
    """One file, opened with O_TRUNC each time."""

    names = FILES[:1]

    def write(self, run, files):
        self.job.write_all(run, files)


class Overwriting(Style):
    """One directory, saved into again and again."""

    def write(self, run, files):
        self.job.write_all(run / "last", files)

    def finished(self, run):
        return [run / "last"]


class Staging(Style):
    """Has room for one checkpoint: deletes it, saves under another name, and renames."""

    def write(self, run, files):
        job, final = self.job, run / f"step-{self.step + 1}"
        job.call((run / f"{final.name}.tmp").mkdir, exist_ok=True)
        for old in self.finished(run):
            job.remove(old)
        job.write_all(run / f"{final.name}.tmp", files)
        job.call(os.rename, run / f"{final.name}.tmp", final)

    def finished(self, run):
        return sorted((path for path in run.glob("step-*") if not path.suffix), key=_step)


class Pointing(Style):
    """A marker ends each save, and `latest` commits it. Two are kept."""

    def write(self, run, files):
        job, name = self.job, f"step-{self.step + 1}"
        job.write_all(run / name, files | {"DONE": b""})
        job.write(run / "latest", name.encode())
        for old in run.glob("step-*"):
            if _step(old) < self.step:
                job.remove(old)

    def finished(self, run):
        pointer = run / "latest"
        name = pointer.read_text() if pointer.exists() else ""
        return [run / name] if name else []

    def check_state(self, top):
        for directory in [*self.finished(top / self.name), *self._marked(top)]:
            whole = self.held_in(directory, 3) or directory.name in self.job.deleting[self.name]
            require(3, whole, f"a marker or pointer got there before the files of {directory}")

    def _marked(self, top):
        return [marker.parent for marker in (top / self.name).glob("*/DONE")]

    def keeps(self, top, number):
        """A pointer that was not synced may fall back, while the checkpoint itself must stay."""
        with suppress(Broken):
            return any((self.held_in(each, 5) or 0) >= number for each in reversed(self._marked(top)))
        return super().keeps(top, number)
