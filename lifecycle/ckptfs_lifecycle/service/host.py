"""The host process, which runs a private catalog's server for as long as any node uses it.

The server is its child, and ends with it, however it ends.
"""

import json
import logging
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ckptfs.catalog.private_server import PrivateServer
from ckptfs.errors import CkptfsError
from ckptfs.linux.network import free_port
from ckptfs.linux.processes import boot_id
from ckptfs.linux.supervisor import Supervisor
from ckptfs.remote import RemoteSpec
from ckptfs.remote.rotation import expect_rotation
from ckptfs.repository import servers
from ckptfs.repository.certificate import new_certificate
from ckptfs.repository.encryption import VolumeKey
from ckptfs.repository.repository import Repository
from ckptfs.store.sources import RETRY_TIMEOUT
from ckptfs_lifecycle.cluster import hosting
from ckptfs_lifecycle.cluster.hosting import Hosted, Plan
from ckptfs_lifecycle.service.logs import start_log
from ckptfs_lifecycle.service.process import JOB_SIGNALS

log = logging.getLogger(__name__)
_WATCH_SECONDS = 0.25
_BUSY_SECONDS, _BUSY_POLL_SECONDS, _POLL_SECONDS = 30.0, 0.25, 2.0
"""Nodes come in bursts, so the remote is listed more often for a while after the start and after each."""
_EXPECT_SECONDS = 10.0
"""How long the server stays for a node that has been let in, and has not connected."""
_GIVE_UP_SECONDS = 300.0
"""How long a server that does not work is tried. A host that cannot count its users would never end."""
_BALLAST_BYTES, _BALLAST_STEP = 128 << 20, 20 << 20


class Host:
    def __init__(self, store: Path, plan: Plan) -> None:
        self._store, self._plan, self._server = store, plan, plan.server
        self._postgres = PrivateServer(
            store / hosting.DIRECTORY, plan.programs, store / hosting.LOG, plan.lock
        )
        key = VolumeKey(*plan.key) if plan.key else None
        spec = RemoteSpec(**plan.remote, of_volume=lambda: plan.storage)
        self._repository = Repository.open(spec, lambda: key, retry_timeout=RETRY_TIMEOUT)
        self._loops = Supervisor("host", retry_seconds=1)
        self._announcing = threading.Lock()
        self._answered: set[str] = set()
        self._expected: dict[str, float] = {}
        self._busy_at = time.monotonic()
        self._ballast = store / "catalog.ballast"

    def start(self) -> None:
        plan, address = self._plan, self._server.address
        self._loops.repeat(self._announce, delay=plan.lease_time / 3)
        hosted = Hosted.read(self._store)
        if hosted and hosted.database == self._server.database:
            self._postgres.open()
        else:
            hosting.forget(self._store)
            certificate, key = new_certificate(f"ckptfs {self._server.database}")
            self._postgres.create(certificate, key)
            hosted = Hosted(self._server.database, boot_id(), plan.programs.version, certificate, 0)
        try:  # The same port as before lets the nodes that are still there go on.
            hosted.port = free_port(address, plan.port or hosted.port, plan.port)
        except OSError as error:
            raise CkptfsError(
                f"The catalog cannot listen on port {plan.port} of {address}: {error.strerror}. "
                "Change --catalog-port."
            ) from None
        self._postgres.start(address, hosted.port)
        hosted.write(self._store)
        self._announce(port=hosted.port, certificate=hosted.certificate, seconds=plan.lease_time)
        self._busy_at = time.monotonic()
        self._loops.repeat(self._admit)
        self._loops.repeat(lambda: servers.delete_before(self._repository, plan.number))
        log.info("Serving the catalog on port %d of %s.", hosted.port, address)

    def _announce(self, **changes: object) -> float:
        with self._announcing:
            self._server = replace(self._server, renewed_at=time.time(), **changes)
            servers.announce(self._repository, self._plan.number, self._server)
        return self._plan.lease_time / 3

    def _admit(self) -> float:
        for key, request in servers.new_requests(self._repository, self._plan.number, self._answered).items():
            if request and self._postgres.admit(request.user, request.verifier):
                self._busy_at = self._expected[request.user] = time.monotonic()
                log.info("Let %s in.", request.host)
            else:
                log.warning("%s is not a request to join, or was withdrawn.", key)
            self._answered.add(key)
        return _BUSY_POLL_SECONDS if time.monotonic() - self._busy_at < _BUSY_SECONDS else _POLL_SECONDS

    def serve(self, starter: threading.Thread) -> None:
        """Return once the server is unused. `starter` lives until whoever started this has connected."""
        worked_at, problem = time.monotonic(), ""
        while time.monotonic() - worked_at < _GIVE_UP_SECONDS:
            try:
                self._keep_ballast()
                if not self._postgres.is_running():
                    log.warning("PostgreSQL has ended, or was told to. Starting it again.")
                    self._postgres.stop()
                    self._postgres.start(self._server.address, self._server.port)
                if not (self._is_used() or starter.is_alive()) and self._postgres.close_if_unused():
                    return log.info("The last node has left.")
                worked_at, problem = time.monotonic(), ""
            except (CkptfsError, OSError) as error:
                if problem != str(error):
                    log.warning("%s", problem := str(error))
            time.sleep(1 if problem else _WATCH_SECONDS)
        return log.error("The server has not worked for %g s, so it is given up.", _GIVE_UP_SECONDS)

    def _is_used(self) -> bool:
        sessions, now = self._postgres.sessions(), time.monotonic()
        for user, since in list(self._expected.items()):
            if user in sessions or now - since > _EXPECT_SECONDS:
                del self._expected[user]
        return bool(sessions or self._expected) or self._postgres.has_members()

    def _keep_ballast(self) -> None:
        """Hold some room, and give it to the server when the disk is full, so that deleting still works."""
        disk = os.statvfs(self._store)
        if (free := disk.f_bavail * disk.f_frsize) > 2 * _BALLAST_BYTES:
            with suppress(OSError), self._ballast.open("ab") as file:
                if file.tell() < _BALLAST_BYTES:
                    os.posix_fallocate(file.fileno(), 0, _BALLAST_BYTES)
        elif free < _BALLAST_STEP:  # A little at a time, since a save that is under way takes it too.
            with suppress(OSError):
                os.truncate(self._ballast, max(0, self._ballast.stat().st_size - _BALLAST_STEP))

    def stop(self) -> None:
        self._loops.stop(0)
        self._postgres.stop()
        self._ballast.unlink(missing_ok=True)
        with suppress(CkptfsError):  # Then the next host waits for this one's time to run out.
            self._announce(stopped=True)


def main() -> None:
    for number in JOB_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    os.umask(0o077)
    expect_rotation()
    plan = msgspec.json.decode(sys.stdin.buffer.readline(), type=Plan)
    start_log("host", plan.log_format)
    host = Host(Path(json.loads(sys.argv[1])["store"]), plan)
    (starter := threading.Thread(target=os.read, args=(sys.stdin.fileno(), 1), daemon=True)).start()
    try:
        host.start()
        answer = hosting.READY
    except CkptfsError as error:
        answer = str(error)
    except OSError as error:
        answer = f"The catalog cannot be started: {error.strerror}. Check the disk of the store."
    with suppress(OSError):
        print(answer, flush=True)
    if answer == hosting.READY:
        host.serve(starter)
    host.stop()
    os._exit(0)


if __name__ == "__main__":
    main()
