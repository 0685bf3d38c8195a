"""The catalog: one object for each group of tables, over one database."""

from pathlib import Path
from typing import TYPE_CHECKING

from ckptfs.catalog import schema
from ckptfs.catalog.changes import Changes
from ckptfs.catalog.db import Database
from ckptfs.catalog.generations import Generations
from ckptfs.catalog.handles import Handles
from ckptfs.catalog.jobs import Jobs
from ckptfs.catalog.lazy_index import LazyIndex
from ckptfs.catalog.nodes import ClusterNodes, Nodes
from ckptfs.catalog.published import Published
from ckptfs.catalog.state import VOLUME
from ckptfs.catalog.tree import Tree
from ckptfs.catalog.versions import Versions

if TYPE_CHECKING:
    from ckptfs.catalog.postgres import Postgres


class Catalog(Database):
    def __init__(self, directory: Path, server: "Postgres | None" = None) -> None:
        super().__init__(directory, server)
        self.nodes = ClusterNodes(self, server) if server else Nodes()
        self.tree = Tree(self)
        self.chunks = LazyIndex(self)
        self.versions = Versions(self, self.chunks)
        self.handles = Handles(self)
        self.generations = Generations(self)
        self.jobs = Jobs(self)
        self.changes = Changes(self)
        self.published = Published(self)

    def volume_id(self) -> str:
        """Return the volume's id. The store must be attached to a volume."""
        volume = self.get(VOLUME)
        assert volume is not None
        return volume

    def tick(self) -> int:
        """Return a new id, which is later than every change so far."""
        with self.write() as tx:
            return tx.next_id()

    def last_id(self) -> int:
        with self.read() as tx:
            return tx.last_id()

    def skip_ids(self, last: int) -> None:
        """Hand out no id up to `last`, since another catalog has used them."""
        with self.write() as tx:
            tx.skip_ids(last)

    def forget_volume(self) -> None:
        """Empty every table but `facts` and `counter`."""
        with self.write() as tx:
            for table in schema.tables():
                if table not in ("facts", "counter"):
                    tx.run(f"DELETE FROM {table}")
