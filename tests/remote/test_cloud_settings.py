"""Credentials and options of gs:// and az://, and the services' documented errors, which a proxy imitates."""

import json
import ssl
import subprocess
import sys
import traceback
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import google.auth
import pytest
from azure import identity
from azure.core.credentials import AccessToken
from azure.storage.blob import generate_container_sas
from google.auth.credentials import Credentials
from google.auth.exceptions import DefaultCredentialsError
from support.clouds import ACCOUNT, KEY, Bucket

from ckptfs.config import volume
from ckptfs.errors import Unreachable, UsageError
from ckptfs.remote import Denied, NotFound, RemoteSpec, open_remote
from ckptfs.remote.base import FixedCredentials, NoCredentials
from ckptfs.remote.clouds.azure_account import Identity, open_container
from ckptfs.remote.storage import Storage

GCS_KEY = "projects/lab/locations/eu/keyRings/ring/cryptoKeys/runs"
STRING, NAME = "AZURE_STORAGE_CONNECTION_STRING", "AZURE_STORAGE_ACCOUNT"


def once(url, **options):
    return open_remote(RemoteSpec(url, **options), retry_timeout=0)


def fails(call, kind, words):
    with pytest.raises(kind, match=words) as caught:
        call()
    assert type(caught.value) is kind
    assert "hunter2" not in "".join(traceback.format_exception(caught.value)[-1:])
    assert caught.value.__cause__ is None


@pytest.fixture
def fake_azure(gcs_service, proxy_for):
    """A proxy that makes up all its answers, so that Azurite is not needed."""
    return proxy_for(Bucket("az", gcs_service))


def gcs_error(status, reason, message="hunter2"):
    body = json.dumps({"error": {"code": status, "message": message, "errors": [{"reason": reason}]}})
    return lambda *_: (status, {"Content-Type": "application/json"}, body.encode())


@pytest.mark.parametrize(
    ("answer", "kind", "words"),
    [
        (gcs_error(400, "invalid", "Provided CRC32C does not match"), Unreachable, "changed on their way"),
        (gcs_error(400, "invalid"), UsageError, "answers invalid"),
        (gcs_error(401, "authError"), Denied, "credentials are wrong"),
        (gcs_error(403, "forbidden"), Denied, "roles"),
        (gcs_error(403, "retentionPolicyNotMet"), Denied, "retention"),
        (gcs_error(403, "rateLimitExceeded"), Unreachable, "Try again"),
        (gcs_error(410, "gone"), Unreachable, "Try again"),
        (gcs_error(412, "orgPolicyConstraintFailed"), UsageError, "orgPolicy"),
        (gcs_error(503, "\x1b[2Jhunter2"), Unreachable, "answers 503"),
    ],
)
def test_what_cloud_storage_may_answer(gcs, proxy_for, answer, kind, words):
    proxy_for(gcs).inject(answer)
    fails(lambda: once(gcs.url).put("k", b"1", exclusive=True), kind, words)


def test_cloud_storages_own_word_for_a_missing_object_needs_no_listing(gcs, proxy_for):
    (link := proxy_for(gcs)).inject(lambda *_: (404, {}, b"No such object: bucket/k"))
    fails(lambda: once(gcs.url).get("k"), NotFound, "is missing")
    assert len(link.requests) == 1


@pytest.mark.parametrize(
    ("answer", "kind", "words"),
    [
        ((403, "AuthenticationFailed"), Denied, "AZURE_STORAGE"),
        ((403, "AuthorizationPermissionMismatch"), Denied, "role"),
        ((404, "BlobNotFound"), NotFound, "is missing"),
        ((404, "ContainerNotFound"), UsageError, "container does not exist"),
        ((409, "BlobArchived"), UsageError, "Rehydrate"),
        ((409, "BlobImmutableDueToPolicy"), Denied, "immutability"),
        ((412, "LeaseIdMissing"), Denied, "lease"),
        ((500, "OperationTimedOut"), Unreachable, "Try again"),
        ((503, "ServerBusy"), Unreachable, "Try again"),
    ],
)
def test_what_azure_may_answer(fake_azure, answer, kind, words):
    fake_azure.inject(answer)
    fails(lambda: once(fake_azure.url).get("k"), kind, words)
    assert len(fake_azure.requests) == 1


def test_azures_exclusive_put_is_conditional_signed_and_checksummed(fake_azure):
    fake_azure.inject((201, "Created"))
    once(fake_azure.url).put("k", b"1", exclusive=True)
    sent = fake_azure.requests[0].headers
    assert (sent["if-none-match"], sent["content-md5"]) == ("*", "xMpCOKC5I4INzFCab3WEmw==")
    assert sent["authorization"].startswith(f"SharedKey {ACCOUNT}:")
    fake_azure.inject((403, "AuthenticationFailed"))
    fails(lambda: once(fake_azure.url).get("k"), FixedCredentials, "expired")  # They have worked before.


