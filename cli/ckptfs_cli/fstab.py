"""The helpers for mount(8) and umount(8): links to ckptfs named mount.fuse.ckptfs and umount.fuse.ckptfs."""

import os
from dataclasses import fields
from pathlib import Path

import click

from ckptfs.config import retention
from ckptfs.config.paths import check_path, given_remote
from ckptfs.config.settings import Settings, load_settings
from ckptfs.errors import CkptfsError, UsageError
from ckptfs.linux import mounttable
from ckptfs.store.store import Store
from ckptfs.text.units import parse_switch, unknown_key
from ckptfs_cli import mount
from ckptfs_cli.output import tell
from ckptfs_lifecycle.session import store_paths, stores

_SWITCHES = {field.name for field in fields(Settings) if field.metadata and isinstance(field.default, bool)}
_SWITCHES |= {name for name, parse in retention.PARSERS.items() if parse is parse_switch}
_RULES = retention.PARSERS.keys() - {"path"}
_KNOWN = {"remote", "config", *_RULES, *(field.name for field in fields(Settings) if field.metadata)} - {
    "foreground"
}
_FOR_MOUNT_ITSELF = {"defaults", "auto", "noauto", "nofail", "_netdev", "comment", "nouser"}
_ALWAYS_ON = {"rw", "nodev", "nosuid", "noatime", "exec", "async", "default_permissions"}


def flags_from(options: str, *, sloppy: bool = False) -> dict[str, object]:
    """Parse settings from fstab's fourth field. An option that would have no effect is refused."""
    flags: dict[str, object] = {}
    remotes, rules = [], {}
    for option in filter(None, options.split(",")):
        key, has_value, value = option.partition("=")
        name = "read_only" if key == "ro" else key.replace("-", "_")
        if name in _FOR_MOUNT_ITSELF | _ALWAYS_ON or key.lower().startswith("x-"):
            continue
        if name not in _KNOWN:
            if sloppy:
                continue
            raise unknown_key(key, _KNOWN)
        if not value and (has_value or name not in _SWITCHES):
            raise UsageError(f"The mount option {key} has no value. Write {key}=VALUE.")
        if name == "remote":
            remotes.append(value)
        elif name in _RULES:
            rules[name] = value or "true"
        else:
            flags[name] = value or True
    return flags | ({"remote": remotes} if remotes else {}) | ({"retention": rules} if rules else {})


@click.command("mount.fuse.ckptfs")
@click.argument("store")
@click.argument("directory", metavar="DIR")
@click.option("-o", "options", default="", help="Settings, as in remote=s3://team/run7,hot_size=500GB.")
@click.option("-f", "fake", is_flag=True, help="Check the options, and mount nothing.")
@click.option("-s", "sloppy", is_flag=True, help="Ignore unknown options.")
@click.option("-n", "-v", is_flag=True, expose_value=False, hidden=True)
@click.option("-t", expose_value=False, hidden=True)
def mount_helper(store: str, directory: str, options: str, fake: bool, sloppy: bool) -> None:
    """Mount the volume of STORE on DIR.

    \b
    Example: mount -t fuse.ckptfs /nvme/ckptfs /mnt/ckpt -o remote=s3://team/run7
    """
    if not os.path.isabs(store):
        raise UsageError("The source must be the store's full path. Give the remote as -o remote=URL.")
    check_path("DIR", directory)
    flags = flags_from(options, sloppy=sloppy) | {"foreground": False}
    if isinstance(urls := flags.get("remote"), list):
        flags["remote"] = [given_remote(url, tell) for url in urls]
    if fake:
        load_settings(store_paths.absolute(store) / "config.toml", flags)
    else:
        mount.mount_volume(directory, store, flags)


@click.command("umount.fuse.ckptfs")
@click.argument("directory", metavar="DIR")
@click.option("-l", "-f", "lazy", is_flag=True, help="Do not wait. Uploads go on in the background.")
@click.option("-n", "-r", "-v", is_flag=True, expose_value=False, hidden=True)
@click.option("-t", expose_value=False, hidden=True)
def umount_helper(directory: str, lazy: bool) -> None:
    """Wait for uploads to finish, then unmount.

    \b
    Example: umount /mnt/ckpt
    """
    from ckptfs.mount.relay import device
    from ckptfs_lifecycle.service import control

    place = store_paths.absolute(directory)
    if mounttable.ckptfs_at(place) is None:
        raise UsageError(f"{place} is not a ckptfs mount. Check the path.")
    store = None if lazy else _own_store(place)
    if store is None:
        device.unmount(place, lazy=lazy)
        return
    with store:
        control.unmount(store, place, None, tell).report(tell)


def _own_store(place: Path) -> Store | None:
    """Open the mount's store if possible. Root must be able to unmount without it, as for another user."""
    try:
        return stores.open_store(store_paths.store_for_mount(place, None), {})
    except CkptfsError as error:
        tell(f"{error} Unmounting without waiting for uploads.")
        return None


HELPERS = {command.name: command for command in (mount_helper, umount_helper)}
