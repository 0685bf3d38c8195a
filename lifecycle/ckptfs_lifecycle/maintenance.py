"""What the mount does on a schedule."""

from ckptfs.store import Store
from ckptfs_lifecycle.publishing.publisher import Publisher


def maintain(store: Store, publisher: Publisher, *, prune: bool) -> None:
    """Apply the policies of config.toml, then collect garbage."""
