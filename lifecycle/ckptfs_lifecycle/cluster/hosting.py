"""Starting a private catalog on this node, and outlasting the nodes that use it. service/host.py runs it."""

import json
import math
import os
import shutil
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import fields
from pathlib import Path
from typing import IO, Any, Self

import msgspec

from ckptfs.catalog import private_access
from ckptfs.catalog.private_programs import Programs, find_programs
from ckptfs.config import catalog_address
from ckptfs.config.key_source import environment_without_key
from ckptfs.errors import CkptfsError, Unreachable
from ckptfs.linux.locks import is_locked, locked, when_unlocked
from ckptfs.linux.processes import boot_id
from ckptfs.progress import Notify
from ckptfs.remote.storage import Storage
from ckptfs.repository import servers
from ckptfs.repository.repository import Repository
from ckptfs.repository.schema import Server
from ckptfs.repository.servers import Newest
from ckptfs.store.membership import Membership
from ckptfs.store.remotes import primary
from ckptfs.store.store import Store

DIRECTORY, LOG, READY = "catalog.server", "catalog.log", "ready"
_LOCK, _STATE = "catalog.server.lock", "catalog.server.json"
_STARTING_SECONDS = 30.0
"""The shortest lease of a server that is starting. Nothing renews it until the host's process is up."""
_STOPPING_SECONDS = 10.0
_QUIET_SECONDS = 3.0


class Hosted(msgspec.Struct):
    """The database that a store has on its disk."""

    database: str
    boot: str
    version: int
    certificate: str
    port: int

    @classmethod
    def read(cls, store: Path) -> Self | None:
        with suppress(OSError, ValueError):
            return msgspec.json.decode((store / _STATE).read_bytes(), type=cls)
        return None

    def write(self, store: Path) -> None:
        (draft := store / f"{_STATE}.draft").write_bytes(msgspec.json.encode(self))
        draft.replace(store / _STATE)


class Plan(msgspec.Struct):
    """All that the host's process is told. It goes through a pipe, since it may have the volume's key."""

    number: int
    server: Server
    programs: Programs
    port: int
    lease_time: float
    log_format: str
    lock: int
    remote: dict[str, Any]
    storage: Storage
    key: tuple[str, bytes] | None


def is_serving(store: Path) -> bool:
    return (store / _LOCK).exists() and is_locked(store / _LOCK)


def has_ended_here(store: Path, server: Server) -> bool:
    """Say whether this store was that server's host, and so knows at once that it is not running."""
    hosted = Hosted.read(store)
    return bool(hosted and hosted.database == server.database and not is_serving(store))


def forget(store: Path) -> None:
    """Delete the store's database. The caller holds the server's lock."""
    (store / _STATE).unlink(missing_ok=True)
    with suppress(FileNotFoundError):
        shutil.rmtree(store / DIRECTORY)


def forget_other_than(store: Path, database: str | None) -> None:
    """Delete the store's database if another has taken its place."""
    hosted = Hosted.read(store)
    if hosted and hosted.database != database:
        with suppress(OSError), locked(store / _LOCK, wait=False):
            forget(store)


def start(
    path: Path, store: Store, repository: Repository, last: Newest, *, afresh: bool = True
) -> IO[bytes] | None:
    """Become the host after `last`, and return when the server is ready. Return None if that is not to be.

    The server is for the store at `path`, and `store` gives the settings. It is the same database as the
    last if this store has that, and otherwise a new one, if it may be `afresh`. It stays at least until the
    pipe that is returned is closed.
    """
    settings, spec, key = store.settings, store.remote_specs()[0], store.keyring.volume_key()
    programs, address = find_programs(), catalog_address.of_this_node(settings.catalog_address)
    with ExitStack() as stack:
        try:
            lock = stack.enter_context(locked(path / _LOCK, wait=False))
        except BlockingIOError:
            return None
        hosted, usable = Hosted.read(path), (last.server.database, boot_id(), programs.version)
        resumes = hosted is not None and (hosted.database, hosted.boot, hosted.version) == usable
        database = last.server.database if resumes else uuid.uuid4().hex
        seconds = max(settings.lease_time, _STARTING_SECONDS)
        server = Server(database, socket.gethostname(), address, 0, "", time.time(), seconds, False)
        if not ((resumes or afresh) and servers.claim(repository, last.number + 1, server)):
            return None
        plan = Plan(
            *(last.number + 1, server, programs, settings.catalog_port, settings.lease_time),
            log_format=settings.log_format,
            lock=lock,
            remote={each.name: getattr(spec, each.name) for each in fields(spec) if each.compare},
            storage=spec.of_volume(),
            key=(key.volume, key.secret) if key else None,
        )
        return _spawn(path, plan, new_log=not resumes)


def _spawn(path: Path, plan: Plan, *, new_log: bool) -> IO[bytes]:
    log = os.open(path / LOG, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_TRUNC * new_log, 0o600)
    try:
        host = subprocess.Popen(
            [sys.executable, "-P", "-m", "ckptfs_lifecycle.service.host", json.dumps({"store": str(path)})],
            pass_fds=[plan.lock],
            env={name: value for name, value in environment_without_key().items() if name[:2] != "PG"},
            cwd="/",
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
        )
    finally:
        os.close(log)
    assert host.stdin and host.stdout
    with host.stdout:
        with suppress(BrokenPipeError):
            host.stdin.write(msgspec.json.encode(plan) + b"\n")
        answer = host.stdout.readline().decode(errors="replace").strip()
    if answer != READY:
        host.stdin.close()
        host.wait()
        raise CkptfsError(answer or f"The catalog did not start. See {path / LOG}.")
    host.returncode = 0  # It is meant to outlive this process, which Popen would otherwise warn about.
    return host.stdin


def restart_if_ended(store: Store) -> float | None:
    """Start a mount's catalog again if it was this node's, and was killed. Return when to look next."""
    hosted, known = Hosted.read(store.path), Membership.read(store.path)
    if not (hosted and known and hosted.database == known.database):
        return None
    if not is_serving(store.path):
        repository = primary(store)
        if (last := servers.newest(repository)).server.database != hosted.database:
            return None
        if pipe := start(store.path, store, repository, last, afresh=False):
            pipe.close()
    return 1.0


def outlast_others(store: Path, tell: Notify, *, mounts: bool, seconds: float = math.inf) -> None:
    """Wait until the nodes that now use this store's server have left. If they were the last, see it stop.

    A scheduler or a container ends all that a command leaves running. Nodes that join later are not waited
    for, since they may be the next job's, and waiting for this node.
    """
    known, started, told = Membership.read(store), time.monotonic(), False
    assert known is not None
    awaited: set[tuple[str, int]] | None = None
    while is_serving(store) and (waited := time.monotonic() - started) < seconds:
        with suppress(Unreachable):  # It is stopping, or restarting.
            others = [
                user for user in private_access.users_at(known.url_in(store)) if user.name != known.name
            ]
            awaited = {user[:2] for user in others} if awaited is None else awaited
            left = [user for user in others if user[:2] in awaited and (mounts or not user.mounted)]
            if not left:
                when_unlocked(store / _LOCK).wait(0 if others else _STOPPING_SECONDS)
                return
            if not told and waited > _QUIET_SECONDS:
                more = f" and {len(left) - 1} more" if len(left) > 1 else ""
                tell(f"This node has the catalog. Waiting for {left[0].host}{more} to finish with it.")
                told = True
        time.sleep(0.5)


@contextmanager
def one_at_a_time(store: Path) -> Iterator[None]:
    """Keep a store's other commands from joining meanwhile."""
    with locked(store / "catalog.join.lock"):
        yield
