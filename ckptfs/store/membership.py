"""The file that a cluster's store has in place of a catalog: the server's URL, and this node's name."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

from ckptfs.catalog.address import require_driver
from ckptfs.config.settings import Settings
from ckptfs.errors import Damaged
from ckptfs.linux.sparse import sync_path

if TYPE_CHECKING:
    from ckptfs.catalog.postgres import Postgres

FILE = "catalog.json"
CERTIFICATE = "catalog.crt"
_PRIVATE_TIMEOUT = 30.0
"""The default `catalog_timeout` of a private catalog. A host that is away for longer is lost."""
_PRIVATE_ADVICE = "If its node is lost, unmount and start the job again: it resumes from what is durable."


class Membership(NamedTuple):
    url: str
    name: str
    catalog: str | None = None
    """The id of the catalog that knows what this store's hot files are."""
    database: str | None = None
    """The id of a private catalog's database. It and the rest are set only with `--catalog auto`."""
    remotes: list[str] | None = None
    config: str | None = None
    """The file that `--config` named."""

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
            json.dump(dict(zip(self._fields, self if self.database else self[:3], strict=False)), file)
        sync_path(draft)
        draft.replace(store / FILE)
        sync_path(store)

    def url_in(self, store: Path) -> str:
        """Return the URL to connect with. That of a private catalog pins the certificate in the store."""
        if not self.database:
            return self.url
        from ckptfs.catalog.private_access import pinned

        return pinned(self.url, store / CERTIFICATE)

    def connect(self, store: Path, settings: Settings, *, patient: bool) -> "Postgres":
        require_driver()
        from ckptfs.catalog.postgres import Postgres

        is_default = self.database and "catalog_timeout" not in settings.given
        return Postgres(
            self.url_in(store),
            self.name,
            lease=settings.lease_time,
            retry_timeout=_PRIVATE_TIMEOUT if is_default else settings.catalog_timeout,
            patient=patient,
            advice=_PRIVATE_ADVICE if self.database else None,
        )
