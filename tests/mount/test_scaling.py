"""Four times the files cost four times the work. The rules run in this process, where calls are counted."""

import cProfile
import itertools
import mmap
import os
import pstats
import stat

import pytest

from ckptfs.catalog.handles import HOT_SHIFT
from ckptfs.model import ROOT, Entry, split
from ckptfs.mount.vfs.filesystem import FileSystem
from ckptfs.mount.vfs.rules import Caller, NotReady
from ckptfs.repository.generation import State
from ckptfs.store.store import Store
from ckptfs_lifecycle.service.hooks import MountHooks


class Job:
    """Calls the rules as the worker does, with nothing publishing behind it."""

    def __init__(self, path):
        self.store = store = Store(path, create=True)
        self.tree = store.catalog.tree
        self.tree.make(Entry(stat.S_IFDIR | 0o755, 0, 0, 0, 0, 0, 0), ROOT)
        fs = FileSystem(store, MountHooks(store))
        self.names, self.files = fs.names, fs.files
        self.callers = (Caller(request, 0, 0) for request in itertools.count(1))
        self.mappings = []
        self.mkdir("step-1")

    def call(self, rule, *arguments, destructive=False):
        caller = next(self.callers)
        while True:
            try:
                if destructive:
                    self.files.closer.seal_pending()
                return rule(caller, *arguments)
            except NotReady as waiting:
                waiting.work()

    def inode(self, path):
        return self.tree.resolve(path.encode())

    def place(self, path):
        directory, name = split(path.encode())
        return self.tree.resolve(directory).id, name

    def mkdir(self, path):
        self.call(self.names.mknod, *self.place(path), stat.S_IFDIR | 0o755)

    def open(self, path, data):
        flags = os.O_WRONLY | os.O_TRUNC
        if found := self.inode(path):
            opened = self.call(self.files.open, found.id, flags, destructive=True)
        else:
            opened, _ = self.call(self.files.create, *self.place(path), stat.S_IFREG | 0o644, flags)
        self.store.hot_files.path(opened.handle >> HOT_SHIFT).write_bytes(data)
        return opened.handle

    def close(self, handle):
        self.files.closer.flush(handle)
        self.files.closer.release(handle)

    def write(self, path, data=b"data", mapped=False):
        handle = self.open(path, data)
        if mapped:
            with self.store.hot_files.path(handle >> HOT_SHIFT).open("r+b") as file:
                self.mappings.append(mmap.mmap(file.fileno(), 0))
        self.close(handle)

    def rename(self, old, new):
        self.call(self.names.rename, *self.place(old), *self.place(new), 0, destructive=True)

    def remove(self, path):
        self.call(self.names.remove, *self.place(path), destructive=True)

    def frozen(self):
        """The content of each frozen generation's files, with None for a directory."""
        versions = self.store.catalog.versions
        return [
            {
                name.decode(): entry.version
                and self.store.hot_files.path(versions[entry.version].hot).read_bytes()
                for name, entry in generation.files.items()
            }
            for generation in self.store.catalog.generations.in_state(State.FROZEN)
        ]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.store.catalog.close()
        for mapping in self.mappings:
            mapping.close()


def shards(count):
    return [f"step-1/shard{number}.bin" for number in range(count)]


DRAFTS = {
    "new": lambda name: f"{name}.new",
    "pid": lambda name: f"{name}.4711",
    "ending": lambda name: name.replace(".bin", ".out1"),
    "infix": lambda name: name.replace(".bin", ".new.bin"),
    "rsync": lambda name: name.replace("/", "/.") + f".X{len(name)}k9Qz",
}


def one_by_one(job, names, data=b"data", draft=DRAFTS["new"]):
    for name in names:
        job.write(draft(name), data)
        job.rename(draft(name), name)


def all_at_the_end(job, names, data=b"data", draft=DRAFTS["new"]):
    for name in names:
        job.write(draft(name), data)
    for name in names:
        job.rename(draft(name), name)


def with_backups(job, names, data=b"data", draft=None):
    for name in names:
        if had_one := job.inode(name):
            job.rename(name, f"{name}.old")
        job.write(name, data)
        if had_one:
            job.remove(f"{name}.old")


def in_place(job, names, data=b"data", draft=None):
    for name in names:
        job.write(name, data)


def twice_then_deleted(save):
    def shape(job, count):
        for _ in range(2):
            save(job, shards(count))
        for name in shards(count):
            job.remove(name)

    return shape


def left_mapped(job, count):
    for name in shards(count):
        job.write(f"{name}.new", mapped=True)
        job.rename(f"{name}.new", name)


def mapped_checkpoints_deleted(job, count):
    for number in range(count):
        job.write(f"model-{number}.pt", mapped=True)
    for number in range(count):
        job.remove(f"model-{number}.pt")


