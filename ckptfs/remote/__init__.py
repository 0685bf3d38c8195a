"""Object storage for durable data. A remote knows keys and bytes; ckptfs.repository knows their meaning."""

import threading

from ckptfs.remote.base import AlreadyExists, Buffer, Denied, NotFound, ObjectInfo, Remote
from ckptfs.remote.probe import allows_deletes, refuses_overwrites
from ckptfs.remote.retry import Retrying
from ckptfs.remote.spec import RemoteSpec
from ckptfs.remote.throttle import Throttled

__all__ = [
    "AlreadyExists",
    "Buffer",
    "Denied",
    "NotFound",
    "ObjectInfo",
    "Remote",
    "RemoteSpec",
    "allows_deletes",
    "open_remote",
    "refuses_overwrites",
]


def open_remote(
    spec: RemoteSpec,
    *,
    retry_timeout: float = 20,
    create: bool = False,
    cancel: threading.Event | None = None,
) -> Remote:
    """Open a remote without sending it a request.

    Each call retries transient faults for `retry_timeout` seconds and then raises Unreachable, or Cancelled
    once `cancel` is set. `create` makes a directory remote's root. A bucket is never created.
    """
    cancel = cancel or threading.Event()
    remote: Remote = spec.scheme.open(spec, retry_timeout=retry_timeout, create=create, cancel=cancel)
    if spec.bandwidth:
        remote = Throttled(remote, spec.bandwidth, cancel)
    return Retrying(remote, retry_timeout, cancel)
