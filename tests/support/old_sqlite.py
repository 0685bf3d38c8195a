"""SQLite 3.34, as in RHEL 9, in place of this Python's own: for one test, or with --old-sqlite for all."""

import os
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from support.s3 import TOOLS

VERSION = "3.34."
LIBRARY = TOOLS.parent / "sqlite-3.34/lib/libsqlite3.so.0"
_ASK = "import sqlite3; print(sqlite3.connect(':memory:').execute('SELECT sqlite_version()').fetchone()[0])"


def libraries_of(pid):
    """The SQLite libraries that a process has loaded."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {Path(line.split(None, 5)[5]) for line in lines if "/libsqlite3" in line}


def environment():
    """The variables that make a new Python use it, which one is started to prove.

    Python's own library comes second. It supplies only the functions that Python was built against and that
    3.34 lacks, which ckptfs never calls.
    """
    if not LIBRARY.exists():
        raise LookupError("SQLite 3.34 is not in .tools. Run scripts/setup --dev.")
    own = libraries_of("self") - {LIBRARY.resolve()}
    env = {"LD_PRELOAD": ":".join(map(str, (LIBRARY.resolve(), *own)))}
    asked = subprocess.run([sys.executable, "-c", _ASK], env=os.environ | env, capture_output=True, text=True)
    if not asked.stdout.startswith(VERSION):
        raise LookupError(f"This Python cannot be made to use SQLite 3.34: {asked.stdout}{asked.stderr}")
    return env


@pytest.fixture(scope="session")
def old_sqlite():
    try:
        return environment()
    except LookupError as error:
        (pytest.fail if os.environ.get("CI", "").lower() in ("true", "1") else pytest.skip)(str(error))


def pytest_addoption(parser):
    parser.addoption("--old-sqlite", action="store_true", help="run everything on SQLite 3.34")


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    """Start again, since a process cannot change its library. Workers and mounts inherit the old one."""
    if config.getoption("--old-sqlite") and not sqlite3.sqlite_version.startswith(VERSION):
        try:
            env = environment()
        except LookupError as error:
            raise pytest.UsageError(str(error)) from None
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | env)


def pytest_report_header():
    return f"SQLite {sqlite3.sqlite_version}"
