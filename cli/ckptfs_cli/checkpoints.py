"""The ls, latest, show, heal and undelete commands."""

from dataclasses import asdict

import click

from ckptfs.errors import CkptfsError, UsageError
from ckptfs.model import show as shown
from ckptfs.store.deadlines import for_drain
from ckptfs.text.units import format_size
from ckptfs_cli import options
from ckptfs_cli.help import Command
from ckptfs_cli.output import (
    local_time,
    print_checkpoint_path,
    print_for_scripts,
    print_json,
    print_table,
    say,
    tell,
)
from ckptfs_cli.target import Target


@click.command(cls=Command)
@click.argument("path", required=False)
@click.option("--deleted", is_flag=True, help="List those that `undelete` can bring back.")
@options.as_json
@options.with_target()
def ls(target: Target, path: str | None, deleted: bool, as_json: bool) -> None:
    """List checkpoints.

    Example: ckptfs ls /mnt/ckpt/run7
    """
    from ckptfs_lifecycle.checkpoints.metrics import format_metric
    from ckptfs_lifecycle.checkpoints.reports import list_checkpoints

    with target.reading(path) as (store, inside):
        found = list_checkpoints(store, inside, deleted=deleted)
    if as_json:
        print_json([asdict(checkpoint) for checkpoint in found])
        return
    rows, has_metric = [], any(c.main_metric for c in found)
    for c in found:
        notes = ["pinned"] * c.pinned + ["rolled back"] * c.rolled_back + [f"{c.nans} NaNs"] * bool(c.nans)
        notes += [c.rounding] if c.rounding else []
        notes += [c.fault] if c.fault and c.fault != c.reason else []
        notes.append(f"{c.verdict}: {c.reason}")
        metric = [format_metric(c.main_metric, c.metrics)] * has_metric
        cells = c.path, c.step, format_size(c.size), local_time(c.saved_at), c.state
        rows.append((*cells, *metric, "; ".join(notes)))
    print_table(("PATH", "STEP", "SIZE", "SAVED", "STATE", *["METRIC"] * has_metric, "NOTES"), rows)


@click.command(cls=Command)
@click.argument("run", required=False)
@click.option("--best", "metric", metavar="METRIC", help="Print the best by this metric, such as eval_loss.")
@click.option("--mode", type=click.Choice(["min", "max"]), help="Which end of the metric is best.")
@click.option("--archived", is_flag=True, help="With --best, also count those that only `restore` can fetch.")
@options.as_json
@options.with_target()
def latest(
    target: Target, run: str | None, metric: str | None, mode: str | None, archived: bool, as_json: bool
) -> None:
    """Print the path of the checkpoint to resume from.

    The path starts at the volume's root. If RUN is an absolute path, so is the result.
    Example: python train.py --resume "$(ckptfs latest /mnt/ckpt/run7)"
    """
    from ckptfs_lifecycle.checkpoints import reports
    from ckptfs_lifecycle.checkpoints.best import best

    if metric is None and (mode or archived):
        raise UsageError("--mode and --archived have no use by themselves. Give --best METRIC too.")
    with target.reading(run) as (store, inside):
        if metric is None:
            found = reports.latest(store, inside)
        else:
            found = best(store, inside, metric, mode, tell, archived=archived)
    if as_json:
        print_json(asdict(found))
    else:
        print_checkpoint_path(found.path, run, inside)


@click.command(cls=Command)
@click.argument("path")
@click.option(
    "--tensors", is_flag=True, help="List the tensors, with types, shapes and NaNs, from the headers."
)
@options.as_json
@options.with_target(sha256="Print only the files' SHA-256, as `sha256sum -c` reads it.")
def show(target: Target, path: str, tensors: bool, as_json: bool) -> None:
    """Show one checkpoint in detail.

    Example: ckptfs show /mnt/ckpt/run7/checkpoint-900
    """
    from ckptfs_lifecycle.checkpoints.reports import details
    from ckptfs_lifecycle.checkpoints.tensors import tensors_of

    with target.reading(path) as (store, inside):
        found, files = details(store, inside)
        listed = tensors_of(store, inside, tell) if tensors else []
    if as_json:
        more = {"tensors": [asdict(tensor) for tensor in listed]} if tensors else {}
        print_json(asdict(found) | {"files": [asdict(file) for file in files]} | more)
    elif tensors:
        header = "FILE", "TENSOR", "TYPE", "SHAPE", "NANS"
        print_table(header, [(t.file, t.name, t.dtype, list(t.shape), t.nans) for t in listed])
    elif target.flags.get("sha256"):
        if missing := [file.path for file in files if file.sha256 is None]:
            raise CkptfsError(
                f"{missing[0]} has no SHA-256. Files get one when uploaded with `sha256 = true`."
            )
        for file in files:
            name = file.path.replace("\\", "\\\\").replace("\n", "\\n").replace("\r", "\\r")
            print_for_scripts("\\" * (name != file.path) + f"{file.sha256}  {name}")
    else:
        facts = asdict(found) | {"size": format_size(found.size), "saved_at": local_time(found.saved_at)}
        facts |= {"rounded_bits": None, "rounded_masters": None, "rounded": found.rounding}
        facts["metrics"] = ", ".join(f"{name} {value:g}" for name, value in found.metrics.items())
        print_table(
            (), [(name, value) for name, value in facts.items() if value or (name == "step" and value == 0)]
        )
        say()
        places = [
            ", ".join(name for name in ("hot", "durable", "damaged") if getattr(f, name)) for f in files
        ]
        rows = [(f.path, format_size(f.size), place, f.nans) for f, place in zip(files, places, strict=True)]
        print_table(("FILE", "SIZE", "STATE", "NANS"), rows)


@click.command(cls=Command)
@click.argument("path", required=False)
@options.dry_run
@click.option("--nans", is_flag=True, help="Also set aside checkpoints with NaNs that a resume would pick.")
@options.with_target(
    settle_time="On a live mount, wait until changes are this old (10s).",
    **options.LEASE,
)
def heal(target: Target, path: str | None, dry_run: bool, nans: bool) -> None:
    """Set broken checkpoints aside, so that a job resumes from the newest complete one.

    Only the runs at or below PATH are healed. Example: ckptfs heal /mnt/ckpt/run7 --dry-run
    """
    from ckptfs_lifecycle.heal import healer
    from ckptfs_lifecycle.session.writer import writer

    if dry_run:
        with target.reading(path) as (store, inside):
            healer.heal(store, say, inside, dry_run=True, nans=nans)
        return
    with target.opened(path) as (store, inside), writer(store, tell, moving=True) as writing:
        if nans:  # They are counted on the way to the remote.
            writing.sync(for_drain(store))
        healer.heal(store, say, inside, nans=nans)
        writing.publish_soon()


@click.command(cls=Command)
@click.argument("path")
@click.option("--pinned", is_flag=True, help="Take the last pinned save, even if later ones were at PATH.")
@options.with_target(**options.LEASE)
def undelete(target: Target, path: str, pinned: bool) -> None:
    """Bring back a checkpoint that was deleted, overwritten or set aside.

    Example: ckptfs undelete /mnt/ckpt/run7/checkpoint-800
    """
    from ckptfs_lifecycle.heal import healer
    from ckptfs_lifecycle.session.writer import writer

    with target.opened(path) as (store, inside), writer(store, tell) as writing:
        back = healer.undelete(store, inside, pinned=pinned)
        writing.publish_soon()
    rounding = f", with {back.rounding}" if back.rounding else ""
    say(f"Brought back {shown(back.path)}{rounding}.")
