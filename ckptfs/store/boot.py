"""Detects a restart of the machine, after which files that were not synced cannot be trusted."""

from ckptfs.catalog.catalog import Catalog
from ckptfs.catalog.state import BOOT
from ckptfs.linux.processes import boot_id


def has_rebooted(catalog: Catalog) -> bool:
    """Say whether the machine has restarted since the store was last opened for writing."""
    return catalog.get(BOOT) not in (None, boot_id())
