"""The gs:// and az:// schemes. Their libraries are extras and slow to import, so those come in `open`."""

import re
import threading
from abc import abstractmethod

from ckptfs.errors import UsageError
from ckptfs.remote.base import IMPORTING, Bucket, RemoteOptions, Scheme
from ckptfs.remote.clouds.service import Service
from ckptfs.remote.http.urls import UrlRules
from ckptfs.remote.storage import AZURE_CLASSES, GCS_CLASSES

_KMS_KEY = re.compile(r"projects/[^/\s]+/locations/[\w-]+/keyRings/[\w-]+/cryptoKeys/[\w-]+", re.ASCII)


class _CloudScheme(Scheme):
    for_exclusive_puts = "the service itself, with no proxy that drops conditions"
    urls: UrlRules
    classes: tuple[str, ...]
    extra: str

    @abstractmethod
    def service(self, spec: RemoteOptions, timeout: float) -> Service:
        """Import the library and make a client, which sends nothing and looks for no credentials yet."""

    def normal_url(self, rest: str) -> str:
        return self.urls.normal_url(rest)

    def check_options(self, spec: RemoteOptions) -> dict[str, str]:
        if spec.endpoint:
            self.urls.check_endpoint(spec.endpoint)
        if not spec.storage_class:
            return {}
        if spec.storage_class.upper() not in self.classes:
            raise UsageError(
                f"The storage_class of {spec.url} is none that a job can resume from in {self.title}. "
                f"Give one of {', '.join(self.classes)}."
            )
        return {"storage_class": spec.storage_class.upper()}

    def open(
        self, spec: RemoteOptions, *, retry_timeout: float, create: bool, cancel: threading.Event
    ) -> Bucket:
        try:
            with IMPORTING:
                from ckptfs.remote.clouds.remote import CloudRemote
                from ckptfs.remote.http.sender import stall_timeout

                timeout = stall_timeout(retry_timeout)
                service = self.service(spec, timeout)
        except ImportError:
            raise UsageError(
                f"{spec.url} needs the libraries for {self.title}. "
                f"Run `pip install '.[{self.extra}]'` in ckptfs's source."
            ) from None
        return CloudRemote(spec, service, timeout=timeout, cancel=cancel)


class GcsScheme(_CloudScheme):
    name, extra = "gs", "gcs"
    title = "Google Cloud Storage"
    example = "gs://bucket/prefix"
    options = ("endpoint", "storage_class", "kms_key")
    classes = GCS_CLASSES
    urls = UrlRules(
        name,
        "Cloud Storage",
        re.compile(r"[a-z0-9][a-z0-9._-]{1,220}[a-z0-9]"),
        f"a bucket's name, in lower case, as in {example}",
        "Remove them and set GOOGLE_APPLICATION_CREDENTIALS.",
        "https://storage.europe-west3.rep.googleapis.com",
    )

    def check_options(self, spec: RemoteOptions) -> dict[str, str]:
        if spec.kms_key and not _KMS_KEY.fullmatch(spec.kms_key):
            raise UsageError(
                f"A kms_key for {self.title} must be a key's full name, without a version. "
                "Give projects/PROJECT/locations/PLACE/keyRings/RING/cryptoKeys/KEY."
            )
        return super().check_options(spec)

    def service(self, spec: RemoteOptions, timeout: float) -> Service:
        from ckptfs.remote.clouds.gcs import Gcs

        return Gcs(spec, timeout)


class AzureScheme(_CloudScheme):
    name, extra = "az", "azure"
    title = "Azure Blob Storage"
    example = "az://container/prefix"
    options = ("endpoint", "storage_class")
    classes = AZURE_CLASSES
    urls = UrlRules(
        name,
        "Azure",
        re.compile(r"(?!.*--)[a-z0-9][a-z0-9-]{1,61}[a-z0-9]"),
        f"a container's name, in lower case, as in {example}; the account goes in AZURE_STORAGE_ACCOUNT",
        "Remove them and set AZURE_STORAGE_CONNECTION_STRING, or AZURE_STORAGE_ACCOUNT.",
        "https://ACCOUNT.blob.core.windows.net",
    )

    def normal_url(self, rest: str) -> str:
        url = super().normal_url(rest)
        if not self.keeps_name(url):
            raise UsageError(
                "An az:// remote has a backslash, or a name that ends in a dot. Azure would change those, "
                "so choose another prefix."
            )
        return url

    def keeps_name(self, key: str) -> bool:
        return "\\" not in key and not any(part.endswith(".") for part in key.split("/"))

    def service(self, spec: RemoteOptions, timeout: float) -> Service:
        from ckptfs.remote.clouds.azure import Azure

        return Azure(spec, timeout)
