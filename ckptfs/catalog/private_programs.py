"""Finds the PostgreSQL that is to serve a private catalog, and a user that may run it."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ckptfs.errors import UsageError
from ckptfs.linux.unprivileged import Identity, identities

OLDEST = 14
_PLACES = ("lib/postgresql/*/bin", "pgsql-*/bin", "lib/postgresql*/bin")
"""Where distributions keep the server, under /usr and off PATH."""


class Programs(NamedTuple):
    directory: str
    version: int
    identity: Identity

    def command(self, name: str, *arguments: str) -> list[str]:
        return self.identity.command(os.path.join(self.directory, name), *arguments)


def environment() -> dict[str, str]:
    """Return the server's variables. It has no use for the user's credentials, locale or PG* settings."""
    return {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ}


def _directories() -> Iterator[Path]:
    if on_path := shutil.which("initdb"):
        yield Path(on_path).resolve().parent
    for pattern in _PLACES:
        yield from sorted(Path("/usr").glob(pattern), reverse=True)


def find_programs() -> Programs:
    """Return the first PostgreSQL of this machine's that will do."""
    faults = []
    for directory in (each for each in _directories() if (each / "initdb").exists()):
        for identity in identities("postgres", "nobody"):
            programs = Programs(str(directory), 0, identity)
            version, fault = _try(programs)
            if version:
                return programs._replace(version=version)
        faults.append(f" The one in {directory} {fault}.")
    raise UsageError(
        f"--catalog auto needs PostgreSQL {OLDEST} or later, with TLS.{''.join(dict.fromkeys(faults))} "
        "Install your system's package or, without root, conda-forge's `postgresql`."
    )


def _try(programs: Programs) -> tuple[int, str]:
    """Return the major version, or 0 and what is wrong."""

    def run(*arguments: str) -> str:
        return subprocess.run(
            programs.command("postgres", *arguments),
            cwd="/",
            env=environment(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ).stdout.strip()

    if not (found := re.match(r"postgres \(PostgreSQL\) (\d+)", output := run("--version"))):
        return 0, f"cannot be run: {output.splitlines()[-1] if output else 'no reason given'}"
    if int(found[1]) < OLDEST:
        return 0, f"is version {found[1]}"
    if "SSL" in run("--ssl=on", "-D", os.devnull):  # It refuses the setting, or else the directory.
        return 0, "was built without TLS"
    return int(found[1]), ""
