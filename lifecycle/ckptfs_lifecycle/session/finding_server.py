"""Finds a private catalog's server through the remote and gets let in, or starts one if there is none."""

import socket
import time
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

from ckptfs.catalog import private_access
from ckptfs.catalog.private_access import Connection, Login
from ckptfs.errors import CkptfsError, Held, Unreachable
from ckptfs.progress import Notify
from ckptfs.repository import servers
from ckptfs.repository.lease import current_holder
from ckptfs.repository.repository import Repository
from ckptfs.repository.schema import JoinRequest, Server
from ckptfs.repository.servers import Newest
from ckptfs.store.membership import CERTIFICATE, Membership
from ckptfs.store.store import Store
from ckptfs_lifecycle.cluster import hosting

_POLL_SECONDS = 0.3
_QUIET_SECONDS = 3.0
_HEAD_START_SECONDS = 5.0
"""How long the nodes of a job that was killed leave to its host, which may come back with their saves."""


class Search:
    """A search for the store at `path`. `scratch` has its settings and the volume's key."""

    def __init__(
        self, path: Path, scratch: Store, repository: Repository, tell: Notify, *, mounting: bool
    ) -> None:
        self._path, self._scratch, self._repository, self._tell = path, scratch, repository, tell
        self._settings, self._mounting = scratch.settings, mounting
        self._known = Membership.read(path)
        self._login = Login.new()
        self._began = time.monotonic()
        self._last: Newest | None = None
        self._renewed_at = self._found_at = self._began
        self._asked: tuple[int, str] | None = None
        self._told: set[str] = set()
        self._problem = ""
        self.is_host = False

    def connect(self) -> tuple[Connection, Membership]:
        """Return a session, which keeps the server running, and what the store should remember."""
        with ExitStack() as stack:
            stack.callback(self._withdraw)
            while True:
                last = self._look()
                if self._is_gone(last.server):
                    if self._may_replace(last.server) and (
                        pipe := hosting.start(self._path, self._scratch, self._repository, last)
                    ):
                        stack.enter_context(pipe)
                        self.is_host = True
                        continue
                elif found := self._try_to_connect(last):
                    if self.is_host:
                        self._tell(
                            f"Serving the catalog on port {last.server.port} of {last.server.address}."
                        )
                    return found
                self._give_up_if_late(last.server)
                time.sleep(_POLL_SECONDS)

    def _look(self) -> Newest:
        last, before, now = servers.newest(self._repository), self._last, time.monotonic()
        if last != before:
            self._renewed_at = now
        if not before or (last.number, last.server.port) != (before.number, before.server.port):
            self._found_at = now
        self._last = last
        return last

    def _is_gone(self, server: Server) -> bool:
        """A server that answers is never replaced, whatever the clocks or an outage make of its heartbeat."""
        if server.stopped or hosting.has_ended_here(self._path, server):
            return True
        silent = max(time.time() - server.renewed_at, time.monotonic() - self._renewed_at)
        if not server.port:
            return silent > server.seconds
        if silent > server.seconds or self._settings.takeover:
            return not private_access.answers(self._membership(server).url_in(self._path))
        return False

    def _may_replace(self, server: Server) -> bool:
        """Say whether to start a server now. The last one's database may have saves that are not durable."""
        was_member = self._known and self._known.database == server.database
        if not was_member or hosting.has_ended_here(self._path, server) or self._settings.takeover:
            return True
        if not (holder := current_holder(self._repository)) or holder.released:
            return True
        if self._mounting or self._settings.take_expired:
            return time.monotonic() - self._began > _HEAD_START_SECONDS
        raise Held(
            f"The catalog of {self._path} is on {server.host}, and is not running. Run `ckptfs sync` there "
            "and here together. If that node is lost, pass --take-expired: what was not durable is then "
            "set aside."
        )

    def _membership(self, server: Server) -> Membership:
        """Pin the server's certificate, and return the membership that this store would have there."""
        known = self._known
        login = Login.in_url(known.url) if known and known.database == server.database else self._login
        pinned = self._path / CERTIFICATE
        if server.port and not (pinned.exists() and pinned.read_bytes() == server.certificate.encode()):
            pinned.write_bytes(server.certificate.encode())
        config = self._scratch.flags.get("config")
        return Membership(
            login.url(server.address, server.port),
            known.name if known else uuid.uuid4().hex,
            database=server.database,
            remotes=[spec.url for spec in self._settings.remotes],
            config=str(config) if config else None,
        )

    def _try_to_connect(self, last: Newest) -> tuple[Connection, Membership] | None:
        if not last.server.database:
            return None
        membership = self._membership(last.server)
        try:
            if last.server.port:
                return private_access.connect(membership.url_in(self._path)), membership
        except Unreachable as error:
            self._problem = str(error)
        login = Login.in_url(membership.url)
        if self._asked != (last.number, login.user):
            self._withdraw()
            self._asked = last.number, login.user
            request = JoinRequest(login.user, login.verifier(), socket.gethostname())
            servers.ask_to_join(self._repository, last.number, request)
        return None

    def _withdraw(self) -> None:
        if self._asked:
            with suppress(CkptfsError):  # The next host deletes it.
                servers.withdraw(self._repository, *self._asked)

    def _give_up_if_late(self, server: Server) -> None:
        waited, where = time.monotonic() - self._found_at, f"port {server.port} of {server.address}"
        if waited > server.seconds + self._settings.catalog_timeout:
            if self._is_gone(server):
                raise Unreachable(
                    f"An earlier catalog is still running in {self._path}. Unmount the nodes that use it."
                )
            if not server.port:
                raise Unreachable(
                    f"{server.host} has not started the catalog. See {hosting.LOG} in its store."
                )
            raise Unreachable(
                f"{self._problem} {server.host} is running it. Let this node reach {where}, "
                "or give every node --catalog-address and --catalog-port."
            )
        if server.port and not server.stopped and waited > _QUIET_SECONDS and where not in self._told:
            self._told.add(where)
            self._tell(f"Waiting for the catalog of {server.host}, on {where}, or for its lease to run out.")
