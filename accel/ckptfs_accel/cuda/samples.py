"""Synthetic chunks that reach every path of the kernels."""

import numpy as np

from ckptfs_accel import _native
from ckptfs_accel.cuda.tables import TILE_BYTES
from ckptfs_accel.types import DType, Job


def sample_messages() -> list[bytes]:
    data = np.random.default_rng(0).bytes(2 * TILE_BYTES + 1)
    return [data[:size] for size in (0, 1, 64, 1023, 1024, 1025, 5000, TILE_BYTES, len(data))]


def sample_jobs(elements: int = _native.BLOCK + 77, seed: int = 0) -> list[Job]:
    rng = np.random.default_rng(seed)
    before = rng.normal(size=elements).astype(np.float32)
    after = before + rng.normal(scale=1e-3, size=elements).astype(np.float32)
    after[::9973] = np.nan
    moment = np.resize(np.exp(rng.normal(scale=2, size=384)), elements) * rng.uniform(1, 1.2, elements)
    rare = np.where(rng.random(elements) < 1e-3, after, np.float32(1))
    twin, old_twin = ((x.view(np.uint32) >> 16).astype(np.uint16).tobytes() for x in (after, 1.01 * before))
    return [
        Job(after.tobytes(), DType.F32),
        Job(after.tobytes(), DType.F32, base=before.tobytes()),
        Job(after.tobytes(), DType.F32, twin=twin),
        Job(moment.astype(np.float32).tobytes(), DType.F32),
        Job(rare.tobytes(), DType.F32),
        Job(twin, DType.BF16, base=old_twin),
        Job(twin[1:], DType.WORD16),
        Job(twin[1::2], DType.F8_E4M3),
        Job(after.astype(np.float64).tobytes(), DType.F64, base=before.astype(np.float64).tobytes()),
    ]
