"""Keeps fetches that were queued during an outage from each waiting it out again, one after another."""

import math
import time

from ckptfs.errors import CkptfsError, Unreachable

Unanswered = dict[int, CkptfsError]  # The remotes that have not answered during one fetch, by position.


class Outage:
    """Remembers the latest fetch that gave up on all of so many `remotes`. Thread-safe."""

    def __init__(self, remotes: int) -> None:
        self._remotes = remotes
        self._answered_at = -math.inf
        self._given_up: tuple[float, Unanswered] = (-math.inf, {})

    def note_answer(self) -> None:
        self._answered_at = time.monotonic()

    def note_fetch(self, started: float, unanswered: Unanswered) -> None:
        if sum(isinstance(error, Unreachable) for error in unanswered.values()) == self._remotes:
            self._given_up = started, {number: Unreachable(str(each)) for number, each in unanswered.items()}

    def sat_through(self, queued_at: float) -> Unanswered:
        """Return the errors of a fetch that began after `queued_at`, if nothing has been answered since."""
        started, unanswered = self._given_up
        return dict(unanswered) if max(queued_at, self._answered_at) < started else {}
