"""The values that layouts take and return. Paths are relative to the volume's root."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum, auto
from string import digits
from typing import Literal, NamedTuple, Protocol

from ckptfs.formats.base import Source
from ckptfs.formats.torch_files import TorchZip

_BESIDE_SAVES = (
    *("last", "latest", "best", "final"),
    *("log", "slurm", "stdout", "train.log", "output.log", "tensorboard", "metrics.csv", ".hydra"),
)


class Node(Protocol):
    """A file, directory or link, as a layout sees it."""

    @property
    def kind(self) -> str:
        """One of "file", "dir", "link" and "other"."""

    @property
    def size(self) -> int: ...

    @property
    def mtime(self) -> int:
        """In nanoseconds."""

    @property
    def version(self) -> int:
        """Changes whenever the content is rewritten, and grows with the time of closing."""

    @property
    def target(self) -> str | None: ...

    @property
    def intact_as(self) -> str | None:
        """The `checked_type` of a name under which its structure is known to have no fault."""

    def read(self, offset: int, length: int, /) -> bytes: ...


Listing = Mapping[str, Node]
"""Every name under a checkpoint's root, relative to it. A checkpoint of one file is `{"": node}`."""

Has = Callable[[str, str], bool]
"""Whether a directory has an entry whose name starts with a prefix. False if there is no such directory."""


class Found(NamedTuple):
    """A path that is named like a checkpoint."""

    path: str
    run: str  # the parent directory
    layout: str  # as far as names tell
    series: str  # equal for checkpoints of one run that succeed each other
    step: int | None
    staging: bool  # under a temporary name, which no resume picks


@dataclass(frozen=True)
class Inspection:
    """What a checkpoint's own files show. Only `fault` is proof; what it lacks may be meant."""

    fault: str | None = None  # why it cannot load
    lacks: str | None = None  # what its layout expects and it does not have
    lacks_commit: bool = False  # it lacks the file that its layout writes last, or it has no tensors at all
    has_optimizer: bool = False
    step: int | None = None
    records_step: bool = False  # its files confirm that the number in its name is a step
    metrics: dict[str, float] = field(default_factory=dict)
    best: tuple[str, ...] = ()  # the names in its run that it calls best
    layout: str = ""
    foreign: bool = False  # it is named like a checkpoint but holds no model, only reports or the like


class Pointer(NamedTuple):
    """A file or link in a run that names a checkpoint, such as `latest`."""

    name: str
    target: str  # a name in the run, which may not exist; "" if the pointer is empty
    kind: Literal["text", "link"]


class Case(NamedTuple):
    """A checkpoint to inspect."""

    found: Found
    files: Listing  # without its directories
    shard_formats: Sequence["ShardFormat"]  # what `parts` looks for in each directory


class Summary(NamedTuple):
    """What a checkpoint records about itself."""

    layout: str
    step: int | None = None
    metrics: Mapping[str, float] = {}
    best: tuple[str, ...] = ()
    has_optimizer: bool = False  # in a file whose name does not say so


class Fault(Exception):
    """The checkpoint provably cannot load."""


class Lack(NamedTuple):
    """Something that a layout expects and a checkpoint does not have."""

    text: str
    is_commit: bool = False  # it is the file that the layout writes last


class Directory:
    """A directory that may be a checkpoint. Only names can be looked up, and each lookup is a query."""

    def __init__(self, run: str, name: str, final_name: str, has: Has) -> None:
        """`final_name` is the name that a staging directory gets on commit, and otherwise `name`."""
        self.run, self.name, self.final_name, self.has = run, name, final_name, has
        self.path = f"{run}/{name}" if run else name
        self._answers: dict[str, bool] = {}

    def holds(self, prefix: str) -> bool:
        """Whether the directory has an entry whose name starts with `prefix`."""
        if prefix not in self._answers:
            self._answers[prefix] = self.has(self.path, prefix)
        return self._answers[prefix]

    def holds_directory(self, name: str) -> bool:
        """Whether it has a directory of this name with something in it."""
        return self.holds(name) and self.has(f"{self.path}/{name}", "")

    def may_be_run(self) -> bool:
        """Whether it holds logs, or a last or best checkpoint. That outweighs files that hint at a save."""
        return any(map(self.holds, _BESIDE_SAVES))

    def holds_numbered(self, prefix: str) -> bool:
        return self.holds(prefix) and any(self.holds(prefix + digit) for digit in digits)

    def holds_own_number(self, prefix: str) -> bool:
        """Whether a file repeats the directory's number, as step_5/step_5.pt does."""
        return any(self.holds(f"{prefix}{number}.") for number in re.findall(r"\d+", self.final_name))


