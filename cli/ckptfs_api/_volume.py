"""Open a volume by its mount, store or remote. Each call opens what it needs, as a command would."""

import io
import os
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import BinaryIO

from ckptfs.config.key_source import KeySource, given_source
from ckptfs.config.paths import check_path, given_remote
from ckptfs.errors import CkptfsError, Damaged, TimedOut, Unreachable, UsageError
from ckptfs.linux import mounttable
from ckptfs.model import join
from ckptfs.remote.spec import is_url
from ckptfs.store import plain
from ckptfs.store.store import Store
from ckptfs.text.escaping import escaped
from ckptfs.text.units import parse_count, parse_duration, parse_named
from ckptfs_api._log import tell
from ckptfs_api._overview import PastSave, past_saves
from ckptfs_lifecycle.checkpoints import reports
from ckptfs_lifecycle.checkpoints.best import best
from ckptfs_lifecycle.checkpoints.tensors import TensorInfo, tensors_of
from ckptfs_lifecycle.heal import healer
from ckptfs_lifecycle.heal.rollback import rollback
from ckptfs_lifecycle.heal.rollback.rollback import Rollback
from ckptfs_lifecycle.plain.unwatched import require_copied
from ckptfs_lifecycle.session import auto_catalog, store_paths, stores
from ckptfs_lifecycle.session.pinning import set_pin
from ckptfs_lifecycle.session.watch import Watch
from ckptfs_lifecycle.session.writer import Writer, writer
from ckptfs_lifecycle.transfer import exporter, restorer, streaming
from ckptfs_lifecycle.transfer.following import Follow
from ckptfs_lifecycle.transfer.object_import import Import
from ckptfs_lifecycle.transfer.selection import ANY_SAVE, Selection

StrPath = str | os.PathLike[str]
_BUFFER_BYTES = 512
"""Small, or reading a header would fetch the tensor after it."""


_OUT_OF_TREE = {"quarantined": "was set aside", "archived": "is archived"}


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A checkpoint as it was when it was listed."""

    path: str
    """From the volume's root."""
    mounted_path: Path | None
    """Where a job on this node can read it; None if the volume is not mounted or it is out of the tree."""
    run: str
    step: int | None
    size: int
    state: str
    """writing, local, durable, damaged, quarantined or archived."""
    saved_at: datetime
    metrics: Mapping[str, float]
    pinned: bool
    main_metric: str | None = None
    """The name of the metric that says most about its run."""
    rolled_back: bool = False
    verdict: str = "finished"
    """finished, unconfirmed or broken."""
    reason: str = ""
    """Why it has that verdict, in plain words."""
    rounded_bits: int | None = None
    """The bits of mantissa that retention has left in Adam's moments. None if they are exact."""
    rounded_masters: bool = False
    """Retention has made its fp32 masters equal to their bf16 copy."""
    _save: int = field(default=ANY_SAVE, repr=False, compare=False)


