"""The config command, which shows the settings and edits those that the volume carries."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from ckptfs.config import editing, sources
from ckptfs.config.editing import Scope
from ckptfs.config.paths import named_config
from ckptfs.config.settings import parse_table
from ckptfs.config.toml_file import read_config
from ckptfs.config.volume import Table
from ckptfs.errors import UsageError
from ckptfs.store.store import Store
from ckptfs.text.units import parse_named
from ckptfs_cli import options
from ckptfs_cli.help import Group
from ckptfs_cli.output import outcome_json, print_json, print_table, say, tell
from ckptfs_cli.target import Target


@click.group("config", cls=Group)
def group() -> None:
    """Show the settings, and edit those that the volume carries to every node.

    Example: ckptfs config set keep_last 3 --remote s3://team/run7
    """


def _editing_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for decorate in (
        options.with_target(**options.LEASE),
        options.as_json,
        click.option("--force", is_flag=True, help="Go on from what can be read of damaged settings."),
        click.option("--layout", metavar="NAME", help="The keys are those of this custom layout."),
        click.option(
            "--path", "runs", metavar="GLOB", help="The runs that the rules are for. By default, all."
        ),
    ):
        command = decorate(command)
    return command


@group.command()
@click.argument("path", required=False)
@options.as_json
@options.with_target()
def show(target: Target, path: str | None, as_json: bool) -> None:
    """List the settings, each with where it comes from: a flag, a variable, the file or the volume.

    PATH only says which mount is meant. Example: ckptfs config show --remote s3://team/run7
    """
    from ckptfs_lifecycle.session import configure

    with target.reading_or_cached(path) as (store, _):
        configure.look(store, tell)
        _report(store, as_json=as_json)


@group.command("set")
@click.argument("words", metavar="[KEY VALUE]...", nargs=-1)
@click.option("--from", "source", metavar="FILE", help="Take all that a volume can carry from a config.toml.")
@_editing_options
def set_(
    target: Target,
    words: tuple[str, ...],
    source: str | None,
    runs: str | None,
    layout: str | None,
    force: bool,
    as_json: bool,
) -> None:
    """Keep settings in the volume, creating it if it is new. Live mounts follow within seconds.

    The keys are the retention rules, grace, tier, rpo, rto, encryption, kms_key and storage_class.
    Example: ckptfs config set keep_last 3 keep_daily 7 --remote s3://team/run7
    """
    scope = Scope(runs, layout)
    values = _pairs(words, scope)
    if not (values or source or force):
        raise UsageError("There is nothing to set. Give a key and its value, such as keep_last 3.")

    def edit(store: Store, table: Table) -> Table:
        table = editing.overlaid(table, _from_file(source, store)) if source else table
        return editing.with_values(table, values, scope) if values else table

    _change(target, edit, create=bool(values or source), force=force, as_json=as_json)


@group.command()
@click.argument("words", metavar="KEY...", nargs=-1)
@_editing_options
def unset(
    target: Target, words: tuple[str, ...], runs: str | None, layout: str | None, force: bool, as_json: bool
) -> None:
    """Remove settings from the volume. The key `retention` is every policy, or the one for --path.

    With --layout and no key, the whole layout goes. Example: ckptfs config unset keep_daily
    """
    scope = Scope(runs, layout)
    keys = [scope.key(word, whole_tables=True) for word in words]
    if not (keys or layout):
        raise UsageError("There is nothing to unset. Give a key, such as keep_last or retention.")
    _change(
        target,
        lambda _, table: editing.without_keys(table, keys, scope),
        create=False,
        force=force,
        as_json=as_json,
    )


def _pairs(words: Sequence[str], scope: Scope) -> dict[str, str]:
    """Read `KEY VALUE`, `KEY=VALUE` and `KEY = VALUE`."""
    values, rest = {}, iter(words)
    for word in rest:
        written, equals, value = word.partition("=")
        if not equals and (value := next(rest, "")) == "=":
            value = next(rest, "")
        if (key := scope.key(written)) in values:
            raise UsageError(f"{key} is given twice. Remove one.")
        if not value.strip():
            raise UsageError(f"{key} has no value. Give one, or remove it with `ckptfs config unset {key}`.")
        values[key] = value
    return values


def _from_file(name: str, store: Store) -> Table:
    path, url = named_config({"config": name}) or Path(name), store.specs_in_use()[0].url
    values, origins = parse_named(
        str(path), lambda _: parse_table(read_config(path, required=True), path, "file"), None
    )
    table = editing.table_from(origins, next((spec for spec in values["remote"] if spec.url == url), None))
    if not table:
        raise UsageError(f"{path} has nothing that the volume in {url} could carry. Check the file.")
    return table


def _change(
    target: Target, edit: Callable[[Store, Table], Table], *, create: bool, force: bool, as_json: bool
) -> None:
    from ckptfs_lifecycle.session import configure

    with target.opened() as (store, _):
        configure.prepare(store, lambda table: edit(store, table), tell, create=create)
    with target.reading() as (store, _):
        changed = configure.change(store, lambda table: edit(store, table), tell, force=force)
        outcome = "have changed" if changed else "were already so"
        tell(f"The settings in {store.specs_in_use()[0].url} {outcome}.")
        _report(store, as_json=as_json)


def _report(store: Store, *, as_json: bool) -> None:
    rows, problem = sources.rows(store.settings, store.specs_in_use()), store.volume_settings.problem
    file = str(store.config_path) if store.config_path.exists() or "config" in store.flags else None
    if as_json:
        listed = [row._asdict() for row in rows]
        print_json({"settings": listed, "file": file} | outcome_json([problem] if problem else []))
    else:
        print_table(("KEY", "VALUE", "FOR", "FROM"), [_cells(row, file) for row in rows])
        if not store.settings.retention:
            say("There is no retention policy, so nothing is pruned.")
    if problem:
        tell(problem)
        sys.exit(1)


def _cells(row: sources.Row, file: str | None) -> tuple[object, ...]:
    places = {"file": file, "variable": f"CKPTFS_{row.key.upper()}"}
    value = " ".join(map(str, row.value)) if isinstance(row.value, list) else row.value
    source = places.get(row.source) or row.source
    return row.key, value, row.scope, source if row.in_effect else f"{source} (not in effect here)"
