"""The catalog's parts, over one database."""

from pathlib import Path

from ckptfs.catalog.changes import Changes
from ckptfs.catalog.chunks import ChunkIndex
from ckptfs.catalog.db import Database
from ckptfs.catalog.generations import Generations
from ckptfs.catalog.handles import Handles
from ckptfs.catalog.published import Published
from ckptfs.catalog.tree import Tree
from ckptfs.catalog.versions import Versions


class Catalog(Database):
    def __init__(self, path: Path, *, scratch: bool = False) -> None:
        super().__init__(path, scratch=scratch)
        self.tree = Tree(self)
        self.chunks = ChunkIndex(self)
        self.versions = Versions(self, self.chunks)
        self.handles = Handles(self)
        self.generations = Generations(self)
        self.changes = Changes(self)
        self.published = Published(self)

    def tick(self) -> int:
        """A new id, later than every change so far."""
        with self.write() as tx:
            return tx.next_id()

    def last_id(self) -> int:
        with self.read() as tx:
            return tx.last_id()

    def skip_ids(self, last: int) -> None:
        """Hand out no id up to `last`: another catalog has used them."""
        with self.write() as tx:
            tx.run("UPDATE counter SET last = ? WHERE last < ?", last, last)

    def forget_volume(self) -> None:
        """Empty every table but the facts and the counter."""
        with self.write() as tx:
            for table in tx.column("SELECT name FROM sqlite_master WHERE type = 'table'"):
                if table not in ("facts", "counter") and not table.startswith(("_", "sqlite")):
                    tx.run(f"DELETE FROM {table}")
