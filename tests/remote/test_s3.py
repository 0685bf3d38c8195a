"""S3 through a faulty link, odd servers and wrong settings."""

import math
import random
import threading
import traceback
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.proxy import CUT_BODY, DROP, FLIP_UPLOAD, LOSE_REPLY, Gate

from ckptfs.errors import Cancelled, Unreachable, UsageError
from ckptfs.remote import AlreadyExists, Denied, RemoteSpec, open_remote, refuses_overwrites
from ckptfs.remote.base import Parts

DATA = random.Random(0).randbytes(1_500_000)
CRC32 = "x-amz-checksum-crc32"


@pytest.fixture
def remote(proxy):
    return open_remote(RemoteSpec(proxy.url))


@pytest.fixture
def minio(s3):
    if not s3.server.is_minio:
        pytest.skip("moto checks neither checksums nor credentials")


def test_passing_faults_are_invisible(remote, proxy):
    for fault in (500, 503, 409, DROP, LOSE_REPLY, CUT_BODY, (400, "RequestTimeout")):
        for method in ("PUT", "GET", "DELETE"):
            proxy.inject(fault, method=method)
        remote.put("k", DATA, exclusive=True)
        assert remote.get("k", 7, 900_000) == DATA[7:900_007]
        remote.delete("k")
        assert [each.fault for each in proxy.requests].count(fault) == 3
    assert proxy.bucket.objects() == {}


def test_a_lost_refusal_is_still_a_refusal(remote, proxy):
    remote.put("k", b"theirs")
    proxy.inject(LOSE_REPLY, method="PUT")
    with pytest.raises(AlreadyExists):
        remote.put("k", b"ours", exclusive=True)


def test_a_listing_goes_on_after_a_failed_page(remote, proxy):
    names = [f"p/{number}" for number in range(7)]
    for name in names:
        remote.put(name, b"")
    proxy.bucket.write("q/", b"")
    proxy.bucket.client.put_object(Bucket=proxy.bucket.name, Key=f"{proxy.bucket.prefix}2/other")
    remote._inner._client.meta.events.register(
        "provide-client-params.s3.ListObjectsV2", lambda params, **_: params.update(MaxKeys=3)
    )
    fault = proxy.inject(CUT_BODY, when=lambda request: "continuation-token" in request.query)
    assert [info.key for info in remote.list()] == names
    assert fault in [each.fault for each in proxy.requests]


@pytest.mark.parametrize("page", [b"<html><body>Sign in</body></html>", b"<!doctype html><br>"])
def test_an_answer_that_is_no_listing_is_not_an_empty_remote(proxy, page):
    proxy.inject(page, method="GET")
    with pytest.raises(Unreachable):
        list(open_remote(RemoteSpec(proxy.url), retry_timeout=0).list())


def test_retries_leave_the_callers_random_numbers_alone(proxy):
    remote, before = open_remote(RemoteSpec(proxy.url)), random.getstate()
    proxy.inject(503, times=2, method="PUT")
    remote.put("k", b"1")
    assert len(proxy.seen("PUT")) == 3 and random.getstate() == before


def test_an_outage_ends_in_an_error_or_is_waited_out_or_cancelled(proxy):
    cancel = threading.Event()
    patient = open_remote(RemoteSpec(proxy.url), retry_timeout=math.inf, cancel=cancel)
    with ThreadPoolExecutor(1) as pool:
        with proxy.outage():
            upload = pool.submit(patient.put, "k", DATA)
            with pytest.raises(Unreachable, match=proxy.url):
                open_remote(RemoteSpec(proxy.url), retry_timeout=0.2).get("k")
            assert not upload.done()
        upload.result(30)
        with proxy.outage():
            download = pool.submit(patient.get, "k")
            threading.Timer(0.1, cancel.set).start()
            assert isinstance(download.exception(30), Cancelled)
    assert proxy.bucket.read("k") == DATA


def test_cancel_stops_an_upload_on_a_slow_link(proxy):
    cancel = threading.Event()
    remote = open_remote(RemoteSpec(proxy.url), cancel=cancel)
    proxy.bandwidth = 10e6
    threading.Timer(0.2, cancel.set).start()
    with pytest.raises(Cancelled):
        remote.put("k", bytes(100 << 20))
    assert proxy.bucket.objects() == {}


def test_a_paused_writer_loses_its_key(remote, proxy):
    gate = proxy.inject(Gate(), method="PUT")
    with ThreadPoolExecutor(1) as pool:
        paused = pool.submit(remote.put, "k", b"old", exclusive=True)
        assert gate.reached.wait(30)
        remote.put("k", b"new", exclusive=True)
        gate.opened.set()
        assert isinstance(paused.exception(30), AlreadyExists)


def test_a_put_is_one_request_with_one_checksum_and_no_trailer(remote, proxy, minio):
    remote.put("large", DATA)
    remote.put("small", b"1")
    large, small = (each.headers for each in proxy.requests)
    assert large["x-amz-content-sha256"] == "UNSIGNED-PAYLOAD"
    assert CRC32 in large
    assert not {"content-md5", "x-amz-trailer", "content-encoding"} & large.keys()
    assert "expect" in large and "expect" not in small


def test_bytes_changed_on_the_way_up_are_sent_again(remote, proxy, minio):
    proxy.inject(FLIP_UPLOAD, method="PUT")
    remote.put("k", DATA, exclusive=True)
    assert [each.status for each in proxy.requests] == [400, 200]
    assert proxy.bucket.read("k") == DATA


