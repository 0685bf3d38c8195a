"""The prune, pin, unpin and gc commands. They print nothing when all is well, unless at a terminal."""

import os
import sys
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING

import click

from ckptfs.config.retention import Policy, make_policy
from ckptfs.errors import UsageError
from ckptfs.model import as_text, show
from ckptfs.store.store import Store
from ckptfs.text.units import format_size
from ckptfs_cli import options
from ckptfs_cli.help import Command
from ckptfs_cli.output import outcome_json, print_json, print_table, say, tell
from ckptfs_cli.target import Target

if TYPE_CHECKING:
    from ckptfs_lifecycle.retention.decisions import Pruned
    from ckptfs_lifecycle.retention.gc.collector import Collected
    from ckptfs_lifecycle.session.pinning import Pinned


@click.command(cls=Command)
@click.argument("run", required=False)
@options.retention_rules
@click.option("--quarantined", is_flag=True, help="Delete what `heal` and `rollback` have set aside.")
@click.option("--drop-archived", is_flag=True, help="Delete the archived checkpoints at or below RUN.")
@options.dry_run
@options.as_json
@options.verbose
@options.with_target(**options.LEASE)
def prune(
    target: Target,
    run: str | None,
    quarantined: bool,
    drop_archived: bool,
    dry_run: bool,
    as_json: bool,
    verbose: bool,
    **rules: str | None,
) -> None:
    """Delete the checkpoints that no rule keeps, in every run at or below RUN.

    Rules add up. With none, the policies that `config show` lists apply. What is pruned can be undeleted
    until `gc` frees it. Example: ckptfs prune /mnt/ckpt/run7 --keep-last 3 --keep-daily 7
    """
    from ckptfs.mount.vfs.rules import let_kernel_forget
    from ckptfs_lifecycle.retention import pruner
    from ckptfs_lifecycle.session.writer import writer

    given = (make_policy(rules),) if any(value is not None for value in rules.values()) else ()
    if drop_archived and run is None:
        raise UsageError("--drop-archived needs the path of a run or of a checkpoint. For all, give `.`.")
    apply = partial(pruner.prune, quarantined=quarantined, drop_archived=drop_archived)
    is_told = given or quarantined or drop_archived
    speak = dry_run or verbose or sys.stdout.isatty()
    with (target.reading if dry_run else target.opened)(run) as (store, top):
        config = store.config_path
        if dry_run:
            done = apply(store, top, given if is_told else _configured(store), dry_run=True, measure=True)
        else:
            with writer(store, tell) as writing:
                policies = given if is_told else _configured(store)
                done = apply(store, top, policies, measure=speak or as_json, publisher=writing.publisher)
                writing.publish_soon()
            if done.changed:
                let_kernel_forget(store)
    if as_json:
        print_json(_pruned_json(done, dry_run=dry_run) | outcome_json(done.problems))
    elif speak and done.decisions:
        _print_pruned(done, dry_run=dry_run)
    for unsure in () if as_json else done.unsure:
        tell(f"{unsure} If each is a later save of the one before, add this to {config}:")
        for line in unsure.layout.splitlines():
            say(line, err=True)
    for problem in done.problems:
        tell(str(problem))
    sys.exit(max((problem.exit_code for problem in done.problems), default=0))


def _configured(store: Store) -> tuple[Policy, ...]:
    """Return the policies in effect. Another node may have just given the volume its first."""
    from ckptfs.store.volume_settings import require_current_policy

    require_current_policy(store, always=not store.settings.retention)
    if not store.settings.retention:
        raise UsageError(
            "There is no retention policy, so nothing was deleted. Give a rule, such as --keep-last 3 "
            "or --preset standard, or keep one in the volume with `ckptfs config set keep_last 3`."
        )
    return store.settings.retention


def _pruned_json(done: "Pruned", *, dry_run: bool) -> dict[str, object]:
    checkpoints = [
        {
            "path": os.fsdecode(each.generation.path),
            "run": as_text(each.generation.run),
            "step": each.generation.info.step,
            "size": each.generation.info.size,
            "action": each.action,
            "kept_by": each.kept_by,
        }
        for each in done.decisions
    ]
    unsure = [
        {
            "run": as_text(each.run),
            "paths": list(map(os.fsdecode, each.paths)),
            "layout": each.layout,
        }
        for each in done.unsure
    ]
    return {"dry_run": dry_run, "checkpoints": checkpoints, "freed_bytes": done.freed_bytes, "unsure": unsure}


