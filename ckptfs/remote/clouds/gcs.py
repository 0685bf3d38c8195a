"""A bucket in Google Cloud Storage, through google-cloud-storage and the JSON API.

The JSON API has `ifGenerationMatch=0`, which makes an upload exclusive. The service's S3 endpoint does not.
"""

import base64
import io
import logging
import os
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import reduce
from types import SimpleNamespace
from typing import Any

import google.auth
import google_crc32c
from google.api_core.exceptions import GoogleAPICallError, NotFound
from google.auth.credentials import AnonymousCredentials
from google.auth.exceptions import GoogleAuthError, RefreshError
from google.auth.transport.requests import AuthorizedSession
from google.cloud.storage import Client

from ckptfs.remote.base import ObjectInfo, Parts, RemoteOptions
from ckptfs.remote.clouds.gcs_resumable import Resumable
from ckptfs.remote.clouds.service import Fault, Kind, NotThat, fault_by_status, word_for
from ckptfs.remote.clouds.transport import Transport
from ckptfs.remote.http.listing import Page
from ckptfs.remote.http.urls import bucket_and_prefix
from ckptfs.remote.storage import Storage

ONE_REQUEST_UP_TO = 1 << 20
"""The library copies such an upload several times. A larger one takes two requests and is not copied."""
REFRESH_SECONDS = 0.5
"""Credentials are looked for at most this often, however many threads are refused."""
_CHUNK_UNIT = 256 << 10
_SCOPE = "https://www.googleapis.com/auth/devstorage.read_write"
_FIELDS = "kind,nextPageToken,items(name,size,timeCreated)"
_SET_CREDENTIALS = "Set GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`."
_CHECK_ACCESS = "Check the account's roles, the VM's access scopes, any KMS key, and the bucket's retention."
_THROTTLED = ("rateLimitExceeded", "userRateLimitExceeded")

# These report at every attempt that there is no metadata server, or no project, which storage does not need.
logging.getLogger("google.auth").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", "Your application has authenticated using end user", module="google.auth")


class _NoSuchObject(Exception):
    pass


