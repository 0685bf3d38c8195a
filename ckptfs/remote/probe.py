"""Finds out by experiment what a remote can promise."""

import uuid
from contextlib import suppress

from ckptfs.remote.base import AlreadyExists, Denied, Remote


def deletes(remote: Remote, absent: str) -> bool:
    """Whether deletes are allowed near `absent`, a key that nothing uses."""
    try:
        remote.delete(absent)
    except Denied:
        return False
    return True


def fences(remote: Remote, key: str | None = None) -> bool:
    """Whether an exclusive put refuses a key that is taken. Some S3 servers just overwrite it."""
    key = key or f"tmp/probe-{uuid.uuid4().hex}"
    remote.put(key, b"first", exclusive=True)
    try:
        remote.put(key, b"second", exclusive=True)
    except AlreadyExists:
        return remote.get(key) == b"first"
    finally:
        with suppress(Denied):
            remote.delete(key)
    return False
