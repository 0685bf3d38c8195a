"""The remotes that one check can reach, and what each should hold."""

from collections.abc import Iterator
from contextlib import contextmanager

from ckptfs.catalog.load.loader import last_snapshot
from ckptfs.catalog.repairs import Repairs
from ckptfs.catalog.state import ATTEMPTED, WROTE
from ckptfs.errors import Damaged, Unreachable, UsageError
from ckptfs.progress import Notify
from ckptfs.remote import Remote, open_remote
from ckptfs.remote.base import NoSuchRoot
from ckptfs.repository import roles
from ckptfs.store.remotes import specs_in_use
from ckptfs.store.store import Store
from ckptfs_lifecycle.replication.replicator import standing
from ckptfs_lifecycle.tools.verify import holdings
from ckptfs_lifecycle.tools.verify.findings import Findings, Problem
from ckptfs_lifecycle.tools.verify.holdings import Holdings

RETRY_TIMEOUT = 5.0


class Places:
    def __init__(self, store: Store, found: Findings, tell: Notify) -> None:
        self._catalog, self._found, self._tell = store.catalog, found, tell
        self._volume: str = store.catalog.volume_id()
        specs = specs_in_use(store)
        self.primary = specs[0].url
        self.held: dict[Remote, Holdings] = {}
        self.owned = False
        """Whether the catalog is the primary's writer's. Only that one may be told of damage."""
        for spec in specs:
            with self.asking(spec.url):
                if self._admit(remote := open_remote(spec, retry_timeout=RETRY_TIMEOUT)):
                    held = self.held[remote] = self.look(remote)
                    found.remotes.append(remote.url)
                    found.problems += held.problems
                    found.counts["objects"] += held.objects

    @contextmanager
    def asking(self, url: str) -> Iterator[None]:
        try:
            yield
        except Unreachable as error:
            self._found.unreachable[url] = str(error)

    def _admit(self, remote: Remote) -> bool:
        is_first, had = remote.url == self.primary, standing(self._catalog, remote.url).snapshot
        try:
            volume = roles.identify(remote, lambda _: None)
        except Damaged:  # Its marker and its snapshot both, which `look` reports.
            volume = self._volume
        except NoSuchRoot:
            if is_first or had or not self._catalog.get(WROTE):
                raise
            volume = None
        if volume not in (None, self._volume):
            raise UsageError(f"{remote.url} holds another volume. Check --remote.")
        if volume and (is_first or roles.replica_role(remote)):
            return True
        if is_first:
            raise Unreachable(f"{remote.url} is empty. Check the place, and that its disk is mounted.")
        if had and not volume:
            self._found.problems.append(Problem("metadata", remote.url, had, "is missing, like all else"))
        else:
            why = "is a primary in its own right" if volume else "has not been filled yet"
            self._tell(f"{remote.url} {why}, and was not checked.")
        return False

    def look(self, remote: Remote) -> Holdings:
        """In the writer's primary, the catalog says what must be there: it is ahead of any snapshot."""
        catalog = self._catalog
        if remote.url != self.primary or roles.replica_role(remote):
            return holdings.look(remote, self._volume, standing(catalog, remote.url).snapshot)
        last, sizes = last_snapshot(catalog), Repairs(catalog).pack_sizes()
        held = holdings.look(remote, self._volume, last and last.key)
        self.owned = bool(catalog.get(WROTE)) and (held.snapshot or "") <= catalog.get(ATTEMPTED)
        return held._replace(wanted=sizes) if self.owned or held.wanted is None else held
