"""What a verification found."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ckptfs.catalog.catalog import Catalog
from ckptfs.model import join
from ckptfs.repository.judgement import Rounding

Kind = Literal["marker", "key", "metadata", "pack", "hot", "file"]


class Problem(NamedTuple):
    kind: Kind
    place: str
    """A remote's URL, or the store."""
    key: str
    fault: str

    def __str__(self) -> str:
        return f"{self.key} {self.fault}" if self.kind == "file" else f"{self.place}/{self.key} {self.fault}"


@dataclass
class Findings:
    problems: list[Problem] = field(default_factory=list)
    affected: set[int] = field(default_factory=set)
    """Versions of which some copy is bad."""
    lost: set[int] = field(default_factory=set)
    """The affected versions that have a part with no good copy left."""
    bad_hot: set[int] = field(default_factory=set)
    unreachable: dict[str, str] = field(default_factory=dict)
    """The cause, by URL."""
    remotes: list[str] = field(default_factory=list)
    """The URLs of the remotes that were checked."""
    is_writer: bool = False
    """Whether the store is the primary's writer, and so has recorded what was found."""
    counts: Counter[str] = field(default_factory=Counter)
    files: dict[bytes, bool] = field(default_factory=dict)
    checkpoints: dict[bytes, bool] = field(default_factory=dict)
    """By path, whether each affected checkpoint is lost. `files` says the same of files."""
    rounded: dict[bytes, Rounding] = field(default_factory=dict)
    """The checkpoints that retention has rounded. They are checked as they are now."""

    def name_the_affected(self, catalog: Catalog) -> None:
        """Fill in `files` and `checkpoints`.

        A checkpoint that is not in the tree has its state after its name.
        """
        with catalog.read():
            for generation in catalog.generations.under() if self.affected else ():
                affected = {name: v for name, v in generation.versions().items() if v in self.affected}
                if affected:
                    suffix = b"" if generation.visible else f" ({generation.state})".encode()
                    self.checkpoints[generation.path + suffix] = not self.lost.isdisjoint(affected.values())
                    self.files |= {
                        join(generation.path, name) + suffix: v in self.lost for name, v in affected.items()
                    }
            for version in self.affected:
                self.files |= dict.fromkeys(catalog.tree.paths_of_version(version), version in self.lost)
