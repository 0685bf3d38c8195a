"""The PostgreSQL server of a private catalog: making it, running it, and letting nodes in.

It never syncs to the disk, where its commits would queue behind a save's data. So its files are good after
any process has been killed, and worthless after the machine has restarted.

A store is closed to other users, and root runs the server as one. So the server reaches its directory
through an inherited descriptor.
"""

import os
import re
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psycopg
from psycopg import sql

from ckptfs.catalog import private_access
from ckptfs.catalog.address import first_line
from ckptfs.catalog.private_access import DATABASE, Connection
from ckptfs.catalog.private_programs import Programs, environment
from ckptfs.errors import CkptfsError, Interrupted

_ADMIN, _WATCHER = "admin", "watcher"
_START_SECONDS, _STOP_SECONDS = 120, 20
_USER = re.compile(r"node_[0-9a-f]{24}")
_VERIFIER = re.compile(r"SCRAM-SHA-256\$4096:[A-Za-z0-9+/]{22}==\$[A-Za-z0-9+/]{43}=:[A-Za-z0-9+/]{43}=")
"""PostgreSQL would take any other text for the password itself."""
_RULES = f"local all {_ADMIN},{_WATCHER} trust\nhostssl {DATABASE} +ckptfs all scram-sha-256\n"
_SETUP = (
    "DROP SCHEMA IF EXISTS public; CREATE ROLE ckptfs IN ROLE pg_signal_backend; "
    f"CREATE SCHEMA AUTHORIZATION ckptfs; CREATE ROLE {_WATCHER} LOGIN IN ROLE ckptfs"
)
"""All nodes act as `ckptfs`, which owns the tables, and may end the sessions of a node that is dead."""
_SESSIONS = "SELECT DISTINCT usename FROM pg_stat_activity WHERE starts_with(usename, 'node_')"
_SETTINGS = {
    "ssl": "on",
    "ssl_min_protocol_version": "TLSv1.3",
    "ssl_cert_file": "../server.crt",
    "ssl_key_file": "../server.key",
    "max_connections": 2000,
    "shared_buffers": "128MB",
    "dynamic_shared_memory_type": "mmap",  # So that a kill leaves nothing in /dev/shm.
    "max_parallel_workers": 0,
    "fsync": "off",
    "full_page_writes": "on",  # A full disk can cut a write short.
    "wal_level": "minimal",
    "max_wal_senders": 0,
    "min_wal_size": "32MB",
    "max_wal_size": "128MB",
    "tcp_keepalives_idle": 30,
    "tcp_keepalives_interval": 10,
    "tcp_keepalives_count": 3,
    "log_min_messages": "fatal",  # PostgreSQL ranks LOG above ERROR.
    "log_min_error_statement": "panic",
    "log_line_prefix": "%m postgres ",
}


