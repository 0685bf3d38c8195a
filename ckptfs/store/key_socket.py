"""How a live mount lends the volume's key to the commands that run beside it.

The socket is in the store, which only its owner and root may enter. They can read the mount's memory anyway.
"""

import os
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

from ckptfs.linux.sockets import short_address

SOCKET = "key.socket"
_WAIT_SECONDS = 5.0


def lend(store: Path, secret: bytes) -> None:
    """Answer each connection with the key, for as long as this process lives."""
    (store / SOCKET).unlink(missing_ok=True)
    server = socket.socket(socket.AF_UNIX)
    with short_address(store / SOCKET) as name:
        server.bind(name)
    os.chmod(store / SOCKET, 0o600)
    server.listen(128)

    def serve() -> None:
        while True:
            try:
                with server.accept()[0] as command:
                    command.send(secret, socket.MSG_NOSIGNAL)
            except OSError:  # The command has gone, or this process is out of descriptors for the moment.
                time.sleep(0.05)

    threading.Thread(target=serve, name="key", daemon=True).start()


def borrow(store: Path) -> bytes | None:
    with suppress(OSError), socket.socket(socket.AF_UNIX) as mount, short_address(store / SOCKET) as name:
        mount.settimeout(_WAIT_SECONDS)
        mount.connect(name)
        return mount.recv(1024)
    return None
