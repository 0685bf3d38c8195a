"""Turn sealed versions into chunks in packs in the remote. See docs/codec.md."""

from ckptfs_lifecycle.packing.packer import Packer
from ckptfs_lifecycle.packing.sources import Source

__all__ = ["Packer", "Source"]
