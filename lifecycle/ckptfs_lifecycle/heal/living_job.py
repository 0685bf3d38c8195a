"""The signs of a living job that the catalog lacks without FUSE. Healing and rollback must heed them."""

from collections.abc import Collection

from ckptfs.catalog.state import PLAIN
from ckptfs.store import plain
from ckptfs.store.store import Store


def open_files(store: Store) -> dict[bytes, bytes]:
    """Have all that is closed copied, and return by run a checkpoint's file that is still being written.

    Raise if a job has no watcher. Nobody then knows what it is saving, and its directory cannot follow.
    """
    if not plain.await_watcher(store):
        raise plain.Gone(
            f"A job is running in {plain.directory_of(store.path)}, and its watcher has died. "
            "Try again once `ckptfs run` has started another, or has ended."
        )
    return dict(plain.ask(store, plain.Request.SETTLE).open_files)


def has_outlived_its_watcher(store: Store, jobs: Collection[int]) -> bool:
    """Say whether one of these jobs is still running, though it is recorded as lost with a watcher."""
    if not (plain.has_job(store) and (row := store.catalog.get(PLAIN))):
        return False
    return bool(store.catalog.jobs.lost_since(jobs, plain.Session(*row).started))
