"""A remote's URL and options, checked. No message here repeats what could be a secret."""

import os
import re
from dataclasses import dataclass

from ckptfs.errors import UsageError
from ckptfs.remote.base import RemoteOptions, Scheme
from ckptfs.remote.schemes import SCHEMES

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://(.*)", re.DOTALL)
_MISTYPED_URL = re.compile("|".join(["[^/]*:", *(f"{name}//" for name in SCHEMES.keys() - {"file"})]), re.I)
*_BUCKETS, _DIRECTORY = (scheme.example for scheme in SCHEMES.values())
_FORMS = f"Give {', '.join(_BUCKETS)} or {_DIRECTORY}"


@dataclass(frozen=True)
class RemoteSpec(RemoteOptions):
    """The URL and the options are normalized, so two specs of the same place have the same `url`."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "url", normal_url(self.url))
        for option in (option for scheme in SCHEMES.values() for option in scheme.options):
            if getattr(self, option) and option not in self.scheme.options:
                users = " and ".join(each.title for each in SCHEMES.values() if option in each.options)
                raise UsageError(
                    f"{self.url} is {self.scheme.title}, and {option} applies only to {users}. Remove it."
                )
        for option, value in self.scheme.check_options(self).items():
            object.__setattr__(self, option, value)
        if self.bandwidth is not None and self.bandwidth < 0:
            raise UsageError(f"The bandwidth of {self.url} is negative. Give a rate such as 50MB/s.")

    @property
    def is_directory(self) -> bool:
        """Whether `url` is a path on this machine."""
        return self.url.startswith("/")

    @property
    def scheme(self) -> Scheme:
        return SCHEMES["file" if self.is_directory else self.url.partition(":")[0]]


def is_url(text: str) -> bool:
    """Say whether this starts as the URL of some kind of remote does."""
    return bool((found := _URL.fullmatch(text)) and found[1].lower() in SCHEMES)


def normal_url(url: str, base: str = "") -> str:
    """Return a URL in its one spelling, or a directory's absolute path. A relative path starts at `base`."""
    url = url.strip()
    if not url or not url.isprintable():
        raise UsageError(f"A remote is empty or has control characters in it. {_FORMS}.")
    if found := _URL.fullmatch(url):
        if (name := found[1].lower()) not in SCHEMES:
            raise UsageError(
                f"A remote cannot start with {name}://. {_FORMS}; "
                "the address of an S3 server goes in AWS_ENDPOINT_URL."
            )
        return SCHEMES[name].normal_url(found[2])
    if _MISTYPED_URL.match(url):
        raise UsageError(f"A remote looks like a mistyped URL. {_FORMS} (./NAME if it has a colon in it).")
    return os.path.abspath(os.path.join(base, os.path.expanduser(url)))
