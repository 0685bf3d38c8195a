"""Makes TLS cheaper for a client that has hundreds of connections, each with bodies of megabytes."""

import _ssl
import io
import os
import ssl
import threading
from typing import Any

from ckptfs.remote.s3 import _records

HAS_NATIVE_READS = _records.attach(_ssl._SSLSocket, getattr(_ssl, "__file__", None))  # type: ignore[attr-defined]
"""False where OpenSSL is linked into Python and hidden. Downloads then take more CPU."""


def economize(context: ssl.SSLContext) -> None:
    """Make a client's context parse a bundle of authorities once, and not for each connection."""
    load, loaded, lock = context.load_verify_locations, set(), threading.Lock()

    def load_once(cafile: str | None = None, *others: Any) -> None:
        key = (cafile, cafile and os.stat(cafile).st_ctime_ns, others)  # It may be renewed under a mount.
        with lock:
            if key not in loaded:
                load(cafile, *others)
                loaded.add(key)

    context.load_verify_locations = load_once  # type: ignore[method-assign, assignment]
    if HAS_NATIVE_READS:
        context.sslsocket_class = _Socket


class _Socket(ssl.SSLSocket):
    def recv_into(self, buffer: Any, nbytes: int | None = None, flags: int = 0) -> int:
        """Fill a large buffer in native code.

        A buffered reader offers more than its own buffer only if it is going to wait for all of that.
        """
        done = super().recv_into(buffer, nbytes, flags)
        if done and nbytes is None and len(buffer) > io.DEFAULT_BUFFER_SIZE:
            done += _records.read_into(self._sslobj, memoryview(buffer)[done:])  # type: ignore[attr-defined]
        return done