class PrivateServer:
    """Only the main thread may call `create` and `start`, since the server ends with the thread."""

    def __init__(self, directory: Path, programs: Programs, log: Path, lock: int) -> None:
        """Each of the server's processes holds `lock`, so it is free only when all of them have ended."""
        self._directory, self._programs, self._log, self._lock = directory, programs, log, lock
        self._fd = self._port = 0
        self._process: subprocess.Popen[bytes] | None = None
        self._watcher: Connection | None = None

    @property
    def _place(self) -> str:
        return f"/proc/self/fd/{self._fd}"

    def _spawn(self, name: str, *arguments: str) -> subprocess.Popen[bytes]:
        command = self._programs.command(name, "-D", f"{self._place}/data", *arguments)
        return subprocess.Popen(
            command,
            cwd="/",
            env=environment(),
            pass_fds=(self._fd, self._lock),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
        )

    def _failure(self, what: str) -> CkptfsError:
        lines = self._log.read_text(errors="replace").splitlines()[-10:]
        causes = [found[1] for line in lines if (found := re.search(r"(?:FATAL|PANIC|error): +(.*)", line))]
        cause = f": {causes[0].rstrip('.')}" if causes else ""
        return CkptfsError(f"PostgreSQL could not {what} the catalog{cause}. See {self._log}.")

    def create(self, certificate: str, key: bytes) -> None:
        self._directory.mkdir(0o700)
        files = {"server.crt": certificate.encode(), "server.key": key, "rules": _RULES.encode()}
        for name, content in files.items():
            (self._directory / name).touch(0o600)
            (self._directory / name).write_bytes(content)
        for name in (*files, ""):
            os.chown(self._directory / name, *self._programs.identity[:2])
        self.open()
        options = ["-U", _ADMIN, "-A", "reject", "-E", "UTF8", "--no-locale", "--no-sync"]
        if self._spawn("initdb", *options).wait():
            raise self._failure("create")

    def open(self) -> None:
        """Use the database that is there. No server has it, whichever process now has the last one's pid."""
        self._fd = os.open(self._directory, os.O_RDONLY | os.O_DIRECTORY)
        for stale in (*self._directory.glob(".s.PGSQL.*"), self._directory / "data" / "postmaster.pid"):
            stale.unlink(missing_ok=True)

    def start(self, address: str, port: int) -> None:
        """Return once the server takes connections."""
        self._port, deadline = port, time.monotonic() + _START_SECONDS
        settings = _SETTINGS | {"listen_addresses": address, "port": port}
        settings |= {"unix_socket_directories": self._place, "hba_file": f"{self._place}/rules"}
        self._process = self._spawn("postgres", *(f"--{name}={value}" for name, value in settings.items()))
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(Interrupted):
                if self._status() == "ready":
                    return self._prepare()
            time.sleep(0.05)
        self.stop()
        raise self._failure("start")

    def _prepare(self) -> None:
        with self._as_admin() as admin:
            if not admin.execute("SELECT 1 FROM pg_roles WHERE rolname = 'ckptfs'").fetchall():
                admin.execute(_SETUP)
            admin.execute(f"ALTER DATABASE {DATABASE} CONNECTION LIMIT -1")

    def _status(self) -> str:
        with suppress(OSError, IndexError):
            return (self._directory / "data" / "postmaster.pid").read_text().splitlines()[7].strip()
        return ""

    def is_running(self) -> bool:
        """False also while it waits to shut down, as it does when a scheduler signals a whole job."""
        return self._process is not None and self._process.poll() is None and self._status() != "stopping"

    def stop(self) -> None:
        if self._process:
            for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGKILL):
                self._process.send_signal(number)
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(_STOP_SECONDS)

    def _connect(self, user: str) -> Connection:
        return psycopg.connect(
            host=self._place,
            port=self._port,
            user=user,
            dbname=DATABASE,
            options=f"-csearch_path={'pg_catalog' if user == _ADMIN else 'ckptfs'} -cstatement_timeout=5s",
            connect_timeout=5,
            autocommit=True,
        )

    @contextmanager
    def _as_admin(self) -> Iterator[Connection]:
        with _translated(), self._connect(_ADMIN) as admin:
            yield admin

    def admit(self, user: str, verifier: str) -> bool:
        """Let a node in, with no more rights than the others have. Return False if its request is unfit."""
        if not (_USER.fullmatch(user) and _VERIFIER.fullmatch(verifier)):
            return False
        script = "CREATE ROLE {0} LOGIN PASSWORD {1} IN ROLE ckptfs; ALTER ROLE {0} SET role = ckptfs"
        with self._as_admin() as admin:
            if not admin.execute("SELECT 1 FROM pg_roles WHERE rolname = %s", [user]).fetchall():
                admin.execute(sql.SQL(script).format(sql.Identifier(user), verifier))
        return True

    def sessions(self) -> Sequence[str]:
        """Return the users that are connected."""
        with self._watching() as watcher:
            return [user for (user,) in watcher.execute(_SESSIONS)]

    def has_members(self) -> bool:
        with self._watching() as watcher:
            return bool(private_access.users(watcher))

    @contextmanager
    def _watching(self) -> Iterator[Connection]:
        """The nodes own the tables, and so decide what reading one runs. A superuser must not read them."""
        with _translated():
            if self._watcher is None or self._watcher.closed:
                self._watcher = self._connect(_WATCHER)
            yield self._watcher

    def close_if_unused(self) -> bool:
        """Refuse new sessions for good, unless one has just begun. Return whether it did."""
        with self._as_admin() as admin, ExitStack() as undo:
            admin.execute(f"SELECT pg_advisory_lock({private_access.CLOSING_LOCK})")
            if admin.execute(_SESSIONS).fetchall():  # Even a moment's limit could fail that node's command.
                return False
            undo.callback(self.stop)  # If this fails halfway, the next start lifts the limit.
            admin.execute(f"ALTER DATABASE {DATABASE} CONNECTION LIMIT 0")
            time.sleep(0.1)  # A session that has passed the limit takes a moment to be listed.
            if is_used := bool(admin.execute(_SESSIONS).fetchall()):
                admin.execute(f"ALTER DATABASE {DATABASE} CONNECTION LIMIT -1")
            undo.pop_all()
        return not is_used


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except psycopg.Error as error:
        raise Interrupted(f"The catalog's server failed: {first_line(error)}.") from None
