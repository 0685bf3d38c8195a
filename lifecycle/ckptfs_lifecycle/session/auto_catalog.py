"""`--catalog auto`: gives a store a running catalog before it is opened.

From then on the store is a node of an ordinary cluster. Only commands that need the store's own files come
here. Without a mount, the others go by the remote alone: see `stores.remote_alone`.
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ckptfs.catalog.address import require_driver
from ckptfs.catalog.locks import Lock, store_lock
from ckptfs.config.settings import Settings, load_settings
from ckptfs.errors import Unreachable
from ckptfs.progress import Notify
from ckptfs.repository import roles
from ckptfs.store.membership import Membership
from ckptfs.store.store import (
    Store,
    check_cluster_settings,
    check_place,
    has_another_catalog,
    has_own_catalog,
)
from ckptfs_lifecycle.session import stores

if TYPE_CHECKING:
    from ckptfs.catalog.private_access import Connection


class Found(NamedTuple):
    flags: Mapping[str, object]
    """Those to open the store with."""
    is_host: bool = False
    """Whether this command has started the server."""


@contextmanager
def catalog_for(
    path: Path, flags: Mapping[str, object], tell: Notify, *, mounting: bool, create: bool = True
) -> Iterator[Found]:
    """Keep the store's private catalog running during the block. Do nothing if it has another kind."""
    if not stores.needs_private_catalog(path, flags):
        yield Found(flags)
        return
    require_driver()
    from ckptfs_lifecycle.cluster import hosting

    flags = stores.with_remembered(path, flags, config=not mounting)
    _check(path, load_settings(path / "config.toml", flags), mounting=mounting)
    path.mkdir(0o700, parents=True, exist_ok=True)
    path.chmod(0o700)
    with ExitStack() as stack:
        with hosting.one_at_a_time(path), stores.opened(None, stores.with_config_of(path, flags)) as scratch:
            session, is_host = _connect(path, scratch, tell, mounting=mounting, create=create)
            stack.callback(session.close)
        yield Found({**flags, "key": scratch.keyring.source}, is_host)  # A key file may be a pipe.


def _check(path: Path, settings: Settings, *, mounting: bool) -> None:
    check_place(path)
    if (path / "catalog.db").exists():
        raise has_own_catalog(path)
    if not mounting and (known := Membership.read(path)) and not known.database:
        raise has_another_catalog(path)
    check_cluster_settings(path, settings, settings.remotes)


def _connect(
    path: Path, scratch: Store, tell: Notify, *, mounting: bool, create: bool
) -> tuple["Connection", bool]:
    from ckptfs.catalog import private_access
    from ckptfs_lifecycle.cluster import hosting
    from ckptfs_lifecycle.replication.promotion import IsReplica
    from ckptfs_lifecycle.session import attach
    from ckptfs_lifecycle.session.finding_server import Search

    settings = scratch.settings
    try:
        with attach.open_primary(scratch, tell, create=create and not settings.must_exist) as repository:
            role = roles.replica_role(repository)
    except Unreachable:
        if (known := Membership.read(path)) and known.database:
            with suppress(Unreachable):  # A node that has been let in before can do without the remote.
                return private_access.connect(known.url_in(path)), False
        raise
    if role and not settings.takeover:
        raise IsReplica(
            f"{repository.url} is a replica of {role.primary}; --takeover would make it the primary."
        )
    search = Search(path, scratch, repository, tell, mounting=mounting)
    session, membership = search.connect()
    try:
        with store_lock(path, Lock.CATALOG):  # Another command may have just moved the hot files over.
            known = Membership.read(path)
            membership._replace(catalog=known.catalog if known else None).write(path)
        hosting.forget_other_than(path, membership.database)
    except BaseException:
        session.close()
        raise
    return session, search.is_host


@contextmanager
def opened(
    path: Path, flags: Mapping[str, object], tell: Notify, *, create: bool = False, outlast: bool = True
) -> Iterator[Store]:
    """Yield a store that is not mounted, on a running catalog. Only a `writer` may use it.

    With `outlast`, a command that has started the server waits for the commands that have joined it.
    """
    with (
        catalog_for(path, flags, tell, mounting=False, create=create) as found,
        Store(path, found.flags, mounting=True) as store,
    ):
        store.keyring.check()
        yield store
    if found.is_host and outlast:
        from ckptfs_lifecycle.cluster import hosting

        hosting.outlast_others(path, tell, mounts=False)


def with_own_files(
    path: Path | None, flags: Mapping[str, object], tell: Notify, *, create: bool = False
) -> AbstractContextManager[Store]:
    """Like `stores.opened`, but start a private catalog, where that would go by the remote alone.

    A sync needs this, since only the store itself knows which of its files were never uploaded.
    """
    if path and stores.remote_alone(path, flags):
        return opened(path, flags, tell, create=create)
    return stores.opened(path, flags, create=create or bool(flags.get("remote")))
