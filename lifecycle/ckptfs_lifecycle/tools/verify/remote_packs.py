"""Checks the packs in every remote, and tells the writer's catalog which chunks the primary lacks."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from ckptfs.catalog.catalog import Catalog
from ckptfs.catalog.repairs import Repairs
from ckptfs.progress import Progress, counting
from ckptfs.repository.chunks import Chunk
from ckptfs.repository.repository import Repository
from ckptfs.store.inspector import Inspector, PackCopy
from ckptfs_lifecycle.tools.verify.findings import Findings, Problem
from ckptfs_lifecycle.tools.verify.remotes import Remotes


class _Fault(NamedTuple):
    repository: Repository
    pack: str
    text: str
    failed: frozenset[bytes]


def packs_of(catalog: Catalog, versions: Iterable[int]) -> dict[bytes, str]:
    """Return the pack of each chunk that these versions need."""
    return {
        hash: place.pack
        for version in versions
        for hash, place in catalog.chunks.locate(e.hash for e in catalog.chunks.extents(version)).items()
    }


class PackCheck:
    """Reads and checks packs. With `scope`, a map from chunks to their packs, it ignores all others."""

    def __init__(
        self, catalog: Catalog, remotes: Remotes, found: Findings, scope: dict[bytes, str] | None
    ) -> None:
        self._catalog, self._repairs = catalog, Repairs(catalog)
        self._remotes, self._found, self._scope = remotes, found, scope
        inside = None if scope is None else set(scope.values())
        self.sizes: dict[str, int] = {}
        self._odd: set[str] = set()
        for held in remotes.inventories.values():
            wanted = {n: size for n, size in (held.wanted or {}).items() if inside is None or n in inside}
            self.sizes |= wanted
            self._odd |= {name for name, size in wanted.items() if held.present.get(name) != size}
            found.counts["objects"] += len(wanted)

    def run(self, inspector: Inspector, chosen: Collection[str], progress: Progress | None) -> None:
        """Read the chosen packs, those of the wrong size, and those known to have a bad chunk."""
        found, repairs, known = self._found, self._repairs, self._repairs.pack_sizes()
        due = self.sizes.keys() & {*chosen, *self._odd, *repairs.packs_with(bad=True)}
        names = [name for name in sorted(due) if name not in known or self._matters(name)]
        step, faults = counting(progress, sum(self.sizes[name] for name in names)), list[_Fault]()
        results = inspector.map(lambda name: self._read(inspector, name), names, self.sizes.values())
        for name, (read, more) in zip(names, results, strict=True):
            found.counts["read"] += read
            faults += more
            step(self.sizes[name])
        still = {
            repository: self._still_wanted(repository)
            for repository in {fault.repository for fault in faults}
        }
        for repository, name, text, failed in faults:
            elsewhere = self._scope is not None and failed and failed.isdisjoint(self._scope)
            if name in still[repository] and not elsewhere:
                found.problems.append(Problem("pack", repository.url, name, text))
                found.affected |= repairs.users(
                    failed & {chunk.hash for chunk in self._catalog.chunks.in_pack(name)}
                )

    def _matters(self, pack: str) -> bool:
        """Say whether a pack is still needed.

        One that only awaits gc is not, nor one that a repair emptied.
        """
        chunks = self._catalog.chunks.in_pack(pack)
        return any(not chunk.bad for chunk in chunks) or bool(self._repairs.users(c.hash for c in chunks))

    def _read(self, inspector: Inspector, name: str) -> tuple[int, list[_Fault]]:
        remotes, chunks, read, faults = self._remotes, self._catalog.chunks.in_pack(name), 0, []
        for repository, held in remotes.inventories.items():
            if name not in (held.wanted or ()) or repository.url in self._found.unreachable:
                continue
            with remotes.asking(repository.url):
                copy = inspector.inspect(repository, name, self.sizes[name], chunks)
                read += len(copy.data)
                if copy.fault:
                    faults.append(_Fault(repository, name, copy.fault, copy.failed))
                if remotes.is_writer and repository.url == remotes.primary:
                    self._note(name, chunks, copy)
        return read, faults

    def _note(self, name: str, chunks: list[Chunk], copy: PackCopy) -> None:
        for chunk in chunks:
            if chunk.hash in copy.failed and not chunk.bad:
                self._catalog.chunks.mark_bad(chunk.hash, name)
        if sound := [chunk.hash for chunk in chunks if chunk.bad and chunk.hash in copy.proven]:
            self._repairs.mark_good(sound, name)

    def _still_wanted(self, repository: Repository) -> set[str]:
        """List again the packs that a remote should have, since gc may have deleted some during the check."""
        with self._remotes.asking(repository.url):
            return set(self._remotes.check(repository).wanted or ())
        return set()
