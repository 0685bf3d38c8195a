"""Rebuilds what a check found damaged, from whichever copy is good. No key ever gets different bytes."""

from contextlib import closing

from ckptfs.catalog import volume_settings
from ckptfs.catalog.locks import Lock
from ckptfs.catalog.repairs import Repairs
from ckptfs.data.write import Source
from ckptfs.remote import Buffer
from ckptfs.repository import keys
from ckptfs.repository.chunks import Place
from ckptfs.repository.repository import Repository
from ckptfs.store.inspector import Inspector
from ckptfs.store.remotes import RETRY_TIMEOUT, open_repository
from ckptfs.store.store import Store
from ckptfs_lifecycle.publish.publisher import Publisher
from ckptfs_lifecycle.tools.verify.checker import versions_under
from ckptfs_lifecycle.tools.verify.findings import Findings
from ckptfs_lifecycle.tools.verify.hot import repair_hot
from ckptfs_lifecycle.tools.verify.key_slots import repair_slots


def repair(store: Store, publisher: Publisher, found: Findings) -> None:
    """Repair packs, then hot files, which may need them, then the chunks that only hot files have."""
    catalog = store.catalog
    publisher.lease.check()
    specs = [spec for spec in store.specs_in_use() if spec.url in found.remotes]
    repositories = {spec.url: open_repository(store, spec, retry_timeout=RETRY_TIMEOUT) for spec in specs}
    revision = volume_settings.newest_read(catalog)
    for problem in found.problems:
        if problem.kind == "marker":
            repository = repositories[problem.place]
            repository.replace_marker(repository.marker_for(catalog.volume_id()))
        elif revision and 0 < keys.settings_number(problem.key) <= revision.number:
            repositories[problem.place].write_settings(revision)
    repair_slots(store, repositories.values())
    with closing(Inspector(store, list(repositories.values()))) as inspector:
        for name in sorted({problem.key for problem in found.problems if problem.kind == "pack"}):
            bad = [repositories[p.place] for p in found.problems if p.key == name]
            _repair_pack(store, publisher, inspector, name, list(repositories.values()), bad)
        for number in sorted(found.bad_hot):
            if (version := catalog.versions.find(number)) and version.stored and version.hot:
                repair_hot(store, version, inspector)
    _store_again(store, publisher)
    if damaged := {problem.key for problem in found.problems if problem.kind == "metadata"}:
        listed = {each.key for each in publisher.lease.repository.objects(keys.SEGMENTS)}
        catalog.chunks.parts.note_missing(listed - damaged)
    publisher.publish(compact=bool(damaged))


def _repair_pack(
    store: Store,
    publisher: Publisher,
    inspector: Inspector,
    name: str,
    repositories: list[Repository],
    bad: list[Repository],
) -> None:
    """Put a whole copy back. If there is none, move the chunks that are good in any copy to a new pack."""
    repairs, primary = Repairs(store.catalog), publisher.lease.repository
    size, chunks = repairs.pack_sizes().get(name), store.catalog.chunks.in_pack(name)
    payloads: dict[bytes, Buffer] = {}
    proven: set[bytes] = set()
    for repository in sorted(repositories, key=lambda each: each in bad):
        copy = inspector.inspect(repository, name, size, chunks)
        if not copy.fault:
            for target in bad:
                target.write_verbatim(name, copy.data)
            if any(target.url == primary.url for target in bad):
                repairs.mark_good(copy.proven, name)
            return
        payloads |= {c.hash: bytes(copy.payloads[c.hash]) for c in chunks if c.hash not in copy.failed}
        proven |= copy.proven
    if not payloads:
        return
    pack = primary.new_pack(publisher.lease.epoch)
    for chunk in chunks:
        if chunk.hash in payloads:
            pack.add(chunk, payloads.pop(chunk.hash))
    pack.seal()
    with store.catalog.lock(Lock.PACKING, shared=True):
        store.catalog.chunks.begin_pack(pack.name, pack.size)
        primary.write_pack(pack)
        store.catalog.chunks.commit_moves(
            pack.name, [Place(name, chunk) for chunk in pack.chunks], proven=proven
        )


def _store_again(store: Store, publisher: Publisher) -> None:
    """Upload the bad chunks that hot files have. That also repairs the cold files that depend on them."""
    catalog, repairs = store.catalog, Repairs(store.catalog)
    bad = [c.hash for pack in repairs.packs_with(bad=True) for c in catalog.chunks.in_pack(pack) if c.bad]
    names = versions_under(store, b"") if bad else {}
    for number in sorted(repairs.users(bad)):  # Oldest first: with its keyframe back, a delta needs nothing.
        version = catalog.versions.find(number)
        if version and version.hot and version.complete and catalog.chunks.bad_extents(number):
            file = store.hot_files.path(version.hot)
            publisher.packer().pack([Source(number, version.hot, file, version.size, names.get(number, b""))])
