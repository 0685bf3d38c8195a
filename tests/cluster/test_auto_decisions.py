"""The choices behind `--catalog auto` that need no server."""

from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address

import pytest
from msgspec.structs import replace

from ckptfs.config import catalog_address
from ckptfs.errors import UsageError
from ckptfs.remote import RemoteSpec
from ckptfs.repository import servers
from ckptfs.repository.repository import Repository
from ckptfs.repository.schema import JoinRequest, Server
from ckptfs_lifecycle.cluster.hot_record import Entry, Fate, fate

LOOPBACK = [("lo", ip_address("127.0.0.1"))]
PUBLIC = [*LOOPBACK, ("eth0", ip_address("128.32.0.9"))]
INTERFACES = [*PUBLIC, ("docker0", ip_address("172.17.0.1")), ("ib0", ip_address("10.1.2.3"))]
SERVER = Server("a" * 32, "gpu-1", "127.0.0.1", 5000, "", 1000.0, 30, False)


@pytest.mark.parametrize("wanted", ["ib0", "10.0.0.0/8", "10.1.2.3", "10.1.9.9/16"])
def test_an_interface_a_network_or_an_address_is_chosen(wanted):
    assert catalog_address.choose(catalog_address.parse(wanted), INTERFACES) == "10.1.2.3"


@pytest.mark.parametrize("wanted", ["0.0.0.0", "::", "*", "", "a,b", "10.1.2.3:5432", 7, "eth7", "10.9.9.9"])
def test_every_address_and_one_that_is_not_here_are_refused(wanted):
    with pytest.raises(UsageError):
        catalog_address.choose(catalog_address.parse(wanted), INTERFACES)


def test_a_guess_is_never_public_nor_a_bridge_that_other_nodes_cannot_reach():
    named = [ip_address(each) for each in ("127.0.1.1", "10.9.9.9", "10.1.2.3")]
    assert catalog_address.guess(INTERFACES, named, ["eth0"]) == "10.1.2.3"
    assert catalog_address.guess(INTERFACES, named[:2], ["ib0"]) == "10.1.2.3"
    assert catalog_address.guess(LOOPBACK, [], []) == "127.0.0.1"
    with pytest.raises(UsageError, match=r"128\.32\.0\.9 on eth0.*--catalog-address"):
        catalog_address.guess(INTERFACES, [PUBLIC[1][1]], ["eth0"])


@pytest.fixture
def repository(tmp_path):
    return Repository.open(RemoteSpec(str(tmp_path)))


def test_one_of_many_nodes_becomes_the_host(repository):
    assert servers.newest(repository) == servers.NONE
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda n: servers.claim(repository, 1, replace(SERVER, host=str(n))), range(8)))
    assert won.count(True) == 1 and servers.newest(repository).server.host == str(won.index(True))


def test_a_node_that_was_paused_does_not_win_a_number_that_has_been_deleted(repository, tmp_path):
    servers.claim(repository, 1, SERVER)
    servers.ask_to_join(repository, 1, JoinRequest("node_" + "0" * 24, "", ""))
    (tmp_path / "servers/00000001-notes").write_text("somebody else's")
    servers.claim(repository, 2, SERVER)
    servers.delete_before(repository, 2)
    assert sorted(path.name for path in (tmp_path / "servers").iterdir()) == ["00000001-notes", "00000002"]
    assert not servers.claim(repository, 1, SERVER)


@pytest.mark.parametrize("address", ["/var/run/postgresql", "localhost", "127.0.0.1/x?y=", "::1%a/b?c=", ""])
def test_the_remote_can_name_only_an_ip_address(repository, address):
    servers.announce(repository, 1, replace(SERVER, address=address))
    number, found = servers.newest(repository)
    assert (number, found.address, found.port, found.stopped) == (1, "", 0, False)


def test_a_hot_file_goes_only_on_evidence():
    stamp = 10, 1, 1
    durable, unpublished = Entry(stamp, b"a", True, [(7, b"x")]), Entry(stamp, b"a", False, [(7, b"x")])
    for descends in (False, True):
        assert fate(durable, stamp, {7: b"x"}, descends=descends) is Fate.KEEP
        for entry, now in ((durable, (10, 2, 2)), (unpublished, stamp), (None, stamp)):
            assert fate(entry, now, {7: b"x"}, descends=descends) is Fate.SET_ASIDE
    for digests in ({}, {7: b"another writer's"}):
        assert fate(durable, stamp, digests, descends=True) is Fate.DROP
        assert fate(durable, stamp, digests, descends=False) is Fate.SET_ASIDE