class Volume:
    """Made by `open_volume`. It holds nothing open, so it needs no closing and survives a fork."""

    def __init__(self, store: Path | None, remotes: list[str], key: KeySource | None = None) -> None:
        self._store = store
        self._flags = {**({"remote": remotes} if remotes else {}), "key": key}

    def checkpoints(self, run: StrPath = ".") -> list[Checkpoint]:
        """List the checkpoints at or below `run`, by run and then by step. The list may be empty."""
        with self._reading() as store:
            return [_public(store, found) for found in _listed(store, _inside(store, run))]

    def latest(self, run: StrPath = ".") -> Checkpoint | None:
        """Return the checkpoint to resume from, or None for an empty run. Raise Damaged if all are bad."""
        with self._reading() as store:
            inside = _inside(store, run)
            listed = _listed(store, inside)
            if all(found.state in _OUT_OF_TREE for found in listed):
                for found in listed:
                    tell(f"{found.path} {_OUT_OF_TREE[found.state]}, and its run has no other checkpoint.")
                return None
            try:
                return _public(store, reports.latest(store, inside))
            except (Unreachable, UsageError):
                raise
            except CkptfsError as error:
                raise Damaged(str(error)) from None

    def wait(
        self, run: StrPath = ".", *, after: int | None = None, timeout: float | None = None
    ) -> Checkpoint:
        """Return the first checkpoint that `follow` would yield. Raise TimedOut after `timeout` seconds."""
        with closing(self._arrivals(run, after, timeout)) as arrivals:
            return next(arrivals)

    def follow(
        self, run: StrPath = ".", *, after: int | None = None, timeout: float | None = None
    ) -> Iterator[Checkpoint]:
        """Yield each checkpoint once it is finished and durable. End after `timeout` seconds with none.

        It begins with those that the run has now, or with all that have a step above `after`.
        """
        with suppress(TimedOut):
            yield from self._arrivals(run, after, timeout)

    def _arrivals(
        self, run: StrPath, after: int | None, timeout: float | None
    ) -> Generator[Checkpoint, None, None]:
        seconds = _seconds(timeout)
        with closing(self._watch()) as watch:
            for arrival in Follow(watch, _inside(watch.own_store(), run), after, tell).arrivals(seconds):
                found = _public(arrival.store, arrival.checkpoint)
                place = found.mounted_path if arrival.is_in_mount else None
                yield replace(found, mounted_path=place, _save=arrival.save)

    def tensors(self, checkpoint: Checkpoint | StrPath) -> list[TensorInfo]:
        """List the tensors of a checkpoint, or of one of its files, from the headers."""
        with self._reading() as store:
            return tensors_of(store, _inside(store, checkpoint), tell)

    def open(self, source: Checkpoint | StrPath, name: StrPath = ".", *, deleted: bool = False) -> BinaryIO:
        """Open the file `source`, or the file `name` in it. It seeks, and fetches only what is read."""
        with ExitStack() as undo:
            watch = undo.enter_context(closing(self._watch()))
            store = watch.require()
            path = join(_inside(store, source), _inside(None, name))
            file = streaming.opened(watch, store, path, _selection(source, deleted), tell)
            undo.pop_all()
        return io.BufferedReader(file, _BUFFER_BYTES)

    def heal(self, run: StrPath = ".") -> list[str]:
        """Set broken checkpoints at or below `run` aside, and return what `ckptfs heal` would print."""
        said: list[str] = []
        with self._writing(moving=True) as writing:
            healer.heal(writing.store, said.append, _inside(writing.store, run))
            writing.publish_soon()
        return list(map(escaped, said))

    def sync(self, *, timeout: float | None = None, own_runs: bool = False) -> list[str]:
        """Wait until every file closed so far is durable. Return the paths that are still being written.

        With `own_runs`, a node of a cluster waits only for the runs that it wrote in.
        """
        if self._store is None:
            raise UsageError("A remote alone has nothing to sync. Open the volume by its mount or its store.")
        seconds = _seconds(timeout)
        with (
            auto_catalog.with_own_files(self._store, self._flags, tell) as store,
            writer(store, tell) as writing,
        ):
            synced = writing.sync(seconds, own_runs=own_runs)
            require_copied(writing.store)
        return sorted(map(os.fsdecode, {*synced.writing, *synced.held_back}))

    def best(self, run: StrPath = ".", *, metric: str, mode: str, archived: bool = False) -> Checkpoint:
        """Return the good checkpoint with the `min` or `max` value of a metric."""
        with self._reading() as store:
            return _public(store, best(store, _inside(store, run), metric, mode, tell, archived=archived))

    def history(self, run: StrPath = ".") -> list[PastSave]:
        """List the saves at or below `run`, oldest first, with those that were deleted and other nodes'."""
        with self._reading() as store:
            _listed(store, inside := _inside(store, run))
            return past_saves(store, inside)

    def rollback(self, run: StrPath, *, to: int, dry_run: bool = False, force: bool = False) -> Rollback:
        """Set a run's later checkpoints aside and update its pointers, so that a job resumes from `to`."""
        change = partial(rollback.roll_back, step=parse_named("to", parse_count, to))
        return self._roll(run, partial(change, dry_run=dry_run, force=force), dry_run=dry_run)

    def undo_rollback(self, run: StrPath, *, dry_run: bool = False, force: bool = False) -> Rollback:
        """Bring back what the last rollback set aside, and set aside what was saved since."""
        return self._roll(run, partial(rollback.undo, dry_run=dry_run, force=force), dry_run=dry_run)

    def _roll(self, run: StrPath, change: Callable[[Store, bytes], Rollback], *, dry_run: bool) -> Rollback:
        if dry_run:
            with self._reading() as store:
                return change(store, _inside(store, run))
        with self._writing(moving=True) as writing:
            done = change(writing.store, _inside(writing.store, run))
            writing.publish_soon()
        return done

    def pin(self, checkpoint: Checkpoint | StrPath, *, timeout: float | None = None) -> None:
        """Keep a checkpoint from every policy and from gc, even if the job deletes it.

        If another node is writing, ask it and wait `timeout` seconds for the pin to reach the remote.
        Without a `timeout`, raise Held.
        """
        self._set_pin(checkpoint, timeout, pinned=True)

    def unpin(self, checkpoint: Checkpoint | StrPath, *, timeout: float | None = None) -> None:
        """Remove a pin, so that retention may delete the checkpoint again."""
        self._set_pin(checkpoint, timeout, pinned=False)

    def _set_pin(self, checkpoint: Checkpoint | StrPath, timeout: float | None, *, pinned: bool) -> None:
        seconds = _seconds(timeout)
        with stores.opened(self._store, self._flags) as store:
            set_pin(store, _inside(store, checkpoint), tell, pinned=pinned, timeout=seconds)

    def restore(
        self,
        source: Checkpoint | StrPath,
        destination: StrPath,
        *,
        include: str | Sequence[str] = (),
        exclude: str | Sequence[str] = (),
        weights_only: bool = False,
        deleted: bool = False,
        step: int | None = None,
    ) -> Path:
        """Make `destination`, which must be new or empty, the copy of `source`. Return its full path."""
        check_path("destination", destination)
        target = Path(destination).absolute()
        selection = replace(_selection(source, deleted, include, exclude, weights_only), step=step)
        with self._reading() as store:
            restorer.restore(store, _inside(store, source), target, tell, selection=selection)
        return target

    def export(
        self,
        source: Checkpoint | StrPath,
        url: str,
        *,
        include: str | Sequence[str] = (),
        exclude: str | Sequence[str] = (),
        weights_only: bool = False,
        deleted: bool = False,
        step: int | None = None,
        plaintext: bool = False,
        encryption: str | None = None,
        kms_key: str | None = None,
    ) -> int:
        """Like `restore`, to plain objects at a URL. Return how many objects the copy has."""
        if not is_url(str(url)):
            raise UsageError("export needs a URL, such as s3://bucket/prefix. For a path, use restore.")
        destination = exporter.Destination(url, plaintext, encryption, kms_key)
        selection = replace(_selection(source, deleted, include, exclude, weights_only), step=step)
        with self._reading() as store:
            return exporter.export(store, _inside(store, source), destination, tell, None, selection).files

    def import_from(self, source: StrPath, path: StrPath | None = None) -> int:
        """Make `path` the copy of a file, a directory or a URL's objects. Return how many files it has."""
        if not is_url(text := os.fspath(source)):
            check_path("source", text)
        with self._writing() as writing:
            importing = Import(writing.store, text)
            inside = os.fsencode(importing.name) if path is None else _inside(writing.store, path)
            return importing.run(writing, inside)[0]

    def _watch(self) -> Watch:
        return Watch(self._store, self._flags, tell)

    def _reading(self) -> AbstractContextManager[Store]:
        return stores.reading(self._store, self._flags, tell)

    @contextmanager
    def _writing(self, *, moving: bool = False) -> Iterator[Writer]:
        with stores.opened(self._store, self._flags) as store, writer(store, tell, moving=moving) as writing:
            yield writing


