"""Tell from the order of writes whether a checkpoint's files may be of two saves. These functions are pure.

A mount keeps each save before the next one overwrites it. Here a job can overwrite a save that was never
copied, and what is left of that save, with the start of the next, looks like one whole save. So the writes to
a checkpoint are cut into *rounds*, where a file is written again. A round that lost a file is *spoiled*. None
of it may be in the catalog, which then has the history of a job that skipped that save.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ckptfs.model import Entry

MIN_PAUSE = 0.5
_MAX_PAUSE = 60.0


@dataclass(eq=False)
class Write:
    """One time that a file was given new content."""

    order: int
    is_state: bool
    """By its name, it may hold tensors."""
    began: float
    ended: float
    unseen_for: float = 0
    """If a scan found it: for how many seconds there were no events. It may have been written many times."""
    is_new: bool = False
    """A scan found it under a name that had no file before."""
    is_live: bool = True
    """Its file still has this content."""
    is_overwritten: bool = False
    is_stream: bool = False
    """Its file is written between the saves too, as a log is, and is in no round."""
    is_copied: bool = False
    version: int | None = None
    replaced: Entry | None = None
    """What that version took the place of in the catalog."""


Written = tuple[bytes, Write]


class Review(NamedTuple):
    to_retract: list[list[Written]]
    """For each spoiled round, what the catalog has of it."""
    may_be_mixed: bool = False
    """A spoiled round has left a file that the next has yet to overwrite, or the rounds are not known."""
    wait: float = 0
    """If above 0, it is one save provided that the job leaves it alone for this long."""
    done: Sequence[Written] = ()
    """These have no more to tell."""


def in_rounds(writes: Sequence[Written]) -> list[list[Written]]:
    """A small file that is written again after a round's last tensors only amends that round."""
    rounds: list[list[Written]] = [[]]
    closed, tail = set[bytes](), set[bytes]()
    for path, write in writes:
        if path in closed:
            rounds.append([])
            closed, tail = set(), set()
        rounds[-1].append((path, write))
        tail.add(path)
        if write.is_state:
            closed, tail = closed | tail, set()
    return rounds


def review(writes: Sequence[Written], *, is_fixed: bool) -> Review:
    """`writes` are those to one checkpoint, in order. Under a step's name they are all one save."""
    rounds = in_rounds(writes) if is_fixed else [list(writes)]
    if is_fixed and (unseen_for := _unseen_for(writes, rounds[0])):
        has_lost = any(write.is_overwritten and not write.is_copied for _, write in writes)
        if has_lost and any(write.is_live for each in rounds[-2:-1] for _, write in each):
            return Review([], may_be_mixed=True)
        # A job that fitted a save and more into that time makes no longer pause within a save.
        return Review([], wait=min(_MAX_PAUSE, max(MIN_PAUSE, 2 * unseen_for)))
    spoiled = [each for each in rounds if _is_spoiled(each, is_fixed=is_fixed)]
    to_retract = [kept for each in spoiled if (kept := [pair for pair in each if pair[1].version])]
    # What a whole round has passed over is no part of each save, as with a frozen backbone.
    leftovers = rounds[-2] if len(rounds) > 1 and rounds[-2] in spoiled else []
    if any(write.is_live for _, write in leftovers):
        return Review(to_retract, may_be_mixed=True)
    earlier = [pair for each in rounds[:-1] for pair in each]
    may_yet_spoil = any(write.is_live and not write.is_copied for _, write in earlier)
    return Review(to_retract, done=() if may_yet_spoil else earlier)


def repeats_itself(writes: Sequence[Written], quiet: float) -> bool:
    """Say whether the job has just done between two pauses what it did between the two before.

    Then that is how it saves, even if it writes a file twice. `quiet` is how long this pause has lasted.
    """
    bursts, ended = list[Counter[bytes]](), -math.inf
    for path, write in writes:
        if write.began - ended >= max(MIN_PAUSE, quiet) / 2:
            bursts.append(Counter())
        bursts[-1][path] += 1
        ended = max(ended, write.ended)
    pending = {path for path, write in writes if write.is_live and not write.is_copied}
    return (
        quiet >= MIN_PAUSE and len(bursts) > 1 and bursts[-1] == bursts[-2] and pending <= bursts[-1].keys()
    )


def outlasts_a_pause(write: Write, others: Sequence[Written], pause: float) -> bool:
    """Say whether a save began after a pause while this file stayed open. Ranks begin theirs together."""
    ended = write.began
    for _, other in others:
        if other.is_state and other is not write:
            if other.began - ended > pause:
                return True
            ended = max(ended, other.ended)
    return False


def logs_among(writes: Sequence[Written], pause: float) -> set[bytes]:
    """Return the small files that were written again and again during a pause between two saves."""
    logs, times = set[bytes](), dict[bytes, list[float]]()
    for path, write in writes:
        if write.is_state:
            times.clear()
            continue
        (own := times.setdefault(path, [])).append(write.began)
        if len(own) > 2 and own[-1] - own[0] > pause:
            logs.add(path)
    return logs


def outgrown(writes: Sequence[Written]) -> list[Written]:
    """Return the catalog's last round, if what is pending overwrites it and has other files too.

    Those other files may have been written in that round as well, unseen.
    """
    kept = in_rounds([pair for pair in writes if pair[1].version])[-1]
    had, pending = (
        dict(kept).keys(),
        {path for path, write in writes if write.is_live and not write.is_copied},
    )
    return kept if had & pending and pending - had else []


def _unseen_for(writes: Sequence[Written], first_round: Sequence[Written]) -> float:
    """Return for how long events were missed, if files may have been overwritten in that time."""
    unseen = [write for _, write in writes if write.unseen_for and not write.is_copied]
    if not unseen or len({path for path, _ in writes}) < 2:
        return 0
    if all(write.is_new for write in unseen) and first_round[-1][1].order > unseen[-1].order:
        return 0  # The first save was seen to go on after the scan.
    return max(write.unseen_for for write in unseen)


def _is_spoiled(writes: Sequence[Written], *, is_fixed: bool) -> bool:
    uncopied = [write for write in dict(writes).values() if not write.is_copied]
    is_gone = not any(write.is_live for _, write in writes)
    return any(is_gone or (is_fixed and write.is_overwritten) for write in uncopied)
