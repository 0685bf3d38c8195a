"""The file that a cluster's store has in place of a catalog: the server's URL, and this node's name."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

from ckptfs.catalog.address import parse_address
from ckptfs.config.settings import Settings
from ckptfs.errors import Damaged
from ckptfs.linux.sparse import sync_path

if TYPE_CHECKING:
    from ckptfs.catalog.postgres import Postgres

FILE = "catalog.json"


class Membership(NamedTuple):
    url: str
    name: str
    catalog: str | None = None
    """The id of the catalog that knows what this store's hot files are."""

    @classmethod
    def read(cls, store: Path) -> Self | None:
        try:
            return cls(**json.loads((store / FILE).read_bytes()))
        except FileNotFoundError:
            return None
        except (ValueError, TypeError):
            raise Damaged(f"{store / FILE} cannot be read. Mount the catalog on a new store.") from None

    def write(self, store: Path) -> None:
        draft = store / "catalog.draft"
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
            json.dump(self._asdict(), file)
        sync_path(draft)
        draft.replace(store / FILE)
        sync_path(store)

    def connect(self, settings: Settings, *, patient: bool) -> "Postgres":
        parse_address(self.url)  # It says so if psycopg is missing.
        from ckptfs.catalog.postgres import Postgres

        return Postgres(
            self.url,
            self.name,
            lease=settings.lease_time,
            retry_timeout=settings.catalog_timeout,
            patient=patient,
        )
