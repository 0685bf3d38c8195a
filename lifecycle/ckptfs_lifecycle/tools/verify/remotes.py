"""The remotes that one check can reach, and what each should hold."""

from collections.abc import Iterator
from contextlib import contextmanager

from ckptfs.catalog.load.loader import last_snapshot
from ckptfs.catalog.repairs import Repairs
from ckptfs.catalog.state import ATTEMPTED, WROTE
from ckptfs.errors import Damaged, Unreachable, UsageError
from ckptfs.progress import Notify
from ckptfs.remote.base import NoSuchRoot
from ckptfs.repository import roles
from ckptfs.repository.repository import Repository
from ckptfs.store.remotes import open_repository
from ckptfs.store.store import Store
from ckptfs_lifecycle.replication.replicator import standing
from ckptfs_lifecycle.tools.verify import inventory
from ckptfs_lifecycle.tools.verify.findings import Findings, Problem
from ckptfs_lifecycle.tools.verify.inventory import Inventory

RETRY_TIMEOUT = 5.0


class Remotes:
    def __init__(self, store: Store, found: Findings, tell: Notify) -> None:
        self._catalog, self._found, self._tell = store.catalog, found, tell
        self._volume: str = store.catalog.volume_id()
        specs = store.specs_in_use()
        self.primary = specs[0].url
        self.inventories: dict[Repository, Inventory] = {}
        self.is_writer = False
        """Whether this store is the primary's writer. Only the writer's catalog may record damage."""
        for spec in specs:
            with self.asking(spec.url):
                if self._admit(repository := open_repository(store, spec, retry_timeout=RETRY_TIMEOUT)):
                    held = self.inventories[repository] = self.check(repository)
                    found.remotes.append(repository.url)
                    found.problems += held.problems
                    found.counts["objects"] += held.objects

    @contextmanager
    def asking(self, url: str) -> Iterator[None]:
        try:
            yield
        except Unreachable as error:
            self._found.unreachable[url] = str(error)

    def _admit(self, repository: Repository) -> bool:
        is_first, had = repository.url == self.primary, standing(self._catalog, repository.url).snapshot
        try:
            volume = roles.identify(repository, lambda _: None)
        except Damaged:  # Both its marker and its snapshot are damaged, which `check` reports.
            volume = self._volume
        except NoSuchRoot:
            if is_first or had or not self._catalog.get(WROTE):
                raise
            volume = None
        if volume not in (None, self._volume):
            raise UsageError(f"{repository.url} holds another volume. Check --remote.")
        if volume and (is_first or roles.replica_role(repository)):
            return True
        if is_first:
            raise Unreachable(f"{repository.url} is empty. Check the place, and that its disk is mounted.")
        if had and not volume:
            self._found.problems.append(Problem("metadata", repository.url, had, "is missing, like all else"))
        else:
            why = "is a primary in its own right" if volume else "has not been filled yet"
            self._tell(f"{repository.url} {why}, and was not checked.")
        return False

    def check(self, repository: Repository) -> Inventory:
        """Check one remote.

        For the writer's primary the catalog, which is ahead of any snapshot, lists the packs.
        """
        catalog = self._catalog
        if repository.url != self.primary or roles.replica_role(repository):
            return inventory.check(repository, self._volume, standing(catalog, repository.url).snapshot)
        last, sizes = last_snapshot(catalog), Repairs(catalog).pack_sizes()
        held = inventory.check(repository, self._volume, last and last.key)
        self.is_writer = bool(catalog.get(WROTE)) and (held.snapshot or "") <= catalog.get(ATTEMPTED)
        return held._replace(wanted=sizes) if self.is_writer or held.wanted is None else held
