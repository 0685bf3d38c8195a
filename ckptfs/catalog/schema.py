"""The catalog's tables, as the steps that make them on either database (see docs/internals/format.md).

A catalog's format is the number of steps that it has had. An engine applies those that are missing in one
transaction, and only while nothing else uses the catalog: an older ckptfs would not know what they changed.
"""

import sqlite3
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from ckptfs.errors import CkptfsError, Held, UsageError


class Step(NamedTuple):
    """SQL for both databases, and then what only one of them needs."""

    both: str
    sqlite: str = ""
    postgres: str = ""


def _read(*names: str) -> str:
    return "\n;".join(Path(__file__).with_name(name).read_text() for name in names)


STEPS = [
    Step(_read("tree.sql", "chunks.sql"), postgres=_read("cluster.sql")),
    Step(_read("evidence.sql")),
    Step(_read("index.sql"), postgres=_read("concurrent.sql")),
]
"""Only ever append. Users' catalogs have had the steps that were released, exactly as they were."""


def newest() -> int:
    return len(STEPS)


def is_current(found: int, where: str) -> bool:
    """Say whether a catalog has had every step, and refuse one that has had more."""
    if found > newest():
        raise unknown_format(found, where)
    return found == newest()


def unknown_format(found: int, where: str) -> UsageError:
    return UsageError(
        f"The catalog {where} has format {found}, and this ckptfs knows up to {newest()}. Upgrade ckptfs."
    )


def in_use(found: int, where: str, by: str) -> Held:
    return Held(
        f"The catalog {where} must go from format {found} to {newest()}, and an older ckptfs is using it "
        f"{by}. Let that job or command end, or unmount with `fusermount3 -u DIR`, which uploads the rest."
    )


def failed(found: int, where: str, fault: str) -> CkptfsError:
    return CkptfsError(
        f"The catalog {where} could not be upgraded from format {found} ({fault}). "
        "It is as it was, so the older ckptfs can still use it."
    )


def sqlite_script(found: int) -> str:
    return "".join(f"{step.both}\n;{step.sqlite}\n;" for step in STEPS[found:])


def postgres_script(found: int) -> str:
    """Return the steps after `found`. INTEGER makes a key SQLite's rowid, but has 32 bits in PostgreSQL."""
    return "".join(f"{step.both.replace('INTEGER', 'BIGINT')}\n;{step.postgres}\n;" for step in STEPS[found:])


def tables() -> list[str]:
    """Return the tables that both databases have after the last step."""
    with closing(sqlite3.connect(":memory:")) as empty:
        empty.executescript(sqlite_script(0))
        return [name for (name,) in empty.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
