"""The codecs that ckptfs_accel implements."""

from functools import partial

from ckptfs.repository.codecs.base import ChunkCodec
from ckptfs_accel import Codec, decode

RAW = ChunkCodec(Codec.RAW, partial(decode, Codec.RAW), "zstd")
ZSTD = ChunkCodec(Codec.ZSTD, partial(decode, Codec.ZSTD), "zstd")
PLANES = ChunkCodec(Codec.PLANES, partial(decode, Codec.PLANES), "planes")
DELTA = ChunkCodec(Codec.DELTA, partial(decode, Codec.DELTA), "delta", has_base=True)
PAIR = ChunkCodec(
    Codec.PAIR, partial(decode, Codec.PAIR), "pairing", has_base=True, chains_after=(Codec.DELTA,)
)
