"""The history of saves as snapshots carry it, so that a report on any node covers the whole run.

It is kept in pages, and a snapshot rewrites only the last. It goes along with a change to a checkpoint, and
never makes a snapshot due by itself.
"""

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from msgspec import msgpack, structs

from ckptfs.model import within
from ckptfs.repository import records, schema
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import history
from ckptfs_lifecycle.checkpoints.history import Save

_PAGE = 100
_PAGES = history.MAX_SAVES // _PAGE


def changed_pages(
    store: Store, epoch: int, publishing: Mapping[bytes, bytes | None]
) -> dict[bytes, bytes | None]:
    """Return the records that bring the history up to date, for a snapshot that is `publishing` these."""
    arriving = {
        records.number_of(k) for k, value in publishing.items() if value and k[:1] == records.GENERATION
    }
    if not arriving:
        return {}
    keys = _keys(store)
    last = _page(store, keys[-1]) if keys else schema.SavePage(0, 0, [])
    own_from = (
        last.own_from if last.epoch == epoch else max((s.generation + 1 for s in last.saves), default=0)
    )
    saves = [save for save in last.saves if save.generation < own_from]
    for save in history.recorded_from(store, own_from):
        is_arriving = save.generation in arriving and not save.durable
        saves.append(_stored(save._replace(durable=True, durable_at=time.time()) if is_arriving else save))
    pages: dict[bytes, bytes | None] = dict.fromkeys(keys[-1:] if saves else ())
    for start in range(0, len(saves), _PAGE):
        first = saves[start].generation
        page = schema.SavePage(epoch, max(own_from, first), saves[start : start + _PAGE])
        with suppress(OverflowError):  # No step is so absurd that it may stop a snapshot.
            pages[records.saves_key(first)] = msgpack.encode(page)
    pages |= dict.fromkeys(sorted({*keys[:-1], *(key for key in pages if pages[key])})[:-_PAGES])
    before = store.catalog.published.among(pages)
    return {key: value for key, value in pages.items() if before.get(key) != value}


def of_other_stores(store: Store, under: bytes = b"") -> list[Save]:
    """Return the saves at or below a path that the last snapshot tells of, unless this store saw them."""
    with store.catalog.read():
        saves = [_loaded(save) for key in _keys(store) for save in _page(store, key).saves]
    seen = {save.identity for save in history.saves(store, under) if save.started_at}
    return history.each_once(
        save for save in saves if within(os.fsencode(save.path), under) and save.identity not in seen
    )


def _keys(store: Store) -> list[bytes]:
    return sorted(store.catalog.published.keys(records.saves_key(0), records.saves_key((1 << 64) - 1)))


def _page(store: Store, key: bytes) -> schema.SavePage:
    """Return a page, or an empty one if it cannot be read. Nothing but reports depends on it."""
    with suppress(ValueError):
        return msgpack.decode(store.catalog.published.get(key) or b"", type=schema.SavePage)
    return schema.SavePage(0, 0, [])


def _stored(save: Save) -> schema.Save:
    metrics = [(name.encode(errors="replace"), value) for name, value in save.metrics.items()]
    fields: dict[str, Any] = {
        "run": os.fsencode(save.run),
        "path": os.fsencode(save.path),
        "metrics": metrics,
    }
    return schema.Save(**save._asdict() | fields)


def _loaded(save: schema.Save) -> Save:
    metrics = {name.decode(errors="replace"): value for name, value in save.metrics}
    fields: dict[str, Any] = {
        "run": os.fsdecode(save.run),
        "path": os.fsdecode(save.path),
        "metrics": metrics,
    }
    return Save(**structs.asdict(save) | fields)
