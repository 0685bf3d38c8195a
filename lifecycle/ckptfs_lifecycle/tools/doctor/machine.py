"""Check this machine: FUSE, passthrough, exit codes, the store's disk and the GPU."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from ckptfs.config.settings import Settings
from ckptfs.errors import CkptfsError
from ckptfs.linux import mounttable, processes
from ckptfs.mount.relay.datapath import NoPassthrough
from ckptfs.mount.relay.trial import try_mount
from ckptfs.store.store import check_place
from ckptfs.text.units import format_size
from ckptfs_lifecycle.hot_tier.room import FLOOR
from ckptfs_lifecycle.tools.doctor.findings import Finding, State, nearest_directory, rate

SLOW_DISK = 100_000_000
LITTLE_ROOM = 1_000_000_000
_BLOCK, _MAX_BLOCKS, _MAX_SECONDS = 4 << 20, 64, 2.0
_OTHER_DISK = "Pass --store with a directory on a local disk, such as ext4 or XFS on NVMe."
_FOR_PASSTHROUGH = {
    NoPassthrough.KERNEL: "Use Linux 6.9 or newer, built with CONFIG_FUSE_PASSTHROUGH.",
    NoPassthrough.NEEDS_ROOT: "Mount as root outside any user namespace, with --allow-other.",
}


def check_fuse(store: Path, settings: Settings, place: Path | None = None) -> Iterator[Finding]:
    """Try a mount on `place`. A temporary directory stands in if that is not given, or is in a mount."""
    disk = nearest_directory(store)
    free = None if place and mounttable.ckptfs_containing(place) else place
    usable = os.access(disk, os.W_OK)
    try:
        why_not = try_mount(disk if usable else None, free, allow_other=settings.allow_other)
    except OSError as error:
        found = f"No trial mount could be made: {error.strerror}."
        yield Finding("fuse", "fail", found, f"Check that {disk} and TMPDIR can be written and have room.")
    except CkptfsError as error:
        yield Finding.of_error("fuse", error)
    else:
        advice = None if place else "Name the mount point to try that, since AppArmor may allow only some."
        yield Finding("fuse", "ok", f"This user can mount on {free or 'a temporary directory'}.", advice)
        if not settings.passthrough:
            yield Finding("passthrough", "skip", "It is switched off.")
        elif not usable:
            yield Finding("passthrough", "skip", "It cannot be tried on the store's disk.")
        elif why_not:
            found = f"File data takes a slower path, as {why_not}."
            yield Finding("passthrough", "warn", found, _FOR_PASSTHROUGH.get(why_not, _OTHER_DISK))
        else:
            yield Finding("passthrough", "ok", "File data goes straight to the disk.")


def check_exit_codes() -> Finding:
    if processes.kernel_tells_endings():
        return Finding("exit codes", "ok", "The kernel tells a mount how each job ended.")
    found = (
        "The kernel does not tell a mount how a job ended, so one that finished looks like one that crashed."
    )
    return Finding("exit codes", "warn", found, "Start jobs with `ckptfs run`, or use Linux 6.15 or newer.")


def check_disk(store: Path, largest_checkpoint: int) -> Iterator[Finding]:
    disk = nearest_directory(store)
    try:
        check_place(store)
        free = shutil.disk_usage(disk).free
        room = _check_room(store, free, largest_checkpoint)
        speed = _write_speed(disk, blocks) if (blocks := min(_MAX_BLOCKS, free // 8 // _BLOCK)) else None
    except CkptfsError as error:
        yield Finding.of_error("disk", error)
        return
    except OSError as error:
        advice = "Give this user that directory, or pass --store with another."
        yield Finding("disk", "fail", f"{disk} cannot be written: {error.strerror}.", advice)
        return
    yield room
    if speed is None:
        yield Finding("disk speed", "skip", "There is too little room to measure it.")
        return
    found, slow = f"It writes {rate(speed)}, with fsync.", speed < SLOW_DISK
    remedy = f"A save can be no faster. {_OTHER_DISK}" if slow else None
    yield Finding("disk speed", "warn" if slow else "ok", found, remedy, figures={"write": speed})


def _check_room(store: Path, free: int, largest: int) -> Finding:
    mount = mounttable.containing(store)
    kind = mount.type if mount else "an unknown file system"

    def finding(state: State, more: str = "", remedy: str | None = None) -> Finding:
        found = f"{store} is on {kind}, with {format_size(free)} free{more}."
        return Finding("disk", state, found, remedy, figures={"free": free})

    make_room = "Free some of the disk, run `ckptfs evict`, or put the store on a larger one."
    if free < FLOOR:
        return finding("fail", ", which counts as full", make_room)
    if kind in ("tmpfs", "ramfs"):
        return finding("warn", ". It takes memory, and a reboot loses what is not yet durable", _OTHER_DISK)
    if kind == "overlay":
        return finding("warn", ". It ends with the container", "Put the store on a volume.")
    if free < largest:
        return finding("warn", f", and a checkpoint takes up to {format_size(largest)}", make_room)
    if not largest and free < LITTLE_ROOM:
        return finding("warn", ", and it should hold three checkpoints", make_room)
    return finding("ok")


def _write_speed(directory: Path, blocks: int) -> int:
    """Measure the disk with an unnamed file, so that nothing stays even after a kill."""
    block, written = os.urandom(_BLOCK), 0
    with tempfile.TemporaryFile(dir=directory, buffering=0) as file:
        started = time.perf_counter()
        while written < blocks * _BLOCK and time.perf_counter() - started < _MAX_SECONDS:
            written += file.write(block)
            if written % (8 * _BLOCK) == 0:  # Or a slow disk would owe minutes at the end.
                os.fsync(file.fileno())
        os.fsync(file.fileno())
        return round(written / (time.perf_counter() - started))


def check_gpu(settings: Settings) -> Finding:
    """Try the GPU, but only if a mount would use it: opening a device takes memory from its job."""
    if settings.accel == "cpu":
        return Finding("gpu", "skip", "accel is cpu. Add --accel cuda to try the GPU.")
    from ckptfs_accel import AccelError, open_backend

    try:
        open_backend("cuda", settings.gpu_device, settings.gpu_memory)
    except AccelError as error:
        found = Finding.of_error("gpu", error).found
        remedy = 'Check `nvidia-smi`, gpu_device and the package\'s `cuda` extra, or set accel = "cpu".'
        return Finding("gpu", "fail" if settings.accel == "cuda" else "warn", found, remedy)
    return Finding(
        "gpu", "ok", f"CUDA device {settings.gpu_device} hashes and encodes samples as the CPU does."
    )
