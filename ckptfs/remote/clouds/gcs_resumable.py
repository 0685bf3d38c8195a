"""A large object in Cloud Storage, as a resumable upload.

The library's own would pull the bytes from a file, and retry by itself. Composing parts would be parallel,
but leaves objects behind that the user must be allowed to delete.
"""

import base64
from collections.abc import Callable
from typing import Any

import google_crc32c
from google.api_core.exceptions import from_http_response

from ckptfs.errors import CkptfsError
from ckptfs.remote.base import Buffer, already_exists
from ckptfs.remote.clouds.service import NotThat

_INCOMPLETE = 308


class Resumable:
    """A part may be sent twice, since the service ignores the bytes that it has."""

    in_order = True

    def __init__(
        self, where: str, size: int, request: Callable[..., Any], exists: Callable[[], bool]
    ) -> None:
        self._where, self._size, self._request, self._exists = where, size, request, exists
        self._crcs = {0: 0}  # Of the bytes before each offset.

    def send(self, number: int, offset: int, data: Buffer) -> None:
        body, end = bytes(data), offset + len(data)
        self._crcs[end] = google_crc32c.extend(self._crcs[offset], body)
        crc = base64.b64encode(self._crcs[end].to_bytes(4)).decode()
        headers = {"Content-Range": f"bytes {offset}-{end - 1}/{self._size}"}
        if is_last := end == self._size:
            if self._exists():  # As it does if only the answer to an earlier attempt was lost.
                raise already_exists(self._where)
            headers["X-Goog-Hash"] = f"crc32c={crc}"
        answer = self._request("PUT", data=body, headers=headers)
        if answer.status_code in (404, 410):
            raise CkptfsError(f"The server has dropped the upload of {self._where}. Run the export again.")
        if answer.status_code >= 400:
            raise from_http_response(answer)  # type: ignore[no-untyped-call]
        if is_last and (answer.status_code == _INCOMPLETE or answer.json()["crc32c"] != crc):
            raise NotThat
        if not is_last and answer.headers.get("Range") != f"bytes=0-{end - 1}":
            raise NotThat

    def finish(self) -> None:
        """Do nothing, since the last part has made the object."""

    def abandon(self) -> None:
        self._request("DELETE")
