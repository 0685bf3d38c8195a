"""What one check found."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self

from ckptfs.text.units import format_size

State = Literal["ok", "warn", "fail", "skip"]


@dataclass(frozen=True)
class Finding:
    check: str
    state: State
    """With `warn`, ckptfs works, but is slower or less safe than it could be."""
    found: str
    remedy: str | None = None
    subject: str | None = None
    """The remote, for a check that each remote gets."""
    figures: dict[str, int] = field(default_factory=dict)

    @classmethod
    def of_error(
        cls, check: str, error: Exception, subject: str | None = None, state: State = "fail"
    ) -> Self:
        """Make a finding of an error. The error's last sentence becomes the remedy."""
        cause, _, remedy = str(error).rpartition(". ")
        return cls(check, state, f"{cause}." if cause else remedy, remedy if cause else None, subject)


def rate(speed: int) -> str:
    return f"{format_size(speed)}/s"


def nearest_directory(path: Path) -> Path:
    """Return `path`, or the directory in which it would be made."""
    return next(above for above in (path, *path.parents) if above.is_dir())
