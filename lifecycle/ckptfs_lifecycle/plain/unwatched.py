"""Find what has changed in a plain directory while no `run` watched it."""

import shlex

from ckptfs.errors import CkptfsError
from ckptfs.model import show
from ckptfs.store import plain
from ckptfs.store.store import Store
from ckptfs_lifecycle.plain.directory import Directory
from ckptfs_lifecycle.plain.record import load_known


def require_copied(store: Store) -> None:
    """Raise if the store lacks files of its last directory. Only `run` copies them, so a sync must fail."""
    path = plain.directory_of(store.path)
    if path is None or store.is_mounted:
        return
    known = load_known(store.catalog)
    had = {name: (each.stamp.size, each.stamp.mtime) for name, each in known.items()}
    changed = [
        name
        for name, stamp in Directory(path).walk()
        if not stamp.is_dir and had.get(name) != (stamp.size, stamp.mtime)
    ]
    if changed:
        more = f" and {len(changed) - 1} more files are" if len(changed) > 1 else " is"
        command = shlex.join(["ckptfs", "run", str(path), "--no-fuse", "--store", str(store.path)])
        raise CkptfsError(
            f"{show(min(changed))}{more} only in {path}, which is copied only under `run`. "
            f"All else is durable. To finish, run `{command} -- true`."
        )