class Gcs:
    can_start_after = True

    def __init__(self, spec: RemoteOptions, timeout: float) -> None:
        self._name, self._endpoint = bucket_and_prefix(spec.url)[0], spec.endpoint
        self._once: dict[str, Any] = {"timeout": (min(timeout, 20), timeout), "retry": None}
        self._transport = Transport(preload=False)
        self._lock = threading.Lock()
        self._client: Any = None
        self._stale, self._next_refresh = True, 0.0

    def upload(self, name: str, data: Parts, storage: Storage, *, exclusive: bool) -> None:
        crc = base64.b64encode(reduce(google_crc32c.extend, data.views, 0).to_bytes(4)).decode()
        one_chunk = (len(data) // _CHUNK_UNIT + 1) * _CHUNK_UNIT
        small = exclusive or len(data) <= ONE_REQUEST_UP_TO  # A condition is surest in a single request.
        blob = self._bucket().blob(name, chunk_size=one_chunk, kms_key_name=storage.kms_key)
        blob.crc32c = crc
        if storage.storage_class:
            blob.storage_class = storage.storage_class
        try:
            blob.upload_from_file(
                io.BytesIO(bytes(data)) if small else _OneChunk(data),
                size=len(data) if small else None,
                if_generation_match=0 if exclusive else None,
                checksum=None,  # The library's own check deletes the object if it fails, whoever wrote that.
                **self._once,
            )
        except NotFound:
            self._lists(name)  # This raises if it is the bucket that is gone, and not the upload's session.
            raise NotThat from None
        if blob.crc32c != crc:
            raise NotThat

    def begin(self, name: str, size: int, storage: Storage) -> Resumable:
        blob = self._bucket().blob(name, kms_key_name=storage.kms_key)
        session = blob.create_resumable_upload_session(
            "application/octet-stream", size, checksum=None, if_generation_match=0, **self._once
        )

        def request(method: str, **options: Any) -> Any:
            http = self._bucket().client._http
            return http.request(
                method, session, timeout=self._once["timeout"], allow_redirects=False, **options
            )

        return Resumable(f"gs://{self._name}/{name}", size, request, lambda: self._lists(name))

    def download(self, name: str, offset: int, length: int | None) -> bytes:
        blob, pieces = self._bucket().blob(name), list[bytes]()
        with self._absence_confirmed(name):
            blob.download_to_file(
                SimpleNamespace(write=pieces.append),
                start=offset if offset or length else None,
                end=None if length is None else offset + length - 1,
                raw_download=True,
                single_shot_download=True,
                checksum=None,
                **self._once,
            )
        if blob.generation is None:
            raise NotThat
        return b"".join(pieces)

    def size(self, name: str) -> int:
        blob = self._bucket().blob(name)
        with self._absence_confirmed(name):
            blob.reload(**self._once)
        return int(blob.size)

    def page(self, prefix: str, start_after: str, token: str, most: int | None = None) -> Page:
        listing = self._bucket().list_blobs(
            prefix=prefix,
            start_offset=start_after or None,
            page_token=token or None,
            page_size=most,
            fields=_FIELDS,
            **self._once,
        )
        page = next(listing.pages).raw_page
        if page["kind"] != "storage#objects":
            raise NotThat
        objects = [
            ObjectInfo(
                item["name"], int(item["size"]), datetime.fromisoformat(item["timeCreated"]).timestamp()
            )
            for item in page.get("items", ())
            if item["name"] != start_after  # The offset is inclusive.
        ]
        return Page(objects, page.get("nextPageToken"))

    def delete(self, name: str) -> None:
        with self._absence_confirmed(name):
            self._bucket().delete_blob(name, **self._once)

    def fault_in(self, error: Exception) -> Fault | None:
        match error:
            case _NoSuchObject():
                return Fault(Kind.MISSING, "")
            case GoogleAPICallError() if error.response is not None:
                return _fault_of(error.response.status_code, _reason_in(error.response), error.response.text)
            case RefreshError() if not error.retryable:
                return Fault(Kind.BAD_CREDENTIALS, f"the credentials yield no token. {_SET_CREDENTIALS}")
            case GoogleAuthError():
                return Fault(Kind.NO_CREDENTIALS, f"no usable credentials were found. {_SET_CREDENTIALS}")
        return None

    def forget_credentials(self) -> None:
        self._stale = True

    @contextmanager
    def _absence_confirmed(self, name: str) -> Iterator[None]:
        """Take a 404 for a missing object only on evidence, since a missing bucket has the same reason."""
        try:
            yield
        except NotFound as error:
            absent = "No such object" in error.response.text or not self._lists(name)
            raise _NoSuchObject if absent else NotThat from None

    def _lists(self, name: str) -> bool:
        page = self.page(name, "", "", most=1)
        while page.token and not page.objects:
            page = self.page(name, "", page.token, most=1)
        return any(each.key == name for each in page.objects)

    def _bucket(self) -> Any:
        with self._lock:
            if self._stale and time.monotonic() >= self._next_refresh:
                self._client = None
                with suppress(GoogleAuthError, OSError):
                    self._client, self._stale = self._connect(), False
                self._next_refresh = time.monotonic() + REFRESH_SECONDS
            if self._client is None:
                raise GoogleAuthError
            return self._client.bucket(self._name)

    def _connect(self) -> Any:
        emulated = os.environ.get("STORAGE_EMULATOR_HOST")
        credentials = AnonymousCredentials() if emulated else google.auth.default([_SCOPE])[0]
        client = Client(
            project=None,
            credentials=credentials,
            _http=self._transport.carrying(AuthorizedSession(credentials, max_refresh_attempts=0)),
            client_options={"api_endpoint": self._endpoint and self._endpoint.rstrip("/")},
        )
        client._bucket_metadata_cache = None  # It would fetch labels for traces, on threads of its own.
        return client


class _OneChunk:
    """Enough of a file for the library to send all the buffers as one chunk."""

    def __init__(self, data: Parts) -> None:
        self._data, self._position = data, 0

    def tell(self) -> int:
        return self._position

    def read(self, size: int) -> Parts:
        self._position = len(self._data)
        return self._data


def _reason_in(response: Any) -> object:
    with suppress(ValueError, LookupError, TypeError):
        error = response.json()["error"]
        return error["errors"][0]["reason"] if error.get("errors") else error["code"]
    return None


def _fault_of(status: int, reason: object, text: str) -> Fault:
    word = word_for(status, reason)
    if status == 412 and word in ("conditionNotMet", "412"):
        return Fault(Kind.TAKEN, "the server answers that a condition failed. Check any proxy.")
    if status == 416:
        return Fault(Kind.NO_RANGE, "the server refuses the range. Check any proxy.")
    if status == 404 and reason:  # Only a listing's 404 comes this far.
        return Fault(Kind.MISTAKE, "the bucket does not exist. Create it, or check its name.")
    if status == 401:
        return Fault(Kind.BAD_CREDENTIALS, f"the credentials are wrong or have expired. {_SET_CREDENTIALS}")
    if status == 400 and "crc32c" in text.lower():
        return Fault(Kind.PASSING, "the bytes changed on their way. Check the network and any proxy.")
    if status == 410 or word in _THROTTLED:  # 410 is the loss of an upload's session.
        return fault_by_status(429, word, "")
    return fault_by_status(status, word, _CHECK_ACCESS)
