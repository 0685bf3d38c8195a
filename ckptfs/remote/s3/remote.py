"""A remote in an S3 bucket. Each verb is one attempt; retry.py repeats it, body and all.

An upload costs one pass over its bytes: a CRC32, sent as a plain header for the server to check.
boto3's defaults would add a SHA-256 of the payload or a checksum trailer, which several servers reject
and one has stored inside the object. A server that does not confirm the CRC32 gets Content-MD5 instead.
"""

import base64
import hashlib
import io
import re
import threading
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from botocore.awsrequest import AWSRequest, AWSResponse
from botocore.exceptions import ClientError

from ckptfs.errors import Unreachable
from ckptfs.remote import rotation
from ckptfs.remote.base import (
    Body,
    Denied,
    NoCredentials,
    NotFound,
    ObjectInfo,
    Parts,
    RemoteOptions,
    already_exists,
    check_key,
    check_range,
    holds,
)
from ckptfs.remote.http.listing import Lister, Page
from ckptfs.remote.http.sender import Sender
from ckptfs.remote.http.urls import bucket_and_prefix
from ckptfs.remote.s3.client import connect, new_session
from ckptfs.remote.s3.credentials import Renewable
from ckptfs.remote.s3.errors import FAULTS, blames_credentials, code_of, explain, status_of
from ckptfs.remote.s3.multipart import Multipart, abort_all

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

ASK_FIRST_ABOVE = 1 << 20
_CONTENT_RANGE = re.compile(r"bytes[ =](\d+)-(\d+)/?(.*)")
_MARKUP = re.compile(rb"\s*<(\?xml|error|html|!doctype)", re.IGNORECASE)
_CHECK_PROXY = "Check the endpoint and any proxy."
_HEADER_REFUSED = ("NotImplemented", "InvalidArgument", "InvalidRequest", "UnsupportedHeader", "501")


