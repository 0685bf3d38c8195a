"""The values that layouts take and give. Paths are relative to the volume's root."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol


class Node(Protocol):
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

    def read(self, offset: int, length: int, /) -> bytes: ...


Listing = Mapping[str, Node]
"""Every name under a checkpoint's root, relative to it. A checkpoint of one file is `{"": node}`."""

Has = Callable[[str, str], bool]
"""Whether a directory has an entry whose name starts with a prefix. False if there is no such directory."""


class Found(NamedTuple):
    path: str
    run: str  # the parent directory
    layout: str  # as far as names tell
    series: str  # equal for checkpoints of one run that succeed each other
    step: int | None
    staging: bool  # under a temporary name, which no resume picks


@dataclass(frozen=True)
class Verdict:
    fault: str | None = None  # why it is not whole
    mixed: bool = False  # it holds files of two saves; there is then a fault too
    step: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    best: tuple[str, ...] = ()  # the names in its run that it calls best
    layout: str = ""
    by_comparison: bool = False  # its only fault is to have less than `earlier` had
    foreign: bool = False  # it is named like a checkpoint but holds only reports or media


class Pointer(NamedTuple):
    name: str
    target: str  # a name in the run, which may not exist; "" if the pointer is empty
    kind: Literal["text", "link"]


class Case(NamedTuple):
    """What a layout judges. The listings hold no directories, and are empty where there is none."""

    found: Found
    files: Listing
    earlier: Listing
    replaced: Listing

    @property
    def before(self) -> Listing:
        """The best guide to what this save will hold."""
        return self.earlier or self.replaced


class Facts(NamedTuple):
    layout: str
    step: int | None = None
    metrics: Mapping[str, float] = {}
    best: tuple[str, ...] = ()


class Fault(Exception):
    """The checkpoint is not whole."""


class MissingFiles(Fault):
    """The checkpoint lacks something that the one before it had."""


class Layout(Protocol):
    """What each layout's module provides."""

    def describe(self, case: Case) -> Facts:
        """Say what can be told of the checkpoint, whole or not."""

    def check(self, case: Case) -> set[str]:
        """Raise `Fault` unless it is whole. Return the files left by older saves that no load reads."""
