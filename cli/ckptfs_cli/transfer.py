"""The import and restore commands."""

import os
import threading
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ckptfs.errors import UsageError
from ckptfs.model import show
from ckptfs.remote.spec import is_url
from ckptfs.text.units import format_size
from ckptfs_cli import options
from ckptfs_cli.help import Command
from ckptfs_cli.output import describe_savings, print_file, print_json, progress_bar, say, tell
from ckptfs_cli.target import Target

if TYPE_CHECKING:
    from ckptfs_lifecycle.transfer.selection import Selection


@click.command("import", cls=Command)
@click.argument("source", metavar="SRC")
@click.argument("path", required=False)
@options.as_json
@options.with_target(**options.LEASE)
def import_(target: Target, source: str, path: str | None, as_json: bool) -> None:
    """Copy SRC in, without FUSE. PATH becomes its copy; the default is its own name.

    SRC may be a URL such as s3://bucket/prefix, of plain objects.
    Example: ckptfs import old/checkpoints run6 --remote s3://team/run7
    """
    from ckptfs_lifecycle.session.writer import writer
    from ckptfs_lifecycle.transfer.object_import import Import

    with target.with_own_files(path, create=True) as (store, inside):
        importing = Import(store, source)
        # The packer is slow to load, and attaching mostly waits for the remote.
        threading.Thread(target=import_module, args=["ckptfs.data.write"]).start()
        inside = inside if path else os.fsencode(importing.name)
        with (
            writer(store, tell, create=not store.settings.must_exist) as writing,
            progress_bar("Importing") as progress,
        ):
            before = store.catalog.chunks.savings()
            files, size = importing.run(writing, inside, progress)
            after = store.catalog.chunks.savings()
    savings = {name: value - getattr(before, name) for name, value in after._asdict().items()}
    if as_json:
        print_json({"files": files, "size": size, "savings": savings})
    else:
        say(f"Imported {files} files into {show(inside)}: {describe_savings(savings)}.")


@click.command(cls=Command)
@click.argument("path")
@click.argument("destination", metavar="DEST")
@click.option("--include", metavar="GLOB", multiple=True, help="Take only the files that match. Repeatable.")
@click.option("--exclude", metavar="GLOB", multiple=True, help="Leave out the files that match. Repeatable.")
@click.option("--weights-only", is_flag=True, help="Leave out optimizer, scheduler and RNG state.")
@click.option("--deleted", is_flag=True, help="Take what was last deleted, overwritten or set aside at PATH.")
@click.option("--step", type=int, metavar="STEP", help="Take the save of this step, even if it is archived.")
@click.option("--plaintext", is_flag=True, help="Allow plain objects to be made from an encrypted volume.")
@click.option("--encryption", metavar="KIND", help="For a URL: server-side encryption, AES256 or aws:kms.")
@click.option("--kms-key", metavar="KEY", help="For a URL: the key for server-side encryption.")
@options.as_json
@options.with_target()
def restore(target: Target, path: str, destination: str, as_json: bool, **chosen: Any) -> None:
    """Copy PATH out, without FUSE. DEST becomes its copy; `.` is the whole tree.

    DEST may be a URL such as s3://bucket/prefix, for plain objects, or `-`, for standard output.
    Example: ckptfs restore run6/checkpoint-900 ./best --remote s3://team/run7
    """
    from ckptfs_lifecycle.transfer import exporter, restorer
    from ckptfs_lifecycle.transfer.selection import Selection

    objects = exporter.Destination(destination, *map(chosen.pop, ("plaintext", "encryption", "kms_key")))
    selection, counts = Selection(**chosen), dict[str, int]()
    if (objects.encryption or objects.kms_key) and not is_url(destination):
        raise UsageError("--encryption and --kms-key apply only to objects. Give a URL, or leave them out.")
    if destination == "-":
        if as_json:
            raise UsageError("The file and the JSON cannot share standard output. Leave --json out.")
        _send_to_output(target, path, selection)
        return
    with target.reading(path) as (store, inside), progress_bar("Restoring") as progress:
        if is_url(destination):
            counts = exporter.export(store, inside, objects, tell, progress, selection)._asdict()
        else:
            place = Path(destination).absolute()
            counts["files"], counts["size"] = restorer.restore(
                store, inside, place, tell, progress, selection
            )
    if as_json:
        print_json(counts)
    else:
        there = f" {counts['skipped']} were there already." if counts.get("skipped") else ""
        say(f"Restored {counts['files']} files, {format_size(counts['size'])}.{there}")


def _send_to_output(target: Target, path: str, selection: "Selection") -> None:
    from ckptfs_lifecycle.transfer.streaming import streamed

    with target.reading(path) as (store, inside), streamed(store, inside, selection, tell) as stream:
        print_file(stream.blocks())
