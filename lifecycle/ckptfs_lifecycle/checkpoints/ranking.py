"""Which generations are good, and which are newest."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import NamedTuple

from ckptfs.catalog.catalog import Catalog
from ckptfs.model import Version, split
from ckptfs.repository.generation import Generation, State
from ckptfs.repository.records import generation_key
from ckptfs_lifecycle.checkpoints.guard import LOST_POINTER
from ckptfs_lifecycle.checkpoints.nans import has_new_nans
from ckptfs_lifecycle.layouts import names

WEIGHTS_ONLY = names.WEIGHTS_ONLY.encode()


class Health(NamedTuple):
    stored: bool
    durable: bool
    damaged: bool
    nans: int


def health(catalog: Catalog, generation: Generation) -> Health:
    return _health(catalog.versions.among(generation.versions().values()))


def healths(catalog: Catalog, generations: Collection[Generation]) -> dict[int, Health]:
    """Return each generation's health by its id, in far fewer queries than asking for each."""
    numbers = {g.id: set(g.versions().values()) for g in generations}
    found = {v.id: v for v in catalog.versions.among(set().union(*numbers.values()))}
    return {id: _health([found[number] for number in own if number in found]) for id, own in numbers.items()}


def _health(versions: Collection[Version]) -> Health:
    return Health(
        all(version.stored for version in versions),
        all(version.durable for version in versions),
        any(version.damaged for version in versions),
        sum(version.nans for version in versions),
    )


def is_durable(catalog: Catalog, generation: Generation, known: Health | None = None) -> bool:
    """Whether a committed snapshot has it. Its files alone can get there sooner, under another name."""
    return (
        catalog.published.get(generation_key(generation.id)) is not None
        and (known or health(catalog, generation)).durable
    )


def _is_restorable(catalog: Catalog, generation: Generation) -> bool:
    versions = generation.versions().values()
    return is_durable(catalog, generation) and not any(map(catalog.chunks.bad_extents, versions))


def newest_durable(catalog: Catalog, generations: Iterable[Generation]) -> list[Generation]:
    """Return the `newest` of the generations that the remote alone can give back, as far as is known."""
    return newest_that(lambda g: _is_restorable(catalog, g), generations)


def is_good(catalog: Catalog, generation: Generation, run: Iterable[Generation] | None = None) -> bool:
    """Whole, undamaged and, as far as is known yet, free of NaNs that its run did not always have."""
    found = health(catalog, generation)
    return (
        generation.whole and not found.damaged and not (found.nans and has_new_nans(catalog, generation, run))
    )


def checkpoints(generations: Iterable[Generation]) -> list[Generation]:
    """Return the generations that are checkpoints, without frozen ones and remembered pointers."""
    return [g for g in generations if g.state is not State.FROZEN and g.info.layout != LOST_POINTER]


def is_thinned(generation: Generation) -> bool:
    """Whether it was moved out of its run so that no job would resume from it."""
    return split(generation.run)[1] == WEIGHTS_ONLY


def in_history(generations: Iterable[Generation]) -> list[Generation]:
    """Return them oldest first, without those that a rollback left behind or whose run was removed.

    Another run may have that name now.
    """
    current = (g for g in generations if not (g.evidence.run_removed or g.info.rolled_back))
    return sorted(current, key=lambda g: g.order)


def by_step(generation: Generation) -> tuple[int, int, int]:
    step = generation.info.step
    return -1 if step is None else step, generation.saved_at, generation.id


def by_time(generation: Generation) -> tuple[int, int, int]:
    step, saved_at, number = by_step(generation)
    return saved_at, step, number


def newest(generations: Iterable[Generation]) -> list[Generation]:
    """Return the last generation by step and, if it is another, the last by time, as after a rollback."""
    found = list(generations)
    return (
        list({g.id: g for g in (max(found, key=by_step), max(found, key=by_time))}.values()) if found else []
    )


def newest_that(fits: Callable[[Generation], bool], generations: Iterable[Generation]) -> list[Generation]:
    """Return the `newest` of the generations that fit. `fits` is not called for older ones."""
    found = list(generations)
    firsts = (
        next(filter(fits, sorted(found, key=order, reverse=True)), None) for order in (by_step, by_time)
    )
    return newest(filter(None, firsts))


def in_series(generations: Iterable[Generation]) -> list[list[Generation]]:
    series = defaultdict(list)
    for generation in checkpoints(generations):
        series[generation.run, generation.info.series].append(generation)
    return list(series.values())


