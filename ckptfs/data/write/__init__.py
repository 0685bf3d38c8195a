"""Turn sealed versions into chunks in packs in the remote. See docs/internals/codec.md."""

from ckptfs.data.write.packer import Packer
from ckptfs.data.write.sources import Source

__all__ = ["Packer", "Source"]
