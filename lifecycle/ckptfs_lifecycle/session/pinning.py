"""Pin and unpin from anywhere: as the writer, or else by a request that the writer finds in the remote."""

import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from ckptfs.catalog.load import loader
from ckptfs.catalog.state import MOUNT
from ckptfs.errors import CkptfsError, Fenced, Held, TimedOut, UsageError
from ckptfs.model import show
from ckptfs.progress import Notify
from ckptfs.repository import keys, records, schema
from ckptfs.repository.generation import Generation
from ckptfs.repository.lease import Holder, current_holder
from ckptfs.repository.repository import Repository
from ckptfs.store.remotes import primary
from ckptfs.store.store import Store
from ckptfs.text.units import format_duration
from ckptfs_lifecycle.replication.promotion import IsReplica
from ckptfs_lifecycle.retention import pins
from ckptfs_lifecycle.session.writer import writer

_FIRST_POLL_SECONDS, _POLL_SECONDS = 0.1, 2.0


class Pinned(NamedTuple):
    path: bytes
    """The checkpoint's, which may be above the path that was given."""
    in_tree: bool = True
    was_pinned: bool = True
    """Of unpinning."""
    by: str | None = None
    """The host that was asked, if it was not done here."""


def set_pin(store: Store, path: bytes, tell: Notify, *, pinned: bool, timeout: float | None) -> Pinned:
    """Pin or unpin a checkpoint.

    If another node is writing, ask it, and wait up to `timeout` for a snapshot that shows the change. With no
    `timeout`, raise Held instead.
    """
    deadline = time.monotonic() + (timeout or 0)
    is_reader = store.is_mounted and store.catalog.get(MOUNT)["read_only"]
    while True:
        with ExitStack() as stack:
            try:
                writing = stack.enter_context(writer(store, tell))
            except (Held, UsageError) as error:
                is_another_writers = isinstance(error, Held) and not isinstance(error, Fenced | IsReplica)
                if timeout is None or not (is_another_writers or is_reader):
                    raise
                refusal = error
            else:
                changed = [pins.pin(store, path)] if pinned else pins.unpin(store, path)
                writing.publish_soon()
                return (
                    Pinned(changed[0].path, changed[0].visible) if changed else Pinned(path, was_pinned=False)
                )
        repository = primary(store)
        holder = current_holder(repository)
        if not holder or repository.outdated_marker() or (holder.released and is_reader):
            raise refusal  # Version 0.1.0 looks for no requests.
        request = schema.PinRequest(path, pinned, socket.gethostname())
        if not holder.released and (done := _Asking(repository, holder, request).wait(deadline, tell)):
            return done
        if time.monotonic() > deadline:
            raise refusal


class _Asking:
    def __init__(self, repository: Repository, holder: Holder, request: schema.PinRequest) -> None:
        self._repository, self._holder, self._request = repository, holder, request
        self._key, self._checked = keys.new_request_key(holder.epoch), ""

    def wait(self, deadline: float, tell: Notify) -> Pinned | None:
        """Return None if that writer has gone, or another has taken its place."""
        holder, answer, pause = self._holder, None, _FIRST_POLL_SECONDS
        started, silent = time.monotonic(), 0.0
        tell(f"{holder.held_by(self._repository.url)} Asking it, and waiting for its next snapshot.")
        with self._left_in_remote():
            while time.monotonic() < deadline:
                time.sleep(pause)
                answer = answer or self._repository.read_answer(self._key)
                if answer and answer.error:
                    raise (UsageError if answer.exit_code == UsageError.exit_code else CkptfsError)(
                        answer.error
                    )
                done = self._in_snapshot(answer) if answer else None
                # Whoever claims the lease after this look starts from that snapshot or a later one.
                now = current_holder(self._repository) or holder
                if now.epoch != holder.epoch or done or now.released:
                    return done if now.epoch == holder.epoch else None
                holder, silent = now, silent + pause if now == holder else 0
                if silent > holder.seconds:
                    raise Held(
                        f"{holder.held_by(self._repository.url)} It has stopped renewing its lease. "
                        "If it has died, run this again with --take-expired."
                    )
                pause = min(1.5 * pause, _POLL_SECONDS)
        state = "has done it, and is still uploading" if answer else "has not answered"
        raise TimedOut(
            f"After {format_duration(time.monotonic() - started)}, no snapshot has the change to "
            f"{show(self._request.path)}. {holder.host} {state}. Run this again to be sure."
        )

    @contextmanager
    def _left_in_remote(self) -> Iterator[None]:
        self._repository.write_request(self._key, self._request)
        try:
            yield
        finally:
            with suppress(CkptfsError):  # The next writer deletes what is left.
                for key in (self._key, keys.answer_key(self._key)):
                    self._repository.delete(key)

    def _in_snapshot(self, answer: schema.PinAnswer) -> Pinned | None:
        if not answer.generations:
            return Pinned(answer.path, was_pinned=False, by=self._holder.host)
        if not (key := self._repository.newest_snapshot(self._checked)):
            return None
        self._checked, found = key, loader.fetch(self._repository, key)[1]
        stored = ((k, value) for k, (value, _) in found.items() if k[:1] == records.GENERATION)
        held = [g for k, value in stored if value and (g := records.decode_generation(k, value)).info.pinned]
        ours = [g for g in held if self._is_meant(g, answer)]
        if bool(ours) != self._request.pin:
            return None
        return Pinned(answer.path, any(g.visible for g in ours), by=self._holder.host)

    def _is_meant(self, g: Generation, answer: schema.PinAnswer) -> bool:
        """Whether the request is about this generation, or one that it has grown into and left its pin to."""
        is_heir = self._request.pin and g.path == answer.path and g.id > answer.generations[0]
        return g.id in answer.generations or is_heir
