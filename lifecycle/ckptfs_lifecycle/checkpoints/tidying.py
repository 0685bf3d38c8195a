"""Drop the generations that a run's history does not need, once they have been judged."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

from ckptfs.catalog.catalog import Catalog
from ckptfs.repository.evidence import Ending
from ckptfs.repository.generation import Generation, State
from ckptfs.store.boot import has_rebooted
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints.faults import is_judged
from ckptfs_lifecycle.checkpoints.ranking import unsafe_versions
from ckptfs_lifecycle.checkpoints.saves import files_of

NEAR = 8
"""The stages of a save are among this many generations at its path."""

ById = Mapping[int, Generation]


def tidy(store: Store, now: dict[int, Generation], stored: ById) -> None:
    """Remove needless generations from `now`, at the paths where it differs from what is `stored`."""
    paths = {g.path for id, g in now.items() if g != stored.get(id)}
    histories = defaultdict[bytes, list[Generation]](list)
    for g in sorted((g for g in now.values() if g.path in paths), key=lambda g: g.order):
        histories[g.path].append(g)
    for history in histories.values():
        for index, g in enumerate(history):
            before = [old for old in history[max(0, index - NEAR) : index] if old.id in now]
            after = history[index + 1 : index + NEAR]
            is_news = not g.whole or any(h != stored.get(h.id) for h in (g, *after))
            if (
                g.state is State.DELETED
                and is_news
                and _is_needless(store, g, stored.get(g.id), before, after)
            ):
                del now[g.id]
    for g in [g for g in now.values() if g.path in paths and _is_no_save(g, now.values())]:
        del now[g.id]
    _move_pins(now, stored)


def _is_needless(
    store: Store,
    g: Generation,
    stored: Generation | None,
    before: list[Generation],
    after: list[Generation],
) -> bool:
    """Whether one that has left the tree is only a stage of another, or a save that came to nothing."""
    if not is_judged(g):
        return True
    catalog = store.catalog
    heirs = (new for new in after if new.whole or (not g.whole and is_judged(new)))
    heir = next((new for new in heirs if _contains(catalog, new, g)), None)
    if heir and (g.whole or (stored and stored.whole)) and not _make_as_safe(store, heir, g):
        return False
    grew = heir is not None
    if not g.whole:  # While what replaced it is not whole, it may show that to be a mix.
        grew |= any(new.whole and new.is_final and new.evidence.save == g.evidence.save for new in after)
        return grew or (g.evidence.final and not any(new.state is State.PARTIAL for new in after))
    was_settled = stored is not None and stored.whole and stored.is_final
    is_half_deleted = not was_settled and any(old.whole and _contains(catalog, old, g) for old in before)
    is_absorbed = catalog.tree.paths_of_version(g.versions().get(b"", 0)) == [g.path] and not after
    return grew or is_half_deleted or is_absorbed


def _contains(catalog: Catalog, new: Generation, old: Generation) -> bool:
    """Whether `new` has all the files of `old`, with perhaps more bytes at their ends.

    A rounded file has the serial of the exact one, and not its content.
    """
    now, serials = new.versions(), {file.serial for file in files_of(new).values()}
    counted, share_a_file = files_of(old), catalog.versions.share_a_file
    return new.rounding == old.rounding and all(
        now.get(name) == was
        or (name in counted and counted[name].serial in serials and old.evidence.save == new.evidence.save)
        or (now.get(name, 0) > was and share_a_file(now[name], was))
        for name, was in old.versions().items()
    )


def _make_as_safe(store: Store, new: Generation, old: Generation) -> bool:
    """Sync `new` to the disk if `old` would survive power loss. Return False if that fails or is too late."""
    added = set(new.versions().values()) - set(old.versions().values())
    if any(version.damaged for version in store.catalog.versions.among(added)):
        return False
    if not (risked := unsafe_versions(store.catalog, new)) or unsafe_versions(store.catalog, old):
        return True
    return not has_rebooted(store.catalog) and all(map(store.hot_files.sync_version, risked))


def _is_no_save(g: Generation, generations: Iterable[Generation]) -> bool:
    """Whether a directory without tensors is not even the start of a save that was cut short."""
    known = g.evidence
    if not (g.visible and known.reason) or known.proof or any(f.tensors for f in known.files.values()):
        return False
    if not (known.ending is Ending.RUNNING or known.ending.is_bad):
        return True
    others = (h for h in generations if known.foreign and h.whole and h.run == g.run)
    return known.foreign and not any(known.files.keys() & files_of(h).keys() for h in others)


def _move_pins(now: dict[int, Generation], stored: ById) -> None:
    """Move each pin to the generation that its own has grown into, or was renamed to."""
    for old in (g for g in stored.values() if g.info.pinned and g.whole):
        if (kept := now.get(old.id)) and (kept.visible or not old.visible):
            continue
        heirs = (g for g in now.values() if g.whole and g.id != old.id)
        same = (
            g
            for g in heirs
            if (g.path == old.path and not kept)
            or (g.visible and g.id > old.id and g.versions() == old.versions())
        )
        if heir := max(same, key=lambda g: g.id, default=None):
            now[heir.id] = replace(heir, info=replace(heir.info, pinned=True))
            if kept:
                now[kept.id] = replace(kept, info=replace(kept.info, pinned=False))
