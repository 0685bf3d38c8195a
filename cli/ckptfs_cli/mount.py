"""The mount, umount, run and sync commands."""

import sys

import click

from ckptfs.config.settings import load_settings
from ckptfs.errors import UsageError
from ckptfs.linux import mounttable
from ckptfs.store.store import Store
from ckptfs_cli import options
from ckptfs_cli.help import Command
from ckptfs_cli.output import progress_bar, tell
from ckptfs_cli.target import Target
from ckptfs_lifecycle.session import auto_catalog, store_paths, stores

_MOUNT_OPTIONS = {
    "catalog": "auto, or postgresql://user@host/database, to share the directory between nodes.",
    "catalog_address": "With --catalog auto, the interface, network or address to serve the catalog on.",
    "hot_size": "Keep at most this much on the local disk, such as 500GB.",
    "read_only": "Write nothing, and show new checkpoints as another node uploads them.",
    "whole_only": "With --read-only, show a checkpoint only once its save is finished.",
    "prefetch": "With --read-only, keep each run's newest checkpoint on the local disk.",
    "must_exist": "Refuse to create a new volume.",
    "takeover": options.TAKEOVER,
    "passthrough": "Let file data bypass FUSE where the kernel allows it (the default).",
    "allow_other": "Let other users in, as far as file permissions allow.",
    "durability": "local, or remote to make each save wait until it is uploaded.",
}


@click.command(cls=Command)
@click.argument("directory", metavar="DIR")
@options.with_target(**_MOUNT_OPTIONS, foreground="Stay in the foreground and log to standard error.")
@options.retention_rules
def mount(target: Target, directory: str, **rules: str | None) -> None:
    """Mount a volume, creating it if it is new.

    Example: ckptfs mount /mnt/ckpt --store /nvme/ckptfs --remote s3://team/run7
    """
    mount_volume(directory, target.store, _with_rules(target, rules))


def _with_rules(target: Target, rules: dict[str, str | None]) -> dict[str, object]:
    given = {name: value for name, value in rules.items() if value is not None}
    return target.flags | ({"retention": given} if given else {})


def mount_volume(directory: str, given_store: str | None, flags: dict[str, object]) -> None:
    from ckptfs_lifecycle.service import control, startup

    place = store_paths.absolute(directory)
    store_path = store_paths.store_for_mount(place, given_store)
    if not load_settings(store_path / "config.toml", flags).fuse:
        raise UsageError("A mount needs FUSE. Use `ckptfs run DIR --no-fuse -- CMD`, or pass --fuse.")
    with startup.turn(store_path, place, flags, tell):
        control.prepare_directory(place, store_path, tell)
        with (
            auto_catalog.catalog_for(store_path, flags, tell, mounting=True) as found,
            Store(store_path, found.flags, create=True, mounting=True) as store,
        ):
            control.mount(store, place, tell)


@click.command(cls=Command)
@click.argument("directory", metavar="DIR")
@click.argument("command", metavar="-- CMD...", nargs=-1, required=True)
@options.with_target(
    **_MOUNT_OPTIONS,
    fuse="With --no-fuse, give the job a plain directory and copy its saves from there.",
    fetch="With --no-fuse: needed, for the checkpoints that a resume needs, or all.",
    drain_timeout="How long the last sync may take. By default, until it has stalled for 10min.",
)
@options.retention_rules
def run(target: Target, directory: str, command: tuple[str, ...], **rules: str | None) -> None:
    """Mount, set broken checkpoints aside, run a job, wait for uploads and unmount.

    Example: ckptfs run /mnt/ckpt --remote s3://team/run7 -- python train.py --out /mnt/ckpt
    """
    from ckptfs_lifecycle.service import job

    place = store_paths.absolute(directory)
    store_path = store_paths.store_for_mount(place, target.store)
    with progress_bar("Syncing") as progress:
        sys.exit(job.run_job(store_path, _with_rules(target, rules), place, command, tell, progress))


@click.command(cls=Command)
@click.argument("directory", metavar="DIR")
@options.timeout
@options.with_target()
def umount(target: Target, directory: str, timeout: float | None) -> None:
    """Wait for uploads to finish, then unmount.

    Example: ckptfs umount /mnt/ckpt --timeout 5min
    """
    from ckptfs_lifecycle.service import control

    place = store_paths.absolute(directory)
    if mounttable.ckptfs_at(place) is None:
        raise UsageError(f"{place} is not a ckptfs mount. Check the path.")
    path = store_paths.store_for_mount(place, None)
    with (
        control.ending_without_catalog(path, place),
        auto_catalog.opened(path, target.flags, tell, outlast=False)
        if stores.needs_private_catalog(path, target.flags)
        else stores.open_store(path, target.flags) as store,
        progress_bar("Syncing") as progress,
    ):
        control.unmount(store, place, timeout, tell, progress).report(tell)


@click.command(cls=Command)
@click.argument("path", required=False)
@options.timeout
@click.option(
    "--own-runs", is_flag=True, help="In a cluster, wait only for the runs that this node wrote in."
)
@options.with_target(take_expired=options.TAKE_EXPIRED)
def sync(target: Target, path: str | None, timeout: float | None, *, own_runs: bool) -> None:
    """Wait until every file closed so far is durable: uploaded, and safe if the node is lost.

    PATH only says which mount is meant. Example: ckptfs sync /mnt/ckpt --timeout 10min
    """
    from ckptfs_lifecycle.plain.unwatched import require_copied
    from ckptfs_lifecycle.session.writer import writer

    if target.locate(path)[0] is None:
        raise UsageError("A remote alone has nothing to sync. Pass --store, or a path inside the mount.")
    with target.with_own_files(path) as (store, _):
        with writer(store, tell) as writing, progress_bar("Syncing") as progress:
            writing.sync(timeout, progress, own_runs=own_runs).report(tell)
        require_copied(store)
