"""Parsers for the settings of monitoring. The mount's processes run in `/`, so no path may be relative."""

import ipaddress
import os
import re
import shlex

from ckptfs.errors import UsageError
from ckptfs.text.units import parse_text


def _is_off(value: object) -> bool:
    return str(value).strip().lower() in ("off", "none", "false")


def parse_address(value: object) -> tuple[str, int] | None:
    """Parse a host and a port. A port alone is on loopback."""
    if _is_off(value):
        return None
    if found := re.fullmatch(r"(?:\[(.+)\]:|([^:]*):)?([0-9]{1,5})", str(value).strip()):
        host, port = found[1] or found[2] or "localhost", int(found[3])
        try:
            if 0 < port < 1 << 16:
                return str(ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)), port
        except ValueError:
            pass
    raise UsageError(f"{value!r} is not a port or an IP address with one. Write 9477 or 0.0.0.0:9477.")


def parse_file(value: object) -> str | None:
    if _is_off(value):
        return None
    path = os.path.expanduser(parse_text(value))
    if not os.path.isabs(path) or "\0" in path or os.path.basename(path) in ("", ".", ".."):
        raise UsageError(f"{value!r} is not the absolute path of a file. Write one such as /run/ckptfs.prom.")
    return os.path.normpath(path)


def parse_command(value: object) -> tuple[str, ...]:
    """Parse a list of words, or text to split at spaces outside quotes. No shell ever sees it."""
    if _is_off(value):
        return ()
    try:
        words = shlex.split(value) if isinstance(value, str) else value
    except ValueError:
        words = None
    if not isinstance(words, list | tuple) or not all(isinstance(w, str) and "\0" not in w for w in words):
        raise UsageError('It is not a command. Write a list of words, such as ["/opt/notify", "--loud"].')
    if isinstance(value, str) and {"|", "||", "&&", "&", ";", ">", ">>", "<"}.intersection(words):
        raise UsageError("No shell runs this command. Put the line in a script, and name the script.")
    if not words:
        return ()
    program = os.path.expanduser(words[0])
    if not program or ("/" in program and not os.path.isabs(program)):
        raise UsageError(
            f"{words[0]!r} cannot be found from a mount. Give an absolute path, or a name on PATH."
        )
    return program, *words[1:]
