"""Finds out by experiment what a remote can promise."""

import uuid
from contextlib import suppress

from ckptfs.remote.base import AlreadyExists, Denied, Remote


def allows_deletes(remote: Remote, absent: str) -> bool:
    """Say whether deletes are allowed beside `absent`, a key that nothing uses."""
    try:
        remote.delete(absent)
    except Denied:
        return False
    return True


def refuses_overwrites(remote: Remote, key: str | None = None) -> bool:
    """Say whether an exclusive put refuses a key that is taken. Some S3 servers just overwrite it."""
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