class S3Remote:
    def __init__(self, spec: RemoteOptions, *, timeout: float, cancel: threading.Event) -> None:
        self.url = spec.url
        self._spec = spec
        self._bucket, self._prefix = bucket_and_prefix(spec.url)
        self._takes_crc32 = True
        self._takes_conditions = True
        self._timeout = timeout
        self._sender = Sender(spec, timeout, cancel)
        self._credentials = Renewable(partial(new_session, spec, timeout))
        self._lister = Lister(self.url, self._page)
        self._connecting = threading.Lock()
        self._connected: S3Client | None = None
        with suppress(NoCredentials), self._translated("open", ""):
            _ = self._client  # Wrong settings are refused now.

    @property
    def _client(self) -> "S3Client":
        with self._connecting:
            if self._connected is None:
                client = connect(self._spec, self._timeout, self._credentials)
                client.meta.events.register("before-sign.s3.PutObject", _send_small_bodies_at_once)
                client.meta.events.register("after-call.s3", self._note_answer)
                self._connected = client
            return self._connected

    def _note_answer(self, http_response: AWSResponse, **_: object) -> None:
        if http_response.status_code < 300:
            rotation.note_accepted(self._spec)

    def put(self, key: str, data: Body, *, exclusive: bool = False) -> None:
        check_key(key)
        parts = Parts.of(data)
        with self._translated("write", key):
            try:
                checked = self._negotiate_put(key, parts, exclusive)
            except ClientError as error:
                if status_of(error) != 412:
                    raise
                if not holds(self, key, parts):
                    raise already_exists(f"{self.url}/{key}") from None
                return
        if not checked and not holds(self, key, parts):
            if exclusive:
                self.delete(key)  # or the retry would take the bad copy for another writer's
            raise Unreachable(f"{self.url}/{key} reads back changed. Check the server and any proxy.")

    def get(self, key: str, offset: int = 0, length: int | None = None) -> bytes:
        check_key(key)
        where = f"{self.url}/{key}"
        request: dict[str, Any] = {"Bucket": self._bucket, "Key": self._prefix + key}
        if offset or length is not None:
            request["Range"] = f"bytes={offset}-{'' if length is None else offset + max(length, 1) - 1}"
        with self._translated("read", key):
            try:
                answer, data = self._sender.download(partial(self._download, request), key, length)
            except ClientError as error:
                if status_of(error) != 416:
                    raise
                check_range(where, size := self._size(key), offset, length)
                if size > offset:
                    raise Unreachable(f"{where} changed while it was read. Try again.") from None
                return b""
            if part := _CONTENT_RANGE.fullmatch(answer.get("ContentRange", "")):
                start, end = int(part[1]), int(part[1]) + len(data)
                short = length is None or end < offset + length
                if start > offset or end != int(part[2]) + 1 or (short and end != self._size(key, part[3])):
                    raise _no_object(where)
            else:  # A server may ignore Range and send it all.
                start, sure = 0, "ContentLength" in answer and len(data) >= offset + (length or 0)
                if not _is_object(answer, data) or not (sure or len(data) == self._size(key)):
                    raise _no_object(where)
        check_range(where, start + len(data), offset, length)
        return data[offset - start : None if length is None else offset - start + length]

    def list(self, prefix: str = "", start_after: str = "") -> Iterator[ObjectInfo]:
        if start_after <= prefix or start_after.startswith(prefix):
            yield from self._lister.list(prefix, start_after)

    def delete(self, key: str) -> None:
        check_key(key)
        with suppress(NotFound), self._translated("delete", key):
            self._sender.send(
                partial(self._client.delete_object, Bucket=self._bucket, Key=self._prefix + key)
            )

    def begin(self, key: str, size: int) -> Multipart:
        check_key(key)
        return Multipart(
            f"{self.url}/{key}",
            partial(self._ask, key),
            self._options(key),
            lambda data: _Body(Parts.of(data)),
        )

    def drop_unfinished(self, keys: Collection[str]) -> None:
        for key in keys:
            abort_all(partial(self._ask, key), self._prefix + key)

    def _ask(self, key: str, operation: str, *expected: str, **arguments: Any) -> Mapping[str, Any] | str:
        """Make a call about one object, as the `Request` of multipart.py. Arguments of None are left out."""
        given = {"Bucket": self._bucket, "Key": self._prefix + key, **arguments}
        with self._translated("write", key):
            call = partial(
                getattr(self._client, operation), **{k: v for k, v in given.items() if v is not None}
            )
            try:
                return dict(self._sender.send(call))
            except ClientError as error:
                for word in {code_of(error), str(status_of(error))}.intersection(expected):
                    return word
                raise

    def drop_versions(self, prefix: str) -> None:
        """Remove for good what a versioned bucket keeps of a few keys, if we may list versions."""
        check_key(prefix)
        with self._translated("delete old versions of", prefix):
            client, bucket = self._client, self._bucket
            try:
                page = self._sender.send(
                    partial(client.list_object_versions, Bucket=bucket, Prefix=self._prefix + prefix)
                )
            except ClientError as error:
                if status_of(error) not in (400, 403, 405, 501):
                    raise
                return
            for old in (*page.get("Versions", ()), *page.get("DeleteMarkers", ())):
                self._sender.send(
                    partial(client.delete_object, Bucket=bucket, Key=old["Key"], VersionId=old["VersionId"])
                )

    def _download(self, request: dict[str, Any]) -> tuple[Mapping[str, Any], bytes]:
        answer = self._client.get_object(**request)
        with closing(answer["Body"]) as body:
            return answer, body.read()

    def _size(self, key: str, stated: str = "") -> int:
        """Return the object's size: as an answer has stated it, or else by asking."""
        if stated.isdigit():
            return int(stated)
        answer = self._sender.send(
            partial(self._client.head_object, Bucket=self._bucket, Key=self._prefix + key)
        )
        if "ContentLength" not in answer or not _is_object(answer, b""):
            raise _no_object(f"{self.url}/{key}")
        return answer["ContentLength"]

    def _page(self, prefix: str, start_after: str, token: str) -> Page:
        request: dict[str, Any] = {"Bucket": self._bucket, "Prefix": self._prefix + prefix}
        if start_after:
            request["StartAfter"] = self._prefix + start_after
        if token:
            request["ContinuationToken"] = token
        with self._translated("list", prefix):
            page = self._sender.send(partial(self._client.list_objects_v2, **request))
        if "IsTruncated" not in page or (page["IsTruncated"] and not page.get("NextContinuationToken")):
            raise Unreachable(f"{self.url} answers with something that is no listing. Check the endpoint.")
        objects = [
            ObjectInfo(item["Key"].removeprefix(self._prefix), item["Size"], item["LastModified"].timestamp())
            for item in page.get("Contents", ())
            if not item["Key"].endswith("/")  # consoles make "folders" of empty objects
        ]
        return Page(objects, page["NextContinuationToken"] if page["IsTruncated"] else None)

    def _negotiate_put(self, key: str, data: Parts, exclusive: bool) -> bool:
        """Upload, and say whether the server checked the bytes.

        A header that the server refuses is dropped, and stays dropped only if that helped. The condition
        goes last and only for "not implemented", since without it two writers can race for a key.
        """
        try:
            return self._send(key, data, self._takes_crc32, exclusive, self._takes_conditions)
        except ClientError as error:
            if code_of(error) not in _HEADER_REFUSED:
                raise
        try:
            checked = self._send(key, data, False, exclusive, self._takes_conditions)
        except ClientError as error:
            if not exclusive or status_of(error) != 501:
                raise
            checked = self._send(key, data, False, exclusive, False)
            self._takes_conditions = False
        self._takes_crc32 = False
        return checked

    def _send(self, key: str, data: Parts, crc32: bool, exclusive: bool, conditions: bool) -> bool:
        request = self._options(key)
        if crc32:
            request["ChecksumCRC32"] = _base64(data.crc32().to_bytes(4))
        else:
            md5 = data.md5()
            request["ContentMD5"] = _base64(md5)
        if exclusive and conditions:
            request["IfNoneMatch"] = "*"
        put: Callable[..., Any] = self._client.put_object
        answer = self._sender.upload(lambda: put(Body=_Body(data), **request), key, len(data))
        if (
            "ETag" not in answer
            and answer["ResponseMetadata"]["HTTPHeaders"].get("content-length", "0") != "0"
        ):
            raise Unreachable(f"{self.url}/{key} was answered with a page, and not stored. {_CHECK_PROXY}")
        if crc32 and answer.get("ChecksumCRC32") != request["ChecksumCRC32"]:
            self._takes_crc32 = False
            return False
        return crc32 or answer.get("ETag", "").strip('"').lower() == md5.hex()

    def _options(self, key: str) -> dict[str, Any]:
        storage = self._spec.storage_for(key)
        options = {
            "Bucket": self._bucket,
            "Key": self._prefix + key,
            "StorageClass": storage.storage_class,
            "ServerSideEncryption": storage.encryption,
            "SSEKMSKeyId": storage.kms_key,
        }
        return {name: value for name, value in options.items() if value}

    @contextmanager
    def _translated(self, verb: str, key: str) -> Iterator[None]:
        try:
            yield
        except FAULTS as error:
            fixed, rotating = self._credentials.method == "env", rotation.may_be_rotating(self._spec)
            found = explain(error, verb, f"{self.url}/{key}".rstrip("/"), fixed=fixed, rotating=rotating)
            # A revoked session is just denied. Credentials that may not delete are common, and stay so.
            if blames_credentials(error) or (isinstance(found, Denied) and verb != "delete"):
                self._credentials.invalidate()
            # Not chained: botocore's text can quote credentials, and tracebacks reach the log.
            raise found from None


