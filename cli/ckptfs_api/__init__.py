"""ckptfs for launch scripts. docs/reference/api.md describes these names; no other name is a promise."""

from ckptfs.errors import CkptfsError, Damaged, Held, TimedOut, Unreachable, UsageError
from ckptfs_api._overview import PastSave, list_volumes, plan
from ckptfs_api._volume import Checkpoint, Volume, open_volume
from ckptfs_lifecycle.checkpoints.tensors import TensorInfo
from ckptfs_lifecycle.heal.rollback.rollback import Rollback
from ckptfs_lifecycle.tools.volumes import RunSummary, VolumeSummary

__all__ = [
    "Checkpoint",
    "CkptfsError",
    "Damaged",
    "Held",
    "PastSave",
    "Rollback",
    "RunSummary",
    "TensorInfo",
    "TimedOut",
    "Unreachable",
    "UsageError",
    "Volume",
    "VolumeSummary",
    "list_volumes",
    "open_volume",
    "plan",
]
