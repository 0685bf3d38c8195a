"""What a generation records of how it was written, and the verdict that follows from that."""

from enum import StrEnum

from msgspec import Struct, field

from ckptfs.repository.evidence import Ending, Job


class Verdict(StrEnum):
    FINISHED = "finished"
    UNCONFIRMED = "unconfirmed"
    BROKEN = "broken"


class File(Struct, frozen=True, array_like=True):
    """A file of a save. Reports, logs and temporary files are not among them."""

    serial: int
    """The first version that had this content. It gives the order of writing."""
    tensors: bool
    job: int = 0
    """0 if it is not known who wrote it."""
    pid: int = 0
    marks: int = 0
    """Its `Mark`s, without those that its format has shown to be harmless."""


class Rounding(Struct, frozen=True, array_like=True):
    """What retention has rounded, or is asked to."""

    bits: int = 0
    """The bits of mantissa that Adam's moments keep, or 0 if they are exact."""
    masters: bool = False
    """The fp32 masters equal their bf16 copy."""

    def with_also(self, other: "Rounding") -> "Rounding":
        return Rounding(min(filter(None, (self.bits, other.bits)), default=0), self.masters or other.masters)

    def covers(self, other: "Rounding") -> bool:
        return self.with_also(other) == self

    def __str__(self) -> str:
        moments = f"moments rounded to {self.bits} bit{'s' * (self.bits > 1)}"
        return ", ".join([moments] * bool(self.bits) + ["masters rounded to bf16"] * self.masters)


class Evidence(Struct, omit_defaults=True):
    """Snapshots store this by field name, so a field may be added but not renamed."""

    # What was seen.
    seen: int = 0
    """An id from the moment at which the checkpoint had these files."""
    files: dict[bytes, File] = field(default_factory=dict)
    jobs: dict[int, Job] = field(default_factory=dict)
    """Every job that the other fields name, as it was last known."""
    removers: dict[bytes, int] = field(default_factory=dict)
    """For each of its directories, the job that made it or last removed something from it."""
    run_jobs: list[int] = field(default_factory=list)
    """Of a run's latest publishable generation: the jobs that last changed the run's names and pointers."""
    proof: str | None = None
    """Why it cannot load."""
    torn: list[bytes] = field(default_factory=list)
    """The files that are cut short, if the rest would load without them. They may be no part of the save."""
    lacks: str | None = None
    """What its layout expects and it does not have."""
    lacks_commit: bool = False
    has_optimizer: bool = False
    foreign: bool = False
    """It holds no model, so it is a checkpoint only if it is the start of a save."""
    renamed_by: int = 0
    """The job that gave the directory its name after the files were written."""
    pointed_by: int = 0
    """The job that made a pointer name it after the files were written."""
    companions: dict[bytes, bytes] = field(default_factory=dict)
    """The run's small files that named it, as they were before they were written again."""
    deleted_by: int = 0
    """The job that took it out of its run, if it was seen to be gone. Or the id of its rounded form."""
    run_removed: int = 0
    """An id from when its run's directory was removed, which ended that run's history."""
    rounded: dict[bytes, Rounding] = field(default_factory=dict)
    """The files that retention has rounded."""
    rounding_tried: Rounding = Rounding()
    """The last rule that was applied, even if it found nothing to round."""

    # What was concluded.
    verdict: Verdict = Verdict.UNCONFIRMED
    reason: str = ""
    doubted: bool = False
    """Something speaks against it, although it may count as whole while no job is known to have failed."""
    ending: Ending = Ending.RUNNING
    """Of its own jobs, taken together."""
    final: bool = False
    """No job's ending can change the verdict any more."""
    save: int = 0
    """Equal for the stages and edits of one save, and for its loose files. A later save's is higher."""
    wrote: list[str] = field(default_factory=list)
    """The names that the save wrote in this generation, in order, with its step masked."""
    saved_at: int = 0
    """In nanoseconds. An edit does not change it."""

    @property
    def is_settled(self) -> bool:
        return self.final and all(self.jobs[job].ending.is_final for job in self.jobs.keys() & self.run_jobs)
