"""Whether the machine has restarted, after which files that were not synced are in doubt."""

from pathlib import Path

from ckptfs.catalog.catalog import Catalog
from ckptfs.catalog.state import BOOT


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def has_rebooted(catalog: Catalog) -> bool:
    """Whether the machine has restarted since the store was last taken."""
    return catalog.get(BOOT) not in (None, boot_id())
