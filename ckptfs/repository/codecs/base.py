"""What the rest of ckptfs needs to know about a codec."""

from collections.abc import Callable
from typing import NamedTuple

from ckptfs_accel import Buffer


class ChunkCodec(NamedTuple):
    number: int
    """Stored with each chunk, so it never changes."""
    decode: Callable[[Buffer, int, Buffer | None], Buffer]
    """Takes the payload, the chunk's size and its base's bytes. It raises DecodeError for bad input."""
    saving_cause: str
    """The one of SAVING_CAUSES under which the bytes that it saves are counted."""
    has_base: bool = False
    """It decodes with another chunk. What a chunk would have saved without its base counts as "planes"."""
    chains_after: tuple[int, ...] = ()
    """The codecs that a base may have if that base has a base itself."""
