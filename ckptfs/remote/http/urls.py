"""Checks of a bucket's URL and of an endpoint. No message repeats what could be a secret."""

import re
from typing import NamedTuple
from urllib.parse import urlsplit

from ckptfs.errors import UsageError


class UrlRules(NamedTuple):
    """What one service's URLs look like, and how its messages put things."""

    scheme: str
    service: str
    bucket: re.Pattern[str]
    about_bucket: str
    """Says what must follow the scheme."""
    about_credentials: str
    """Says where credentials go."""
    example_endpoint: str

    def normal_url(self, rest: str) -> str:
        bucket, _, prefix = rest.partition("/")
        remote = f"{'An' if self.scheme[0] in 'as' else 'A'} {self.scheme}:// remote"
        if "@" in bucket or (":" in bucket and "@" in prefix):
            raise UsageError(f"{remote} has credentials in it. {self.about_credentials}")
        if "?" in rest:
            raise UsageError(f"{remote} takes no ?options. Put them in a [[remote]] table in config.toml.")
        if not self.bucket.fullmatch(bucket):
            raise UsageError(f"{remote} must start with {self.about_bucket}.")
        root, parts = f"{self.scheme}://{bucket}", [part for part in prefix.split("/") if part]
        if "." in parts or ".." in parts:
            raise UsageError(f"The prefix in {root} has . or .. in it. Spell the prefix out.")
        return "/".join([root, *parts])

    def check_endpoint(self, endpoint: str) -> None:
        what = f"The {self.service} endpoint"
        if "@" in endpoint or "?" in endpoint:
            raise UsageError(f"{what} has credentials or options in it. {self.about_credentials}")
        try:
            parts = urlsplit(endpoint)
            valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise UsageError(f"{what} is not a URL. Give one such as {self.example_endpoint}.")


def bucket_and_prefix(url: str) -> tuple[str, str]:
    """Split a normal URL. The prefix is empty, or ends in a slash."""
    bucket, _, prefix = url.partition("://")[2].partition("/")
    return bucket, f"{prefix}/" if prefix else ""
