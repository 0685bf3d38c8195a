"""This machine's own addresses. Finding them sends no packet, except to resolve the host's name."""

import fcntl
import socket
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path

Address = IPv4Address | IPv6Address
_SIOCGIFADDR = 0x8915


def interfaces() -> list[tuple[str, Address]]:
    """Return each interface's first IPv4 address, and then the IPv6 addresses that are not link-local."""
    found: list[tuple[str, Address]] = []
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as asker:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # It has none.
                answer = fcntl.ioctl(asker, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))
                found.append((name, IPv4Address(answer[20:24])))
    found += [(row[-1], IPv6Address(bytes.fromhex(row[0]))) for row in _table("if_inet6")]
    return [(name, address) for name, address in found if address.version == 4 or not address.is_link_local]


def default_interfaces() -> list[str]:
    """Return the interfaces that have a default route."""
    return [row[0] for row in _table("route") if row[1] == row[7] == "00000000"]


def of_host_name() -> list[Address]:
    with suppress(OSError, ValueError):
        answers = socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM)
        return [ip_address(answer[4][0]) for answer in answers]
    return []


def free_port(address: str, *preferred: int) -> int:
    """Return the first of these ports that can be listened on, where 0 means any. Raises OSError if none."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    *others, last = preferred
    for port in others:
        with suppress(OSError):
            return free_port(address, port)
    with socket.socket(family) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind((address, last))
        return int(probe.getsockname()[1])


def _table(name: str) -> list[list[str]]:
    with suppress(OSError):
        return [line.split() for line in Path("/proc/self/net", name).read_text().splitlines()]
    return []
