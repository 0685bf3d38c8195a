"""Google Cloud Storage and Azure through a faulty link."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from support.clouds import is_listing
from support.mounts import eventually
from support.proxy import CUT_BODY, DROP, FLIP_UPLOAD, LOSE_REPLY, TRICKLE_BODY, Gate

from ckptfs.errors import Cancelled, Unreachable, UsageError
from ckptfs.remote import AlreadyExists, RemoteSpec, open_remote
from ckptfs.remote.base import Parts

DATA = random.Random(0).randbytes(1_500_000)


@pytest.fixture
def link(cloud, proxy_for):
    return proxy_for(cloud)


@pytest.fixture
def remote(link):
    return open_remote(RemoteSpec(link.url))


@pytest.fixture
def impatient(link):
    return open_remote(RemoteSpec(link.url), retry_timeout=0)


def has_body(request):
    return int(request.headers.get("content-length", 0)) >= len(DATA)


def test_passing_faults_are_invisible(remote, link):
    for fault in (500, 503, 429, 408, DROP, LOSE_REPLY):
        link.inject(fault, when=has_body)
        for method in ("GET", "DELETE"):
            link.inject(fault, method=method)
        remote.put("k", Parts([DATA[:9], b"", bytearray(DATA[9:])]), exclusive=True)
        link.inject(CUT_BODY, method="GET")
        assert remote.get("k", 7, 900_000) == DATA[7:900_007]
        remote.delete("k")
        assert [each.fault for each in link.requests].count(fault) == 3
    assert list(remote.list()) == []


def test_an_attempt_is_one_request(impatient, link):
    """The libraries would retry by themselves, for minutes and deaf to a cancel."""
    impatient.put("k", DATA)
    for fault in (503, DROP, CUT_BODY):
        for call in (impatient.get, lambda key: list(impatient.list(key))):
            link.requests.clear()
            link.inject(fault)
            with pytest.raises(Unreachable):
                call("k")
            assert len(link.requests) == 1


def test_a_lost_refusal_is_still_a_refusal_and_a_paused_writer_loses(remote, link):
    gate = link.inject(Gate())
    with ThreadPoolExecutor(1) as pool:
        paused = pool.submit(remote.put, "k", b"old", exclusive=True)
        assert gate.reached.wait(30)
        remote.put("k", b"new", exclusive=True)
        gate.opened.set()
        assert isinstance(paused.exception(30), AlreadyExists)
    link.inject(LOSE_REPLY)
    with pytest.raises(AlreadyExists):
        remote.put("k", b"third", exclusive=True)


def test_bytes_changed_on_the_way_up_are_sent_again(remote, link):
    link.inject(FLIP_UPLOAD, when=has_body)
    remote.put("k", DATA)
    assert len(list(filter(has_body, link.requests))) == 2
    assert remote.get("k") == DATA


@pytest.mark.parametrize("answer", [b"<html><body>Sign in</body></html>", b"{}", b" ", (404, "NoRoute")])
def test_a_gateways_answer_is_not_taken_for_the_stores(impatient, link, answer):
    impatient.put("k", b"0123456789")
    link.inject(answer, times=99)
    for call in (
        lambda: impatient.get("k"),
        lambda: impatient.get("k", 0, 2),
        lambda: impatient.get("k", 3, 0),
        lambda: list(impatient.list()),
        lambda: impatient.put("k", b"1"),
        lambda: impatient.put("k", DATA),
    ):
        with pytest.raises(Unreachable):
            call()


def test_another_range_is_not_taken_for_the_one_asked_for(remote, link):
    remote.put("k", b"0123456789")
    for stated, body in (("bytes 0-2/10", b"012"), ("bytes 4-5/10", b"45")):

        def changed(status, headers, _, stated=stated, body=body):
            kept = {name: value for name, value in headers.items() if name.lower() != "content-range"}
            return status, kept | {"Content-Range": stated}, body

        link.inject(changed)
        assert remote.get("k", 4, 3) == b"456"


def test_a_listing_goes_on_after_a_failed_page(remote, link):
    names = [f"p/{number}" for number in range(7)]
    for name in names:
        remote.put(name, b"")
    open_remote(RemoteSpec(f"{link.url}2")).put("other", b"")
    service = remote._inner._service
    if link.url.startswith("gs:"):
        page = service.page
        service.page = lambda *arguments: page(*arguments, most=3)
    else:
        listed = service._container.list_blobs
        service._container.list_blobs = lambda *args, **more: listed(*args, results_per_page=3, **more)
    link.inject(CUT_BODY, when=lambda request: "pageToken" in request.query or "marker" in request.query)
    assert [info.key for info in remote.list()] == names
    assert [each.fault for each in link.requests if is_listing(each)][:3] == [None, CUT_BODY, None]


def test_a_full_window_is_in_flight_at_once_and_its_connections_are_kept(remote, link, monkeypatch):
    remote.put("k", b"0123456789")
    accepted, accept = [], link.get_request
    monkeypatch.setattr(link, "get_request", lambda: accepted.append(1) or accept())
    with ThreadPoolExecutor(128) as pool:
        for _ in range(2):
            link.requests.clear()
            gate = link.inject(Gate(), times=128)
            reads = pool.map(lambda _: remote.get("k", 2, 3), range(128))
            eventually(lambda: len(link.requests) == 128)
            gate.opened.set()
            assert set(reads) == {b"234"}
    assert len(accepted) <= 128


def test_cancel_stops_an_upload_on_a_slow_link(link):
    cancel = threading.Event()
    remote = open_remote(RemoteSpec(link.url), cancel=cancel)
    link.bandwidth = 1e6
    with ThreadPoolExecutor(1) as pool:
        upload = pool.submit(remote.put, "k", bytes(60 << 20))
        eventually(lambda: any(each.uploaded > 100_000 for each in link.requests))
        cancel.set()
        assert isinstance(upload.exception(10), Cancelled)
    link.down = True


@pytest.mark.slow
def test_a_trickle_is_replaced(link):
    remote = open_remote(RemoteSpec(link.url), retry_timeout=5)
    remote.put("k", DATA)
    link.inject(TRICKLE_BODY)
    assert remote.get("k", 0, 999) == DATA[:999]


def test_a_missing_bucket_is_named_and_not_created(cloud):
    remote = open_remote(RemoteSpec(replace(cloud, name="no-such-bucket").url), create=True)
    for call in (
        lambda: remote.put("k", b"1"),
        lambda: remote.get("k"),
        lambda: remote.delete("k"),
        lambda: list(remote.list()),
    ):
        with pytest.raises(UsageError, match=r"no-such-bucket.*does not exist"):
            call()


def test_a_netrc_does_not_replace_the_credentials(remote, link, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login me password hunter2\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    remote.put("k", b"1")
    assert not link.requests[-1].headers.get("authorization", "").startswith("Basic")


def test_the_storage_class_is_for_packs(link):
    name = "nearline" if link.url.startswith("gs:") else "cool"
    remote = open_remote(RemoteSpec(link.url, storage_class=name))
    for key in ("packs/1", "snapshots/1"):
        remote.put(key, b"1")
    assert [link.bucket.storage_class(key) for key in ("packs/1", "snapshots/1")] == [
        name.upper(),
        "HOT" if name == "cool" else "STANDARD",
    ]
