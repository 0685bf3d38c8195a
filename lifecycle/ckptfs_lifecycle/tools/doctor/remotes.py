"""Check one remote: what it holds, what it allows, and how fast it is.

Trials use keys under tmp/ that no volume refers to, and that gc sweeps if this process is killed.
"""

import os
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ckptfs.config.key_source import KeySource
from ckptfs.errors import CkptfsError, Damaged, UsageError
from ckptfs.remote import Denied, Remote, RemoteSpec, allows_deletes, open_remote, refuses_overwrites
from ckptfs.remote.base import NoSuchRoot
from ckptfs.repository import roles, slots
from ckptfs.repository.encryption import Locked, VolumeKey
from ckptfs.repository.lease import current_holder
from ckptfs.repository.marker import Marker
from ckptfs.repository.repository import Repository
from ckptfs_lifecycle.tools.doctor.findings import Finding, nearest_directory, rate

SLOW_REMOTE = 10_000_000
_RETRY_TIMEOUT = 2.0
_SMALL, _LARGE, _STREAMS = 1 << 20, 8 << 20, 4


class Keys(NamedTuple):
    given: KeySource | None
    volume_key: VolumeKey | None = None
    """The key of the store's volume, if the store has found it."""

    def opening(self, repository: Repository, marker: Marker) -> VolumeKey | None:
        what = "The volume"
        if self.given and not marker.encrypted:
            raise slots.not_encrypted(what, self.given.origin)
        if self.given:
            return slots.unlock(repository, marker.volume, self.given.key)[0]
        if marker.encrypted and not self.volume_key:
            raise Locked(what, marker.volume)
        return self.volume_key


def check_remote(
    spec: RemoteSpec, volume: str | None, keys: Keys, *, is_primary: bool, write: bool
) -> Iterator[Finding]:
    """Check a remote that should hold `volume`, if that is known. A replica may still be empty."""
    needed = volume is not None and is_primary
    for finding in _check(spec, volume, keys, needed=needed, write=write):
        yield replace(finding, subject=spec.url)


def volume_in(spec: RemoteSpec) -> str | None:
    with suppress(CkptfsError):
        return roles.identify(Repository.open(spec, retry_timeout=0), lambda _: None)
    return None


def _check(
    spec: RemoteSpec, volume: str | None, keys: Keys, *, needed: bool, write: bool
) -> Iterator[Finding]:
    cap, spec = spec.bandwidth, replace(spec, bandwidth=None)
    with ExitStack() as stack:
        try:
            contents = _contents(spec, volume, keys, needed=needed)
        except CkptfsError as error:
            yield Finding.of_error("remote", error)
            return
        yield contents
        if not write:
            yield Finding("remote writes", "skip", "A read-only mount makes none.")
            return
        try:
            spec = _place_to_try(spec, stack)
        except OSError as error:
            remedy = "Give this user the directory above it, or choose another remote."
            yield Finding("remote writes", "fail", f"It cannot be made: {error.strerror}.", remedy)
            return
        yield from _try_writes(spec, cap)


def _contents(spec: RemoteSpec, volume: str | None, keys: Keys, *, needed: bool) -> Finding:
    if keys.given:
        _ = keys.given.key  # A new volume will need it too.
    remote, notices = Repository.open(spec, retry_timeout=_RETRY_TIMEOUT), list[str]()
    try:
        held = roles.describe(remote, notices.append)
    except NoSuchRoot:
        if needed:
            raise
        return Finding("remote", "ok", "It does not exist yet. A mount makes it.")
    if held is None and needed:
        raise UsageError(
            "It is empty, and this store belongs to a volume. Check --remote, or use a new store."
        )
    if held is None:
        return Finding("remote", "ok", "It can be read, and is empty.")
    if volume not in (None, held.volume):
        raise UsageError("It holds another volume than the store or the primary. Check --remote.")
    key = keys.opening(remote, held)
    remote = Repository.open(spec, lambda: key, retry_timeout=_RETRY_TIMEOUT)
    if notices:
        return Finding.of_error("remote", Damaged(notices[0]), state="warn")
    if role := roles.replica_role(remote):
        return Finding("remote", "ok", f"It holds a replica of {role.primary}.")
    holder = current_holder(remote)
    writer = f" {holder.held_by('It')}" if holder and not holder.released else ""
    return Finding("remote", "ok", f"It holds {'an encrypted' if key else 'a'} volume.{writer}")


