"""Reporting a mount's state to systemd, as sd_notify(3) does."""

import logging
import os
import socket

log = logging.getLogger(__name__)


def notify(*assignments: str) -> None:
    """Send assignments such as READY=1 to the service manager, if there is one."""
    address = os.environ.get("NOTIFY_SOCKET", "")
    if not address.startswith(("/", "@")):
        return
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.settimeout(5)
            channel.sendto("\n".join(assignments).encode(), address.replace("@", "\0", address[0] == "@"))
    except OSError as error:
        log.warning("The service manager could not be told %s: %s.", assignments[0], error)
