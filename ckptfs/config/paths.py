"""Tell paths from URLs. A message never repeats a URL, which could hold a secret."""

import os
import re
from collections.abc import Callable

from ckptfs.errors import UsageError
from ckptfs.remote.spec import normal_url

_URL = re.compile(r"[^/]+:/")
"""One slash is enough, since pathlib turns s3://bucket into s3:/bucket."""


def check_path(name: str, given: str | os.PathLike[str]) -> None:
    """Refuse a URL or `-`, which would quietly become a directory called `s3:` or a file called `-`."""
    text = os.fspath(given)
    if text == "-":
        raise UsageError(
            f"{name} must be a path, and cannot be standard input or output. Give a path, or ./-."
        )
    if _URL.match(text):
        raise UsageError(
            f"{name} must be a path, and is a URL. Only a remote can be a URL, as in --remote s3://a/b. "
            "Give a path, with ./ before it if its first name ends in a colon."
        )


def given_remote(url: str, tell: Callable[[str], None]) -> str:
    """Return a remote in its normal form. Warn if it is a relative path, as `s3://` may be forgotten."""
    normal, text = normal_url(url), url.strip()
    if text == "-":
        raise UsageError(
            "A remote cannot be standard input or output. Give s3://bucket/prefix or a directory."
        )
    if not (_URL.match(text) or os.path.isabs(os.path.expanduser(text))):
        tell(
            f"The remote {text} is the directory {normal} on this machine. "
            "For a bucket, start it with s3://; for a directory, give the full path."
        )
    return normal
