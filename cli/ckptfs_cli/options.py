"""Options that several commands share."""

import functools
import os
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import click
from click.core import ParameterSource

from ckptfs.config.paths import given_remote, named_config, remotes_in_environment
from ckptfs.config.settings import Settings, load_settings
from ckptfs.remote.spec import normal_url
from ckptfs.text.units import parse_duration, parse_named
from ckptfs_cli.help import RuleOption, VolumeOption
from ckptfs_cli.output import tell
from ckptfs_cli.target import Target

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
_SETTINGS = {field.name: field for field in fields(Settings) if field.metadata}
_METAVARS = {"hot_size": "SIZE", "max_unused": "PERCENT"}
_METAVARS |= dict.fromkeys(("drain_timeout", "follow_interval", "grace", "rpo", "rto", "settle_time"), "T")
_RULES = {
    "keep-last": ("N", "Keep the newest N."),
    "keep-within": ("T", "Keep all saved within this time, such as 36h."),
    "keep-hourly": ("N", "Keep the newest of each of the last N hours that have one."),
    "keep-daily": ("N", "The same by days."),
    "keep-weekly": ("N", "The same by weeks."),
    "keep-monthly": ("N", "The same by months."),
    "keep-every": ("STEPS", "Keep those whose step is a multiple of this."),
    "keep-best": ("N", "Keep the best N, by --metric and --mode."),
    "metric": ("NAME", "A metric that the checkpoints record, such as eval_loss."),
    "mode": ("min|max", "Which end of the metric is best."),
    "max-size": ("SIZE", "Then drop the oldest until the run is no larger than this."),
    "weights-only-after": ("T", "Drop optimizer state from checkpoints older than this."),
    "round-optimizer-after": ("T", "Round Adam's moments in checkpoints older than this. It loses bits."),
    "round-bits": ("N", "The bits of mantissa that rounded moments keep (3)."),
    "round-masters": (None, "When rounding, also make fp32 master weights equal to their bf16 copy."),
    "archive": (None, "Also keep, in the remote only, what the rules select and the job deletes."),
    "preset": ("standard", "Keep all for 24 hours, one a day for a week, then one a week."),
}
"""Each retention rule's flag, with the name of its value, or None for a switch, and its help."""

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
    callback=lambda _context, _option, text: (
        None if text is None else parse_named("--timeout", parse_duration, text)
    ),
    help="Give up after this long, such as 90s or 10min.",
)


def retention_rules(command: Callable[..., Any]) -> Callable[..., Any]:
    """Give a command a flag for each retention rule. A rule that is not given arrives as None."""
    for name, (metavar, help) in reversed(_RULES.items()):
        kind: dict[str, Any] = {"metavar": metavar} if metavar else {"is_flag": True, "default": None}
        command = click.option(f"--{name}", cls=RuleOption, help=help, **kind)(command)
    return command


def _setting(name: str, help: str | None) -> Decorator:
    flag, hidden = name.replace("_", "-"), help is None
    if isinstance(_SETTINGS[name].default, bool):
        names = f"--{flag}/--no-{flag}" if _SETTINGS[name].default else f"--{flag}"
        return click.option(names, name, is_flag=True, default=None, help=help, hidden=hidden)
    return click.option(f"--{flag}", name, metavar=_METAVARS.get(name, "VALUE"), help=help, hidden=hidden)


def with_target(key_file: str = KEY_FILE, **shown: str) -> Decorator:
    """Give a command `--store`, `--remote`, `--config` and every setting, as one first argument.

    Only `--key-file` and the settings named here, with their help, appear in `--help`.
    """

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(command)
        def wrapper(store: str | None, remote: tuple[str, ...], config: str | None, **given: Any) -> Any:
            flags = {name: value for name in _SETTINGS if (value := given.pop(name)) is not None}
            urls = remote or remotes_in_environment()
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

        general = functools.partial(click.option, cls=VolumeOption)
        decorators = [
            *(_setting(name, help) for name, help in shown.items()),
            general(
                "--store", metavar="DIR", envvar="CKPTFS_STORE", help="This node's store, on a local disk."
            ),
            general(
                "--remote", metavar="URL", multiple=True, help="An s3://, gs:// or az:// URL, or a directory."
            ),
            general("--config", metavar="FILE", help="Settings, in place of the store's config.toml."),
            general("--key-file", metavar="FILE", help=key_file),
            *(_setting(name, None) for name in _SETTINGS if name not in (*shown, "key_file")),
        ]
        decorated: Callable[..., Any] = wrapper
        for decorator in reversed(decorators):
            decorated = decorator(decorated)
        return decorated

    return decorate
