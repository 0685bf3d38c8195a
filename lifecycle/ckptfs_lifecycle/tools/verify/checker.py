"""One pass over the remotes and the hot files. It runs beside saves and gc, and takes no lock."""

from contextlib import closing

from ckptfs.model import Version, join, show, within
from ckptfs.progress import Notify, Progress
from ckptfs.store.inspector import Inspector
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints.finding import no_such_path
from ckptfs_lifecycle.tools.verify import hot
from ckptfs_lifecycle.tools.verify.findings import Findings, Problem
from ckptfs_lifecycle.tools.verify.key_slots import check_slots
from ckptfs_lifecycle.tools.verify.remote_packs import PackCheck, packs_of
from ckptfs_lifecycle.tools.verify.remotes import Remotes
from ckptfs_lifecycle.tools.verify.sample import Rotation

_NO_COPY = "has a part of which no good copy is left"


def versions_under(store: Store, path: bytes) -> dict[int, bytes]:
    """Return a path for each version at or below `path`, including those of deleted checkpoints."""
    catalog = store.catalog
    with catalog.read():
        named = {
            version: name
            for generation in catalog.generations.under()
            for inside, version in generation.versions().items()
            if within(name := join(generation.path, inside), path)
        }
        top = catalog.tree.resolve(path)
        if path and top is None and not named:
            raise no_such_path(path)
        return named | {
            i.version: name for name, i in (catalog.tree.walk(top, path) if top else ()) if i.version
        }


def check(
    store: Store,
    path: bytes,
    share: float,
    tell: Notify,
    progress: Progress | None = None,
    again: Findings | None = None,
) -> Findings:
    """Check the volume. Read `share` (0 to 1) of the data, and all that looks wrong or was so in `again`."""
    catalog, found, again = store.catalog, Findings(), again or Findings()
    names = versions_under(store, path)
    catalog.chunks.load_all()
    versions = [each for each in catalog.versions.all() if each.id in names]
    suspects = {each.id for each in versions if each.damaged} | again.affected
    remotes, rotation = Remotes(store, found, tell), Rotation(store, path, share)
    check_slots(store, remotes, found)
    with closing(Inspector(store, list(remotes.inventories))) as inspector:
        packs = PackCheck(catalog, remotes, found, packs_of(catalog, names) if path else None)
        suspect_packs = {*packs_of(catalog, suspects).values(), *(problem.key for problem in again.problems)}
        packs.run(inspector, rotation.choose("packs", packs.sizes) | suspect_packs, progress)
        found.affected &= names.keys()
        readable = {str(v.id): v.size for v in versions if v.stored and (v.complete or v.sha256)}
        due = {int(name) for name in rotation.choose("files", readable)} | suspects | found.affected
        files = _FileCheck(store, remotes, inspector, found)
        for version in versions:
            files.run(version, show(names[version.id]), read=bool(version.stored and version.id in due))
    rotation.save()
    found.counts["files"], found.is_writer = len(versions), remotes.is_writer
    found.name_the_affected(catalog)
    kept = (g for g in catalog.generations.under() if g.visible or g.is_archived)
    near = (g for g in kept if within(g.path, path) or within(path, g.path))
    found.rounded = {g.path: g.rounding for g in near if g.rounding}
    return found


class _FileCheck:
    def __init__(self, store: Store, remotes: Remotes, inspector: Inspector, found: Findings) -> None:
        self._store, self._catalog = store, store.catalog
        self._remotes, self._inspector, self._found = remotes, inspector, found

    def run(self, version: Version, name: str, *, read: bool) -> None:
        found, fault = self._found, None
        if version.hot and version.complete and version.size:
            fault = hot.hot_fault(self._store, version, read=read)
            found.counts["read"] += version.size * read
            found.counts["unhashed"] += not version.stored
        if fault:
            found.problems.append(Problem("hot", str(self._store.hot_files.dir), str(version.hot), fault))
            found.bad_hot.add(version.id)
            found.affected.add(version.id)
        if not version.stored:
            if fault or version.damaged:
                self._conclude(version, name, "was lost before it reached the remote")
        elif not found.unreachable:  # Else the good copy may be in a remote that did not answer.
            with self._remotes.asking(self._remotes.primary):
                self._conclude(version, name, self._loss(version, read=read))

    def _loss(self, version: Version, *, read: bool) -> str | None:
        """Say why a stored version cannot be rebuilt, or return None if it can."""
        chunks, affected = self._catalog.chunks, version.id in self._found.affected
        # A catalog that is not the writer's may just not know where gc has moved a chunk.
        missing = _NO_COPY if affected or self._remotes.is_writer else None
        if version.sha256 and read:
            actual = hot.sha256_of(version, chunks.extents(version.id), self._inspector)
            if actual is None:
                return missing
            self._found.counts["sha256"] += 1
            return None if actual == version.sha256 else "does not match its recorded SHA-256"
        doubtful = chunks.extents(version.id) if affected else chunks.bad_extents(version.id)
        return missing if any(data is None for _, data in self._inspector.contents(doubtful)) else None

    def _conclude(self, version: Version, name: str, why: str | None) -> None:
        found, versions = self._found, self._catalog.versions
        now = versions.find(version.id) if why or version.damaged else None
        if now is None or now.stored != version.stored:
            return  # Sound, or deleted or uploaded meanwhile.
        if why:
            if why != _NO_COPY or version.id not in found.affected:
                found.problems.append(Problem("file", str(self._store.path), name, why))
            found.affected.add(version.id)
            found.lost.add(version.id)
        if self._remotes.is_writer:
            versions.update(version.id, damaged=int(bool(why)))
