"""Chooses the one address on which a private catalog listens."""

import re
from collections.abc import Sequence
from ipaddress import ip_network

from ckptfs.errors import UsageError
from ckptfs.linux import network
from ckptfs.linux.network import Address

_FORMS = "an interface such as eth0, a network such as 10.0.0.0/8, or an address"


def parse(value: object) -> str:
    text = value.strip() if isinstance(value, str) else ""
    try:
        if ip_network(text, strict=False).network_address.is_unspecified and "/" not in text:
            raise UsageError(f"{value!r} stands for every address, and the catalog takes one. Give {_FORMS}.")
    except ValueError:
        if not re.fullmatch(r"[A-Za-z][\w.-]{0,14}", text):
            raise UsageError(f"{value!r} cannot be read. Give {_FORMS}.") from None
    return text


def choose(wanted: str, interfaces: Sequence[tuple[str, Address]]) -> str:
    """Return the first address of the interface, or in the network, that `wanted` names."""
    try:
        found = [address for _, address in interfaces if address in ip_network(wanted, strict=False)]
    except ValueError:
        found = [address for name, address in interfaces if name == wanted]
    if not found:
        raise UsageError(
            f"This node has no address for --catalog-address {wanted}. It has {_listed(interfaces)}."
        )
    return str(found[0])


def guess(
    interfaces: Sequence[tuple[str, Address]], of_host_name: Sequence[Address], default: Sequence[str]
) -> str:
    """Return the address of the host's name, or else of the default route. A public one is never guessed."""
    own = [address for _, address in interfaces]
    routed = [address for name, address in interfaces if name in default]
    for address in (*of_host_name, *routed):
        if address in own and not (address.is_loopback or address.is_global):
            return str(address)
    if all(address.is_loopback for address in own):
        return "127.0.0.1"
    raise UsageError(
        f"It is not clear where the catalog should listen: this node has {_listed(interfaces)}. "
        f"Pass --catalog-address with {_FORMS}."
    )


def of_this_node(wanted: str | None) -> str:
    if wanted:
        return choose(wanted, network.interfaces())
    return guess(network.interfaces(), network.of_host_name(), network.default_interfaces())


def _listed(interfaces: Sequence[tuple[str, Address]]) -> str:
    return ", ".join(f"{address} on {name}" for name, address in interfaces) or "none"
