"""The key commands."""

import os
from datetime import UTC, datetime
from pathlib import Path

import click

from ckptfs.config.key_source import KeySource, parse_key_file
from ckptfs.config.paths import check_path
from ckptfs.text.units import parse_named
from ckptfs_cli import options
from ckptfs_cli.help import Group
from ckptfs_cli.output import print_json, say, tell
from ckptfs_cli.target import Target


@click.group(cls=Group)
def key() -> None:
    """Make keys, and choose which of them open an encrypted volume.

    A volume is encrypted if it is created with a key. Example: ckptfs key generate team.key
    """


def _key_file(given: str) -> str:
    check_path("FILE", path := parse_named("FILE", parse_key_file, given))
    return os.path.abspath(path)


@key.command()
@click.argument("path", metavar="FILE")
def generate(path: str) -> None:
    """Write a new key to FILE, which must not exist.

    Example: ckptfs key generate team.key
    """
    from ckptfs_lifecycle.tools import holders

    holder = holders.generate(Path(_key_file(path)))
    say(f"Wrote the key {holder} to {path}. Keep a copy elsewhere: a volume cannot be read without a key.")


@key.command()
@click.argument("path", metavar="FILE")
@click.option("--name", help="Who holds it. By default, the name of FILE.")
@options.with_target()
def add(target: Target, path: str, name: str | None) -> None:
    """Let the key in FILE open the volume too. No data is rewritten.

    Example: ckptfs key add alice.key --remote s3://team/run7 --key-file team.key
    """
    from ckptfs_lifecycle.tools.holders import Holders

    source = KeySource("key_file", "FILE", _key_file(path))
    with target.opened() as (store, _):
        slot = Holders(store, tell).add(source, name)
    say(f"The key {slot.holder} ({slot.name}) now opens the volume.")


@key.command("list")
@options.as_json
@options.with_target()
def list_keys(target: Target, as_json: bool) -> None:
    """List the keys that open the volume, and those that were removed.

    Example: ckptfs key list --remote s3://team/run7 --key-file team.key
    """
    from ckptfs_lifecycle.tools.holders import Holders

    with target.opened() as (store, _):
        found = Holders(store, tell).all()
    rows = [
        {
            "id": holder,
            "state": "damaged" if slot is None else "removed" if slot.removed else "active",
            "changed_at": slot and datetime.fromtimestamp(slot.changed_at, UTC).isoformat(timespec="seconds"),
            "name": slot and slot.name,
        }
        for holder, slot in sorted(found.items(), key=lambda each: each[1].changed_at if each[1] else 0)
    ]
    if as_json:
        print_json(rows)
        return
    say(f"{'ID':16}  {'STATE':7}  {'SINCE':25}  NAME")
    for row in rows:
        say(f"{row['id']:16}  {row['state']:7}  {row['changed_at'] or '':25}  {row['name'] or ''}")


@key.command()
@click.argument("which", metavar="ID|NAME")
@options.with_target()
def remove(target: Target, which: str) -> None:
    """Stop a key from opening the volume. This takes another key, and rewrites no data.

    Example: ckptfs key remove alice.key --remote s3://team/run7 --key-file team.key
    """
    from ckptfs_lifecycle.tools.holders import Holders

    with target.opened() as (store, _):
        slot = Holders(store, tell).remove(which)
    say(
        f"The key {slot.holder} no longer opens the volume. Its holder may have kept the volume's own key, "
        "so take away their access to the remote too."
    )
