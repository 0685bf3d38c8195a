"""Keep versions from gc while a command copies them out of the volume."""

import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from ckptfs.catalog.catalog import Catalog
from ckptfs.catalog.locks import Lock


@contextmanager
def holding(catalog: Catalog) -> Iterator[Callable[[Iterable[int]], None]]:
    """Yield a function that holds versions until the block ends. Choose and hold them under `Lock.REAP`.

    gc releases what a killed command held whenever nobody has `Lock.RESTORE`, so the block has that lock.
    """
    holder = b"restore " + uuid.uuid4().bytes
    with catalog.lock(Lock.RESTORE, shared=True):
        try:
            yield partial(catalog.versions.add_refs, holder)
        finally:
            catalog.versions.release(holder)