def last_good(catalog: Catalog, run: bytes) -> set[int]:
    """The generations of a run that must outlive deletion and the grace time, while its directory exists.

    They are the newest good one and the newest good durable one, of the run and of each series in it
    that goes on; whatever a save in progress is overwriting; and those whose verdict is still open, with the
    newest before them. A pruned one becomes the newest if those that displaced it turn out to be damaged.
    """
    with catalog.read():
        directory = catalog.tree.resolve(run)
        if directory is None or not directory.is_dir:
            return set()
        every = in_history(catalog.generations.in_run(run))
        whole, good = [g for g in checkpoints(every) if g.whole], partial(is_good, catalog, run=every)
        shown = {g.path for g in every if g.visible}
        latest = (g.info.step for g in sorted(whole, key=by_time, reverse=True) if g.info.step is not None)
        last_steps = list(dict.fromkeys(latest))[:2]  # One series may be a step behind another.
        last_files = [g.versions() for g in newest(whole)]  # A hard link gives a save a name in each series.
        groups = [whole] + [
            series
            for series in in_series(whole)
            if any(
                (g.path in shown or g.info.step in last_steps or g.versions() in last_files) and good(g)
                for g in series
            )
        ]
        torn = {g.path for g in every if g.state is State.PARTIAL or (g.visible and not g.is_final)}
        groups += [[g for g in whole if g.path == path and not g.visible] for path in torn]
        groups += (
            [g for g in series if g.is_final]
            for series in in_series(whole)
            if not all(g.is_final for g in series)
        )
        unconfirmed = {g.id for g in checkpoints(every) if g.state is State.DELETED and not g.is_final}
        links = {g.id for g in every if g.info.layout == LOST_POINTER and not catalog.tree.resolve(g.path)}
        tests = (good, lambda g: good(g) and _is_restorable(catalog, g))
        return (
            links
            | unconfirmed
            | _overwritten_by_open_saves(every)
            | {g.id for group in groups for fits in tests for g in newest_that(fits, group)}
        )


def _overwritten_by_open_saves(history: Iterable[Generation]) -> set[int]:
    """Return, for each generation whose verdict is open, the whole one before it at its path.

    It will be judged again, and only that one shows which of its files are left from an earlier save.
    """
    last_whole, found = dict[bytes, int](), set[int]()
    for g in history:
        if not g.is_final and g.path in last_whole:
            found.add(last_whole[g.path])
        if g.whole:
            last_whole[g.path] = g.id
    return found


def unsafe_versions(catalog: Catalog, generation: Generation) -> list[Version]:
    """Return a generation's versions that could not be trusted if the power failed now."""
    return [v for v in catalog.versions.among(generation.versions().values()) if not (v.synced or v.stored)]


def newest_on_disk(catalog: Catalog, run: bytes) -> set[int]:
    """Return the good generations that would be the newest of their series if the power failed now."""

    def is_safe(generation: Generation) -> bool:
        return not unsafe_versions(catalog, generation)

    with catalog.read():
        every = checkpoints(catalog.generations.in_run(run))
        good = [g for g in every if is_good(catalog, g, every)]
        at_risk = [series for series in in_series(good) if any(g.visible and not is_safe(g) for g in series)]
        return {g.id for series in at_risk for g in newest(filter(is_safe, series))}


def overwritten(history: list[Generation]) -> Generation | None:
    """Among the generations at one path, return the whole one that an unfinished save has begun to replace.

    What a job left when it ended well is never unfinished, even if it is broken.
    """
    torn = next((g for g in history if g.state is State.PARTIAL), None)
    earlier = (g for g in reversed(in_history(checkpoints(history))) if g.whole and not g.info.pruned)
    if (
        torn is None
        or torn.info.accepted
        or torn.evidence.ending.is_good
        or not (before := next(earlier, None))
    ):
        return None
    if was_made_anew(before, torn) or not was_replaced_by(
        before, torn.evidence.jobs or [before.evidence.deleted_by]
    ):
        return None
    now = torn.versions()
    rewritten = any(now.get(name, version) != version for name, version in before.versions().items())
    return before if rewritten or torn.info.writing else None


def was_made_anew(gone: Generation, new: Generation) -> bool:
    """Whether a step's checkpoint had been deleted before `new` took its name, as opposed to overwritten."""
    top, now = gone.files[b""], new.files.get(b"")
    is_other = gone.evidence.deleted_by or (now and top.atime != now.atime)
    shares = not gone.versions().items().isdisjoint(new.versions().items())
    return bool(gone.path == new.path and gone.has_step_name and is_other and not shares)


def was_replaced_by(gone: Generation, jobs: Collection[int]) -> bool:
    """Whether one of these jobs may have deleted `gone`. If not, somebody deleted it on purpose."""
    return gone.evidence.deleted_by in (0, *jobs)
