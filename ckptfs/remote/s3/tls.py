"""Makes TLS cheaper for a client that has hundreds of connections, each with bodies of megabytes."""

import io
import os
import ssl
import threading
from contextlib import suppress
from typing import Any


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
    context.sslsocket_class = _Socket


class _Socket(ssl.SSLSocket):
    def recv_into(self, buffer: Any, nbytes: int | None = None, flags: int = 0) -> int:
        """Fill a large buffer in one loop, where each record of 16 KiB would pass through three functions.

        A buffered reader offers more than its own buffer only if it is going to wait for all of that.
        """
        done = super().recv_into(buffer, nbytes, flags)
        if done and nbytes is None and (size := len(buffer)) > io.DEFAULT_BUFFER_SIZE:
            view, read = memoryview(buffer), self._sslobj.read  # type: ignore[attr-defined]
            with suppress(ssl.SSLEOFError):  # The next call finds the end, and the caller a short body.
                while done < size and (count := read(size - done, view[done:])):
                    done += count
        return done