@pytest.mark.parametrize(("error", "statuses"), [(0, [200]), (1, [400, 200])])
def test_a_known_checksum_is_used_and_a_wrong_one_costs_one_attempt(remote, proxy, minio, error, statuses):
    remote.put("k", Parts([b"head", DATA, b"end"], {1: zlib.crc32(DATA) ^ error}), exclusive=True)
    assert [each.status for each in proxy.requests] == statuses
    assert proxy.bucket.read("k") == b"head" + DATA + b"end"


@pytest.mark.parametrize("refusal", [501, (400, "InvalidArgument")])
def test_a_server_that_refuses_crc32_gets_md5(remote, proxy, minio, refusal):
    proxy.inject(refusal, times=99, when=lambda request: CRC32 in request.headers)
    remote.put("a", DATA, exclusive=True)
    proxy.inject(FLIP_UPLOAD, method="PUT")
    remote.put("b", DATA, exclusive=True)
    assert [each.status for each in proxy.requests][1:] == [200, 400, 200]
    assert proxy.bucket.read("b") == DATA
    assert refuses_overwrites(remote)


def test_a_server_that_stores_other_bytes_without_checking_is_caught(proxy):
    remote = open_remote(RemoteSpec(proxy.url), retry_timeout=0)
    proxy.hidden_headers.add(CRC32)
    gate = proxy.inject(Gate(), method="GET")
    with ThreadPoolExecutor(1) as pool:
        upload = pool.submit(remote.put, "k", DATA, exclusive=True)
        assert gate.reached.wait(30)
        proxy.bucket.write("k", b"16e360\r\n" + DATA)
        gate.opened.set()
        assert "reads back changed" in str(upload.exception(30))
    remote.put("k", DATA, exclusive=True)
    assert "content-md5" in proxy.requests[-1].headers
    assert proxy.bucket.read("k") == DATA


def test_a_server_without_conditional_put_works_and_is_known_not_to_fence(remote, proxy):
    proxy.inject(501, times=99, when=lambda request: "if-none-match" in request.headers)
    assert not refuses_overwrites(remote)
    assert proxy.bucket.objects() == {}


def test_a_refusal_for_another_reason_does_not_weaken_later_puts(remote, proxy):
    proxy.inject(501, times=3, method="PUT")
    with pytest.raises(UsageError, match="NotImplemented"):
        remote.put("k", b"1", exclusive=True)
    remote.put("k", b"1", exclusive=True)
    assert {"if-none-match", CRC32} <= proxy.seen("PUT")[-1].headers.keys()


def test_a_denied_delete_is_not_repeated(remote, proxy):
    proxy.inject(403, method="DELETE")
    with pytest.raises(Denied, match="Object Lock"):
        remote.delete("k")
    assert len(proxy.requests) == 1


def test_storage_class_is_for_packs_and_encryption_for_everything(proxy):
    remote = open_remote(RemoteSpec(proxy.url, storage_class="standard-ia", kms_key="alias/mine"))
    proxy.inject(403, times=2)
    for key in ("packs/1", "snapshots/1"):
        with pytest.raises(Denied):
            remote.put(key, b"1")
    sent = [each.headers for each in proxy.requests]
    assert [each.get("x-amz-storage-class") for each in sent] == ["STANDARD_IA", None]
    assert [each["x-amz-server-side-encryption"] for each in sent] == ["aws:kms"] * 2
    assert sent[0]["x-amz-server-side-encryption-aws-kms-key-id"] == "alias/mine"


def test_a_remote_has_its_own_endpoint_and_profile(s3, proxy, tmp_path, monkeypatch):
    keys = tmp_path / "credentials"
    keys.write_text(
        f"[other]\naws_access_key_id={s3.server.access_key}\naws_secret_access_key={s3.server.secret_key}\n"
    )
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(keys))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    open_remote(RemoteSpec(s3.url, endpoint=s3.endpoint, profile="other")).put("k", b"1")
    assert s3.read("k") == b"1"
    assert proxy.requests == []


def test_a_missing_bucket_is_named_and_not_created(s3):
    remote = open_remote(RemoteSpec("s3://no-such-bucket/x"), create=True)
    for call in (lambda: remote.put("k", DATA), lambda: remote.get("k"), lambda: list(remote.list())):
        with pytest.raises(UsageError, match=r"no-such-bucket.*does not exist"):
            call()


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "hunter2"}, "credentials are wrong"),
        ({"AWS_ACCESS_KEY_ID": "hunter2"}, "credentials are wrong"),
        ({"AWS_ACCESS_KEY_ID": "hunter2\nx"}, "line break"),
        ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "no credentials"),
        ({"AWS_SECRET_ACCESS_KEY": ""}, "no credentials"),
        ({"AWS_PROFILE": "absent"}, "profile is not defined"),
        ({"AWS_ENDPOINT_URL": "hunter2"}, "AWS_ENDPOINT_URL takes a URL"),
        ({"AWS_ENDPOINT_URL": "http://me:hunter2@{address}"}, "has credentials"),
    ],
)
def test_wrong_settings_get_a_sentence_without_the_secret(s3, minio, monkeypatch, changes, expected):
    for name, value in changes.items():
        monkeypatch.setenv(name, value.format(address=s3.endpoint.removeprefix("http://")))
    with pytest.raises(UsageError, match=expected) as caught:
        open_remote(RemoteSpec(s3.url), retry_timeout=1).put("k", DATA)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
