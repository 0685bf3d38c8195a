"""ckptfs for launch scripts. docs/reference/api.md describes these names; no other name is a promise."""

from ckptfs.errors import CkptfsError, Damaged, Held, TimedOut, Unreachable, UsageError
from ckptfs_api._volume import Checkpoint, Volume, open_volume
from ckptfs_lifecycle.checkpoints.tensors import TensorInfo

__all__ = [
    "Checkpoint",
    "CkptfsError",
    "Damaged",
    "Held",
    "TensorInfo",
    "TimedOut",
    "Unreachable",
    "UsageError",
    "Volume",
    "open_volume",
]
