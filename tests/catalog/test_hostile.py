"""Snapshots whose checksums are right and whose records are not."""

import stat
from dataclasses import replace

import pytest
from msgspec import msgpack
from support.mounts import ckptfs

from ckptfs.catalog.load import loader
from ckptfs.errors import Damaged
from ckptfs.model import Entry
from ckptfs.remote import RemoteSpec
from ckptfs.repository import records, snapshots
from ckptfs.repository.generation import CheckpointInfo, Generation, State
from ckptfs.repository.keys import both_copies, snapshot_key
from ckptfs.repository.repository import Repository
from ckptfs.store.store import Store
from ckptfs_lifecycle.session import attach
from ckptfs_lifecycle.session.follower import Follower

DIR = Entry(stat.S_IFDIR | 0o755, 0, 0, 0, 1, 1, 1)
FILE = DIR._replace(mode=stat.S_IFREG | 0o644, version=5)
LINK = DIR._replace(mode=stat.S_IFLNK | 0o777, target=b"../outside")


def version(number, size=0):
    return {records.version_key(number): msgpack.encode([size, [], b"", 0, None])}


def path(name, entry):
    return {records.path_key(name): entry and records.encode_entry(entry)}


def generation(name, files, number=50, state=State.DELETED, **facts):
    made = Generation(number, name, files, state, 1.0, replace(CheckpointInfo("directory"), **facts))
    return {records.generation_key(number): records.encode_generation(made)}


SOUND = path(b"", DIR) | version(5) | path(b"a", DIR) | path(b"a/file", FILE) | path(b"link", LINK)
HOSTILE = {
    **{
        f"name {name!r:.20}": path(name, FILE)
        for name in (b"..", b".", b"a/../..", b"../x", b"/x", b"a//x", b"a/", b"a\0b", b"x" * 256)
    },
    "below a link": path(b"link/x", FILE),
    "below a file": path(b"a/file/x", FILE),
    "below nothing": path(b"none/x", FILE),
    "directory becomes a link": path(b"a", LINK),
    "directory goes without its files": path(b"a", None),
    "root is a link": path(b"", LINK),
    "no root": path(b"", None),
    "unknown type": path(b"x", DIR._replace(mode=0o170644)),
    "mode is text": path(b"x", DIR._replace(mode="644")),
    "negative owner": path(b"x", DIR._replace(uid=-1)),
    "time is text": path(b"x", DIR._replace(mtime="now")),
    "file without content": path(b"x", FILE._replace(version=None)),
    "file with unknown content": path(b"x", FILE._replace(version=9)),
    "file with a target": path(b"x", FILE._replace(target="../outside")),
    "directory with content": path(b"x", DIR._replace(version=5)),
    "link without a target": path(b"x", LINK._replace(target=None)),
    "link with a NUL": path(b"x", LINK._replace(target=b"a\0")),
    "not a record": {records.path_key(b"x"): b"\xc1"},
    "a short record": {records.path_key(b"x"): msgpack.encode([1])},
    "a long record": {records.path_key(b"x"): msgpack.encode([*DIR, 0])},
    "negative size": version(6, -1),
    "fractional size": version(6, 1.5),
    "number from the future": version(10**6),
    "pack outside": {records.pack_key(b"../x"): msgpack.encode([1, 1, 1.0, []])},
    "checkpoint outside": generation(b"../x", {b"": FILE}),
    "checkpoint with a name outside": generation(b"x", {b"": DIR, b"../../y": FILE}),
    "checkpoint with a file below a link": generation(b"x", {b"": DIR, b"l": LINK, b"l/y": FILE}),
    "checkpoint below a link": generation(b"link/x", {b"": FILE}, state=State.PARTIAL),
    "checkpoint below a link in another's earlier save": path(b"a/l", DIR)
    | generation(b"a", {b"": DIR, b"l": LINK}, 50)
    | generation(b"a", {b"": DIR}, 51, State.PARTIAL, writing=True)
    | generation(b"a/l/x", {b"": FILE}, 52)
    | generation(b"a/l/x", {b"": FILE}, 53, State.PARTIAL, writing=True),
    "checkpoint without a top": generation(b"x", {b"y": FILE}),
    "pointer outside": generation(b"x", {b"": FILE}, pointers={"..": ["text", "x"]}),
    "step is text": generation(b"x", {b"": FILE}, step="one"),
}


class Volume:
    def __init__(self, top):
        self.remote = Repository.open(RemoteSpec(str(top / "remote")), create=True)
        self.id, self.segments = self.remote.create_volume(), []
        (top / "outside").mkdir()

    def publish(self, new, **fields):
        self.segments.append(self.remote.write_segment(1, new.items()))
        key = snapshot_key(1, len(self.segments))
        sound = {"key": key, "volume": self.id, "time": 1.0, "last_id": 100, "segments": self.segments}
        data = snapshots.encode_object(key, list((sound | fields).values()))
        for name in both_copies(key):
            self.remote.write_verbatim(name, data)

    def attach(self, store):
        attach.catch_up(store, attach.open_volume(store, print), print)


@pytest.fixture
def volume(tmp_path):
    made = Volume(tmp_path)
    made.publish(SOUND)
    return made


@pytest.fixture
def store(tmp_path, volume):
    with Store(tmp_path / "store", {"remote": [volume.remote.url]}, create=True) as made:
        yield made


def names(store):
    return {name for name, _ in store.catalog.tree.walk(store.catalog.tree.resolve(b""))}


@pytest.mark.parametrize("case", HOSTILE)
def test_a_bad_record_is_refused_and_changes_nothing(tmp_path, volume, store, case):
    volume.attach(store)
    before = loader.last_snapshot(store.catalog)
    volume.publish(path(b"A", FILE) | HOSTILE[case])
    with pytest.raises(Damaged, match="bad record"):
        Follower(store).follow()
    assert names(store) == {b"", b"a", b"a/file", b"link"}
    assert loader.last_snapshot(store.catalog) == before
    with Store(tmp_path / "new", store.flags, create=True) as new, pytest.raises(Damaged, match="bad record"):
        volume.attach(new)


@pytest.mark.parametrize(
    "fields",
    [{"last_id": 1 << 62}, {"time": "now"}, {"time": 1}, {"segments": 7}, {"segments": [[["../x"], 1]]}],
)
def test_a_malformed_snapshot_is_refused(volume, store, fields):
    volume.publish({}, **fields)
    with pytest.raises(Damaged, match="malformed"):
        volume.attach(store)


def test_restore_says_so_in_a_sentence_and_writes_nothing(tmp_path, volume):
    volume.publish(HOSTILE["below a link"])
    done = ckptfs("restore", ".", tmp_path / "copy", "--remote", volume.remote.url, code=1)
    assert "link/x" in done.stderr
    assert not (tmp_path / "copy").exists() and not list((tmp_path / "outside").iterdir())
