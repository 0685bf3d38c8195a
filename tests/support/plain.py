"""A plain directory that is kept in this process, on a clock that tests move, and `run --no-fuse` itself."""

import os
import re
import shutil
import signal
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

from ckptfs_lifecycle.heal.healer import heal
from ckptfs_lifecycle.plain import checkin, journal, mirror, planner, watch
from ckptfs_lifecycle.plain.mirror import Mirror
from support.judging.stand_ins import contents
from support.mounts import CKPTFS, Node, ckptfs
from support.volumes import Volume, restored


class Clock:
    """Sleeping takes no time."""

    def __init__(self):
        self._ahead = 1.0

    def sleep(self, seconds):
        self._ahead += seconds

    def monotonic(self):
        return time.monotonic() + self._ahead

    def time(self):
        return time.time() + self._ahead


@contextmanager
def fast_clock():
    clock = Clock()
    with ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGIO, signal.signal(signal.SIGIO, signal.SIG_IGN))
        for module in (checkin, journal, mirror, planner, watch):
            stack.enter_context(mock.patch.object(module, "time", clock))
        yield clock


class Session:
    """What the watcher does during one `run`. It sees and copies only when it is told to."""

    def __init__(self, machine, writing):
        self.dir, self.writing, self.store = machine.dir, writing, writing.store
        self._clock, self._tell = machine.clock, machine.said.append
        self.mirror = Mirror(self.store, self.dir)

    def start(self):
        self.mirror.start(self._tell)
        self.mirror.settle()
        heal(self.store, self._tell, starting=True)
        while self.mirror.follow(self._tell, None, fetch=True):
            heal(self.store, self._tell, starting=True)
        self.mirror.begin()

    def hear(self):
        self.mirror.catch_up()

    def work(self, seconds=1.0):
        """Let the job be idle for this long."""
        for pause in (0, *[seconds / 2] * 2, 0):
            self._clock.sleep(pause)
            self.mirror.step()

    def publish(self):
        self.writing.sync()

    def end(self, *, well):
        self.mirror.end(self._tell, well=well, killed=not well, at=self._clock.monotonic())
        self.mirror.finish()
        self.publish()


class Machine:
    """A store and a plain directory."""

    def __init__(self, top, remote, clock, **flags):
        self.top, self.dir, self.remote, self.clock = Path(top), Path(top, "dir"), remote, clock
        self.volume = Volume(self.top / "store", remote, **flags)
        self.said = self.volume.said

    @contextmanager
    def session(self, *, resumed=False, **flags):
        """Without a call of `end`, it is as if ckptfs had been killed. A `resumed` one joins a living job."""
        self.dir.mkdir(parents=True, exist_ok=True)
        with self.volume.writing(**flags) as writing:
            session = Session(self, writing)
            try:
                session.mirror.resume() if resumed else session.start()
                yield session
            finally:
                session.mirror.close()

    def run(self, job=lambda directory: None, *, well=True, **flags):
        with self.session(**flags) as session:
            job(self.dir)
            session.end(well=well)
        return self.dir

    def twin(self, name, **flags):
        """Return a new machine with a copy of the remote as it is now."""
        shutil.copytree(self.remote, copy := self.top / name / "remote")
        return Machine(self.top / name, copy, self.clock, takeover=True, **flags)

    def set_aside(self):
        return Node(self.dir, self.volume.path, self.remote).set_aside()


class PlainNode(Node):
    """One machine's store and plain directory, driven through the `ckptfs` command."""

    def command(self, *flags):
        """Return the start of a command line, to which the job's is added."""
        words = ["run", self.dir, "--no-fuse", "--store", self.store, "--remote", self.remote, *flags, "--"]
        return [CKPTFS, *map(str, words)]

    def run(self, *job, flags=(), **options):
        return ckptfs(*self.command(*flags)[1:], *job, env=self.env, **options)

    def destroy(self):
        super().destroy()
        shutil.rmtree(self.dir)


@contextmanager
def running(node, *flags, job="echo; cat"):
    """The test saves in the place of the job, which ends with its input."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        [*node.command(*flags), "sh", "-c", job], env=os.environ | node.env, **pipes
    ) as run:
        try:
            assert run.stdout.readline(), run.stderr.read()
            yield run
        finally:
            run.kill()


PAIR = ("model.pt", "optimizer.pt")


def save(directory, tag, *names):
    for name in names or PAIR:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(contents(name, f"t:{tag}", 2000))


def durable(machine, session):
    session.publish()
    return tags(restored(machine.remote))


def heard(session, directory, tag, *names):
    for name in names or PAIR:
        save(directory, tag, name)
        session.hear()


def steps(*numbers, run="run"):
    """Return a job that saves these steps."""
    return lambda top: [save(top / run / f"step_{number}", number) for number in numbers]


def tags(files):
    """Return what each file was saved with. `files` is a directory, or the bytes by name."""
    if isinstance(files, Path):
        files = {str(p.relative_to(files)): p.read_bytes() for p in files.rglob("*") if p.is_file()}
    return {
        name: found[1].decode() for name, data in files.items() if (found := re.search(rb"<t:(\w+)>", data))
    }


def pair(directory, tag):
    return {f"{directory}/{name}": str(tag) for name in PAIR}
