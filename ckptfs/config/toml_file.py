"""Read config.toml however an editor saved it. A message never quotes a line, which could hold a secret."""

import json
import re
import tomllib
from collections.abc import Collection
from pathlib import Path

from ckptfs.errors import UsageError
from ckptfs.text.units import unknown_key

MAX_BYTES = 1 << 20
_ALIASES = {"remotes": "remote", "layouts": "layout"}


def read_config(path: Path, *, required: bool = False) -> dict[str, object]:
    """Return the file's top-level table, which is empty if there is no file and it is not `required`."""
    try:
        if path.is_fifo():
            raise UsageError("It is a pipe, and settings are read more than once. Save them in a file.")
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (FileNotFoundError, NotADirectoryError):
        if required:
            raise UsageError("There is no such file. Check the path.") from None
        return {}
    except OSError as error:
        raise UsageError(f"It cannot be read: {error.strerror}. Check its owner and mode.") from None
    if len(data) > MAX_BYTES:
        raise UsageError("It is over 1 MiB, too large for a configuration. Check that it is the right file.")
    text = _decode(data)
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{error}. {_advice(text, str(error))}") from None
    except (RecursionError, ValueError):
        raise UsageError("A value is too long or too deeply nested. Simplify it.") from None
    if "\ufffd" in repr(table):
        raise UsageError("A value has bytes that are not UTF-8. Save the file as UTF-8.")
    return table


def normal_key(key: str) -> str:
    name = re.sub(r"[- ]", "_", key.strip().lower())
    return _ALIASES.get(name, name)


def checked_keys(
    table: dict[str, object], known: Collection[str], top: Collection[str] = ()
) -> dict[str, object]:
    """Normalise the table's keys, and refuse unknown ones. The keys in `top` belong outside any table."""
    result: dict[str, object] = {}
    for key, value in table.items():
        name = normal_key(key)
        if name not in known and name in top:
            raise UsageError(f"{key} does not belong in this table. Move it above the first [[table]].")
        if name not in known:
            raise unknown_key(name, known)
        if name in result:
            raise UsageError(f"{name} is set twice, in two spellings. Remove one.")
        result[name] = value
    return result


def _decode(data: bytes) -> str:
    # Bytes of a legacy code page do no harm in a comment; the caller refuses them in a value.
    text = data.decode(json.detect_encoding(data), errors="replace").replace("\ufeff", "").rstrip("\0\x1a")
    return "\n".join(map(_plain_spaces, re.split(r"\r*\n|\r", text)))


def _plain_spaces(line: str) -> str:
    """Replace the no-break spaces of text that was pasted from a web page, except inside quotes."""
    return re.sub(
        r"""("(?:\\.|[^"\\])*"?|'[^']*'?)|[\xa0\u202f\u200b]""", lambda found: found[1] or " ", line
    )


def _advice(text: str, error: str) -> str:
    found = re.search(r"line (\d+)", error)
    line = text.split("\n")[int(found[1]) - 1 if found else -1]
    if line.lstrip().startswith("```"):
        return "Remove the ``` lines that were pasted with the text."
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        return "Replace the curly quotes with straight ones."
    if re.search(r"""=\s*[^\s"'\[{]""", line) and "overwrite" not in error:
        return 'Quote any value but a number, true or false, as in hot_size = "500GB".'
    if "\\" in line:
        return "Put a value with backslashes in single quotes."
    return "Correct the TOML there."
