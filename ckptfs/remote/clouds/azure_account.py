"""Finds the storage account of an az:// remote, and its credentials, where Azure's own tools look."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from azure.core.credentials import AccessToken
from azure.storage.blob import ContainerClient

from ckptfs.errors import UsageError
from ckptfs.remote.base import IMPORTING, RemoteOptions
from ckptfs.remote.http.urls import bucket_and_prefix

SET_ACCOUNT = (
    "Set AZURE_STORAGE_CONNECTION_STRING; or AZURE_STORAGE_ACCOUNT, with AZURE_STORAGE_KEY, "
    "AZURE_STORAGE_SAS_TOKEN, a managed identity or `az login`."
)
_VARIABLES = {
    "AccountName": ("AZURE_STORAGE_ACCOUNT", "AZURE_STORAGE_ACCOUNT_NAME"),
    "AccountKey": ("AZURE_STORAGE_KEY", "AZURE_STORAGE_ACCOUNT_KEY"),
    "SharedAccessSignature": ("AZURE_STORAGE_SAS_TOKEN",),
}

logging.getLogger("azure.identity").setLevel(logging.ERROR)  # It writes a page about each failed attempt.


class NoToken(Exception):
    """Entra ID has given no token. Its own errors could pass for answers of the storage."""


class Identity:
    """The default credentials of Entra ID: a service principal, a managed identity or a user's login."""

    def __init__(self) -> None:
        self._found: Any = None

    def get_token(self, *scopes: str, **options: Any) -> AccessToken:
        with IMPORTING:
            from azure.identity import DefaultAzureCredential

        try:
            self._found = self._found or DefaultAzureCredential()
            token: AccessToken = self._found.get_token(*scopes, **options)
        except Exception:
            self._found = None
            raise NoToken from None
        return token


def open_container(spec: RemoteOptions, environ: Mapping[str, str], **options: Any) -> ContainerClient:
    """Make a client without sending a request. A key or a SAS goes to no other account than its own."""
    name, text = bucket_and_prefix(spec.url)[0], _connection_string(spec, environ)
    try:
        if spec.endpoint:
            wanted = ContainerClient(spec.endpoint, name).account_name
            text = "" if wanted and _account_in(text, name) not in (None, wanted) else text
            text = f"{text};BlobEndpoint={spec.endpoint}".lstrip(";")
        client = ContainerClient.from_connection_string(text, name, **options)
        if client.credential or "?" in client.url:
            return client
        if client.scheme == "https":
            return ContainerClient.from_connection_string(text, name, Identity(), **options)
    except ValueError:
        raise UsageError(f"Cannot open {spec.url}: a variable is malformed. {SET_ACCOUNT}") from None
    raise UsageError(f"Cannot open {spec.url}: without TLS it needs a key or a SAS. {SET_ACCOUNT}")


def _connection_string(spec: RemoteOptions, environ: Mapping[str, str]) -> str:
    if text := environ.get("AZURE_STORAGE_CONNECTION_STRING", "").strip().rstrip(";"):
        return text
    parts = {
        part: value
        for part, names in _VARIABLES.items()
        for variable in reversed(names)
        if (value := environ.get(variable, "").strip())
    }
    if "AccountName" not in parts and ("AccountKey" in parts or not spec.endpoint):
        raise UsageError(f"Cannot open {spec.url}: no storage account is named. {SET_ACCOUNT}")
    if not re.fullmatch(r"[a-z0-9]{3,24}", parts.get("AccountName", "any")):
        raise UsageError(
            f"Cannot open {spec.url}: AZURE_STORAGE_ACCOUNT is no account's name. "
            "Give the name alone: 3 to 24 lower-case letters and digits."
        )
    return ";".join(map("=".join, parts.items()))


def _account_in(text: str, container: str) -> str | None:
    names_one = re.search(r"(?i)(^|;)(AccountName|BlobEndpoint)=", text)
    return ContainerClient.from_connection_string(text, container).account_name if names_one else None