def open_at_once(job, count):
    for _ in range(2):
        for handle in [job.open(name, b"data") for name in shards(count)]:
            job.close(handle)


def subdirectories_removed(job, count):
    for number in range(count):
        job.mkdir(f"step-1/rank{number}")
        job.write(f"step-1/rank{number}/model.bin")
    for number in range(count):
        job.remove(f"step-1/rank{number}/model.bin")
        job.remove(f"step-1/rank{number}")


def empty_subdirectories_removed(job, count):
    for number in range(count):
        job.mkdir(f"step-1/rank{number}")
    for number in range(count):
        job.remove(f"step-1/rank{number}")


def subdirectories_replaced(job, count):
    for _, number in itertools.product(range(2), range(count)):
        path = f"step-1/rank{number}"
        job.mkdir(f"{path}.new")
        job.write(f"{path}.new/model.bin")
        if had_one := job.inode(path):
            job.rename(path, f"{path}.old")
        job.rename(f"{path}.new", path)
        if had_one:
            job.remove(f"{path}.old/model.bin")
            job.remove(f"{path}.old")


def scaffolding(job, count):
    for name in shards(count):
        job.write(f"{name}.lock", b"")
        job.write(name, b"")
        job.mkdir("step-1/tmpab12cd34")
        job.write(name)
        job.remove("step-1/tmpab12cd34")
        job.remove(f"{name}.lock")


SAVES = (one_by_one, all_at_the_end, with_backups, in_place)
SHAPES = {save.__name__: twice_then_deleted(save) for save in SAVES}
SHAPES |= {
    shape.__name__: shape
    for shape in (
        left_mapped,
        mapped_checkpoints_deleted,
        open_at_once,
        subdirectories_removed,
        empty_subdirectories_removed,
        subdirectories_replaced,
        scaffolding,
    )
}


@pytest.mark.parametrize("shape", SHAPES)
def test_four_times_the_files_cost_four_times_the_calls(tmp_path, shape):
    def calls(count):
        with Job(tmp_path / str(count)) as job, cProfile.Profile() as profile:
            SHAPES[shape](job, count)
        return pstats.Stats(profile).total_calls

    calls(1)  # Modules load, and caches fill.
    assert calls(120) < 4.5 * calls(30)


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("draft", DRAFTS.values(), ids=DRAFTS)
def test_each_save_is_frozen_whole_whichever_file_is_struck_first(tmp_path, save, draft):
    names = shards(3)
    with Job(tmp_path) as job:
        for number, order in enumerate([names, names, names[::-1], names[1:] + names[:1]]):
            save(job, order, b"%d" % number, draft)
        for name in names[1:] + names[:1]:
            job.remove(name)
        kept = [[files.get(name.removeprefix("step-1/")) for name in names] for files in job.frozen()]
    assert kept == [[b"%d" % number] * 3 for number in range(4)]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("model.bin", "step-1/model"),
        ("model.bin", "step-1/model.bin.new"),
        ("pytorch_model.bin", "step-1/model.bin"),
        ("config.json", "step-1/config"),
        ("model.bin.new", "elsewhere.bin"),
    ],
)
def test_a_rename_that_finishes_no_file_is_a_blow(tmp_path, old, new):
    with Job(tmp_path) as job:
        job.write(f"step-1/{old}")
        job.rename(f"step-1/{old}", new)
        assert job.frozen() == [{"": None, old: b"data"}]


def test_an_empty_directory_is_kept_with_each_save_that_has_it(tmp_path):
    with Job(tmp_path) as job:
        for data in (b"1", b"2"):
            job.mkdir("step-1/assets")
            job.write("step-1/model.bin", data)
            job.remove("step-1/assets")
        assert job.frozen() == [{"": None, "assets": None, "model.bin": data} for data in (b"1", b"2")]


@pytest.mark.parametrize("events", ["delivered", "overflowed"])
def test_among_many_mapped_files_one_that_is_let_go_is_sealed_before_the_next_call(tmp_path, events):
    with Job(tmp_path) as job:
        for name in shards(60):
            job.write(name, mapped=True)
        if events == "overflowed":
            with open("/proc/sys/fs/inotify/max_queued_events") as limit:
                most = int(limit.read())
            if most > 100_000:
                pytest.skip("the kernel's queue of events is too long to fill")
            for number in range(most + 1):
                os.close(os.open(job.store.hot_files.dir / f"noise{number % 2}", os.O_WRONLY | os.O_CREAT))
        for number in (5, 2):
            job.mappings[number][:] = b"late"
            job.mappings[number].close()
        job.write("step-1/DONE", b"")
        sealed = [name for name in [*shards(60), "step-1/DONE"] if not job.inode(name).work]
        assert sealed == ["step-1/shard2.bin", "step-1/shard5.bin", "step-1/DONE"]
        assert sealed == sorted(sealed, key=lambda name: job.inode(name).version)
