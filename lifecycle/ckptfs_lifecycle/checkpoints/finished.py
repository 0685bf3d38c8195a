"""Which generations a reader may load while their run goes on. These functions are pure."""

from collections.abc import Iterable

from ckptfs.repository.evidence import Ending
from ckptfs.repository.generation import Generation
from ckptfs.repository.judgement import Verdict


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


def has_fixed_name(generation: Generation) -> bool:
    return "*" not in generation.info.series


def fullest(history: Iterable[Generation], save: int) -> Generation | None:
    """Among a path's generations, return the one with the most of a save's files.

    A rotation deletes one file after another, so a later generation may be only what was left.
    """
    stages = (g for g in history if g.whole and save_of(g) == save)
    return max(stages, key=lambda g: (is_finished(g), len(g.versions()), g.order), default=None)
