"""Requests that barely move are replaced, and those on a slow link are left alone."""

import shutil
import ssl
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from support import proxy as proxies
from support.live import live, noise
from support.proxy import CUT_BODY, TRICKLE_BODY, TRICKLE_HEADERS, TRICKLE_UPLOAD

from ckptfs.errors import CkptfsError, Unreachable
from ckptfs.remote import RemoteSpec, open_remote

DATA = noise(300_000)


@pytest.fixture
def pool(proxy):
    with ThreadPoolExecutor(8) as threads:
        yield threads
        proxy.down = True  # It ends what would trickle for hours.


def test_a_trickle_is_replaced_and_a_slow_link_is_not(proxy, pool, monkeypatch):
    remote = open_remote(RemoteSpec(proxy.url), retry_timeout=5)
    for key in ("headers", "body", "listed/1"):
        proxy.bucket.write(key, DATA)
    proxy.bucket.write("slow", DATA[:24_000])
    proxy.inject(TRICKLE_HEADERS, key="headers")
    proxy.inject(TRICKLE_BODY, key="body")
    proxy.inject(TRICKLE_BODY, when=lambda request: "listed" in request.query)
    proxy.inject(TRICKLE_HEADERS, method="DELETE")
    proxy.inject(TRICKLE_UPLOAD, key="upload")
    monkeypatch.setattr(proxies, "_BLOCK", 1000)
    monkeypatch.setattr(proxy, "pace", lambda way, size: time.sleep(0.3 * (size == 1000 and way == "down")))
    calls = {
        partial(remote.get, "headers", 5, 9): DATA[5:14],
        partial(remote.get, "body", 0, 999): DATA[:999],
        lambda: [each.key for each in remote.list("listed/")]: ["listed/1"],
        partial(remote.delete, "absent"): None,
        partial(remote.put, "upload", DATA * 30): None,
        partial(remote.get, "slow"): DATA[:24_000],  # It takes seven seconds.
    }
    assert list(pool.map(lambda call: call(), calls, timeout=40)) == list(calls.values())
    assert len(proxy.seen("GET", "slow")) == 1
    assert proxy.bucket.read("upload") == DATA * 30


@pytest.mark.slow
def test_a_cold_read_from_a_trickling_server_ends_near_its_timeout(proxy, pool, tmp_path):
    with live(tmp_path, remote=proxy.url, env={"CKPTFS_READ_TIMEOUT": "5s"}, seconds=60) as mount:
        (file := mount.dir / "cold.bin").write_bytes(DATA)
        mount.cool(file)
        proxy.inject(TRICKLE_BODY, times=99, method="GET", key="packs/")
        assert isinstance(pool.submit(file.read_bytes).exception(30), OSError)
        assert len(proxy.seen("GET", "packs/")) > 1
        proxy.heal()
        assert file.read_bytes() == DATA


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_a_request_is_watched_through_tls(proxy, pool, tmp_path, monkeypatch):
    pem, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    options = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", pem, "-keyout", key]
    subprocess.run([*command.split(), *options], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem, key)
    accept = proxy.get_request
    monkeypatch.setattr(proxy, "get_request", lambda: (context.wrap_socket(accept()[0], True), None))
    monkeypatch.setenv("AWS_CA_BUNDLE", str(pem))
    remote = open_remote(
        RemoteSpec(proxy.url, endpoint=proxy.endpoint.replace("http", "https")), retry_timeout=0
    )
    remote.put("k", DATA * 5)
    assert remote.get("k") == DATA * 5
    proxy.inject(CUT_BODY)
    with pytest.raises(Unreachable):
        remote.get("k")
    assert remote.get("k", 7, 99_999) == DATA[7:100_006]
    monkeypatch.delenv("AWS_CA_BUNDLE")
    with pytest.raises(CkptfsError, match=r"(?i)certificate"):
        open_remote(
            RemoteSpec(proxy.url, endpoint=proxy.endpoint.replace("http", "https")), retry_timeout=0
        ).get("k")
    proxy.inject(TRICKLE_BODY)
    assert isinstance(pool.submit(remote.get, "k").exception(20), Unreachable)