def open_volume(
    mount: StrPath | None = None,
    *,
    store: StrPath | None = None,
    remote: StrPath | Sequence[StrPath] | None = None,
    key_file: StrPath | None = None,
    key_command: str | Sequence[str] | None = None,
    key: str | bytes | None = None,
    missing_ok: bool = False,
) -> Volume:
    """Open a volume by its mount point, by its store, or by its remote alone. It never creates one.

    An encrypted volume that is not mounted here needs one of `key_file`, `key_command` and `key`, which is
    the text of a key file, unless a variable or the store's config.toml gives one. With `missing_ok` the
    volume need not exist yet, so that it can be followed from its start.
    """
    volume = unchecked_volume(
        mount, store, remote, {"key_file": key_file, "key_command": key_command, "key": key}
    )
    if missing_ok:
        return volume
    with volume._reading():
        return volume


def unchecked_volume(
    mount: StrPath | None,
    store: StrPath | None,
    remote: StrPath | Sequence[StrPath] | None,
    keys: Mapping[str, object],
) -> Volume:
    named = [remote] if isinstance(remote, str | os.PathLike) else remote or ()
    remotes = [given_remote(os.fspath(url), tell) for url in named]
    if (mount is None) == (store is None and not remotes):
        raise UsageError("open_volume needs a mount point, or else store=, remote= or both.")
    check_path("mount", mount or "")
    check_path("store", store or "")
    if (
        mount is not None
        and (store := store_paths.store_serving(store_paths.absolute(os.fspath(mount)))) is None
    ):
        raise UsageError(f"{os.fspath(mount)} is not a ckptfs mount point. Mount it, or pass remote=.")
    source = given_source({name: value for name, value in keys.items() if value is not None})
    return Volume(None if store is None else store_paths.absolute(os.fspath(store)), remotes, source)