def _print_pruned(done: "Pruned", *, dry_run: bool) -> None:
    rows = [
        (show(g.path), g.info.step, format_size(g.info.size), each.action, ", ".join(each.kept_by))
        for each in done.decisions
        for g in [each.generation]
    ]
    print_table(("PATH", "STEP", "SIZE", "ACTION", "KEPT BY"), rows)
    actions = [each.action for each in done.decisions]
    delete, frees = ("Would delete", "would free") if dry_run else ("Deleted", "frees")
    shrunk = "".join(
        f" and {action if dry_run else past} {actions.count(action)}"
        for action, past in (("thin", "thinned"), ("round", "rounded"))
        if action in actions
    )
    freed = f" gc {frees} {format_size(done.freed_bytes)} after the grace time." if done.freed_bytes else ""
    say(f"{delete} {actions.count('delete')}{shrunk} of {len(actions)} checkpoints.{freed}")


@click.command(cls=Command)
@click.argument("path")
@options.timeout
@options.as_json
@options.with_target(**options.LEASE)
def pin(target: Target, path: str, timeout: float | None, as_json: bool) -> None:
    """Keep a checkpoint from every policy and from gc, even if the job deletes it.

    If another node is writing, this asks it, and waits until the pin is in the remote.
    Example: ckptfs pin /mnt/ckpt/run7/checkpoint-900
    """
    if not (pinned := _set_pin(target, path, timeout, as_json, pinned=True)).in_tree:
        tell(f"{show(pinned.path)} is pinned, but not in the tree. `ckptfs undelete` brings it back.")


@click.command(cls=Command)
@click.argument("path")
@options.timeout
@options.as_json
@options.with_target(**options.LEASE)
def unpin(target: Target, path: str, timeout: float | None, as_json: bool) -> None:
    """Remove a pin, so that retention may delete the checkpoint again.

    Example: ckptfs unpin /mnt/ckpt/run7/checkpoint-900
    """
    if not (done := _set_pin(target, path, timeout, as_json, pinned=False)).was_pinned:
        tell(f"{show(done.path)} was not pinned.")


def _set_pin(target: Target, path: str, timeout: float | None, as_json: bool, *, pinned: bool) -> "Pinned":
    from ckptfs_lifecycle.session.pinning import set_pin

    with target.opened(path) as (store, inside):
        seconds = store.settings.drain_timeout if timeout is None else timeout
        done = set_pin(store, inside, tell, pinned=pinned, timeout=seconds or None)
    if as_json:
        print_json({"path": os.fsdecode(done.path), "pinned": pinned, "by": done.by})
    return done


@click.command(cls=Command)
@click.argument("path", required=False)
@options.dry_run
@options.as_json
@options.verbose
@options.with_target(
    grace="How long deleted checkpoints can still be undeleted (1h).",
    max_unused="The percentage of unused bytes that may stay in the remote, to save rewriting (10).",
    **options.LEASE,
)
def gc(target: Target, path: str | None, dry_run: bool, as_json: bool, verbose: bool) -> None:
    """Free the space that deleted checkpoints and files take in the remote.

    PATH only says which mount is meant. Example: ckptfs gc /mnt/ckpt --grace 6h
    """
    from ckptfs.store.remotes import primary
    from ckptfs_lifecycle.retention.gc import collector, forecast
    from ckptfs_lifecycle.session.writer import writer

    if dry_run:
        with target.reading(path) as (store, _):
            done = forecast.estimate(store, primary(store))
    else:
        with target.opened(path) as (store, _), writer(store, tell) as writing:
            done = collector.collect(store, writing.publisher())
            writing.publish_soon()
    if as_json:
        print_json({"dry_run": dry_run} | asdict(done) | outcome_json(done.problems))
    elif dry_run or verbose or sys.stdout.isatty():
        _print_collected(done, dry_run=dry_run)
    for problem in done.problems:
        tell(problem)
    sys.exit(1 if done.problems else 0)


def _print_collected(done: "Collected", *, dry_run: bool) -> None:
    expire, delete, rewrite = (
        ("Would expire", "Would delete", "rewrite") if dry_run else ("Expired", "Deleted", "rewrote")
    )
    for path in done.expired:
        say(f"{expire} {path}.")
    say(
        f"{delete} {format_size(done.deleted_bytes)} in {done.deleted_objects} objects and {rewrite} "
        f"{format_size(done.rewritten_bytes)}, leaving {format_size(done.unused_bytes)} unused."
    )
    if done.waiting_bytes:
        say(f"A later gc deletes {format_size(done.waiting_bytes)} more, which readers may still need.")
