"""A remote's address and options, checked. A message here never repeats what could be a secret."""

import os
import re
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

from ckptfs.errors import UsageError

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://(.*)", re.DOTALL)
_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{1,254}")
_REGION = re.compile(r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?")
_ADDRESSINGS = ("auto", "path", "virtual")
_DIRECTORY_BUCKETS = ("--x-s3", "--xa-s3")
_ENCRYPTIONS = {"aes256": "AES256", "aws:kms": "aws:kms", "aws:kms:dsse": "aws:kms:dsse"}
_OFFLINE_CLASSES = ("GLACIER", "DEEP_ARCHIVE")
_S3_OPTIONS = ("endpoint", "profile", "region", "addressing", "storage_class", "encryption", "kms_key")
_FORMS = "Give s3://bucket/prefix or a directory"
_USE_VARIABLES = "Remove them and set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or a profile."


@dataclass(frozen=True)
class RemoteSpec:
    """`url` is brought to one spelling, so two specs of the same place have the same `url`."""

    url: str
    endpoint: str | None = None
    profile: str | None = None
    storage_class: str | None = None
    encryption: str | None = None
    kms_key: str | None = None
    bandwidth: int | None = None
    """Bytes a second, in each direction."""
    region: str | None = None
    addressing: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "url", normal_url(self.url))
        for option in _S3_OPTIONS:
            if getattr(self, option) and not self.is_s3:
                raise UsageError(f"{self.url} is a directory, and {option} applies only to S3. Remove it.")
        if self.endpoint:
            check_endpoint(self.endpoint)
        if self.region and not _REGION.fullmatch(self.region):
            raise UsageError(f"The region of {self.url} is malformed. Give one such as eu-west-1.")
        if self.addressing:
            object.__setattr__(self, "addressing", _addressing(self.addressing))
        if self.storage_class:
            object.__setattr__(self, "storage_class", _storage_class(self.storage_class))
        if self.encryption or self.kms_key:
            object.__setattr__(self, "encryption", _encryption(self.encryption, self.kms_key))
        if self.bandwidth is not None and self.bandwidth < 0:
            raise UsageError(f"The bandwidth of {self.url} is negative. Give a rate such as 50MB/s.")

    @property
    def is_s3(self) -> bool:
        return self.url.startswith("s3://")


def normal_url(url: str, base: str = "") -> str:
    """`s3://bucket[/prefix]`, or an absolute path. A relative path starts at `base`."""
    url = url.strip()
    if not url or not url.isprintable():
        raise UsageError(f"A remote is empty or has control characters in it. {_FORMS}.")
    if found := _SCHEME.fullmatch(url):
        scheme, rest = found[1].lower(), found[2]
        if scheme == "s3":
            return _s3_url(rest)
        if scheme != "file":
            raise UsageError(
                f"A remote cannot start with {scheme}://. {_FORMS}; "
                "the address of an S3 server goes in AWS_ENDPOINT_URL."
            )
        url = unquote(rest.removeprefix("localhost"))
        if not url.startswith("/") or "\0" in url:
            raise UsageError("A file:// remote needs an absolute path, as in file:///mnt/nfs/run7.")
    elif re.match(r"[^/]*:|s3//", url, re.IGNORECASE):
        raise UsageError(f"A remote looks like a mistyped URL. {_FORMS} (./NAME if it has a colon in it).")
    return os.path.abspath(os.path.join(base, os.path.expanduser(url)))


def _s3_url(rest: str) -> str:
    bucket, _, prefix = rest.partition("/")
    if "@" in bucket or (":" in bucket and "@" in prefix):
        raise UsageError(f"An s3:// remote has credentials in it. {_USE_VARIABLES}")
    if "?" in rest:
        raise UsageError("An s3:// remote takes no ?options. Put them in a [[remote]] table in config.toml.")
    if not _BUCKET.fullmatch(bucket):
        raise UsageError(
            "An s3:// remote must start with a bucket's name, as in s3://bucket/prefix; "
            "the address of the server goes in AWS_ENDPOINT_URL."
        )
    if bucket.endswith(_DIRECTORY_BUCKETS):
        raise UsageError(
            f"s3://{bucket} is an S3 Express directory bucket, which cannot list keys in order. "
            "Use a general purpose bucket."
        )
    parts = [part for part in prefix.split("/") if part]
    if "." in parts or ".." in parts:
        raise UsageError(f"The prefix in s3://{bucket} has . or .. in it. Spell the prefix out.")
    return "/".join([f"s3://{bucket}", *parts])


def check_endpoint(endpoint: str) -> None:
    if "@" in endpoint or "?" in endpoint:
        raise UsageError(f"The S3 endpoint has credentials or options in it. {_USE_VARIABLES}")
    try:
        parts = urlsplit(endpoint)
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise UsageError("The S3 endpoint is not a URL. Give one such as https://s3.example.com:9000.")


def _addressing(name: str) -> str:
    if name.lower() not in _ADDRESSINGS:
        raise UsageError(f"The addressing must be one of {', '.join(_ADDRESSINGS)}.")
    return name.lower()


def _storage_class(name: str) -> str:
    name = name.upper().replace("-", "_")
    if name in _OFFLINE_CLASSES:
        raise UsageError(f"A job cannot resume from storage class {name}, which is offline. Use GLACIER_IR.")
    return name


def _encryption(name: str | None, kms_key: str | None) -> str:
    found = _ENCRYPTIONS.get((name or "aws:kms").lower())
    if found is None:
        raise UsageError(f"The encryption must be one of {', '.join(_ENCRYPTIONS.values())}.")
    if kms_key and found == "AES256":
        raise UsageError('A kms_key has no use with AES256. Set encryption = "aws:kms", or remove the key.')
    return found
