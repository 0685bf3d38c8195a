"""Tell paths from URLs. A message never repeats a URL, which could hold a secret."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path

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
            f"{name} must be a path, and is a URL. Only a remote, or what is imported or exported, is one. "
            "Give a path, with ./ before it if its first name ends in a colon."
        )


def named_config(flags: Mapping[str, object], environ: Mapping[str, str] = os.environ) -> Path | None:
    """Return the file that `--config` or CKPTFS_CONFIG names in place of the store's config.toml."""
    if not (given := str(flags.get("config") or environ.get("CKPTFS_CONFIG", "").strip())):
        return None
    check_path("--config" if flags.get("config") else "CKPTFS_CONFIG", given)
    return Path(os.path.abspath(os.path.expanduser(given)))


def remotes_in_environment() -> list[str]:
    """Return the remotes in CKPTFS_REMOTE, which has commas or line breaks between them."""
    return [url for url in re.split("[,\n]", os.environ.get("CKPTFS_REMOTE", "")) if url.strip()]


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
            "For a bucket, start it with s3://, gs:// or az://; for a directory, give the full path."
        )
    return normal