def _seconds(timeout: float | None) -> float | None:
    return None if timeout is None else parse_named("timeout", parse_duration, timeout)


def _selection(
    source: Checkpoint | StrPath,
    deleted: bool,
    include: str | Sequence[str] = (),
    exclude: str | Sequence[str] = (),
    weights_only: bool = False,
) -> Selection:
    """Say which files to take. A Checkpoint selects its own save, even if that has been deleted since."""
    globs = ([each] if isinstance(each, str) else each for each in (include, exclude))
    save = source._save if isinstance(source, Checkpoint) else None
    return Selection(next(globs), next(globs), weights_only, deleted and not save, save)


def _mount_point(store: Store) -> Path | None:
    ours = (each.directory for each in mounttable.ckptfs_mounts() if each.source == str(store.path))
    return next(ours, plain.directory_of(store.path)) if store.is_mounted else None


def _inside(store: Store | None, given: Checkpoint | StrPath) -> bytes:
    """Resolve a path in the volume. A relative one starts at its root, not the working directory."""
    if not isinstance(given, Checkpoint | str | os.PathLike):
        raise TypeError(f"Give a Checkpoint or a path, not {given!r}.")
    if not isinstance(given, Checkpoint):
        check_path("A place in the volume", given)
    path = Path(os.path.normpath(given.path if isinstance(given, Checkpoint) else given))
    if path.is_absolute() and store and (top := _mount_point(store)):
        place = store_paths.absolute(path)
        path = place.relative_to(top) if place.is_relative_to(top) else path
    if path.is_absolute() or ".." in path.parts:
        raise UsageError(f"{path} is not in the volume. Give a path from its root, or one inside its mount.")
    return os.fsencode("/".join(path.parts))


def _listed(store: Store, run: bytes) -> list[reports.Checkpoint]:
    catalog = store.catalog
    if catalog.tree.resolve(run) is None and not catalog.generations.under(run):
        return []  # Before its first save, a run has no directory.
    return reports.list_checkpoints(store, run)


def _public(store: Store, found: reports.Checkpoint) -> Checkpoint:
    top = _mount_point(store) if found.state not in _OUT_OF_TREE else None
    return Checkpoint(
        path=found.path,
        mounted_path=top and top / found.path,
        run=found.run,
        step=found.step,
        size=found.size,
        state=found.state,
        saved_at=datetime.fromisoformat(found.saved_at),
        metrics=found.metrics,
        pinned=found.pinned,
        main_metric=found.main_metric,
        rolled_back=found.rolled_back,
        rounded_bits=found.rounded_bits,
        rounded_masters=found.rounded_masters,
        _save=found.save if found.state == "archived" else ANY_SAVE,
        verdict=found.verdict,
        reason=found.reason,
    )
