"""Where the user's key comes from: a file, a variable or a command. No message repeats their content."""

import os
import subprocess
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from ckptfs.config.monitor_values import parse_command
from ckptfs.errors import KeyRefused, UsageError
from ckptfs.repository.encryption import HolderKey, looks_like_a_key, parse_key
from ckptfs.text.units import parse_named

NAMES = ("key", "key_file", "key_command")
VARIABLES = {name: f"CKPTFS_{name.upper()}" for name in NAMES}
COMMAND_SECONDS = 120
_MAX_BYTES = 4096


def environment_without_key() -> dict[str, str]:
    """Return the variables for a mount's processes, and so for its hook, without the user's key."""
    return {name: value for name, value in os.environ.items() if name not in VARIABLES.values()}


def parse_key_file(value: object) -> str:
    text = os.fspath(value) if isinstance(value, str | os.PathLike) else ""
    if not text.strip() or "\0" in text:
        raise UsageError("It is not the path of a file. Make one with `ckptfs key generate FILE`.")
    if looks_like_a_key(text) and not os.path.exists(text):
        raise UsageError("It is a key, and not the path of a file. Put the key in a file, or in CKPTFS_KEY.")
    return os.path.expanduser(text)


def parse_key_command(value: object) -> tuple[str, ...]:
    if not (words := parse_command(value)):  # "off" must not quietly make a plain volume.
        raise UsageError("It names no program. Give one that prints the key, or leave the setting out.")
    if looks_like_a_key(words[0]):
        raise UsageError("It is a key, and not a command. Put the key in a file, or in CKPTFS_KEY.")
    return words


class KeySource:
    """One of the `NAMES` with its value. `origin` is the flag, variable or setting, for messages."""

    def __init__(self, kind: str, origin: str, value: Any, *, from_file: bool = False) -> None:
        self.kind, self.origin, self._value = kind, origin, value
        self.yields_to_mount = from_file or kind == "key_command"
        """Beside a mount it is not read, so that a file or a token that has since gone stops no `sync`."""

    @property
    def label(self) -> str:
        """What `ckptfs key list` calls this key, unless it is given a name."""
        return os.path.basename(self._value) if self.kind == "key_file" else self.origin

    @cached_property
    def key(self) -> HolderKey:
        """The key, read when it is first needed and only once, since the file may be a pipe."""
        if not self._value:  # As after `CKPTFS_KEY=$(vault ...)` has failed.
            raise KeyRefused(f"{self.origin} is empty. Give it a value, or unset it for a plain volume.")
        if self.kind == "key_file":
            what, data = f"The key file {self._value}", self._read()
        elif self.kind == "key_command":
            what, data = f"The output of {self.origin}", self._run()
        else:
            what, data = self.origin, os.fsencode(self._value)
        if (key := parse_key(data)) is None:
            raise KeyRefused(
                f"{what} is not a key. It must be a line from `ckptfs key generate`, "
                "or 32 random bytes in hex or base64."
            )
        return key

    def _read(self) -> bytes:
        try:
            with open(self._value, "rb") as file:
                return file.read(_MAX_BYTES)
        except OSError as error:
            raise KeyRefused(
                f"The key file {self._value} cannot be read: {error.strerror}. Check {self.origin}."
            ) from None

    def _run(self) -> bytes:
        try:
            done = subprocess.run(
                self._value, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, timeout=COMMAND_SECONDS
            )
            if done.returncode == 0:
                return done.stdout
            fault = f"ended with code {done.returncode}"
        except subprocess.TimeoutExpired:
            fault = f"did not end within {COMMAND_SECONDS} s"
        except OSError as error:
            fault = f"cannot be run: {error.strerror}"
        raise KeyRefused(f"{self.origin} gave no key: {self._value[0]} {fault}. Try it by hand.")


def _only(origins: Mapping[str, str]) -> tuple[str, str]:
    if len(origins) > 1:
        raise UsageError(f"{' and '.join(origins.values())} each give a key. Give only one.")
    return next(iter(origins.items()))


def _source(name: str, origin: str, value: object, config: Path | None = None) -> KeySource:
    if value and name == "key_file":
        directory = config.parent if config else ""
        value = os.path.abspath(os.path.join(directory, parse_named(origin, parse_key_file, value)))
    elif value and name == "key_command":
        value = parse_named(origin, parse_key_command, value)
    return KeySource(name, origin, value, from_file=config is not None)


def given_source(arguments: Mapping[str, object]) -> KeySource | None:
    """Return the source among a function's arguments, each of which has one of the `NAMES`."""
    if not arguments:
        return None
    name, origin = _only({name: name for name in arguments})
    return _source(name, origin, arguments[name])


def choose_source(
    settings: Mapping[str, object], flags: Mapping[str, object], environ: Mapping[str, str], config_path: Path
) -> KeySource | None:
    """Return the source that the flags name, or else the variables, or else the file's `settings`.

    No command line has a flag `key`. It passes on a source that was chosen before.
    """
    if isinstance(chosen := flags.get("key"), KeySource):
        return chosen
    if origins := {name: f"--{name.replace('_', '-')}" for name in NAMES if flags.get(name) is not None}:
        name, origin = _only(origins)
        return _source(name, origin, flags[name])
    if origins := {name: variable for name, variable in VARIABLES.items() if variable in environ}:
        name, origin = _only(origins)
        return _source(name, origin, environ[origin].strip())
    if origins := {name: f"{name} in {config_path}" for name in NAMES if name in settings}:
        name, origin = _only(origins)
        return _source(name, origin, settings[name], config_path)
    return None
