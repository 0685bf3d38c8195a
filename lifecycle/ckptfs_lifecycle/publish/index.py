"""Moves the records that grow with the number of chunks out of a snapshot's segments, and into its index.

Records of packs and versions begin in a segment. Once those would fill a part, all of them move to new parts,
and each version leaves a head behind. A part is written again, under its old number, when a pack in it
changes. docs/internals/format.md has the rules.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from ckptfs.catalog import limits
from ckptfs.catalog.catalog import Catalog
from ckptfs.repository import records
from ckptfs.repository.lease import Lease
from ckptfs.repository.packs import decode_record
from ckptfs.repository.records import Content, Head
from ckptfs.repository.snapshots import IndexPart, record_bytes

Changed = dict[bytes, bytes | None]
_Draft = Callable[[], dict[bytes, bytes]]
"""Gives a part's records. They are built when needed, since all of them together may not fit in memory."""
_WRITERS = 8
_VERSIONS_PER_QUERY = 256


class IndexUpdate:
    """What one commit does to the index.

    `changed` has the new records of packs and versions, and `rewrite` the parts to write even if none of
    their packs is among those. Afterwards, `records` has what the commit's segment must say.
    """

    def __init__(self, catalog: Catalog, changed: Changed, rewrite: Collection[int]) -> None:
        self._catalog, self._parts, self._published = catalog, catalog.chunks.parts, catalog.published
        self._old = {part.number: part for part in self._parts.all()}
        self._is_whole = self._parts.is_whole()
        self._drafts: dict[int, _Draft] = {}
        self._written: dict[int, IndexPart | None] = {}
        self._homes = self._parts.homes([key for key in changed if key[:1] == records.PACK and self._old])
        self._changed = {key: value for key, value in changed.items() if key not in self._homes}
        self.records = dict(self._changed)
        self.moved_bytes = 0
        """The bytes of earlier segments' records that this moves to the index."""

        gone = (key for key, value in changed.items() if key[:1] == records.VERSION and value is None)
        self.records |= {records.head_key(records.number_of(key)): None for key in gone if self._old}
        edits, emptied = self._edits(changed)
        earlier = self._published.sizes(records.PACK, records.PATH)
        sizes = earlier | {key: len(value or b"") for key, value in self._changed.items()}
        if emptied or sum(sizes.values()) >= limits.INDEX_PART_BYTES:
            self._move({key: size for key, size in sorted(sizes.items()) if size})
            self._hint_again(emptied)
            self.moved_bytes = sum(earlier.values())
        elif self._old:
            self._hint_new_versions()
        rewrite = {n for n in rewrite if n in self._old and not self._parts.unloaded([n])} | edits.keys()
        if rewrite:
            named = {(head.part, records.EXTENTS + head.digest) for _, head in self._heads()}
            self._drafts |= {n: partial(self._edited, n, edits.get(n, {}), named) for n in rewrite}

    @property
    def is_empty(self) -> bool:
        return not self._drafts

    def _edits(self, changed: Changed) -> tuple[dict[int, Changed], set[int]]:
        """Return the changes to each part, and the parts from which a chunk has moved to another pack."""
        by_part, edits, emptied = defaultdict[int, list[bytes]](list), dict[int, Changed](), set()
        for key, number in self._homes.items():
            by_part[number].append(key)
        for number, keys in by_part.items():
            before = self._published.packs(keys)
            if edited := {key: changed[key] for key in keys if before.get(key) != changed[key]}:
                edits[number] = edited
                left = (_hashes(key, before.get(key)) - _hashes(key, after) for key, after in edited.items())
                if self._catalog.chunks.known_among(set().union(*left)):
                    emptied.add(number)
        return edits, emptied

    def _edited(self, number: int, edits: Changed, named: set[tuple[int, bytes]]) -> dict[bytes, bytes]:
        return {
            key: value
            for key, value in (self._parts.records(number) | edits).items()
            if value is not None and (key[:1] == records.PACK or (number, key) in named)
        }

    def _move(self, sizes: Mapping[bytes, int]) -> None:
        """Move these records to new parts. Packs sort first, so each has its part before a version asks."""
        for keys in _in_parts(sizes):
            number = self._catalog.tick()
            self._drafts[number] = partial(self._moved, keys)
            self.records |= dict.fromkeys(keys)
            self._homes |= {key: number for key in keys if key[:1] == records.PACK}
            contents = self._contents(keys)
            for version, parts in self._hints(contents).items():
                c, covered = contents[version], sum(extent.size for extent in contents[version].extents)
                head = Head(c.size, covered, number, c.digest, c.nans, c.sha256, parts)
                self.records[records.head_key(version)] = records.encode_head(head)

    def _values(self, keys: Collection[bytes]) -> dict[bytes, bytes]:
        found = self._published.among([key for key in keys if key not in self._changed])
        return {key: value for key in keys if (value := self._changed.get(key) or found[key])}

    def _contents(self, keys: Collection[bytes]) -> dict[int, Content]:
        values = self._values([key for key in keys if key[:1] == records.VERSION])
        return {records.number_of(key): records.decode_version(value) for key, value in values.items()}

    def _moved(self, keys: Collection[bytes]) -> dict[bytes, bytes]:
        lists = {
            records.EXTENTS + content.digest: records.encode_extents(content.size, content.extents)
            for content in self._contents(keys).values()
        }
        return self._values([key for key in keys if key[:1] == records.PACK]) | lists

    def _hints(self, versions: Mapping[int, Content | Head]) -> dict[int, list[int]]:
        """Return the parts with each version's chunks. If some are not loaded, the old hints stay too."""
        numbers, hints = list(versions), {}
        for start in range(0, len(numbers), _VERSIONS_PER_QUERY):
            packs = self._catalog.chunks.packs_of(numbers[start : start + _VERSIONS_PER_QUERY])
            keys = {name: records.pack_key(name.encode()) for names in packs.values() for name in names}
            self._homes |= self._parts.homes([key for key in keys.values() if key not in self._homes])
            for version, names in packs.items():
                found = [self._homes[keys[name]] for name in names if keys[name] in self._homes]
                hints[version] = [
                    *dict.fromkeys([*found, *(() if self._is_whole else versions[version].parts)])
                ]
        return hints

    def _hint_new_versions(self) -> None:
        contents = self._contents([key for key, value in self._changed.items() if value])
        for version, parts in self._hints(contents).items():
            content = contents[version]
            self.records[records.version_key(version)] = records.encode_version(
                content, content.extents, parts
            )

    def _hint_again(self, emptied: set[int]) -> None:
        heads = {
            v: head for v, head in (self._heads() if emptied else ()) if emptied.intersection(head.parts)
        }
        for version, parts in self._hints(heads).items():
            self.records[records.head_key(version)] = records.encode_head(
                heads[version]._replace(parts=parts)
            )

    def _heads(self) -> Iterator[tuple[int, Head]]:
        """Yield the heads that the new snapshot has."""
        yield from (pair for pair in self._published.heads() if records.head_key(pair[0]) not in self.records)
        for key, value in self.records.items():
            if key[:1] == records.HEAD and value:
                yield records.number_of(key), records.decode_head(value)

    def write(self, lease: Lease) -> tuple[IndexPart, ...]:
        """Upload the new parts, and return all that the new snapshot has."""

        def upload(number: int) -> IndexPart | None:
            if not (found := self._drafts[number]()):
                return None
            return _described(number, lease.repository.write_part(lease.epoch, list(found.items())), found)

        pool = ThreadPoolExecutor(_WRITERS, "index")
        try:
            self._written = dict(zip(self._drafts, pool.map(upload, self._drafts), strict=True))
        finally:
            pool.shutdown(cancel_futures=True)
        return tuple(part for _, part in sorted((self._old | self._written).items()) if part)

    def record(self, segment: int) -> None:
        """Update the catalog's copy of the parts, once the snapshot with this top segment is committed.

        This must come before the other records. After a crash anywhere, each pack's record is in one place.
        """
        for number, part in self._written.items():
            if part:
                record_part(self._catalog, part, self._drafts[number](), segment)
            else:
                self._parts.remove(number)


