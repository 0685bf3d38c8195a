"""Asking a mount's mover to publish, and waiting for it."""

import os
import time
from collections.abc import Sequence
from typing import NamedTuple

from ckptfs.catalog.db import retrying
from ckptfs.catalog.events import Topic
from ckptfs.catalog.limits import MAX_ID
from ckptfs.catalog.repairs import Repairs
from ckptfs.catalog.state import ERROR, FENCED, HAD_BAD_CHUNKS, OWN_LOSS, PROGRESS, SYNC_WANTED
from ckptfs.catalog.upload_queue import UploadQueue
from ckptfs.errors import CkptfsError, Damaged, Fenced, TimedOut, Unreachable
from ckptfs.model import show
from ckptfs.progress import Notify, Progress
from ckptfs.repository.generation import State
from ckptfs.store import plain, unreadable
from ckptfs.store.deadlines import Deadline, Timeout, WhileMoving, as_deadline, how_to_finish
from ckptfs.store.endings import await_endings
from ckptfs.store.store import Store
from ckptfs.text.units import format_size
from ckptfs_lifecycle.checkpoints import ranking
from ckptfs_lifecycle.publish.open_files import capture_open_files, still_open
from ckptfs_lifecycle.publish.scope import Scope

_UPLOAD_POLL_SECONDS = 0.1


class Synced(NamedTuple):
    writing: list[bytes]
    """Files that were still open."""
    held_back: list[bytes]
    """Checkpoints whose overwriting is unfinished. The remote shows them as they were before."""
    not_in_primary: Sequence[bytes] = ()
    """Files that were uploaded, and of which the primary is known to have lost a part since."""

    def report(self, tell: Notify) -> None:
        for path in self.writing:
            tell(f"{show(path)} is still being written.")
        for path in self.held_back:
            tell(f"{show(path)} is only partly overwritten, so the remote shows the save before.")
        if lacking := self.not_in_primary:
            more = f" and of {len(lacking) - 1} more files" if len(lacking) > 1 else ""
            tell(
                f"The remote has lost a part of {show(lacking[0])}{more}. This store may have the only copy, "
                "so run `ckptfs verify --repair` before you give it up."
            )


def backlog(store: Store, *, own: bool = False) -> int:
    """Return the bytes in the tree that are not yet durable. With `own`, count only what this node wrote."""
    return retrying(lambda: store.catalog.versions.shown_bytes_waiting(own=own))


def check_losses(store: Store, since: int, scope: Scope) -> None:
    """Raise Damaged if a file was lost after the id `since`, even if healing has since hidden the loss.

    Also raise it, once, if this node saved part of a lost checkpoint and the run has no later checkpoint.
    """
    catalog = store.catalog

    def own_loss() -> str | None:
        if not (own := catalog.get(OWN_LOSS)):
            return None
        whole = (g for g in catalog.generations.in_run(os.fsencode(own[2])) if g.state is State.CURRENT)
        later = catalog.versions.among(v for g in whole for v in g.versions().values() if v > own[0])
        is_replaced = any(version.node for version in later)  # What healing brings back has no node.
        catalog.set(OWN_LOSS, None)
        return None if is_replaced else str(own[1])

    if message := retrying(own_loss) or retrying(lambda: scope.last_loss(since)):
        raise Damaged(f"{message} All else is durable.")


def timed_out(store: Store, deadline: Deadline) -> TimedOut:
    what = f"{format_size(size)} is" if (size := backlog(store)) else "The last changes are"
    late = f"{what} not yet durable after {deadline}."
    return TimedOut(" ".join(filter(None, (late, retrying(lambda: _cause(store)), how_to_finish(store)))))


def _cause(store: Store) -> str | None:
    """Return this node's last error, or else that of the oldest node with one: the leader comes first."""
    with store.catalog.read() as tx:
        errors = ((node.host, tx.get(ERROR, node=node.id)) for node in store.catalog.nodes.others())
        return tx.get(ERROR) or next((f"On {host}: {error}" for host, error in errors if error), None)


def _check_mover(store: Store) -> None:
    """Raise if the mount's mover will upload nothing more."""
    retrying(store.catalog.nodes.check)
    if fenced := store.catalog.get(FENCED):
        raise Fenced(fenced)
    if not store.is_mounted:
        raise Unreachable(f"The mount ended before everything was durable. {how_to_finish(store)}")


