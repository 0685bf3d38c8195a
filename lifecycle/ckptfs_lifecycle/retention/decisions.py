"""What a prune decides for each checkpoint, and what it reports."""

import os
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal

from ckptfs.errors import CkptfsError
from ckptfs.model import join, show
from ckptfs.repository.generation import Generation

Action = Literal["keep", "delete", "thin", "round"]


@dataclass
class Decision:
    generation: Generation
    action: Action
    kept_by: tuple[str, ...] = ()
    dropped: list[bytes] = field(default_factory=list)
    """The files that thinning drops."""
    save: Hashable = None
    """Equal for the loose files of one save."""


@dataclass
class Unsure:
    """Checkpoints that a rule would have reached, had the number in their names been known to be a step."""

    run: bytes
    shape: str
    """Their name with its numbers masked."""
    paths: list[bytes]
    layout: str
    """The table for config.toml that says that it is a step."""

    def __str__(self) -> str:
        return (
            f"All {len(self.paths)} of {show(join(self.run, os.fsencode(self.shape)))} are kept, because the "
            "number may count shards or seeds and not steps."
        )


@dataclass
class Pruned:
    decisions: list[Decision] = field(default_factory=list)
    problems: list[CkptfsError] = field(default_factory=list)
    """One for each run that was left alone."""
    unsure: list[Unsure] = field(default_factory=list)
    freed_bytes: int | None = None
    """What the remote's chunks shrink by, once gc has run. None unless it was asked for."""

    @property
    def changed(self) -> bool:
        return any(decision.action != "keep" for decision in self.decisions)


def by_save(decisions: list[Decision]) -> list[list[Decision]]:
    saves = defaultdict[Hashable, list[Decision]](list)
    for each in decisions:
        saves[each.generation.path if each.save is None else each.save].append(each)
    return list(saves.values())


def delete_unless_pinned(generation: Generation) -> Decision:
    return (
        Decision(generation, "keep", ("pinned",))
        if generation.info.pinned
        else Decision(generation, "delete")
    )
