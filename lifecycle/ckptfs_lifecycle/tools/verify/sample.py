"""Chooses a share of the data to read, and a different share each time."""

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
    """Return an object's place in a fixed random order, so that new objects cannot starve older ones."""
    return digest(name.encode())[:8].hex()


def next_share(sizes: Mapping[str, int], after: str, share: float) -> tuple[set[str], str]:
    """Return the next objects in turn, at least `share` of the bytes, and where to go on from next time."""
    turns = sorted(((_turn(name), name) for name in sizes), key=lambda each: (each[0] <= after, each))
    chosen, left = set(), share * sum(sizes.values())
    for turn, name in turns:
        if left <= 0 and share < 1:
            break
        chosen.add(name)
        left, after = left - sizes[name], turn
    return chosen, after


class Rotation:
    """Remembers where the last run stopped: in the store, or with only --remote under XDG_STATE_HOME."""

    def __init__(self, store: Store, path: bytes, share: float) -> None:
        self._share = share
        state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "ckptfs"
        name = "verify-" + _turn(f"{store.catalog.get(VOLUME)}/{path.hex()}")
        self._file = (store.path if store.catalog.get(MOUNT) or store.catalog.get(WROTE) else state) / name
        self._after: dict[str, str] = {}
        with suppress(OSError, ValueError, AttributeError):
            self._after = {kind: str(turn) for kind, turn in json.loads(self._file.read_text()).items()}

    def choose(self, kind: str, sizes: Mapping[str, int]) -> set[str]:
        """Choose the next share.

        A first run starts anywhere, so that short-lived machines cover everything too.
        """
        after = self._after.get(kind) or secrets.token_hex(8)
        chosen, self._after[kind] = next_share(sizes, after, self._share)
        return chosen

    def save(self) -> None:
        if 0 < self._share < 1:
            with suppress(OSError):
                self._file.parent.mkdir(parents=True, exist_ok=True)
                self._file.write_text(json.dumps(self._after))
