"""A container in Azure Blob Storage, through azure-storage-blob. Each object is a block blob."""

import base64
import os
import uuid
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from azure.core import MatchConditions
from azure.core.exceptions import ClientAuthenticationError, HttpResponseError
from azure.core.pipeline import PipelineRequest
from azure.core.pipeline.transport import RequestsTransport
from azure.storage.blob import BlobBlock, BlobClient, StandardBlobTier
from requests import Session

from ckptfs.remote.base import Buffer, ObjectInfo, Parts, RemoteOptions
from ckptfs.remote.clouds.azure_account import SET_ACCOUNT, Identity, NoToken, open_container
from ckptfs.remote.clouds.service import Fault, Kind, NotThat, fault_by_status, word_for
from ckptfs.remote.clouds.transport import Transport
from ckptfs.remote.http.listing import Page
from ckptfs.remote.storage import Storage

_WHOLE = 1 << 33
"""Larger than any object, so that the library splits none."""
_CHECK_ACCESS = "Check the role or the SAS, the account's firewall, and any immutability policy or lease."
_FAULTS = {
    "BlobAlreadyExists": Fault(Kind.TAKEN, "the server answers that it exists. Check any proxy."),
    "ConditionNotMet": Fault(Kind.TAKEN, "the server answers that a condition failed. Check any proxy."),
    "BlobNotFound": Fault(Kind.MISSING, ""),
    "InvalidRange": Fault(Kind.NO_RANGE, "the server refuses the range. Check any proxy."),
    "Md5Mismatch": Fault(Kind.PASSING, "the bytes changed on their way. Check the network and any proxy."),
    "ContainerNotFound": Fault(
        Kind.MISTAKE, "the container does not exist. Create it, or check its name and the account."
    ),
    "BlobArchived": Fault(
        Kind.MISTAKE, "it was archived. Rehydrate it, and exempt this prefix from archiving."
    ),
    "BlobBeingRehydrated": Fault(Kind.MISTAKE, "it is being rehydrated. Try again when that is done."),
    "InvalidBlobTier": Fault(Kind.MISTAKE, "the account lacks that tier. Choose another storage_class."),
}
_BAD_CREDENTIALS = ("AuthenticationFailed", "InvalidAuthenticationInfo", "NoAuthenticationInformation")
_PROTECTED = (
    "BlobImmutableDueToLegalHold",
    "BlobImmutableDueToPolicy",
    "ContainerDisabled",
    "LeaseIdMissing",
    "SnapshotsPresent",
)


class Azure:
    can_start_after = False
    """`startFrom` is new, and means something else in an account that has a hierarchical namespace."""

    def __init__(self, spec: RemoteOptions, timeout: float) -> None:
        transport = RequestsTransport(
            session=Transport(preload=True).carrying(Session()),
            connection_timeout=min(timeout, 20),
            read_timeout=timeout,
            connection_data_block_size=_WHOLE,
        )
        self._container = open_container(
            spec, os.environ, transport=transport, retry_total=0, max_single_get_size=_WHOLE
        )

    def upload(self, name: str, data: Parts, storage: Storage, *, exclusive: bool) -> None:
        md5 = data.md5()

        def add_body(request: PipelineRequest[Any]) -> None:
            """Give the request its buffers before it is signed. `upload_blob` would take only a copy."""
            request.http_request.data = data or b""
            request.http_request.headers["Content-Length"] = str(len(data))
            request.http_request.headers["Content-MD5"] = base64.b64encode(md5).decode()

        tier = StandardBlobTier[storage.storage_class] if storage.storage_class else None
        self._container.upload_blob(
            name, b"", overwrite=not exclusive, standard_blob_tier=tier, raw_request_hook=add_body
        )

    def begin(self, name: str, size: int, storage: Storage) -> "_Blocks":
        return _Blocks(self._container.get_blob_client(name))

    def download(self, name: str, offset: int, length: int | None) -> bytes:
        pieces: list[bytes] = []

        def keep(piece: bytes) -> int:
            pieces.append(piece)
            return len(piece)

        sink: Any = SimpleNamespace(write=keep)
        start: Any = offset if offset or length else None
        self._container.download_blob(name, start, length).readinto(sink)
        return b"".join(pieces)

    def size(self, name: str) -> int:
        properties = self._container.get_blob_client(name).get_blob_properties()
        if not (properties.etag and properties.blob_type):
            raise NotThat
        return int(properties.size)

    def page(self, prefix: str, start_after: str, token: str) -> Page:
        pages: Any = self._container.list_blobs(prefix, include="metadata").by_page(token or None)
        objects = [
            ObjectInfo(blob.name, blob.size, blob.last_modified.timestamp())
            for blob in next(pages)
            if not _is_directory(blob.metadata)
        ]
        return Page(objects, pages.continuation_token)

    def delete(self, name: str) -> None:
        self._container.delete_blob(name)

    def fault_in(self, error: Exception) -> Fault | None:
        if isinstance(error, NoToken):
            return Fault(Kind.NO_CREDENTIALS, f"no usable credentials were found. {SET_ACCOUNT}")
        if isinstance(error, ClientAuthenticationError) and not error.status_code:
            return Fault(Kind.MISTAKE, "the account's key is malformed. Check the AZURE_STORAGE_* variables.")
        if not isinstance(error, HttpResponseError) or not error.status_code:
            return None
        response: Any = error.response
        word = word_for(error.status_code, response.headers.get("x-ms-error-code"))
        if word in _BAD_CREDENTIALS:
            cause = f"the credentials are wrong or have expired ({word})."
            if not isinstance(self._container.credential, Identity):
                return Fault(
                    Kind.BAD_VARIABLES, f"{cause} Check the AZURE_STORAGE_* variables and the clock."
                )
            return Fault(Kind.BAD_CREDENTIALS, f"{cause} Check the identity and its tenant.")
        return _FAULTS.get(word) or fault_by_status(
            403 if word in _PROTECTED else error.status_code, word, _CHECK_ACCESS
        )

    def forget_credentials(self) -> None:
        """Do nothing, since the library asks for a new token when one is refused."""


class _Blocks:
    """A large blob. The service checks each block against its MD5, and drops those that are not committed."""

    in_order = False

    def __init__(self, blob: BlobClient) -> None:
        self._blob, self._token = blob, uuid.uuid4().hex  # So that two uploads of one name never mix.
        self._ids: set[str] = set()

    def send(self, number: int, offset: int, data: Buffer) -> None:
        self._blob.stage_block(block := f"{self._token}{number:05}", bytes(data), validate_content=True)
        self._ids.add(block)

    def finish(self) -> None:
        blocks = [BlobBlock(block) for block in sorted(self._ids)]
        self._blob.commit_block_list(blocks, match_condition=MatchConditions.IfMissing)

    def abandon(self) -> None:
        """Do nothing, since there is no call for it."""


def _is_directory(metadata: Mapping[str, str] | None) -> bool:
    """Say whether a blob is one of the directories that a hierarchical namespace lists."""
    return any(name.lower() == "hdi_isfolder" for name in metadata or ())
