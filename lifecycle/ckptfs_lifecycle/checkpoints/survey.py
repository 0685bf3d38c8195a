"""Bring the generations and their verdicts up to date with the tree."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from ckptfs.catalog.locks import Lock
from ckptfs.store.contents import Contents
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import archive, run_moves
from ckptfs_lifecycle.checkpoints.ledger import Ledger
from ckptfs_lifecycle.checkpoints.view import View, look
from ckptfs_lifecycle.layouts import Layouts

_HOLDER = b"survey"
CHANGE_SET_HOLDER = b"cut"


@contextmanager
def surveyed(store: Store, also: Callable[[View], Iterable[int]] | None = None) -> Iterator[View]:
    """Judge what has changed. Until the block ends, nobody else alters a judged generation.

    `also` reads from the same view of the catalog. The versions that it returns are kept for the change set.
    """
    catalog, layouts = store.catalog, Layouts(store.settings.layouts)
    with store.catalog.lock(Lock.SURVEY):
        try:
            with store.catalog.lock(Lock.REAP):
                view = None
                while view is None:
                    run_moves.apply(catalog)
                    with catalog.read(exact=True):
                        view = None if run_moves.are_pending(catalog) else look(store, layouts)
                        seen = also(view) if view and also else ()
                sighted = (v for s in view.checkpoints.values() if s for v in s.versions().values())
                catalog.versions.add_refs(_HOLDER, sighted)
                catalog.versions.add_refs(CHANGE_SET_HOLDER, seen)
            with Contents(store, waits=False) as contents:
                view.unjudged = Ledger(store, layouts, contents, view).update()
            archive.update(store, view.with_deletions)
        finally:
            catalog.versions.release(_HOLDER)
        yield view


def survey(store: Store) -> None:
    with surveyed(store):
        pass
