"""The errors a user can see. Each message names the thing, the cause and what to do next."""


class CkptfsError(Exception):
    """The base of all ckptfs errors. By itself it means that a check or a wait failed."""

    exit_code = 1


class Damaged(CkptfsError):
    """Stored bytes are missing, or are not the bytes that were written."""


def lost_before_upload(name: str) -> Damaged:
    """Return the error for reading a file of which no copy is left."""
    return Damaged(f"{name} was lost before it reached the remote. Run `ckptfs heal`, or delete it.")


class ReadFailed(Damaged):
    """The disk fails to read the only copy of a version. It may succeed later."""

    def __init__(self, version: int, message: str) -> None:
        super().__init__(message)
        self.version = version


class NotUploaded(CkptfsError):
    """Only another node of the cluster has a version, and the caller does not wait for it."""

    def __init__(self, version: int) -> None:
        super().__init__("Only another node has this file.")
        self.version = version


class BrokenCatalog(CkptfsError):
    """The catalog's own file is broken. This is not `Damaged`, which would blame a checkpoint."""


class TimedOut(CkptfsError):
    """A wait ran out."""


class Cancelled(CkptfsError):
    """The caller asked for the work to stop."""


class UsageError(CkptfsError):
    """Wrong usage or configuration."""

    exit_code = 2


class KeyRefused(UsageError):
    """The user's key is missing or wrong, or was given for a plain volume."""


class Unreachable(CkptfsError):
    """The remote or the catalog does not answer. Trying again may help."""

    exit_code = 3


class Interrupted(Unreachable):
    """The connection to the catalog dropped, or a file went while it was read, and trying again helps.

    A transaction that was under way may or may not have happened.
    """


class Held(CkptfsError):
    """Another writer owns the remote."""

    exit_code = 3


class Fenced(Held):
    """Another writer has taken the remote over from us."""


class DeclaredDead(Fenced):
    """The other nodes of the cluster have taken this one for dead."""

    def __init__(self) -> None:
        super().__init__(
            "This node was silent for longer than its lease, so the cluster went on without it. "
            "Unmount and mount again; that sets aside what it had not uploaded."
        )