def _is_object(answer: Mapping[str, Any], data: bytes) -> bool:
    """Say whether an answer is really an object.

    A proxy's page, or an error under status 200, must not pass for an object that is damaged.
    """
    if _MARKUP.match(data):  # ckptfs stores no markup, though somebody else may have.
        return bool(answer.get("ETag", "").strip('"') == hashlib.md5(data, usedforsecurity=False).hexdigest())
    return "ETag" in answer or "LastModified" in answer


def _no_object(where: str) -> Unreachable:
    return Unreachable(f"{where} was answered with something that is not that object. {_CHECK_PROXY}")


def _send_small_bodies_at_once(request: AWSRequest, **_: object) -> None:
    """Drop `Expect: 100-continue` from a small upload. Its round trip pays only before a large body."""
    if isinstance(request.data, _Body) and len(request.data) <= ASK_FIRST_ABOVE:
        del request.headers["Expect"]


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


class _Body:
    """Enough of a file for botocore to send buffers without copying them."""

    def __init__(self, data: Parts) -> None:
        self._data = data
        self._starts = [0, *accumulate(map(len, data.views))]
        self._position = 0

    def __len__(self) -> int:
        return len(self._data)

    def read(self, size: int = -1) -> memoryview:
        """Return the rest of one buffer. It may be more than was asked for, since that takes less Python."""
        if self._position >= len(self._data):
            return memoryview(b"")
        number = bisect_right(self._starts, self._position) - 1
        start = self._position - self._starts[number]
        block = self._data.views[number][start:]
        self._position += len(block)
        return block

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, len(self._data))[whence]
        return self._position
