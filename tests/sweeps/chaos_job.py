"""The job that the chaos sweep troubles. It saves four runs and some ordinary files."""

import errno
import hashlib
import itertools
import os
import random
import shutil
import threading
import time
from contextlib import suppress

import numpy as np
import safetensors.numpy
from support.stress_models import Model

from sweeps.chaos_runs import Overwriting, Pointing, Single, Staging, digest, file_digest, require

LARGE = "large/model-1.safetensors"


class Job:
    """Saves on a thread of its own until it is stopped or a call fails."""

    def __init__(self, top, seed):
        self.top, self.chance, self._model = top, random.Random(seed), Model(seed, thaw=0.2)
        self.runs = [style(self) for style in (Single, Overwriting, Staging, Pointing)]
        self.saves, self.deleting = {}, {run.name: set() for run in self.runs}
        self.notes, self.safe_notes, self._deleted_notes = {}, set(), set()
        self.calls, self.fsyncing, self.error = 0, False, None
        self.calling, self._stopping, self._thread = threading.Event(), threading.Event(), None
        self._numbers, self._held = itertools.count(1), []
        self._last_large = None
        self._large, self._large_saved = None, False

    def begin(self):
        (self.top / "notes").mkdir()
        for run in self.runs:
            (self.top / run.name).mkdir()
            run.save()

    def train(self):
        number, files = next(self._numbers), self._model.train()
        self.saves |= {digest(data): number for data in files.values()}
        return number, files

    def call(self, function, *arguments, **options):
        """Now and then the job pauses for long enough that the mover takes a cut in mid-save."""
        if self.running and self.chance.random() < 0.04:
            self._stopping.wait(0.3)
        if self._held and self.chance.random() < 0.15:
            with suppress(OSError):
                os.close(self._held.pop(0))
        self.calling.set()
        result = function(*arguments, **options)
        self.calls += 1
        return result

    def write(self, path, data, block=150_000):
        """Now and then a copy of the descriptor lives on for a few calls, as in a forked child."""
        fd = self.call(os.open, path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644)
        try:
            if self.running and self.chance.random() < 0.1:
                self._held.append(os.dup(fd))
            while data:
                data = data[self.call(os.write, fd, data[:block]) :]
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
            self._deleted_notes |= {old, f"{old}.link"}
            self.call((folder / old).unlink)
            self.call((folder / f"{old}.link").unlink, missing_ok=True)

    def save_large(self, size):
        """A file that takes many packs, so that kills and faults fall inside its upload."""
        values = np.random.default_rng(self.chance.randrange(1 << 32)).random(size // 4, np.float32)
        data, self.fsyncing = safetensors.numpy.save({"weight": values}), self.chance.random() < 0.3
        self._large, self._large_saved = hashlib.sha256(data).digest(), False
        self.call((self.top / LARGE).parent.mkdir)
        self.write(self.top / LARGE, memoryview(data), block=16 << 20)
        self._large_saved = True

    def check_large(self, top, *, wanted, healed=True):
        if (top / LARGE).exists():
            # A deletion that was never synced may be lost with the node.
            is_right = file_digest(top / LARGE) in (self._large, None if wanted else self._last_large)
            require(
                2, is_right or not (healed or self._large_saved), f"{top / LARGE} is not what was written"
            )
        else:
            require(4, not (wanted and self._large_saved), f"{top / LARGE} is gone")
            self._large_saved &= not healed

    def remove_large(self):
        shutil.rmtree((self.top / LARGE).parent, ignore_errors=True)
        self._last_large = self._large or self._last_large  # Its deletion may be lost in several rounds.
        self._large, self._large_saved = None, False

    def drop_captured_notes(self, durable):
        """A sync publishes an open ordinary file as it stands, and the node may be lost before the rest."""
        for name in self.notes.keys() - durable:
            if (path := self.top / "notes" / name).exists() and not path.stat().st_size:
                del self.notes[name]

    def delete_notes_again(self):
        """A catalog that has lost its log may list a deleted file, which then cannot be read. Count them."""
        deleted = 0
        for name in sorted(self._deleted_notes):
            try:
                (path := self.top / "notes" / name).read_bytes()
            except FileNotFoundError:
                pass
            except OSError as error:
                require(2, error.errno == errno.EIO, f"reading {path} gave {error!r}")
                path.unlink()
                deleted += 1
        return deleted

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

    def start(self, large=None):
        def work():
            try:
                if large:
                    self.save_large(large)
                while not self._stopping.wait(0.03):
                    self.chance.choice([self.note, *(run.save for run in self.runs)])()
            except BaseException as error:
                self.error = error
            while self._held:
                with suppress(OSError):
                    os.close(self._held.pop())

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
