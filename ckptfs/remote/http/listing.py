"""Whole and sorted listings, from servers that may neither sort them nor know StartAfter.

The newest snapshot and the newest lease are found by their place in a listing, so its order is checked.
"""

from collections.abc import Callable, Iterator
from itertools import chain, pairwise
from typing import NamedTuple

from ckptfs.errors import Unreachable, UsageError
from ckptfs.remote.base import Denied, ObjectInfo


class Page(NamedTuple):
    objects: list[ObjectInfo]
    token: str | None
    """Asks for the next page, if there is one."""


class Lister:
    """Joins pages into a listing. `fetch` takes a prefix, a key to start after and a token.

    The last two may be empty. Without `skips`, the key to start after always is.
    """

    def __init__(self, url: str, fetch: Callable[[str, str, str], Page], *, skips: bool = True) -> None:
        self._url, self._fetch = url, fetch
        self._skips = skips
        self._sorts = True

    def list(self, prefix: str, start_after: str) -> Iterator[ObjectInfo]:
        skip = start_after if start_after > prefix and self._skips and self._sorts else ""
        try:
            first = self._fetch(prefix, skip, "")
        except UsageError as error:
            if not skip or isinstance(error, Denied | Unreachable):
                raise
            first, skip, self._skips = self._fetch(prefix, "", ""), "", False
        self._sorts = self._sorts and _ascends(first)
        if skip and not (self._sorts and all(each.key > skip for each in first.objects)):
            # Whatever it took StartAfter to mean, it may have left out keys that are wanted.
            first, skip, self._skips = self._fetch(prefix, "", ""), "", False
            self._sorts = self._sorts and _ascends(first)
        pages = self._pages(first, prefix, skip)
        if self._sorts:
            found = self._checked(pages)
        else:
            found = iter(sorted({each.key: each for page in pages for each in page.objects}.values()))
        return (each for each in found if each.key > start_after)

    def _pages(self, page: Page, prefix: str, skip: str) -> Iterator[Page]:
        tokens = set()
        yield page
        while page.token:
            if page.token in tokens:
                raise UsageError(
                    f"{self._url} answers with the same page of a listing again. Use another server."
                )
            tokens.add(page.token)
            yield (page := self._fetch(prefix, skip, page.token))

    def _checked(self, pages: Iterator[Page]) -> Iterator[ObjectInfo]:
        last = ""
        for each in chain.from_iterable(page.objects for page in pages):
            if each.key < last:  # Not Unreachable: a retry would resume after the last key.
                self._sorts = False
                raise UsageError(
                    f"{self._url} lists its pages out of order. Use a server that sorts its keys."
                )
            if each.key > last:
                yield each
            last = each.key


def _ascends(page: Page) -> bool:
    return all(one.key <= other.key for one, other in pairwise(page.objects))
