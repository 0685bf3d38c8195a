"""A large object in S3, as a multipart upload. The server checks each part against its MD5."""

import base64
import hashlib
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from ckptfs.errors import Unreachable
from ckptfs.remote.base import Buffer, already_exists


class Request(Protocol):
    def __call__(self, operation: str, *expected: str, **arguments: Any) -> Mapping[str, Any] | str:
        """Make one of the client's calls about the object. Return an `expected` error's code or status."""


class Multipart:
    in_order = False

    def __init__(
        self, where: str, request: Request, options: Mapping[str, Any], body: Callable[[Buffer], object]
    ) -> None:
        self._where, self._request, self._body = where, request, body
        self._id = self._field(request("create_multipart_upload", **options), "UploadId")
        self._tags: dict[int, str] = {}

    def send(self, number: int, offset: int, data: Buffer) -> None:
        md5 = base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()
        answer = self._request(
            "upload_part", UploadId=self._id, PartNumber=number + 1, Body=self._body(data), ContentMD5=md5
        )
        self._tags[number + 1] = self._field(answer, "ETag")

    def finish(self) -> None:
        parts = [{"PartNumber": number, "ETag": tag} for number, tag in sorted(self._tags.items())]
        taken = "412", "NoSuchUpload"  # The second is the answer to a retry, if the first attempt worked.
        call: dict[str, Any] = {"UploadId": self._id, "MultipartUpload": {"Parts": parts}}
        answer = self._request("complete_multipart_upload", *taken, "501", IfNoneMatch="*", **call)
        if answer == "501":
            answer = self._request("complete_multipart_upload", *taken, **call)
        if answer in taken:
            raise already_exists(self._where)
        self._field(answer, "ETag")

    def abandon(self) -> None:
        self._request("abort_multipart_upload", "NoSuchUpload", UploadId=self._id)

    def _field(self, answer: Mapping[str, Any] | str, name: str) -> str:
        if isinstance(answer, str) or not answer.get(name):
            raise Unreachable(f"{self._where} was answered with no {name}. Check the endpoint and any proxy.")
        return str(answer[name])


def abort_all(request: Request, name: str) -> None:
    """Abort the uploads of one object. Their parts are billed until then."""
    listing = request("list_multipart_uploads", Prefix=name, Key=None)
    for upload in () if isinstance(listing, str) else listing.get("Uploads", ()):
        if upload["Key"] == name:
            request("abort_multipart_upload", "NoSuchUpload", UploadId=upload["UploadId"])