def await_own_uploads(store: Store, deadline: Deadline, ticket: int = MAX_ID) -> None:
    """In a cluster, wait for this node's deleted saves too. They go last, and it cannot leave before."""
    catalog = store.catalog

    def left() -> int:
        catalog.nodes.check()
        if not UploadQueue(catalog).any_left(up_to=ticket, but=unreadable.unreadable(catalog)):
            return 0
        return catalog.nodes.backlogs(ticket).get(catalog.node, 0)

    while catalog.shared and (size := retrying(left)):
        if ticket != MAX_ID:  # Only a mount's mover is asked with a ticket.
            _check_mover(store)
        deadline.note(0, size)
        if deadline.passed():
            late = f"{format_size(size)} of deleted saves is not yet uploaded after {deadline}."
            raise TimedOut(f"{late} All else is durable. {how_to_finish(store)}")
        time.sleep(_UPLOAD_POLL_SECONDS)


def wait_for_mover(
    store: Store, timeout: Timeout, progress: Progress | None = None, *, own_runs: bool = False
) -> None:
    """With `own_runs`, a node of a cluster waits only for the runs that it wrote in."""
    catalog, deadline, scope = store.catalog, as_deadline(timeout), Scope(store.catalog, own_runs=own_runs)

    def ask() -> int:
        catalog.nodes.check()
        if catalog.shared:  # The mover that answers may be another node's.
            capture_open_files(store, logs=True)
        with catalog.write() as tx:
            tx.set(SYNC_WANTED, ticket := tx.next_id())
        return ticket

    def copying() -> None:
        if isinstance(deadline, WhileMoving):  # A file may take long, and shows no progress meanwhile.
            deadline.renew()
        elif deadline.passed():
            raise TimedOut(f"The directory is not yet copied to the store after {deadline}. Try again.")

    await_endings(store)
    uncopied = None
    try:
        plain.ask(store, plain.Request.SETTLE, waiting=copying)
    except plain.Failed as error:  # What has been copied is uploaded first.
        uncopied = error
    ticket = retrying(ask)
    with catalog.events.subscribe(Topic.SYNC_DONE, Topic.FENCED) as wait:
        while not retrying(lambda: scope.is_durable(ticket)):
            _check_mover(store)
            if state := catalog.get(PROGRESS):
                deadline.note(*state)
                if progress:
                    progress(*state)
            if deadline.passed():
                raise timed_out(store, deadline)
            wait(deadline.next_check())
    await_own_uploads(store, deadline, ticket)
    check_losses(store, ticket, scope)
    if uncopied:
        raise CkptfsError(f"{uncopied} What could be copied is durable.")


def outcome(store: Store, *, own_runs: bool = False) -> Synced:
    """Return what a finished sync could not cover. Raises if that includes a closed file."""
    return retrying(lambda: _outcome(store, Scope(store.catalog, own_runs=own_runs)))


def _outcome(store: Store, scope: Scope) -> Synced:
    catalog = store.catalog
    with catalog.read():
        lost = [path for v in catalog.versions.lost() for path in catalog.tree.paths_of_version(v.id)]
        partial = catalog.generations.in_state(State.PARTIAL)
        held = [g.path for g in partial if ranking.overwritten(catalog.generations.at(g.path))]
    if lost := list(filter(scope.has, lost)):
        names = ", ".join(map(show, lost[:5]))
        raise Damaged(
            f"{names}: lost before reaching the remote. All else is durable. "
            "`ckptfs heal` sets such a checkpoint aside; delete any other file, or write it again."
        )
    if cause := unreadable.problem(catalog, scope.has):
        raise CkptfsError(cause)
    return Synced(still_open(store), held, _not_in_primary(store))


def _not_in_primary(store: Store) -> list[bytes]:
    catalog, repairs = store.catalog, Repairs(store.catalog)
    packs = repairs.packs_with(bad=True) if catalog.get(HAD_BAD_CHUNKS) else ()
    versions = repairs.users(c.hash for pack in packs for c in catalog.chunks.in_pack(pack) if c.bad)
    return sorted(paths[0] for paths in catalog.tree.paths_of_versions(versions).values())
