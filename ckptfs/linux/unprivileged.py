"""Runs a program that refuses to run as root, and that must not outlive the thread that starts it.

This file is also the launcher, which runs with the standard library alone. A hook between fork and exec would
be shorter, but is unsafe in a process with threads.
"""

import ctypes
import os
import pwd
import signal
import sys
from contextlib import suppress
from typing import NamedTuple

_PR_SET_PDEATHSIG, _CLONE_NEWUSER = 1, 0x10000000


class Identity(NamedTuple):
    """Whom to run as. With the defaults, it is this process's own user."""

    uid: int = -1
    gid: int = -1
    in_namespace: bool = False
    """Stay this user, but with no privileges, in a user namespace where it does not look like root."""

    def command(self, *words: str) -> list[str]:
        """Return a command line whose program gets SIGQUIT when the thread that started it ends."""
        numbers = os.getpid(), *self
        return [sys.executable, "-I", "-S", __file__, *(f"{n:d}" for n in numbers), *words]


def identities(*users: str) -> list[Identity]:
    """Return the identities to try, the best first. Root prefers these users, where they exist."""
    if os.geteuid():
        return [Identity()]
    found = []
    for user in users:
        with suppress(KeyError):
            entry = pwd.getpwnam(user)
            found.append(Identity(entry.pw_uid, entry.pw_gid))
    return [*found, Identity(in_namespace=True)]


def _launch(parent: int, uid: int, gid: int, in_namespace: int, command: list[str]) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    if uid >= 0:
        os.setgroups([])
        os.setgid(gid)
        os.setuid(uid)
    if in_namespace and libc.unshare(_CLONE_NEWUSER):
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    signal.signal(signal.SIGQUIT, signal.SIG_DFL)
    libc.prctl(_PR_SET_PDEATHSIG, *map(ctypes.c_ulong, (signal.SIGQUIT, 0, 0, 0)))  # A new uid clears it.
    if os.getppid() == parent:
        os.execv(command[0], command)


if __name__ == "__main__":
    try:
        _launch(int(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]), sys.argv[5:])
    except OSError as error:
        sys.exit(error.strerror)
