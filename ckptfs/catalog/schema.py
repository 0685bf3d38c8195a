"""The catalog's tables, which the .sql files beside this one describe."""

import re
from pathlib import Path

from ckptfs.errors import UsageError

VERSION = 1


def is_current(found: int, where: str) -> bool:
    if found > VERSION:
        raise UsageError(
            f"The catalog {where} has format {found}, and this ckptfs knows up to {VERSION}. Upgrade ckptfs."
        )
    return found == VERSION


def statements(*more_files: str) -> list[str]:
    text = ";".join(Path(__file__).with_name(n).read_text() for n in ("tree.sql", "chunks.sql", *more_files))
    return " ".join(line.partition("--")[0] for line in text.splitlines()).split(";")


def tables() -> list[str]:
    return re.findall(r"CREATE TABLE (\w+)", " ".join(statements()))
