"""How a private catalog's server closes."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.mounts import eventually

from ckptfs.catalog import private_access
from ckptfs.catalog.private_access import Login
from ckptfs.catalog.private_programs import find_programs
from ckptfs.catalog.private_server import PrivateServer
from ckptfs.errors import Unreachable
from ckptfs.linux.locks import locked
from ckptfs.linux.network import free_port
from ckptfs.repository.certificate import new_certificate


@pytest.fixture
def served(tmp_path):
    (log := tmp_path / "log").touch()
    certificate, key = new_certificate("ckptfs test")
    (pin := tmp_path / "pin").write_text(certificate)
    with locked(tmp_path / "lock") as lock:
        server, login = PrivateServer(tmp_path / "server", find_programs(), log, lock), Login.new()
        server.create(certificate, key)
        server.start("127.0.0.1", port := free_port("127.0.0.1", 0, 0))
        try:
            assert server.admit(login.user, login.verifier())
            yield server, private_access.pinned(login.url("127.0.0.1", port), pin)
        finally:
            server.stop()


def test_a_node_that_has_a_session_is_never_refused_another_and_then_the_server_closes(served):
    (server, url), done = served, threading.Event()

    def try_to_close():
        while not done.is_set():
            assert not server.close_if_unused()

    with ThreadPoolExecutor(1) as host, private_access.connect(url):
        closing = host.submit(try_to_close)
        try:
            for _ in range(20):
                private_access.connect(url).close()
        finally:
            done.set()
        closing.result()
    eventually(server.close_if_unused)
    with pytest.raises(Unreachable):
        private_access.connect(url)
