"""Opens the remotes that a read may be served from, in the order in which to ask them."""

from collections.abc import Sequence
from contextlib import suppress

from ckptfs.errors import UsageError
from ckptfs.remote import RemoteSpec, open_remote
from ckptfs.remote.failover import FailoverRemote
from ckptfs.repository.repository import FindKey, Repository

RETRY_TIMEOUT = 10.0
SHORT_RETRY_TIMEOUT = 1.0
"""How long to retry a remote when another one could serve instead."""


def open_sources(specs: Sequence[RemoteSpec], key: FindKey, retry_timeout: float) -> list[Repository]:
    """Fall back from the primary to the replicas, and wait only if none of them answers."""
    first, *replicas = specs
    if not replicas:
        return [Repository.open(first, key, retry_timeout=retry_timeout)]
    remotes = [open_remote(first, retry_timeout=min(retry_timeout, SHORT_RETRY_TIMEOUT))]
    for spec in replicas:
        with suppress(UsageError):  # Such as a profile that this user lacks.
            remotes.append(open_remote(spec, retry_timeout=min(retry_timeout, SHORT_RETRY_TIMEOUT)))
    return [Repository(remote, key) for remote in (*remotes, FailoverRemote(remotes, retry_timeout))]
