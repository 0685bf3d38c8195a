"""The writer's side of a pin that was asked for from another node. session/pinning.py is the other.

A request is addressed to one epoch, and that writer notes which it has answered. So none is carried out
twice, even where nobody may delete it.
"""

import logging
from contextlib import suppress

from ckptfs.catalog.state import ANSWERED, EPOCH, FENCED
from ckptfs.errors import CkptfsError, Damaged, Unreachable, UsageError
from ckptfs.model import show
from ckptfs.remote import Denied
from ckptfs.repository import keys, schema
from ckptfs.repository.repository import Repository
from ckptfs.store.remotes import primary
from ckptfs.store.store import Store
from ckptfs_lifecycle.retention import pins

log = logging.getLogger(__name__)
_MAX_BYTES = 1 << 16


class PinRequests:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._primary: Repository | None = None
        self._left_over: set[str] = set()

    def answer(self) -> None:
        """Carry out the new requests, in the order in which they were made."""
        catalog = self._store.catalog
        if not (epoch := catalog.get(EPOCH)) or catalog.get(FENCED):
            return
        with suppress(Unreachable, UsageError):  # Renewing the lease meets the same fault, and reports it.
            repository = self._primary = self._primary or primary(self._store)
            for each in sorted(repository.objects(keys.REQUESTS), key=lambda each: (each.modified, each.key)):
                addressed_to = keys.exact_epoch(each.key, keys.REQUESTS)
                if addressed_to < epoch and each.key not in self._left_over:
                    self._left_over.add(each.key)
                    with suppress(Denied):
                        repository.delete(each.key)
                elif addressed_to == epoch and keys.is_request(each.key) and each.size <= _MAX_BYTES:
                    self._answer_once(repository, each.key)

    def _answer_once(self, repository: Repository, key: str) -> None:
        catalog = self._store.catalog
        if key in (answered := catalog.get(ANSWERED)):
            return
        with suppress(Damaged):  # It was withdrawn, or is not of this volume.
            repository.write_answer(key, self._carry_out(repository.read_request(key)))
        catalog.set(
            ANSWERED, [*(each for each in answered if keys.epoch_in(each) == keys.epoch_in(key)), key]
        )

    def _carry_out(self, request: schema.PinRequest) -> schema.PinAnswer:
        store = self._store
        try:
            changed = [pins.pin(store, request.path)] if request.pin else pins.unpin(store, request.path)
        except Unreachable:
            raise
        except CkptfsError as error:
            return schema.PinAnswer(b"", [], str(error).encode(errors="replace").decode(), error.exit_code)
        store.catalog.changes.make_due()
        log.info("%s %s for %s.", "Pinned" if request.pin else "Unpinned", show(request.path), request.host)
        return schema.PinAnswer(changed[0].path if changed else request.path, [g.id for g in changed])
