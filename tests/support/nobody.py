"""Running a command as a user who is not root, in a private mount namespace with or without /dev/fuse."""

import os
import stat
import subprocess
import sys
from pathlib import Path

NOBODY = 65534


def as_nobody(scratch, *, fuse=True):
    """Return the start of a command line. It needs root, and a directory that all may enter."""
    unshare = ["unshare", "--mount", "--propagation", "private"]
    return [*unshare, sys.executable, "-P", __file__, str(scratch), "fuse" if fuse else "no-fuse"]


def _mount(*arguments):
    subprocess.run(["mount", *arguments], check=True)


def _devices(dev, fuse):
    dev.mkdir(exist_ok=True)
    _mount("-t", "tmpfs", "-o", "mode=755", "tmpfs", dev)
    for name in ["fuse"] if fuse else ["null", "zero", "random", "urandom"]:
        os.mknod(dev / name, stat.S_IFCHR, os.stat(f"/dev/{name}").st_rdev)
        os.chmod(dev / name, 0o666)
    if fuse:
        _mount("--bind", dev / "fuse", "/dev/fuse")
        return
    (dev / "fd").symlink_to("/proc/self/fd")
    (dev / "shm").mkdir()
    (dev / "shm").chmod(0o1777)
    _mount("--bind", dev, "/dev")


def _make_reachable(needed):
    """Give a way through any private directory above these."""
    opened, covered = {path: os.open(path, os.O_PATH) for path in needed}, []
    for path in needed:
        above = [path[:i] for i in range(1, len(path)) if path[i] == "/"]
        for closed in (p for p in above if os.path.exists(p) and not os.stat(p).st_mode & stat.S_IXOTH):
            _mount("-t", "tmpfs", "-o", "mode=755", "tmpfs", closed)
            covered.append(closed + "/")
    for path, fd in opened.items():
        if path.startswith(tuple(covered)):
            os.makedirs(path, exist_ok=True)
            _mount("--bind", "--no-canonicalize", f"/proc/{os.getpid()}/fd/{fd}", path)


if __name__ == "__main__":
    # This namespace's copies of other tests' mounts would keep those alive.
    subprocess.run(["umount", "--all", "--lazy", "--no-canonicalize", "--types", "fuse.ckptfs"], check=False)
    _devices(Path(sys.argv[1], "dev"), sys.argv[2] == "fuse")
    _make_reachable(sorted({sys.base_prefix, sys.prefix, str(Path(__file__).resolve().parents[2])}))
    os.setgroups([])
    os.setgid(NOBODY)
    os.setuid(NOBODY)
    os.execvp(sys.argv[3], sys.argv[3:])
