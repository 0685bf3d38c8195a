"""The catalog's small values, with their types and defaults. The table `facts` holds them as JSON."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypedDict, TypeVar

from ckptfs.catalog.events import Topic

T = TypeVar("T")


@dataclass(frozen=True)
class Key(Generic[T]):
    name: str
    default: T
    """What a value reads as until it is set, and once it is cleared."""
    per_node: bool = False
    """Each node of a cluster has its own value. All others are the volume's."""
    topic: Topic | None = None
    """The event that is sent when the value is set."""


class MountInfo(TypedDict, total=False):
    directory: str
    pid: int
    flags: dict[str, object]
    read_only: bool
    whole_only: bool
    no_passthrough: str | None
    """Why file data takes the slower path, if it does."""
    plain: bool
    """It is no mount, but the watcher of a plain directory."""


Row = Sequence[Any]
"""The fields of a named tuple that belongs to a higher layer, which builds it from them."""

# Which volume this is.
STORE_ID = Key[str]("store", "")
VOLUME = Key[str | None]("volume", None)
ENCRYPTED = Key[bool]("encrypted", False)
"""Set together with VOLUME. No key is ever in the catalog."""
REMOTES = Key[list[str]]("remotes", [])
"""The URLs that were last used, the primary first."""
CONFIRMED = Key[str | None]("confirmed", None)
"""The remote that was last seen to have the packs that the catalog lists."""
SETTINGS = Key[Row | None]("settings", None)
"""What is known of the volume's settings."""
HAD_BAD_CHUNKS = Key[bool]("had_bad_chunks", False)
"""A chunk has been marked as bad at some time. Until then, nobody need search for one."""
MISSED_A_PART = Key[bool]("missed_a_part", False)
"""A part of the index had no good copy, so a version may be marked as damaged for that alone."""

# The writer.
EPOCH = Key[int | None]("epoch", None)
WROTE = Key[bool]("wrote", False)
"""The store has been the writer since it last loaded a snapshot."""
FENCED = Key[str | None]("fenced", None, topic=Topic.FENCED)
"""Why this writer may no longer write."""
SNAPSHOT = Key[Row | None]("snapshot", None)
"""The snapshot that was last committed or loaded."""
ATTEMPTED = Key[str]("attempted", "")
"""The key of the newest snapshot that this store may have written."""
RECORDING = Key[bool]("noting", False, topic=Topic.REPLICAS_DUE)
"""The catalog's copy of the records is between two snapshots."""

# Uploads.
SYNC_WANTED = Key[int]("sync_wanted", 0, topic=Topic.SYNC_WANTED)
SYNC_DONE = Key[int]("sync_done", 0, topic=Topic.SYNC_DONE)
CAUGHT_UP = Key[tuple[int, dict[str, bool]]]("caught_up", (0, {}), topic=Topic.SYNC_DONE)
"""While a sync waits for some nodes: an id, and whether each area, in hex, is durable as it was then."""
PROGRESS = Key[list[int] | None]("progress", None)
"""The bytes done and the bytes in all of the upload that is under way."""
HURRY = Key[bool]("hurry", False, per_node=True)
"""The node is about to go, so the newest checkpoint must go first."""
ERROR = Key[str | None]("error", None, per_node=True)
UNREADABLE = Key[list[tuple[int, str]]]("unreadable", [])
"""Each version that the disk could not read, with the cause."""
LOSSES = Key[list[tuple[int, str, int, list[str]]]]("losses", [])
"""A cluster's last few losses of files: an id from then, a message, the node, and the directories in hex."""
OWN_LOSS = Key[tuple[int, str, str] | None]("own_loss", None, per_node=True)
"""An id, a message and the run, for a lost checkpoint of which this node saved another part."""

# The mount and its disk.
MOUNT = Key[MountInfo]("mount", {}, per_node=True)
"""The mount that was last started, which may have ended."""
BOOT = Key[str | None]("boot", None, per_node=True)
DRAIN_TIMEOUT = Key[float | None]("drain_timeout", None, per_node=True)
"""How long the command that is unmounting allows for the last uploads."""
FULL = Key[str | None]("full", None, per_node=True)
"""Why new files are waiting for room."""
PLAIN = Key[Row | None]("plain", None)
"""The directory that was last served without FUSE."""
COMMON_ID = Key[int | None]("common_id", None)
"""Since then another writer's snapshot was adopted, in which the ids above this may stand for other files."""
UNCOPIED = Key[list[str]]("uncopied", [])
"""Some of that directory's files that have no version yet, since they are open or their save is not whole."""
TO_SET_ASIDE = Key[list[tuple[str, int]]]("stranded", [], per_node=True)
"""The name and the id of each hot file that the catalog has given up, and that is the only copy."""

# Replicas.
REPLICAS = Key[dict[str, Row]]("replicas", {}, topic=Topic.REPLICATED)
REPLICAS_WANTED = Key[int]("replicas_wanted", 0, topic=Topic.REPLICAS_DUE)
PACKS_COPIED = Key[int]("packs_copied", 0)

# Pruning and gc.
MAINTAINED_AT = Key[float | None]("maintained_at", None)
MAINTENANCE_ERROR = Key[str | None]("maintenance_error", None)
COLLECTED = Key[dict[str, Any] | None]("collected", None)
"""What the last gc saw, and when another could free more."""
SWEPT_AT = Key[float | None]("swept_at", None, topic=Topic.REPLICAS_DUE)
DELETES_DENIED = Key[bool]("deletes_denied", False)
WANTED_SAVE = Key[int]("wanted_save", 0)
"""A generation to upload although its job has deleted it, because a policy would keep it."""
ANSWERED = Key[list[str]]("answered", [])
"""The keys of the requests for pins that this epoch's writer has carried out."""

# Checkpoints and their history.
SOUND = Key[tuple[object, list[int]]]("sound", (None, []))
"""A moment, and the generations that had no bad chunk then."""
GUARD_LOOKS = Key[dict[str, int]]("guard_looks", {})
"""For the latest few checkpoints, an id from when each last lost tensors or an empty directory."""
SAVES_WAITING = Key[list[int]]("saves_waiting", [])
SAVES_FORGOTTEN = Key[int]("saves_forgotten", 0)
DRILL = Key[Row | None]("drill", None)

# Monitoring.
OBJECTIVES = Key[Row | None]("objectives", None, per_node=True)
MONITOR_ERROR = Key[str | None]("monitor_error", None, per_node=True)
ANNOUNCED = Key[Row | None]("told", None)
