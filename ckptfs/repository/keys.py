"""The key of every object in a volume. No other module spells one.

The exceptions are below this layer: remotes put their own unfinished uploads and probes under tmp/, and
apply a storage class only under packs/.

Numbers are padded with zeros, so that a listing gives epochs and snapshots in order.
"""

import math
import re
import secrets

MARKER = "ckptfs.json"
EPOCHS = "epochs/"
PACKS = "packs/"
REQUESTS = "requests/"
SEGMENTS = "meta/"
SERVERS = "servers/"
SETTINGS = "settings/"
SNAPSHOTS = "snapshots/"
SLOTS = "keys/"
TEMPORARY = "tmp/"
"""Holds unfinished uploads and probes, to which nothing refers."""
COPY = ".copy"
"""Ends the key of the second copy of a snapshot, of a part of a segment, of settings or of a key slot."""

_EXACT = {
    EPOCHS: re.compile(r"epochs/(\d{8})"),
    PACKS: re.compile(r"packs/(\d{8})-[0-9a-f]{24}"),
    REQUESTS: re.compile(r"requests/(\d{8})-[0-9a-f]{24}(?:\.answer)?"),
    SEGMENTS: re.compile(r"meta/(\d{8})-[0-9a-f]{24}(?:\.copy)?"),
    SERVERS: re.compile(r"servers/(\d{8})(?:-node_[0-9a-f]{24})?"),
    SNAPSHOTS: re.compile(r"snapshots/(\d{8})-\d{12}(?:\.copy)?"),
}
_TEMPORARY = re.compile(r"tmp/(?:probe-[0-9a-f]{32}|[0-9a-f]{32}\.part)")
_SLOT = re.compile(r"keys/[0-9a-f]{32}-[0-9a-f]{16}(?:\.copy)?")
_EPOCH_IN_KEY = re.compile(r"[a-z]+/([0-9]{8})-")


def epoch_key(epoch: int) -> str:
    return f"{EPOCHS}{epoch:08d}"


def snapshot_key(epoch: int, number: int) -> str:
    return f"{SNAPSHOTS}{epoch:08d}-{number:012d}"


def settings_key(number: int) -> str:
    return f"{SETTINGS}{number:012d}"


def settings_number(key: str) -> int:
    """Return the number of the revision that has this key, and 0 for any other key."""
    return int(found[1]) if (found := re.fullmatch(r"settings/([0-9]{12})(?:\.copy)?", key)) else 0


def new_pack_key(epoch: int) -> str:
    return f"{PACKS}{epoch:08d}-{secrets.token_hex(12)}"


def new_part_key(epoch: int) -> str:
    return f"{SEGMENTS}{epoch:08d}-{secrets.token_hex(12)}"


def new_request_key(epoch: int) -> str:
    return f"{REQUESTS}{epoch:08d}-{secrets.token_hex(12)}"


def answer_key(request: str) -> str:
    return f"{request}.answer"


def is_request(key: str) -> bool:
    return key.startswith(REQUESTS) and not key.endswith(answer_key(""))


def server_key(number: int) -> str:
    return f"{SERVERS}{number:08d}"


def server_number(key: str) -> int:
    """Return the number of the server that has this key, and 0 for any other key."""
    return int(found[1]) if (found := re.fullmatch(r"servers/([0-9]{8})", key)) else 0


def join_key(server: int, user: str) -> str:
    return f"{server_key(server)}-{user}"


def slot_key(volume: str, holder: str) -> str:
    """Return the key of a holder's slot.

    It names the volume, because slots are written before the marker, and another node's marker may win.
    """
    return f"{SLOTS}{volume}-{holder}"


def is_slot(key: str) -> bool:
    return bool(_SLOT.fullmatch(key))


def holder_in(key: str) -> str:
    return key.removesuffix(COPY).rpartition("-")[2]


def both_copies(key: str) -> tuple[str, str]:
    return key, key + COPY


def probe_key_beside(key: str) -> str:
    """Return a key in the same folder as `key` that no object has."""
    return f"{key.partition('/')[0]}/probe"


def epoch_in(key: str) -> int:
    """Return the epoch of the writer that made a pack, a segment or a snapshot, and 0 for any other key."""
    return int(found[1]) if (found := _EPOCH_IN_KEY.match(key)) else 0


def exact_epoch(key: str, *prefixes: str) -> float:
    """Return the epoch in a key that ckptfs could have given to an object under one of these prefixes.

    Any other key has an infinite epoch, so that gc never takes somebody else's object for an old one.
    """
    matches = (_EXACT[prefix].fullmatch(key) for prefix in prefixes)
    return next((int(match[1]) for match in matches if match), math.inf)


def is_temporary(key: str) -> bool:
    """Say whether ckptfs could have given this key to an unfinished upload or to a probe."""
    return bool(_TEMPORARY.fullmatch(key))


def may_precede_marker(key: str) -> bool:
    """Say whether a remote that has this key still counts as empty."""
    return key.startswith((TEMPORARY, "lost+found/")) or key.endswith("/") or is_slot(key)
