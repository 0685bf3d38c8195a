"""A generation: a checkpoint's files as they were at one moment, held apart from the visible tree."""

import json
import os
from dataclasses import dataclass, field
from enum import StrEnum
from functools import reduce

from msgspec import msgpack
from msgspec.structs import asdict

from ckptfs.model import Entry, split
from ckptfs.repository import schema
from ckptfs.repository.judgement import Evidence, Rounding

_FILES = msgpack.Decoder(schema.Files)
_EVIDENCE = msgpack.Decoder(Evidence)


class State(StrEnum):
    FROZEN = "frozen"
    """Captured just before something in the checkpoint was destroyed, and not yet judged."""
    CURRENT = "current"
    """Whole, and what the tree shows."""
    PARTIAL = "partial"
    """Not whole, and what the tree shows."""
    DELETED = "deleted"
    """Since deleted or overwritten. It is whole, unless it still awaits its job's confirmation."""
    QUARANTINED = "quarantined"
    """Set aside by healing or by a rollback."""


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
    """Why it is not whole."""
    by_comparison: bool = False
    compared: bool = False
    """Only version 0.1.0 uses these two."""
    writing: bool = False
    staging: bool = False
    pinned: bool = False
    accepted: bool = False
    """A user brought it back from quarantine, so healing leaves it alone."""
    pruned: bool = False
    """It was deleted on purpose, so healing does not bring it back."""
    pointers: dict[str, list[str]] = field(default_factory=dict)
    """The pointers that named it until healing redirected them: their kind and content, by name."""
    archived: bool = False
    """A policy with `archive` has selected it, so once it is deleted it has no grace time to run out."""
    rolled_back: int = 0
    """An id from when a rollback left it behind. If it is quarantined, that rollback set it aside."""
    brought_by: int = 0
    """The id of the rollback that took it out of quarantine. Undoing that one sets it aside again."""
    stands_in: bool = False
    """A rollback put it, a copy or a deleted save, in another's place. Undoing that may delete it."""


@dataclass
class Generation:
    id: int
    """A generation that was seen later has a higher id."""
    path: bytes
    files: dict[bytes, Entry]
    """By path below `path`; the empty path is the checkpoint itself."""
    state: State
    state_at: float
    info: CheckpointInfo
    evidence: Evidence = field(default_factory=Evidence)
    """It is empty until the generation is judged, and in one that version 0.1.0 made."""

    @property
    def run(self) -> bytes:
        return split(self.path)[0]

    @property
    def name(self) -> str:
        """The last part of its path."""
        return os.fsdecode(split(self.path)[1])

    @property
    def has_step_name(self) -> bool:
        """Whether its name has a part that changes from save to save, unlike a fixed one such as last.pt."""
        return "*" in self.info.series

    @property
    def visible(self) -> bool:
        return self.state in (State.CURRENT, State.PARTIAL)

    @property
    def whole(self) -> bool:
        """Whether a job may resume from it, if its data is sound."""
        return self.state in (State.CURRENT, State.DELETED) and not self.info.fault

    @property
    def is_archived(self) -> bool:
        return self.state is State.DELETED and self.whole and self.info.archived

    @property
    def is_kept(self) -> bool:
        """Whether it must be uploaded and never be dropped, even if it was deleted."""
        return self.info.pinned or self.is_archived

    @property
    def is_settled(self) -> bool:
        """Whether it needs no further judging. Version 0.1.0 was only ever wrong in finding faults."""
        if self.evidence.seen:
            return self.evidence.is_settled
        return self.evidence.final or not self.info.fault or self.info.pruned or self.info.writing

    @property
    def order(self) -> tuple[int, int]:
        """When its path had these files. The id says when that was recorded, which may be much later."""
        return self.evidence.seen or self.id, self.id

    @property
    def is_final(self) -> bool:
        """Whether no job's ending can change its verdict."""
        return self.evidence.final or not self.evidence.seen

    @property
    def rounding(self) -> Rounding | None:
        """What retention has rounded in it, if anything."""
        found = [each for name, each in self.evidence.rounded.items() if name in self.files]
        return reduce(Rounding.with_also, found) if found else None

    @property
    def saved_at(self) -> int:
        """When the save was made, in nanoseconds. An edit does not change it."""
        return self.evidence.saved_at or self.mtime

    @property
    def mtime(self) -> int:
        """The modification time of the checkpoint's newest file."""
        files = [entry.mtime for entry in self.files.values() if entry.version]
        return max(files or [entry.mtime for entry in self.files.values()] or [0])

    @property
    def changed_at(self) -> float:
        """When anything in it last changed, in seconds. Unlike `mtime`, no program can set this."""
        return max((entry.ctime for entry in self.files.values()), default=0) / 1e9

    def versions(self) -> dict[bytes, int]:
        return {name: entry.version for name, entry in self.files.items() if entry.version}

    def row(self) -> tuple[bytes, bytes, str, float, str]:
        """Return the columns of the catalog's table. A snapshot's record has the same values."""
        files = msgpack.encode(
            [(name, schema.Entry(**entry._asdict())) for name, entry in self.files.items()]
        )
        info = schema.CheckpointInfo(**vars(self.info)).to_json()
        return self.path, files, self.state.value, self.state_at, info

    def evidence_bytes(self) -> bytes | None:
        return msgpack.encode(self.evidence) if self.evidence != Evidence() else None

    @classmethod
    def from_row(
        cls, id: int, path: bytes, files: bytes, state: str, at: float, info: str, evidence: bytes | None
    ) -> "Generation":
        entries = {name: Entry(**asdict(entry)) for name, entry in _FILES.decode(files)}
        stored = asdict(schema.CheckpointInfo(**json.loads(info)))
        known = _EVIDENCE.decode(evidence) if evidence else Evidence()
        return cls(id, path, entries, State(state), at, CheckpointInfo(**stored), known)