def test_directories_and_empty_pages_in_a_hierarchical_namespace(fake_azure):
    def page(marker, *blobs):
        properties = "<Last-Modified>Tue, 01 Dec 2026 10:00:00 GMT</Last-Modified><Etag>1</Etag>"
        properties += "<Content-Length>0</Content-Length><BlobType>BlockBlob</BlobType>"
        listed = "".join(
            f"<Blob><Name>volume/{name}</Name><Properties>{properties}</Properties>{more}</Blob>"
            for name, more in blobs
        )
        body = f"<EnumerationResults><Blobs>{listed}</Blobs><NextMarker>{marker}</NextMarker>"
        fake_azure.inject(lambda *_: (200, {"Content-Type": "application/xml"}, xml))
        xml = f"{body}</EnumerationResults>".encode()

    page("1", ("tmp", "<Metadata><hdi_isfolder>true</hdi_isfolder></Metadata>"))
    page("2")
    page("", ("tmp/a", "<Metadata/>"))
    assert [each.key for each in once(fake_azure.url).list()] == ["tmp/a"]


@pytest.mark.parametrize(
    ("variables", "endpoint", "url", "signer"),
    [
        (
            {STRING: f"AccountName=one;AccountKey={KEY};"},
            None,
            "https://one.blob.core.windows.net/runs",
            "key",
        ),
        ({NAME: "one", "AZURE_STORAGE_KEY": KEY}, "https://lab.example", "https://lab.example/runs", "key"),
        ({f"{NAME}_NAME": "one", f"{NAME}_KEY": KEY}, None, "https://one.blob.core.windows.net/runs", "key"),
        ({NAME: "one"}, None, "https://one.blob.core.windows.net/runs", "identity"),
        ({}, "https://two.blob.core.windows.net", "https://two.blob.core.windows.net/runs", "identity"),
        (
            {NAME: "one", "AZURE_STORAGE_SAS_TOKEN": "?sv=1&sig=x\n"},
            None,
            "https://one.blob.core.windows.net/runs?sv=1&sig=x",
            None,
        ),
        (
            {NAME: "one", "AZURE_STORAGE_SAS_TOKEN": "sv=1&sig=x"},
            "https://two.blob.core.windows.net",
            "https://two.blob.core.windows.net/runs",
            "identity",
        ),
    ],
)
def test_where_the_account_comes_from(variables, endpoint, url, signer):
    """Making a client sends nothing."""
    client = open_container(RemoteSpec("az://runs", endpoint=endpoint), variables)
    found = "identity" if isinstance(client.credential, Identity) else client.credential and "key"
    assert (client.url, found) == (url, signer)


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({}, "no storage account"),
        ({"AZURE_STORAGE_KEY": "hunter2"}, "no storage account"),
        ({NAME: "https://hunter2.blob.core.windows.net"}, "name alone"),
        ({STRING: "hunter2"}, "malformed"),
        ({STRING: "AccountKey=hunter2"}, "malformed"),
        ({STRING: "BlobEndpoint=http://127.0.0.1:1/hunter2"}, "without TLS"),
    ],
)
def test_wrong_variables_get_a_sentence_without_the_secret(variables, words):
    fails(lambda: open_container(RemoteSpec("az://runs"), variables), UsageError, words)


def test_a_malformed_key(fake_azure, monkeypatch):
    monkeypatch.setenv(STRING, fake_azure.env[STRING].replace(KEY, "hunter2"))
    fails(lambda: once(fake_azure.url).get("k"), UsageError, "key is malformed")


@pytest.mark.slow
def test_a_sas_and_a_wrong_key_at_azurite(azure, monkeypatch):
    expiry, endpoint = datetime.now(UTC) + timedelta(hours=1), f"{azure.endpoint}/{ACCOUNT}"
    monkeypatch.setenv(STRING, azure.env[STRING].replace(KEY, "aHVudGVyMg=="))
    fails(lambda: once(azure.url).get("k"), Denied, "Check the")
    monkeypatch.delenv(STRING)
    sas = generate_container_sas(ACCOUNT, azure.name, KEY, permission="rcwl", expiry=expiry)
    monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", sas)
    remote = once(azure.url, endpoint=endpoint)
    remote.put("k", b"1", exclusive=True)
    assert remote.get("k") == b"1" and [each.key for each in remote.list()] == ["k"]
    fails(lambda: remote.delete("k"), Denied, "SAS")


