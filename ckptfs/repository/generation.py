"""A generation: a checkpoint's files as they were at one moment, held apart from the visible tree."""

import json
from dataclasses import dataclass, field
from enum import StrEnum

from msgspec import msgpack
from msgspec.structs import asdict

from ckptfs.model import Entry, split
from ckptfs.repository import schema

_FILES = msgpack.Decoder(schema.Files)


class State(StrEnum):
    FROZEN = "frozen"
    """Captured just before something in the checkpoint was destroyed, and not yet validated."""
    CURRENT = "current"
    """Complete, and what the tree shows."""
    PARTIAL = "partial"
    """Incomplete, and what the tree shows."""
    DELETED = "deleted"
    """Complete, but since deleted or overwritten."""
    QUARANTINED = "quarantined"
    """Set aside by healing."""


@dataclass
class CheckpointInfo:
    """What is known of a generation besides its files."""

    layout: str = ""
    series: str = ""
    step: int | None = None
    size: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    best: list[str] = field(default_factory=list)
    fault: str | None = None
    by_comparison: bool = False
    """Its only fault is to have less than the checkpoint before it.

    If it counts as whole all the same, the next checkpoint confirmed that this is normal.
    """
    compared: bool = False
    """It was compared with an earlier save, so it is not merely the start of a run's first."""
    writing: bool = False
    staging: bool = False
    pinned: bool = False
    accepted: bool = False
    """A user brought it back from quarantine, so healing leaves it alone."""
    pruned: bool = False
    """It was deleted on purpose, so healing does not bring it back."""
    pointers: dict[str, list[str]] = field(default_factory=dict)
    """The pointers that named it until healing redirected them: their kind and content, by name."""


@dataclass
class Generation:
    id: int
    """A generation that was seen later has a higher id."""
    path: bytes
    files: dict[bytes, Entry]
    """By path below `path`; the empty path is the checkpoint itself."""
    state: State
    state_at: float
    facts: CheckpointInfo

    @property
    def run(self) -> bytes:
        return split(self.path)[0]

    @property
    def visible(self) -> bool:
        return self.state in (State.CURRENT, State.PARTIAL)

    @property
    def whole(self) -> bool:
        return self.state in (State.CURRENT, State.DELETED)

    @property
    def mtime(self) -> int:
        """The modification time of the checkpoint's newest file."""
        files = [entry.mtime for entry in self.files.values() if entry.version]
        return max(files or [entry.mtime for entry in self.files.values()] or [0])

    def versions(self) -> dict[bytes, int]:
        return {name: entry.version for name, entry in self.files.items() if entry.version}

    def row(self) -> tuple[bytes, bytes, str, float, str]:
        """Return the columns of the catalog's table. A snapshot's record has the same values."""
        files = msgpack.encode(
            [(name, schema.Entry(**entry._asdict())) for name, entry in self.files.items()]
        )
        info = schema.to_json(schema.CheckpointInfo(**vars(self.facts)))
        return self.path, files, self.state.value, self.state_at, info

    @classmethod
    def from_row(cls, id: int, path: bytes, files: bytes, state: str, at: float, info: str) -> "Generation":
        entries = {name: Entry(**asdict(entry)) for name, entry in _FILES.decode(files)}
        facts = CheckpointInfo(**asdict(schema.CheckpointInfo(**json.loads(info))))
        return cls(id, path, entries, State(state), at, facts)
