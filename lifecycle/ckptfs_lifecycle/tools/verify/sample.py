"""Reading a share of the data, and a different share each time."""

import json
import os
import secrets
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ckptfs.catalog.state import MOUNT, VOLUME, WROTE
from ckptfs.store.store import Store
from ckptfs_accel import digest


def _turn(name: str) -> str:
    """New objects fall anywhere in this order, so they cannot keep older ones waiting."""
    return digest(name.encode())[:8].hex()


def next_share(sizes: Mapping[str, int], after: str, share: float) -> tuple[set[str], str]:
    """The objects whose turn it is, and where to go on from. They are at least `share` of the bytes."""
    turns = sorted(((_turn(name), name) for name in sizes), key=lambda each: (each[0] <= after, each))
    chosen, left = set(), share * sum(sizes.values())
    for turn, name in turns:
        if left <= 0 and share < 1:
            break
        chosen.add(name)
        left, after = left - sizes[name], turn
    return chosen, after


class Rotation:
    """Where the last run stopped. A command with only --remote has no store to keep that in."""

    def __init__(self, store: Store, path: bytes, share: float) -> None:
        self._share = share
        state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "ckptfs"
        name = "verify-" + _turn(f"{store.catalog.get(VOLUME)}/{path.hex()}")
        self._file = (store.path if store.catalog.get(MOUNT) or store.catalog.get(WROTE) else state) / name
        self._after: dict[str, str] = {}
        with suppress(OSError, ValueError, AttributeError):
            self._after = {kind: str(turn) for kind, turn in json.loads(self._file.read_text()).items()}

    def choose(self, kind: str, sizes: Mapping[str, int]) -> set[str]:
        """Without a record it starts anywhere, so that short-lived machines cover everything too."""
        after = self._after.get(kind) or secrets.token_hex(8)
        chosen, self._after[kind] = next_share(sizes, after, self._share)
        return chosen

    def save(self) -> None:
        if 0 < self._share < 1:
            with suppress(OSError):
                self._file.parent.mkdir(parents=True, exist_ok=True)
                self._file.write_text(json.dumps(self._after))
