"""Credentials that expire, are replaced, or are late."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from support.live import live, noise
from support.mounts import ckptfs, eventually
from support.proxy import Credentials

from ckptfs.errors import CkptfsError
from ckptfs.remote import Denied, RemoteSpec, open_remote

EXPIRED, REVOKED = (400, "ExpiredToken"), (403, "InvalidAccessKeyId")


@pytest.fixture
def keys(proxy, tmp_path, monkeypatch):
    keys = Credentials(proxy, tmp_path / "credentials")
    for name, value in keys.env.items():
        monkeypatch.setenv(name, value)
    return keys


def failure(url, retry_timeout=0):
    """What a listing raises."""
    with pytest.raises(Exception) as caught:
        list(open_remote(RemoteSpec(url), retry_timeout=retry_timeout).list())
    assert isinstance(caught.value, CkptfsError)
    return caught.value


def refused(proxy, method, key=""):
    return [each for each in proxy.seen(method, key) if each.access_key in proxy.refused_keys and each.fault]


def test_a_mount_rides_out_the_gap_between_expiry_and_new_credentials(proxy, keys, tmp_path):
    with ThreadPoolExecutor(1) as pool, live(tmp_path, remote=proxy.url, seconds=90) as mount:
        for number, refusal in enumerate((REVOKED, EXPIRED)):  # At first, the worker has made no request.
            cold = mount.dir / f"cold-{number}.bin"
            cold.write_bytes(noise(100_000, number))
            mount.cool(cold)
            keys.expire(refusal)
            proxy.requests.clear()
            read = pool.submit(cold.read_bytes)
            (mount.dir / f"new-{number}.bin").write_bytes(noise(100_000, 7 + number))
            eventually(lambda: refused(proxy, "GET", "packs/") and refused(proxy, "PUT"))
            keys.renew()
            assert read.result(30) == noise(100_000, number)
            mount.node.sync()


@pytest.mark.parametrize("meanwhile", ["", "[default]\naws_access_key_id=half", "[defau"])
def test_a_file_that_is_rewritten_in_place_is_read_again(proxy, keys, meanwhile):
    remote = open_remote(RemoteSpec(proxy.url))
    remote.put("k", b"1")
    keys.expire()
    keys.path.write_text(meanwhile)
    threading.Timer(0.8, keys.renew).start()
    assert remote.get("k") == b"1"


def test_a_revoked_session_is_denied_and_its_successor_is_used(proxy, keys):
    remote = open_remote(RemoteSpec(proxy.url))
    remote.put("k", b"1")
    keys.expire((403, "AccessDenied"))
    keys.renew()

    def works():
        try:
            return remote.get("k")
        except Denied:
            return None

    assert eventually(works, 10) == b"1"


def test_credentials_that_never_worked_or_cannot_change_are_tried_once(proxy, keys, monkeypatch):
    keys.expire(REVOKED)
    assert failure(proxy.url, 20).exit_code == 2
    keys.expire(EXPIRED)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", keys.key)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    assert "expired" in str(failure(proxy.url, 20))
    assert len(proxy.requests) == 2


@pytest.mark.parametrize("profile", [None, "default"])
def test_credentials_that_are_late_at_boot_are_waited_for(proxy, keys, monkeypatch, profile):
    with monkeypatch.context() as patch:
        patch.setenv("AWS_PROFILE", "mistyped")
        assert failure(proxy.url, 20).exit_code == 2
    keys.path.unlink()
    if profile:
        monkeypatch.setenv("AWS_PROFILE", profile)
    assert failure(proxy.url).exit_code == 3
    threading.Timer(0.3, keys.renew).start()
    assert list(open_remote(RemoteSpec(proxy.url)).list()) == []


@pytest.mark.parametrize(("expiry", "code"), [("2020-01-01T00:00:00Z", 3), ("soon", 2)])
def test_variables_past_their_expiry_get_one_sentence(s3, tmp_path, expiry, code):
    env = {"AWS_CREDENTIAL_EXPIRATION": expiry, "XDG_DATA_HOME": str(tmp_path)}
    said = ckptfs("ls", "--remote", s3.url, env=env, code=code).stderr
    assert "expir" in said.lower() and said.count("\n") == 1


@pytest.mark.parametrize("helper", ["echo hunter2", "false", "/no/such/helper"])
def test_a_failing_credential_process_is_a_passing_fault(proxy, keys, helper):
    keys.path.write_text(f"[default]\ncredential_process={helper}\n")
    error = failure(proxy.url)
    assert error.exit_code == 3 and "source of credentials" in str(error) and "hunter2" not in str(error)


@pytest.fixture
def sts(keys, tmp_path, monkeypatch):
    """The error codes with which STS answers before it gives out the keys."""
    codes = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            status, body = (
                200,
                (
                    f"<Response><AssumeRoleWithWebIdentityResult><Credentials><AccessKeyId>{keys.key}</AccessKeyId>"
                    "<SecretAccessKey>s</SecretAccessKey><SessionToken>t</SessionToken>"
                    "<Expiration>2999-01-01T00:00:00Z</Expiration></Credentials>"
                    "</AssumeRoleWithWebIdentityResult></Response>"
                ),
            )
            if codes:
                status, body = (
                    400,
                    f"<ErrorResponse><Error><Code>{codes.pop()}</Code></Error></ErrorResponse>",
                )
            self.send_response_only(status)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body.encode())

    keys.path.unlink()
    (tmp_path / "token").write_text("token")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL_STS", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))
        monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/trainer")
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield codes
        server.shutdown()


def test_a_throttled_sts_is_asked_again_and_a_refusing_one_is_not(proxy, sts, caplog):
    sts[:] = ["AccessDenied"] * 2
    assert failure(proxy.url, 20).exit_code == 2 and len(sts) == 1
    sts[:] = ["Throttling"] * 99
    assert failure(proxy.url).exit_code == 3
    sts[:] = ["Throttling", "IDPCommunicationError", "ExpiredTokenException"]
    assert list(open_remote(RemoteSpec(proxy.url)).list()) == []
    assert not caplog.records
