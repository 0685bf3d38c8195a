"""Joining and leaving a cluster. The first node in takes the lease, and the last one out releases it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ckptfs.catalog.db import retrying
from ckptfs.catalog.locks import Lock
from ckptfs.catalog.nodes import State
from ckptfs.catalog.state import FENCED, REMOTES
from ckptfs.catalog.upload_queue import UploadQueue
from ckptfs.errors import CkptfsError, Fenced, Unreachable, UsageError
from ckptfs.progress import Notify
from ckptfs.store.epoch import recorded_lease
from ckptfs.store.store import Store, check_cluster_settings
from ckptfs_lifecycle.cluster.member import Member
from ckptfs_lifecycle.heal.peers import await_heartbeats
from ckptfs_lifecycle.publish import sync
from ckptfs_lifecycle.session.recovery import sweep_hot_files
from ckptfs_lifecycle.session.upgrade import upgrade
from ckptfs_lifecycle.session.writer_session import WriterSession


@contextmanager
def joined(
    store: Store, tell: Notify, attach: Callable[[], object], *, staying: bool = False
) -> Iterator[None]:
    """Be a member of the cluster during the block. With `staying`, a mount's mover carries on after it.

    `attach` makes the catalog the remote's writer, and is called only if no other node has done so.
    """
    check_cluster_settings(store.path, store.settings, store.remote_specs())
    catalog, member = store.catalog, Member(store, mounted=False)

    def enter() -> None:
        with catalog.lock(Lock.ATTACH):
            if not _peers_have_lease(store, tell):
                catalog.set(FENCED, None)
                attach()
            catalog.nodes.set_state(State.JOINED)

    retrying(lambda: catalog.nodes.join(member.lease, impatient=store.settings.takeover))
    member.start()
    stays = False
    try:
        retrying(enter)
        retrying(lambda: sweep_hot_files(store, tell))
        member.start_uploading()
        yield
        stays = staying
    finally:
        member.stop()
        if not stays:
            leave(store)
        catalog.nodes.act_as_member(False)


def _has_peers(store: Store) -> bool:
    return any(node.state == State.JOINED for node in store.catalog.nodes.others())


def _peers_have_lease(store: Store, tell: Notify) -> bool:
    """Say whether other nodes already have the lease. Raises if this node cannot share it with them."""
    if not _has_peers(store):
        return False
    catalog = store.catalog
    store.keyring.check()  # The others may have created the volume since this node began.
    theirs = catalog.get(REMOTES)
    problem: CkptfsError | None = None
    if [spec.url for spec in store.remote_specs()] != theirs:
        problem = UsageError(
            f"The other nodes use {' and '.join(theirs)}. Leave --remote out, or unmount them."
        )
    try:
        if fenced := catalog.get(FENCED):
            raise Fenced(fenced)
        with suppress(Unreachable):
            if not problem and (lease := recorded_lease(store)):
                lease.check()
                store.keyring.refuse_removed_key(lease.repository)
                upgrade(lease, tell)  # The epoch may be that of older nodes, which have died.
    except Fenced as error:
        problem = Fenced(f"{error} Do that on every node before any mounts again.")
    if problem:
        await_heartbeats(store, tell)
        if _has_peers(store):
            raise problem
    return problem is None


def leave(store: Store) -> None:
    """Leave the cluster, unless this node still has the only copy of a file.

    A node that cannot leave is later declared dead, unless it comes back first.
    """
    catalog = store.catalog

    def attempt() -> None:
        with catalog.lock(Lock.ATTACH):
            if UploadQueue(catalog).any_left() or catalog.tree.at_work():
                return
            was_writer = any(n.id == catalog.node and n.state == State.JOINED for n in catalog.nodes.all())
            catalog.nodes.set_state(State.LEFT)
            if was_writer and not (_has_peers(store) or sync.backlog(store)):
                session = WriterSession(store)
                session.resume()
                session.release()

    with suppress(CkptfsError):
        retrying(attempt)
