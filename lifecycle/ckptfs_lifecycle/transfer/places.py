"""Where plain objects are read and written: their URLs, and the options with which those are reached."""

import re
from collections.abc import Iterable
from dataclasses import replace

from ckptfs.config.settings import load_settings
from ckptfs.errors import UsageError
from ckptfs.remote import RemoteSpec
from ckptfs.repository.keys import MARKER
from ckptfs.store.store import Store


def _is_within(url: str, top: str) -> bool:
    return f"{url}/".startswith(f"{top}/")


def _bucket(url: str) -> str:
    return "/".join(url.split("/")[:3])


def above(spec: RemoteSpec) -> tuple[RemoteSpec, str] | None:
    """Return the prefix that a URL is in, and its name there. A bucket is in none."""
    if re.fullmatch(r"/|\w+://[^/]+", spec.url):
        return None
    parent, _, name = spec.url.rpartition("/")
    return replace(spec, url=parent or "/"), name


def require_outside(store: Store, urls: Iterable[str]) -> None:
    own = store.remote_specs()
    for url in urls:
        if remote := next((each for each in own if _is_within(url, each.url)), None):
            raise UsageError(f"{url} is inside the volume's remote {remote.url}. Give a place outside it.")


def plain_spec(
    store: Store, url: str, encryption: str | None = None, kms_key: str | None = None
) -> RemoteSpec:
    """Return how to reach a place that is outside the volume.

    A [[remote]] table for it, or for a prefix above it, says that. Else it is on the same server as the
    volume's remote of its kind. In that remote's bucket it also gets the volume's server-side encryption, and
    in another the bucket's default, since whoever reads there may not be allowed the volume's key.
    """
    spec, own = RemoteSpec(url), store.remote_specs()
    require_outside(store, [spec.url])
    tables = [t for t in load_settings(store.config_path, {}, {}).remotes if _is_within(spec.url, t.url)]
    alike = [remote for remote in own if remote.scheme is spec.scheme]
    if tables:
        spec = replace(max(tables, key=lambda table: len(table.url)), url=spec.url)
    elif neighbour := next((each for each in alike if _bucket(each.url) == _bucket(spec.url)), None):
        spec = replace(neighbour, url=spec.url)
    elif alike:
        first = alike[0]
        spec = replace(spec, endpoint=first.endpoint, profile=first.profile, addressing=first.addressing)
        spec = replace(spec, region=first.region if first.endpoint else None)
    return replace(spec, encryption=encryption, kms_key=kms_key) if encryption or kms_key else spec


def refuse_volumes(url: str, keys: Iterable[str], advice: str) -> None:
    """Raise UsageError if one of the keys below `url` is a volume's marker."""
    for place, _, name in (f"{url}/{key}".rpartition("/") for key in keys):
        if name == MARKER:
            raise UsageError(f"{place} holds a ckptfs volume, and not plain objects. {advice}")
