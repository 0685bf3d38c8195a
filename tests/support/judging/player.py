"""A job that makes a given list of calls in a directory: `python player.py CALLS DIRECTORY`.

A call is `(rank, name, *arguments)`. Rank 0 is this process and the others are its children. They take turns,
so the order is always the same. It imports next to nothing, since a sweep starts thousands.
"""

import marshal
import os
import sys

FLAGS = {"w": os.O_CREAT | os.O_TRUNC, "a": os.O_CREAT | os.O_APPEND, "r+": 0}
SIGKILL = 9


def pause():
    """Tell the test that the job has come this far, and wait for it."""
    os.write(1, b"paused\n")
    os.read(0, 1)


class Calls:
    """What a process can do under `top`. Like a restarted job, it copes with what healing has moved."""

    def __init__(self, top):
        self._top, self._open = top, {}

    def _at(self, path):
        return os.path.join(self._top, path)

    def mkdir(self, path):
        os.makedirs(self._at(path), exist_ok=True)

    def open(self, path, mode="w"):
        self._open[path] = os.open(self._at(path), os.O_WRONLY | FLAGS[mode], 0o644)

    def write(self, path, data):
        assert os.write(self._open[path], data) == len(data)

    def close(self, path):
        os.close(self._open.pop(path))

    def rename(self, path, to):
        if os.path.lexists(self._at(path)):
            os.rename(self._at(path), self._at(to))

    def symlink(self, path, target):
        os.symlink(target, self._at(path))

    def link(self, path, to):
        os.link(self._at(path), self._at(to))

    def chmod(self, path, mode):
        os.chmod(self._at(path), mode)

    def utime(self, path, seconds):
        os.utime(self._at(path), (seconds, seconds))

    def remove(self, path):
        if os.path.isdir(place := self._at(path)) and not os.path.islink(place):
            for name in sorted(os.listdir(place)):
                self.remove(os.path.join(path, name))
            os.rmdir(place)
        elif os.path.lexists(place):
            os.unlink(place)


def start_rank(top):
    """Return a child's process id, and the pipes that bring it a call and take its answer."""
    (asked, ask), (answer, answered) = os.pipe(), os.pipe()
    if not (pid := os.fork()):
        calls, requests = Calls(top), os.fdopen(asked, "rb")
        os.close(ask)
        while request := marshal.load(requests):
            getattr(calls, request[0])(*request[1:])
            os.write(answered, b".")
        os._exit(0)
    os.close(answered)
    return pid, os.fdopen(ask, "wb", buffering=0), answer


def play(calls, top):
    own = Calls(top)
    ranks = {rank: start_rank(top) for rank in sorted({call[0] for call in calls} - {0})}

    def kill(*victims):
        for rank in victims:
            os.kill(ranks[rank][0], SIGKILL)
            os.waitpid(ranks.pop(rank)[0], 0)

    pause()
    for rank, name, *arguments in calls:
        if name == "pause":
            pause()
        elif name == "die" and rank:  # Its launcher takes no notice, and exits 0.
            kill(rank)
        elif name in ("die", "fail"):
            kill(*ranks)
            os.kill(os.getpid(), SIGKILL) if name == "die" else os._exit(3)
        elif rank:
            marshal.dump([name, *arguments], ranks[rank][1])
            assert os.read(ranks[rank][2], 1)
        else:
            getattr(own, name)(*arguments)
    for pid, ask, _ in ranks.values():
        marshal.dump(None, ask)
        os.waitpid(pid, 0)


if __name__ == "__main__":
    with open(sys.argv[1], "rb") as file:
        play(marshal.load(file), sys.argv[2])
