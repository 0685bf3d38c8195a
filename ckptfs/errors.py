"""The errors a user can see. Each message names the thing, the cause and what to do next."""


class CkptfsError(Exception):
    """The thing that was checked or waited for is not so."""

    exit_code = 1


class Damaged(CkptfsError):
    """Stored bytes are missing, or are not the bytes that were written."""


class TimedOut(CkptfsError):
    """A wait ran out."""


class Cancelled(CkptfsError):
    """The caller asked for the work to stop."""


class UsageError(CkptfsError):
    """Wrong usage or configuration."""

    exit_code = 2


class Unreachable(CkptfsError):
    """The remote or the catalog does not answer. Trying again may help."""

    exit_code = 3


class Held(CkptfsError):
    """Another writer owns the remote."""

    exit_code = 3


class Fenced(Held):
    """Another writer has taken the remote over from us."""