class Evidence(IntEnum):
    """How strongly a directory looks like one layout's checkpoint. The strongest evidence wins."""

    NONE = auto()
    GENERIC_NAME = auto()  # any training loop might use the name
    LIKELY_NAME = auto()  # the framework uses the name, and so do others
    FILES = auto()  # it holds a file that only the framework writes
    NAME = auto()  # the name outweighs any other framework's files in it
    RUN = auto()  # it is named like a checkpoint but is a run, whatever its files suggest
    CERTAIN = auto()  # it is a checkpoint even if it holds logs, as runs do


class ShardFormat(NamedTuple):
    """A sharded format that can appear in any directory of another layout's checkpoint."""

    file: re.Pattern[str]
    """Matches the names of its files."""
    check: Callable[[Case, str], set[str]]
    """Like `Layout.check`, for the one directory with the given prefix."""
    expect: Callable[[Case, str], Iterable[Lack]] = lambda _case, _prefix: ()
    """Like `Layout.expect`, for that directory."""


class PointerFile(NamedTuple):
    """A pointer that a framework keeps in its run."""

    name: str
    required_by: str | None = None
    """The `Summary.layout` whose framework starts from scratch without this pointer."""
    step_directory: str | None = None
    """If the pointer holds a step and not a name, the format that makes a checkpoint's name of the step."""
    copy_of: str | None = None
    """If the pointer is a copy of a file in the checkpoint and holds no text, the name of that file."""
    form: "PointerForm | None" = None
    """How to read and write it, if it is more than one line."""


class PointerForm(NamedTuple):
    read: Callable[[str], str | None]
    """Given the start of the file, return the path of the checkpoint, or None if the file is no pointer."""
    write: Callable[[str, str], str]
    """Given a checkpoint's name and the pointer's old text, return its new text."""


@dataclass(frozen=True)
class Layout:
    """All that ckptfs knows about one framework's checkpoints. `frameworks` says how to add one."""

    name: str
    recognize: Callable[[Directory], Evidence] = lambda _: Evidence.NONE
    """Say from names alone whether a directory is a checkpoint. This runs during saves, so keep it cheap."""
    matches: Callable[[Case], bool] = lambda _: False
    """Whether this layout's `check`, `expect` and `describe` apply. Otherwise a later layout's do."""
    check: Callable[[Case], set[str]] = lambda _: set()
    """Raise `Fault` on proof that it cannot load. Return the files whose structure needs no further check."""
    expect: Callable[[Case], Iterable[Lack]] = lambda _: ()
    """Yield what the framework usually writes and the checkpoint does not have."""
    describe: Callable[[Case], Summary] | None = None
    """Read the step and the metrics, whether or not the checkpoint is whole."""
    recognize_file: Callable[[str, str, Has], bool] | None = None
    """Given a run and a name, say whether a loose file of a suffix of its own is the framework's."""
    describe_file: Callable[[Source, TorchZip], Summary | None] = lambda _source, _file: None
    """Describe a checkpoint that is one torch file, if the framework wrote it."""
    shards: ShardFormat | None = None
    pointers: tuple[PointerFile, ...] = ()
    run_entries: tuple[str, ...] = ()
    """Prefixes of names that the framework creates in a run, and never in a checkpoint."""
    series: str | None = None
    """The one series of all its checkpoints in a run, if their names are arbitrary."""
    optimizer_is_removable: bool = True
    """Whether the weights still load after retention has removed the optimizer's files."""
