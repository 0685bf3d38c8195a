"""A mapping from paths that can list what is below a directory without a search."""

from collections import defaultdict
from collections.abc import Iterator, MutableMapping
from typing import TypeVar

from ckptfs.model import split

T = TypeVar("T")


class PathMap(MutableMapping[bytes, T]):
    def __init__(self) -> None:
        self._values: dict[bytes, T] = {}
        self._children = defaultdict[bytes, set[bytes]](set)
        """It also has the directories that only lead to a key."""

    def __getitem__(self, path: bytes) -> T:
        return self._values[path]

    def __contains__(self, path: object) -> bool:
        return path in self._values

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __setitem__(self, path: bytes, value: T) -> None:
        self._values[path] = value
        while path and path not in (siblings := self._children[parent := split(path)[0]]):
            siblings.add(path)
            path = parent

    def __delitem__(self, path: bytes) -> None:
        del self._values[path]
        while path and path not in self._values and not self._children.get(path):
            self._children.pop(path, None)
            self._children[parent := split(path)[0]].discard(path)
            path = parent

    def beside(self, directory: bytes) -> list[bytes]:
        """Return the keys that are directly in a directory."""
        return [path for path in self._children.get(directory, ()) if path in self._values]

    def under(self, top: bytes) -> list[bytes]:
        """Return the keys at or below `top`, each directory before its contents."""
        paths = [top]
        for path in paths:
            paths += self._children.get(path, ())
        return [path for path in paths if path in self._values]

    def take(self, top: bytes, to: bytes) -> dict[bytes, T]:
        """Remove all at or below `top`, and return it by the paths that it has if `top` is renamed `to`."""
        return {to + path[len(top) :]: self.pop(path) for path in self.under(top)}
