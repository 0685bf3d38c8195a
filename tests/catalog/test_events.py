"""Events between two openings of one catalog, which share nothing but the database and its sockets."""

import threading
from contextlib import contextmanager

import pytest
from support.mounts import eventually

from ckptfs.catalog.events import Topic
from ckptfs.catalog.state import SYNC_DONE
from ckptfs.store.store import Store

HOUR = 3600


@contextmanager
def two_catalogs(path, url):
    flags = {"catalog": url} if url else {}
    with Store(path, flags, create=True) as one, Store(path, flags) as other:
        yield one.catalog, other.catalog


@pytest.fixture
def catalogs(tmp_path, new_catalog):
    """The store's path is too long for a socket's address."""
    with two_catalogs(tmp_path / ("long" * 40), new_catalog()) as both:
        yield both


@contextmanager
def waiting(catalog, poll):
    """Wait for SYNC_DONE in the background. The block starts once the wait listens, and must end the wait."""
    looks = []

    def is_done():
        looks.append(done := catalog.get(SYNC_DONE))
        return done

    waiter = threading.Thread(
        target=lambda: catalog.events.wait_for(Topic.SYNC_DONE, is_done, poll=poll), daemon=True
    )
    waiter.start()
    eventually(lambda: len(looks) > 1)  # A listener that has started makes its waiters look again.
    yield
    waiter.join(60)
    assert not waiter.is_alive()


def test_an_event_wakes_a_waiter_that_polls_once_an_hour(catalogs):
    waiter, writer = catalogs
    with waiting(waiter, HOUR), waiting(writer, HOUR):
        writer.set(SYNC_DONE, 1)


def test_the_poll_covers_a_lost_event(catalogs):
    waiter, writer = catalogs
    with waiting(waiter, 0.1), writer.write() as tx:
        tx.set(SYNC_DONE, 1)
        tx.topics.clear()


def test_a_waiter_listens_again_after_its_connection_is_ended(tmp_path, postgres):
    listeners = "FROM pg_stat_activity WHERE query LIKE 'LISTEN%'"
    with two_catalogs(tmp_path / "store", postgres.catalog()) as (waiter, writer), waiting(waiter, HOUR):
        assert postgres.sql(f"SELECT pg_terminate_backend(pid) {listeners}")
        writer.set(SYNC_DONE, 1)


def test_a_server_that_refuses_the_event_fails_no_commit(tmp_path, catalog_url):
    with two_catalogs(tmp_path / "store", catalog_url) as (reader, writer):
        with writer.write() as tx:
            tx.set(SYNC_DONE, 1)
            tx.topics.add("longer than a notification may be" * 1000)
        assert reader.get(SYNC_DONE) == writer.get(SYNC_DONE) == 1


def test_a_listener_that_has_stopped_reading_holds_up_no_commit(tmp_path):
    with two_catalogs(tmp_path / "store", None) as (stopped, writer), stopped._engine.listen() as receive:
        for number in range(2000):
            writer.set(SYNC_DONE, number)
        assert 0 < len(list(iter(lambda: receive(0.01), []))) < 2000


def test_many_changes_of_names_send_one_event(catalogs, monkeypatch):
    monkeypatch.setattr("ckptfs.catalog.events.CHANGE_EVENT_SECONDS", HOUR)
    catalog, sent = catalogs[0], []
    for number in range(3):
        with catalog.write() as tx:
            catalog.changes.note(1, b"%d" % number)
        sent += tx.topics
    assert sent == [Topic.NAMES_CHANGED]
