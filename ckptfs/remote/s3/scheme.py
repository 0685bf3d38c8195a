"""The s3:// scheme. Every command imports this module, so botocore, which is slow to import, comes later."""

import threading
from typing import TYPE_CHECKING

from ckptfs.remote.base import IMPORTING, RemoteOptions, Scheme
from ckptfs.remote.s3.options import check_options, normal_url

if TYPE_CHECKING:
    from ckptfs.remote.s3.remote import S3Remote


class S3Scheme(Scheme):
    name = "s3"
    title = "S3"
    example = "s3://bucket/prefix"
    options = ("endpoint", "profile", "region", "addressing", "storage_class", "encryption", "kms_key")
    for_exclusive_puts = "a server that honours If-None-Match"

    def normal_url(self, rest: str) -> str:
        return normal_url(rest)

    def check_options(self, spec: RemoteOptions) -> dict[str, str]:
        return check_options(spec)

    def open(
        self, spec: RemoteOptions, *, retry_timeout: float, create: bool, cancel: threading.Event
    ) -> "S3Remote":
        with IMPORTING:
            from ckptfs.remote.http.sender import stall_timeout
            from ckptfs.remote.s3.remote import S3Remote

        return S3Remote(spec, timeout=stall_timeout(retry_timeout), cancel=cancel)

    def drop_old_versions(self, spec: RemoteOptions, prefix: str) -> None:
        self.open(spec, retry_timeout=20, create=False, cancel=threading.Event()).drop_versions(prefix)