def _place_to_try(spec: RemoteSpec, stack: ExitStack) -> RemoteSpec:
    """Choose where to try writes, so that a directory remote is left as it was found."""
    if not spec.is_directory or Path(spec.url, "tmp").is_dir():
        return spec
    root = Path(spec.url)
    if not root.is_dir():
        beside = tempfile.TemporaryDirectory(prefix=".ckptfs-trial-", dir=nearest_directory(root))
        return RemoteSpec(stack.enter_context(beside))

    @stack.callback
    def remove_tmp() -> None:
        with suppress(OSError):
            (root / "tmp").rmdir()

    return spec


def _try_writes(spec: RemoteSpec, cap: int | None) -> Iterator[Finding]:
    remote, prefix = open_remote(spec, retry_timeout=_RETRY_TIMEOUT), f"tmp/probe-{uuid.uuid4().hex[:30]}"
    keys = [f"{prefix}{number:02x}" for number in range(_STREAMS + 1)]
    try:
        if not allows_deletes(remote, keys[0]):
            yield from _try_without_deletes(spec, remote, keys[0])
            return
    except CkptfsError as error:
        yield Finding.of_error("remote writes", error)
        return
    findings = []
    try:
        exclusive = refuses_overwrites(remote, keys[0])
        speed = _speed(remote, keys[1:], cap)
        findings = [Finding("remote writes", "ok", "It can be written, read back and deleted from.")]
        findings += [_conditional(spec, exclusive=exclusive), speed]
    except CkptfsError as error:
        findings = [Finding.of_error("remote writes", error)]
    finally:
        findings += _clean_up(spec, remote, prefix)
    yield from findings


def _try_without_deletes(spec: RemoteSpec, remote: Remote, key: str) -> list[Finding]:
    """Try a remote that refuses deletes. Whatever is written stays, so this writes only a few bytes."""
    exclusive = refuses_overwrites(remote, key)
    try:
        remote.put(key, b"first")
    except Denied:  # In Google Cloud Storage, replacing an object takes the right to delete it.
        found = "Objects can be made, but not replaced, so a writer cannot renew its lease."
        return [Finding("remote writes", "fail", found, "Allow these credentials to replace objects.")]
    found = "It can be written and read back, but not deleted from. Saves work, and gc frees nothing."
    remedy = "If that is meant, run `ckptfs gc` now and then with credentials that may delete."
    return [
        Finding("remote writes", "warn", found, remedy),
        _conditional(spec, exclusive=exclusive),
        Finding("remote speed", "skip", "The objects of a trial could not be removed."),
    ]


def _conditional(spec: RemoteSpec, *, exclusive: bool) -> Finding:
    if exclusive:
        return Finding("conditional writes", "ok", "Only one writer can claim it.")
    server = spec.scheme.for_exclusive_puts
    found = "It ignores them, so two writers that start together may both proceed."
    return Finding("conditional writes", "warn", found, f"Use {server}, or start one writer at a time.")


def _speed(remote: Remote, keys: list[str], cap: int | None) -> Finding:
    """Measure the link. One small object goes first, so that a slow link is spared the large ones."""
    up, down = _round_trip(remote, keys[:1], _SMALL)
    if min(up, down) > _SMALL:
        up, down = _round_trip(remote, keys, _LARGE)
    capped = f" Its bandwidth setting allows {rate(cap)}." if cap else ""
    found, slow = f"{rate(up)} up, {rate(down)} down.{capped}", min(up, down) < SLOW_REMOTE
    remedy = "Use a remote nearer to this node, or save less often." if slow else None
    return Finding("remote speed", "warn" if slow else "ok", found, remedy, figures={"up": up, "down": down})


def _round_trip(remote: Remote, keys: list[str], size: int) -> tuple[int, int]:
    data = os.urandom(size)

    def read_back(key: str) -> None:
        if remote.get(key) != data:
            raise Damaged("An object reads back changed. Check the server and any proxy.")

    def timed(work: Callable[[str], None]) -> int:
        started = time.perf_counter()
        with ThreadPoolExecutor(len(keys)) as pool:
            list(pool.map(work, keys))
        return round(len(keys) * size / (time.perf_counter() - started))

    return timed(lambda key: remote.put(key, data)), timed(read_back)


def _clean_up(spec: RemoteSpec, remote: Remote, prefix: str) -> list[Finding]:
    try:
        for found in list(remote.list(prefix)):
            remote.delete(found.key)
        spec.scheme.drop_old_versions(spec, prefix)
    except CkptfsError as error:
        remedy = f"Delete {spec.url}/{prefix}*, with any old versions, or leave it to gc and lifecycle rules."
        return [Finding("remote writes", "warn", Finding.of_error("", error).found, remedy)]
    return []