def record_part(catalog: Catalog, part: IndexPart, found: Mapping[bytes, bytes], segment: int) -> None:
    """Note a part that this catalog has written, and that its packs' records have left the segments."""
    with catalog.write():
        catalog.chunks.parts.put(part, found)
        moved = catalog.published.among([key for key in found if key[:1] == records.PACK])
        catalog.published.put_all([(key, None, ()) for key, value in moved.items() if value], segment)


def note_unused_lists(catalog: Catalog) -> None:
    """Have the next commit rewrite the parts that list the extents of a version that is gone."""
    if lists := catalog.chunks.parts.lists():
        named = {(head.part, head.digest) for _, head in catalog.published.heads()}
        catalog.chunks.parts.note_changed({part for part, _ in lists - named})


def _in_parts(sizes: Mapping[bytes, int]) -> Iterator[list[bytes]]:
    """Split keys, in order, into parts of about equal size."""
    total = sum(sizes.values())
    count = max(1, total // limits.INDEX_PART_BYTES)
    groups, before = defaultdict[int, list[bytes]](list), 0
    for key, size in sizes.items():
        groups[before * count // total].append(key)
        before += size
    return iter(groups.values())


def _hashes(key: bytes, record: bytes | None) -> set[bytes]:
    return {chunk.hash for chunk in decode_record(key[1:].decode(), record).chunks} if record else set()


def _described(number: int, key: str, found: Mapping[bytes, bytes]) -> IndexPart:
    packs = [decode_record(k[1:].decode(), value) for k, value in found.items() if k[:1] == records.PACK]
    chunks, totals = [chunk for pack in packs for chunk in pack.chunks], []
    for codec in sorted({chunk.codec for chunk in chunks}):
        sizes = [(chunk.size, chunk.standalone, chunk.length) for chunk in chunks if chunk.codec == codec]
        totals.append([codec, *map(sum, zip(*sizes, strict=True))])
    bad, packed = any(chunk.bad for chunk in chunks), sum(pack.size for pack in packs)
    return IndexPart(number, key, record_bytes(found.items()), bad, packed, totals)
