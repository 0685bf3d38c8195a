"""Makes at once the reads with which a command begins, which would otherwise each wait for the one before.

Callers ask in their own order, and get answers that are already on their way. An
early answer is what a caller would have had if it had been paused after asking, which every caller must
allow for. What matters is that no answer from before a write stands for a read after it.
"""

import itertools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from ckptfs.remote.base import Body, ObjectInfo, Remote
from ckptfs.repository import keys, schema, snapshots

MAX_LISTED = 1000
"""A longer listing is left to its caller, who may want only its start or its end."""
MAX_PARTS = 16

_Listing = list[ObjectInfo] | None
_Answers = dict[str, Future[Any]]  # By key, or for a listing by its prefix.


class Lookahead:
    """A remote that reads ahead. Snapshots up to the key `known` are not fetched.

    A `writer` also gets the epochs, and one that may `create` the volume gets a listing of everything.
    """

    def __init__(self, remote: Remote, known: str, *, writer: bool, create: bool) -> None:
        self.url, self.inner, self._known = remote.url, remote, known
        self._answers: _Answers = {}
        self._fixed: _Answers = {}  # Snapshots and their parts, which never change.
        self._is_new = False
        self._get(self._answers, keys.MARKER)
        self._list(self._answers, keys.SNAPSHOTS, self._fetch_snapshot)
        self._list(self._answers, keys.SETTINGS)
        if writer:
            self._list(self._answers, keys.EPOCHS, partial(self._fetch_epoch, self._answers))
        if create:
            self._list(self._answers, "", most=1)

    def get(self, key: str, offset: int = 0, length: int | None = None) -> bytes:
        answer = (
            None if offset or length is not None else self._answers.get(key) or self._fixed.pop(key, None)
        )
        try:
            return answer.result() if answer else self.inner.get(key, offset, length)
        except Exception:
            if key == keys.MARKER:  # The listings show whether the remote is empty.
                self._answers.pop(key, None)
            elif not key.startswith(keys.TEMPORARY):  # gc may have moved on since they were made.
                self._answers = {}
            raise

    def list(self, prefix: str = "", start_after: str = "") -> Iterator[ObjectInfo]:
        answer = self._answers.get(prefix) if prefix else self._answers.pop(prefix, None)
        if answer is None or (found := answer.result()) is None:
            return self.inner.list(prefix, start_after)
        return (each for each in found if each.key > start_after)

    def put(self, key: str, data: Body, *, exclusive: bool = False) -> None:
        if key.startswith(keys.TEMPORARY):
            return self.inner.put(key, data, exclusive=exclusive)
        before = self._answers
        try:
            self.inner.put(key, data, exclusive=exclusive)
        finally:
            self._answers = {}
        if exclusive and key == keys.MARKER:  # A stale list of epochs only makes the exclusive claim fail.
            self._is_new, self._answers = True, before
            self._start(before, key, lambda: bytes(data))
        elif exclusive and key.startswith(keys.EPOCHS):  # The claim is checked, and the snapshot chosen.
            self._list(self._answers, keys.EPOCHS)
            self._list(self._answers, keys.SNAPSHOTS)
            self._list(self._answers, keys.SETTINGS)
            if self._is_new:
                self._get(self._answers, key)
                self._list(self._answers, keys.PACKS)
        return None

    def delete(self, key: str) -> None:
        self.inner.delete(key)
        if not key.startswith(keys.TEMPORARY):
            self._answers = {}

    def _fetch_epoch(self, answers: _Answers, found: _Listing) -> None:
        if found:
            self._get(answers, found[-1].key)

    def _fetch_snapshot(self, found: _Listing) -> None:
        if found and (key := found[-1].key.removesuffix(keys.COPY)) > self._known:
            self._get(self._fixed, key, partial(self._fetch_parts, key))

    def _fetch_parts(self, key: str, data: bytes) -> None:
        segments = snapshots.decode_object(self.url, key, data, schema.Snapshot).segments
        for part in itertools.islice((part for each in segments for part in each.parts), MAX_PARTS):
            if keys.exact_epoch(part, keys.SEGMENTS) <= keys.epoch_in(key):
                self._get(self._fixed, part)

    def _get(self, answers: _Answers, key: str, then: Callable[[bytes], None] | None = None) -> None:
        self._start(answers, key, partial(self.inner.get, key), then)

    def _list(
        self,
        answers: _Answers,
        prefix: str,
        then: Callable[[Any], None] | None = None,
        most: int = MAX_LISTED,
    ) -> None:
        def ask() -> _Listing:
            found = [*itertools.islice(self.inner.list(prefix), most)]
            return found if len(found) < most else None

        self._start(answers, prefix, ask, then)

    def _start(
        self, answers: _Answers, name: str, ask: Callable[[], Any], then: Callable[[Any], None] | None = None
    ) -> None:
        """Ask in the background. `then` starts what follows from the answer, before anybody can need it."""

        def run() -> None:
            try:
                found = ask()
            except BaseException as error:
                answer.set_exception(error)
                return
            with suppress(Exception):  # The caller finds the same fault, and explains it.
                if then:
                    then(found)
            answer.set_result(found)

        answer = answers[name] = Future[Any]()
        threading.Thread(target=run, name="lookahead", daemon=True).start()
