"""Options that several commands share, and the store that they lead to."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from ckptfs.catalog.state import SNAPSHOT
from ckptfs.config.paths import given_remote, named_config
from ckptfs.config.settings import Settings, load_settings
from ckptfs.errors import Unreachable, UsageError
from ckptfs.remote.spec import normal_url
from ckptfs.store.store import Store
from ckptfs.text.units import parse_duration, parse_named
from ckptfs_cli.output import tell
from ckptfs_lifecycle.session import auto_catalog, stores

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
_SETTINGS = {field.name: field for field in fields(Settings) if field.metadata}
TAKEOVER = "Take over now from the node that is writing, which can then upload no more."
TAKE_EXPIRED = "Take over from a node that has died, once its write lock (lease) has expired."
KEY_FILE = "The file with the key of an encrypted volume. A new volume is encrypted with it."
LEASE = {"take_expired": TAKE_EXPIRED, "takeover": TAKEOVER}
"""The options of a command that writes, and may do so without a mount."""

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
dry_run = click.option("--dry-run", is_flag=True, help="Say what would be done, and do nothing.")
verbose = click.option(
    "-v", "--verbose", is_flag=True, help="Say what was done, even when not at a terminal."
)
timeout = click.option(
    "--timeout",
    metavar="T",
    callback=lambda _context, _option, value: value and parse_named("--timeout", parse_duration, value),
    help="Give up after this long, such as 90s or 10min.",
)


@dataclass
class Target:
    """The store, remote and settings that the command line selects."""

    store: str | None
    flags: dict[str, object]
    default_remote: str | None = None
    """The remote in CKPTFS_REMOTE or `--config`. If this node has it mounted, commands use that store."""
    store_is_default: bool = False
    """The store is from CKPTFS_STORE, so the mount that contains a given path takes precedence."""

    def store_for(self, path: str | None) -> str | None:
        """Return the store that was given, unless `path` is in the mount of another."""
        if path and self.store and (other := stores.other_store_at(path, self.store)):
            if self.store_is_default:
                return str(other)
            if os.path.isabs(path):
                raise UsageError(f"{path} is in the mount of the store {other}. Leave --store out.")
        return self.store

    @property
    def _has_remote(self) -> bool:
        return bool(self.flags.get("remote"))

    def locate(self, path: str | None) -> tuple[Path | None, bytes]:
        found = stores.locate(path, self.store_for(path), has_remote=self._has_remote)
        if (
            found[0] is None
            and self.default_remote
            and (store := stores.store_mounted_on(self.default_remote))
        ):
            return stores.locate(path, store, has_remote=True)
        return found

    @contextmanager
    def reading(self, path: str | None = None) -> Iterator[tuple[Store, bytes]]:
        store_path, inside = self.locate(path)
        with stores.reading(store_path, self.flags, tell) as store:
            yield store, inside

    @contextmanager
    def caught_up(self, path: str | None = None) -> Iterator[tuple[Store, bytes]]:
        store_path, inside = self.locate(path)
        if store_path and stores.remote_alone(store_path, self.flags):
            from ckptfs_lifecycle.session.writer import writer

            with self.with_own_files(path) as (store, inside), writer(store, tell):
                yield store, inside
            return
        with stores.caught_up(store_path, self.flags, tell) as store:
            yield store, inside

    @contextmanager
    def reading_or_cached(self, path: str | None = None) -> Iterator[tuple[Store, bytes]]:
        """Like `reading`, but in an outage fall back on the store's own catalog."""
        with ExitStack() as stack:
            try:
                found = stack.enter_context(self.reading(path))
            except Unreachable as error:
                found = stack.enter_context(self.opened(path))
                if found[0].catalog.get(SNAPSHOT) is None:
                    raise
                tell(f"{error} Going by what the store knows.")
            yield found

    @contextmanager
    def opened(self, path: str | None = None, *, create: bool = False) -> Iterator[tuple[Store, bytes]]:
        store_path, inside = self.locate(path)
        with stores.opened(store_path, self.flags, create=create or self._has_remote) as store:
            yield store, inside

    @contextmanager
    def with_own_files(self, path: str | None, *, create: bool = False) -> Iterator[tuple[Store, bytes]]:
        """Like `opened`, for a writer that needs the store itself. A private catalog is started for it."""
        store_path, inside = self.locate(path)
        if store_path and stores.remote_alone(store_path, self.flags):
            with auto_catalog.opened(store_path, self.flags, tell, create=create) as store:
                yield store, inside
        else:
            with self.opened(path, create=create) as found:
                yield found


def _setting(name: str, help: str | None) -> Decorator:
    flag, hidden = name.replace("_", "-"), help is None
    if isinstance(_SETTINGS[name].default, bool):
        names = f"--{flag}/--no-{flag}" if _SETTINGS[name].default else f"--{flag}"
        return click.option(names, name, is_flag=True, default=None, help=help, hidden=hidden)
    return click.option(
        f"--{flag}", name, metavar="FILE" if name == "key_file" else "VALUE", help=help, hidden=hidden
    )


def with_target(key_file: str = KEY_FILE, **shown: str) -> Decorator:
    """Give a command `--store`, `--remote`, `--config` and every setting, as one first argument.

    Only `--key-file` and the settings named here, with their help, appear in `--help`.
    """

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(command)
        def wrapper(store: str | None, remote: tuple[str, ...], config: str | None, **given: Any) -> Any:
            flags = {name: value for name in _SETTINGS if (value := given.pop(name)) is not None}
            from_environment = os.environ.get("CKPTFS_REMOTE", "").replace("\n", ",").split(",")
            urls = remote or [url for url in from_environment if url.strip()]
            if file := named_config({"config": config}):
                flags["config"] = str(file)
                urls = urls or [spec.url for spec in load_settings(file, flags).remotes]
            if urls:
                flags["remote"] = [given_remote(url, tell) for url in urls]
            if catalog := os.environ.get("CKPTFS_CATALOG", "").strip():
                flags.setdefault("catalog", catalog)
            default = normal_url(urls[0]) if urls and not remote else None
            source = click.get_current_context().get_parameter_source("store")
            return command(Target(store, flags, default, source is ParameterSource.ENVIRONMENT), **given)

        decorators = [
            *(_setting(name, help) for name, help in shown.items()),
            click.option(
                "--store", metavar="DIR", envvar="CKPTFS_STORE", help="This node's store, on a local disk."
            ),
            click.option(
                "--remote", metavar="URL", multiple=True, help="An s3://, gs:// or az:// URL, or a directory."
            ),
            click.option("--config", metavar="FILE", help="Settings, in place of the store's config.toml."),
            _setting("key_file", key_file),
            *(_setting(name, None) for name in _SETTINGS if name not in (*shown, "key_file")),
        ]
        decorated: Callable[..., Any] = wrapper
        for decorator in reversed(decorators):
            decorated = decorator(decorated)
        return decorated

    return decorate