def test_an_identity_over_tls(fake_azure, tmp_path, monkeypatch):
    pem, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    options = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", pem, "-keyout", key]
    subprocess.run([*command.split(), *options], check=True, capture_output=True)
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(pem, key)
    accept = fake_azure.get_request
    monkeypatch.setattr(fake_azure, "get_request", lambda: (context.wrap_socket(accept()[0], True), None))

    class Login:
        def get_token(self, *_, **__):
            return AccessToken(tokens[0], 2**40)

    tokens, endpoint = [], fake_azure.endpoint.replace("http", "https") + f"/{ACCOUNT}"
    monkeypatch.setattr(identity, "DefaultAzureCredential", Login)
    monkeypatch.delenv(STRING)
    remote = once(fake_azure.url, endpoint=endpoint)
    fails(lambda: remote.get("k"), NoCredentials, "az login")
    tokens.append("granted")
    fails(lambda: remote.get("k"), UsageError, "REQUESTS_CA_BUNDLE")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(pem))
    body = bytes(range(256)) * 8000
    stated = {"Content-Range": f"bytes 0-{len(body) - 1}/{len(body)}", "x-ms-blob-type": "BlockBlob"}
    fake_azure.inject(lambda *_: (206, stated, body))
    assert remote.get("k") == body
    assert fake_azure.requests[-1].headers["authorization"] == "Bearer granted"


def test_googles_credentials_may_arrive_late_and_be_replaced(gcs, proxy_for, monkeypatch):
    class Token(Credentials):
        def refresh(self, _):
            self.token = tokens[-1]

    def default(_):
        if not tokens:
            raise DefaultCredentialsError("hunter2")
        return Token(), None

    tokens, link = [], proxy_for(gcs)
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    monkeypatch.setattr(google.auth, "default", default)
    fails(lambda: once(gcs.url, endpoint=link.endpoint).get("k"), NoCredentials, "GOOGLE_APPLICATION")
    remote = open_remote(RemoteSpec(gcs.url, endpoint=link.endpoint))
    tokens.append("first")
    remote.put("k", b"1")
    tokens.append("second")
    link.inject(401, times=999, when=lambda request: request.headers["authorization"] == "Bearer first")
    assert remote.get("k") == b"1"
    assert link.requests[-1].headers["authorization"] == "Bearer second"


def test_a_volumes_key_reaches_cloud_storage(gcs, proxy_for):
    link, stored = proxy_for(gcs), volume.parse({"kms_key": GCS_KEY}).storage
    once(gcs.url, of_volume=lambda: stored).put("snapshots/1", b"1")
    assert "kmsKeyName=projects%2Flab" in link.requests[0].query


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        (
            {"kms_key": "alias/a", "storage_class": "cool"},
            {"s3": ("aws:kms", "alias/a"), "az": (None, None, "COOL")},
        ),
        ({"kms_key": GCS_KEY, "storage_class": "nearline"}, {"gs": (None, GCS_KEY, "NEARLINE")}),
        ({"encryption": "aes256", "storage_class": "standard_ia"}, {"s3": ("AES256", None, "STANDARD_IA")}),
        ({"storage_class": "archive"}, {"gs": (None, None, "ARCHIVE")}),
    ],
)
def test_each_cloud_takes_only_its_own_from_the_volume(table, expected):
    stored = volume.parse(table).storage
    for scheme in ("s3", "gs", "az"):
        spec = RemoteSpec(f"{scheme}://runs", of_volume=lambda: stored)
        assert spec.storage_for("packs/1") == Storage(*expected.get(scheme, ()))


def test_nothing_goes_to_cloud_storage_while_its_key_is_in_doubt():
    spec = RemoteSpec("gs://runs", of_volume=lambda: Storage(doubt="unreadable"))
    fails(lambda: spec.storage_for("packs/1"), Denied, "unreadable")
    assert replace(spec, kms_key=GCS_KEY).storage_for("packs/1").kms_key == GCS_KEY


@pytest.mark.parametrize(("url", "extra"), [("gs://runs", "gcs"), ("az://runs", "azure")])
def test_a_missing_extra_is_named(url, extra, monkeypatch):
    monkeypatch.delitem(sys.modules, f"ckptfs.remote.clouds.{extra}", raising=False)
    monkeypatch.setitem(sys.modules, "ckptfs.remote.clouds.transport", None)
    fails(lambda: once(url), UsageError, rf"pip install '\.\[{extra}\]'")


@pytest.mark.slow
def test_no_client_is_imported_without_the_lock(gcs, s3, fake_azure):
    """Two replicas' threads that import at once can each be handed a half-made module."""
    program = """
import sys
from ckptfs.remote import RemoteSpec, base, open_remote

def check(event, details):
    if event == "import" and details[0] in ("urllib3", "botocore", "requests", "google", "azure"):
        assert base.IMPORTING.locked(), details[0]

sys.addaudithook(check)
for url in sys.argv[1:]:
    open_remote(RemoteSpec(url))
"""
    subprocess.run([sys.executable, "-c", program, s3.url, gcs.url, fake_azure.url], check=True, timeout=120)
