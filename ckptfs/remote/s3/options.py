"""Checks of an s3:// URL and of its options. No message repeats what could be a secret."""

import re

from ckptfs.errors import UsageError
from ckptfs.remote.base import RemoteOptions
from ckptfs.remote.http.urls import UrlRules, bucket_and_prefix

URLS = UrlRules(
    "s3",
    "S3",
    re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{1,254}"),
    "a bucket's name, as in s3://bucket/prefix; the address of the server goes in AWS_ENDPOINT_URL",
    "Remove them and set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or a profile.",
    "https://s3.example.com:9000",
)
_REGION = re.compile(r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?")
_ADDRESSINGS = ("auto", "path", "virtual")
_DIRECTORY_BUCKETS = ("--x-s3", "--xa-s3")
_ENCRYPTIONS = {"aes256": "AES256", "aws:kms": "aws:kms", "aws:kms:dsse": "aws:kms:dsse", "none": "none"}
_OFFLINE_CLASSES = ("GLACIER", "DEEP_ARCHIVE")


def check_options(spec: RemoteOptions) -> dict[str, str]:
    """Refuse bad options, and return the normal spelling of those that have several."""
    normal = {}
    if spec.endpoint:
        URLS.check_endpoint(spec.endpoint)
    if spec.region and not _REGION.fullmatch(spec.region):
        raise UsageError(f"The region of {spec.url} is malformed. Give one such as eu-west-1.")
    if spec.addressing:
        normal["addressing"] = _addressing(spec.addressing)
    if spec.storage_class:
        normal["storage_class"] = _storage_class(spec.storage_class)
    if spec.encryption or spec.kms_key:
        normal["encryption"] = _encryption(spec.encryption, spec.kms_key)
    return normal


def normal_url(rest: str) -> str:
    url = URLS.normal_url(rest)
    if (bucket := bucket_and_prefix(url)[0]).endswith(_DIRECTORY_BUCKETS):
        raise UsageError(
            f"s3://{bucket} is an S3 Express directory bucket, which cannot list keys in order. "
            "Use a general purpose bucket."
        )
    return url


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
    if kms_key and found in ("AES256", "none"):
        raise UsageError(f'A kms_key has no use with {found}. Set encryption = "aws:kms", or remove the key.')
    return found
