"""Which generations a reader may load while their run goes on. These functions are pure."""

import math
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ckptfs.repository.evidence import Ending
from ckptfs.repository.generation import Generation, State
from ckptfs.repository.judgement import Verdict
from ckptfs_lifecycle.layouts.contents import is_training_state


def is_finished(generation: Generation) -> bool:
    """Whether its save is known to be over, and its deletion has not begun.

    A resume also takes a save that merely has nothing against it, because its job is over by then.
    """
    known = generation.evidence
    if not generation.whole or generation.info.staging:
        return False
    if not known.reason or known.ending is Ending.IMPORTED:  # Version 0.1.0 gave no reasons.
        return True
    return known.verdict is Verdict.FINISHED and not known.doubted


def save_of(generation: Generation) -> int:
    """Return a number that is equal for the stages and edits of one save, and higher for a later save."""
    return generation.evidence.save or generation.id


def fullest(history: Iterable[Generation], save: int) -> Generation | None:
    """Among a path's generations, return the one with the most of a save's files.

    A rotation deletes one file after another, so a later generation may be only what was left.
    """
    stages = (g for g in history if g.whole and save_of(g) == save)
    return max(stages, key=lambda g: (is_finished(g), len(g.versions()), g.order), default=None)


def last_gone(history: Sequence[Generation]) -> Generation | None:
    """Among the generations at one path, return the one that `undelete` brings back.

    The exact form of a rounded save comes just before that: first of all, if the tree shows it.
    """
    kept = (g for g in history if g.rounding and (g.visible or g.is_archived))
    rounded = {save_of(g): math.inf if g.visible else g.state_at for g in kept}

    def rank(g: Generation) -> tuple[bool, float, bool, float, int]:
        is_exact = not g.rounding and save_of(g) in rounded
        left_at = rounded[save_of(g)] if is_exact else g.state_at
        return g.whole or g.state is State.QUARANTINED, left_at, is_exact, g.state_at, g.id

    return max((g for g in history if not g.visible), key=rank, default=None)


def for_readers(history: Sequence[Generation]) -> list[Generation]:
    """Return a path's generations, with a fault in the visible one if it is what a rotation has left.

    A job that deletes in the background goes on saving, which makes its deletion pass for an edit.
    """
    shown = next((g for g in history if g.visible), None)
    before = shown and fullest(history, save_of(shown))
    if not (shown and before and _has_lost_weights(shown, before)):
        return list(history)
    remnant = replace(shown, info=replace(shown.info, fault="Some of its weights were deleted."))
    return [remnant if g is shown else g for g in history]


def _has_lost_weights(now: Generation, before: Generation) -> bool:
    """Whether it lacks all the weights, or some of their shards. A second format of them may well go."""
    if not now.versions().items() < before.versions().items():
        return False
    tensors = (name for name, file in before.evidence.files.items() if file.tensors)
    weights = {name for name in tensors if not is_training_state(os.fsdecode(name))}
    left = weights & now.files.keys()
    return bool(weights) and not (left and _shapes(left).isdisjoint(_shapes(weights - left)))


def _shapes(names: Iterable[bytes]) -> set[bytes]:
    return {re.sub(rb"\d+", b"*", name) for name in names}
