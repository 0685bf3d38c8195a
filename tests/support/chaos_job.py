"""The job that the chaos sweep troubles: four ways of saving, some ordinary files, and what each may expect.

Saves are numbered in the order in which they began. What a directory holds is told from its bytes alone.
"""

import hashlib
import itertools
import os
import random
import threading
import time
from contextlib import suppress

from support.stress_models import Model

FILES = ("model.safetensors", "optimizer.safetensors")


class Broken(AssertionError):
    def __init__(self, promise, how):
        super().__init__(f"promise {promise}: {how}")
        self.promise = promise


def require(promise, holds, how):
    if not holds:
        raise Broken(promise, how)


def _digest(data):
    return hashlib.blake2b(data, digest_size=16).digest()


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
        saves = {self.job.saves.get(_digest(path.read_bytes())) for path in there}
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


class Job:
    """Saves on a thread of its own until it is stopped or a call fails."""

    def __init__(self, top, seed):
        self.top, self.chance, self._model = top, random.Random(seed), Model(seed, thaw=0.2)
        self.runs = [style(self) for style in (Single, Overwriting, Staging, Pointing)]
        self.saves, self.deleting = {}, {run.name: set() for run in self.runs}
        self.notes, self.safe_notes = {}, set()
        self.calls, self.fsyncing, self.error = 0, False, None
        self.calling, self._stopping, self._thread = threading.Event(), threading.Event(), None
        self._numbers = itertools.count(1)

    def begin(self):
        (self.top / "notes").mkdir()
        for run in self.runs:
            (self.top / run.name).mkdir()
            run.save()

    def train(self):
        number, files = next(self._numbers), self._model.train()
        self.saves |= {_digest(data): number for data in files.values()}
        return number, files

    def call(self, function, *arguments, **options):
        """Now and then the job pauses for long enough that the mover takes a cut in mid-save."""
        if self.running and self.chance.random() < 0.04:
            self._stopping.wait(0.3)
        self.calling.set()
        result = function(*arguments, **options)
        self.calls += 1
        return result

    def write(self, path, data):
        fd = self.call(os.open, path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644)
        try:
            while data:
                data = data[self.call(os.write, fd, data[:150_000]) :]
            if self.fsyncing:
                self.call(os.fsync, fd)
        except OSError:
            with suppress(OSError):
                os.close(fd)
            raise
        self.call(os.close, fd)

    def write_all(self, directory, files):
        self.call(directory.mkdir, exist_ok=True)
        for name, data in files.items():
            self.write(directory / name, data)

    def fsync(self, directory):
        fd = os.open(directory, os.O_RDONLY)
        try:
            self.call(os.fsync, fd)
        finally:
            os.close(fd)

    def remove(self, directory):
        """`prune` may be at it too."""
        self.deleting[directory.parent.name].add(directory.name)
        with suppress(FileNotFoundError):
            for path in sorted(directory.iterdir()):
                self.call(path.unlink)
            self.call(directory.rmdir)

    def note(self):
        """An ordinary file, with a mode, times and links of its own."""
        folder, name, chance = self.top / "notes", f"note{next(self._numbers)}x.txt", self.chance
        data, self.fsyncing = chance.randbytes(chance.randrange(1, 30_000)), chance.random() < 0.3
        self.write(folder / name, data)
        self.notes[name] = data
        if self.fsyncing:
            self.safe_notes.add(name)
        self.call(os.chmod, folder / name, chance.choice([0o600, 0o640, 0o755]))
        self.call(os.utime, folder / name, ns=(0, chance.randrange(10**18)))
        self.call(chance.choice([os.link, os.symlink]), folder / name, folder / f"{name}.link")
        for old in list(self.notes)[:-4]:
            del self.notes[old]
            self.safe_notes.discard(old)
            self.call((folder / old).unlink)
            self.call((folder / f"{old}.link").unlink, missing_ok=True)

    def check_notes(self, top, wanted, promise):
        """Those in `wanted` must be there. Any that is there must be right."""
        for name, data in self.notes.items():
            if (path := top / "notes" / name).exists():
                require(promise, path.read_bytes() == data, f"{path} is not what was written")
            else:
                require(promise, name not in wanted, f"{path} is gone")

    def restart(self):
        for run in self.runs:
            run.restart()
        self.notes = {name: data for name, data in self.notes.items() if (self.top / "notes" / name).exists()}
        self.safe_notes &= self.notes.keys()
        for path in (self.top / "notes").iterdir():
            if path.name.removesuffix(".link") not in self.notes:
                path.unlink()
        self.error = None

    @property
    def running(self):
        return self._thread is not None and self._thread.is_alive()

    def start(self):
        def work():
            try:
                while not self._stopping.wait(0.03):
                    self.chance.choice([self.note, *(run.save for run in self.runs)])()
            except BaseException as error:
                self.error = error

        self._stopping.clear()
        self._thread = threading.Thread(target=work, daemon=True)
        self._thread.start()

    def makes_calls(self, count, seconds=60):
        """Wait until it has made that many more, or has ended. Return False if it is stuck."""
        goal, deadline = self.calls + count, time.monotonic() + seconds
        while self.calls < goal and self.running and time.monotonic() < deadline:
            time.sleep(0.003)
        return self.calls >= goal or not self.running

    def stop(self):
        self._stopping.set()
        if self._thread:
            self._thread.join(60)
        require(1, not self.running, "a save has been stuck for a minute")
