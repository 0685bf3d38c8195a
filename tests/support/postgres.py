"""A PostgreSQL server on loopback, with a schema for each catalog.

with postgres_server() as server:
    ckptfs("mount", ..., "--catalog", server.catalog())
"""

import os
import secrets
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg
import pytest

from support.s3 import find_tool, free_port

NOBODY = 65534


def find_programs():
    """Debian keeps the server off PATH."""
    found = [find_tool("initdb"), *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), reverse=True)]
    return next((Path(each).resolve().parent for each in found if each), None)


class Server:
    def __init__(self, programs, directory, settings):
        self._programs, self._directory = programs, directory
        self.port, self.password = free_port(), f"secret{secrets.token_hex(8)}"
        self.url = f"postgresql://ckptfs:{self.password}@127.0.0.1:{self.port}/postgres"
        self._user = {"user": NOBODY, "group": NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}
        self._settings = {"listen_addresses": "127.0.0.1", "unix_socket_directories": "", "port": self.port}
        self._settings |= {"max_connections": 200, "shared_buffers": "64MB", **settings}
        (directory / "password").write_text(self.password)
        for path in (directory, directory / "password") if self._user else ():
            os.chown(path, NOBODY, NOBODY)
        command = [
            programs / "initdb",
            "-D",
            "data",
            "-U",
            "ckptfs",
            "--pwfile",
            "password",
            "-A",
            "password",
        ]
        command += ["--no-sync", "--no-locale", "-E", "UTF8"]
        subprocess.run(command, cwd=directory, check=True, capture_output=True, timeout=120, **self._user)

    def start(self):
        command = [self._programs / "postgres", "-D", "data"]
        command += [f"--{name}={value}" for name, value in self._settings.items()]
        with (self._directory / "log").open("ab") as log:
            self.process = subprocess.Popen(
                command, cwd=self._directory, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **self._user
            )
        deadline = time.monotonic() + 120
        while True:
            with suppress(psycopg.OperationalError):
                return self.sql("SELECT 1")
            assert self.process.poll() is None and time.monotonic() < deadline, self.log
            time.sleep(0.05)

    @property
    def log(self):
        return (self._directory / "log").read_text(errors="replace")

    def stop(self, *, crash=False):
        self.process.send_signal(signal.SIGQUIT if crash else signal.SIGINT)
        self.process.wait(60)

    def restart(self, *, crash=False, pause=0.0):
        self.stop(crash=crash)
        time.sleep(pause)
        self.start()

    def sql(self, statement, url=None):
        with psycopg.connect(url or self.url, autocommit=True, connect_timeout=30) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def catalog(self):
        """The URL of a new, empty schema. It lasts as long as the server."""
        schema = f"volume_{secrets.token_hex(6)}"
        self.sql(f"CREATE SCHEMA {schema}")
        return f"{self.url}?options=-csearch_path%3D{schema}"


@contextmanager
def postgres_server(**settings):
    if (programs := find_programs()) is None:
        stop = pytest.fail if os.environ.get("CI", "").lower() in ("true", "1") else pytest.skip
        stop("needs PostgreSQL: run scripts/setup --dev")
    directory = Path(tempfile.mkdtemp(prefix="ckptfs-postgres-"))  # Root may not run it, and owns pytest's.
    try:
        server = Server(programs, directory, settings)
        server.start()
        try:
            yield server
        finally:
            server.stop(crash=True)
    finally:
        shutil.rmtree(directory)
