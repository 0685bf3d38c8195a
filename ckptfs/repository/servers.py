"""How the nodes of `--catalog auto` choose a host for their catalog, and find it.

A node becomes the host by creating the next `servers/N`, which only one can do, and then rewrites that object
as a heartbeat. This decides only who starts a server. The volume's lease still decides who may write, so two
servers at once can fail a job, and cannot harm the volume.
"""

import time
from contextlib import suppress
from ipaddress import ip_address
from typing import NamedTuple

from ckptfs.errors import Damaged
from ckptfs.remote import AlreadyExists, Denied, NotFound
from ckptfs.repository import keys
from ckptfs.repository.repository import Repository
from ckptfs.repository.schema import JoinRequest, Server

_MAX_BYTES = 1 << 14


class Newest(NamedTuple):
    number: int
    server: Server


NONE = Newest(0, Server("", "an unknown host", "", 0, "", 0, 30, stopped=True))
"""What a remote has before its first server."""


def newest(repository: Repository) -> Newest:
    """Return the newest server. One whose object is damaged is waited out like one that is starting."""
    while True:
        listed = {keys.server_number(each.key): each for each in repository.objects(keys.SERVERS)}
        if not (number := max(listed, default=0)):
            return NONE
        try:
            server = repository.read_note(listed[number].key, Server)
            if getattr(ip_address(server.address), "scope_id", None):  # Only digits may reach the URL.
                raise ValueError(server.address)
            return Newest(number, server)
        except NotFound:  # A later host has deleted it.
            time.sleep(0.1)
        except (Damaged, ValueError):
            return Newest(number, Server("", NONE.server.host, "", 0, "", listed[number].modified, 30, False))


def claim(repository: Repository, number: int, server: Server) -> bool:
    """Try to become the host. The second look is for a number that was used and deleted meanwhile."""
    try:
        repository.write_note(keys.server_key(number), server, exclusive=True)
    except AlreadyExists:
        return False
    return newest(repository) == (number, server)


def announce(repository: Repository, number: int, server: Server) -> None:
    repository.write_note(keys.server_key(number), server)


def delete_before(repository: Repository, number: int) -> None:
    """Delete the objects of earlier servers, and the requests to them."""
    with suppress(Denied):
        for each in list(repository.objects(keys.SERVERS)):
            if keys.exact_epoch(each.key, keys.SERVERS) < number:
                repository.delete(each.key)


def ask_to_join(repository: Repository, number: int, request: JoinRequest) -> None:
    repository.write_note(keys.join_key(number, request.user), request)


def withdraw(repository: Repository, number: int, user: str) -> None:
    with suppress(Denied):
        repository.delete(keys.join_key(number, user))


def new_requests(repository: Repository, number: int, seen: set[str]) -> dict[str, JoinRequest | None]:
    """Return the requests to this server whose keys are not among `seen`. One that is unfit is None."""
    found: dict[str, JoinRequest | None] = {}
    for each in repository.objects(keys.SERVERS):
        if each.key.startswith(keys.join_key(number, "")) and each.key not in seen:
            found[each.key] = None
            with suppress(Damaged):
                if each.size <= _MAX_BYTES:
                    found[each.key] = repository.read_note(each.key, JoinRequest)
    return found
