"""Read-only mounts beside a writer."""

import errno
import os
import shutil
import signal
from contextlib import suppress

import pytest
from support.live import MIB, live, noise, refused
from support.mounts import eventually, tree_of
from support.saving import hot_bytes, hot_names, is_intact, save

from ckptfs.catalog.state import SNAPSHOT
from ckptfs.store.store import Store

QUICK = {"CKPTFS_FOLLOW_INTERVAL": "0.05s"}


def await_same(one, other):
    def same():
        with suppress(OSError):
            return tree_of(one) == tree_of(other)

    eventually(same, 60)


@pytest.fixture
def writer(tmp_path):
    with live(tmp_path / "writer") as mount:
        yield mount


def reading(tmp_path, writer, *flags):
    return live(tmp_path / "reader", "--read-only", *flags, remote=writer.node.remote, env=QUICK)


def test_changes_arrive_and_open_files_keep_their_bytes(tmp_path, writer):
    top = writer.dir
    for name in ("replaced", "edited", "deleted", "moved", "linked", "becomes-directory"):
        (top / name).write_bytes(noise(MIB, name))
    (top / "becomes-link/deep").mkdir(parents=True)
    writer.sync()
    with reading(tmp_path, writer) as reader:
        held = {name: os.open(reader.dir / name, os.O_RDONLY) for name in ("replaced", "edited", "deleted")}
        (top / "replaced").write_text("new")
        with open(top / "edited", "r+b") as file:
            file.write(b"new")
        (top / "deleted").unlink()
        (top / "becomes-directory").unlink()
        (top / "becomes-directory").mkdir()
        (top / "moved").rename(top / "becomes-directory/moved")
        shutil.rmtree(top / "becomes-link")
        (top / "becomes-link").symlink_to("linked")
        os.link(top / "linked", top / "second")
        writer.sync()
        await_same(reader.dir, top)
        for name, fd in held.items():
            with open(fd, "rb") as file:
                assert file.read() == noise(MIB, name)
        with refused(errno.EROFS):
            (reader.dir / "new").write_text("no")
        eventually(lambda: hot_bytes(reader.node.store) < 3 * MIB + MIB // 2)


def test_a_reader_outlives_gc_on_the_writer(tmp_path, writer):
    for name in ("kept", "gone"):
        (writer.dir / name).write_bytes(noise(MIB, name))
    writer.sync()
    with reading(tmp_path, writer) as reader:
        packs = set((writer.node.remote / "packs").rglob("*"))
        (writer.dir / "gone").unlink()
        writer.sync()
        writer.node("gc", "--grace", "0", "--max-unused", "0")
        assert packs - set((writer.node.remote / "packs").rglob("*"))
        eventually(lambda: reader.catalog.get(SNAPSHOT) == writer.catalog.get(SNAPSHOT))
        assert (reader.dir / "kept").read_bytes() == noise(MIB, "kept")


def test_a_standby_keeps_the_newest_hot_through_an_outage_and_takes_over(tmp_path, s3, proxy):
    with (
        live(tmp_path / "writer", remote=s3.url, env=s3.env) as writer,
        live(
            tmp_path / "reader",
            *("--read-only", "--prefetch", "--hot-size", 2 * MIB + MIB // 2),
            remote=s3.url,
            env=proxy.env | QUICK,
        ) as reader,
    ):

        def is_hot(run, step):
            return f"step-{step}" in hot_names(reader.catalog, run)

        save(writer.dir / "a", 1)
        save(writer.dir / "b", 1)
        (writer.dir / "b/step-2").mkdir()  # A snapshot may come at any point in a save.
        writer.sync()
        eventually(lambda: (reader.dir / "b/step-2").exists() and is_hot(b"a", 1) and is_hot(b"b", 1))
        assert not is_hot(b"b", 2)
        save(writer.dir / "b", 2)
        writer.sync()
        eventually(lambda: is_hot(b"a", 1) and is_hot(b"b", 2))
        assert not is_hot(b"b", 1)
        with proxy.outage():
            save(writer.dir / "b", 3)
            save(writer.dir / "b", 4, MIB // 2, parts=1)
            writer.sync()
            eventually(lambda: any(request.fault for request in proxy.requests))
            assert is_intact(reader.dir / "b", 2)
        eventually(lambda: is_hot(b"b", 3), 60)
        assert is_hot(b"a", 1) and not is_hot(b"b", 4)

        writer.node.kill()
        reader.node.umount()
        proxy.requests.clear()
        reader.node.mount("--takeover")
        assert sorted(os.listdir(reader.dir / "b")) == ["step-1", "step-2", "step-3"]
        assert is_intact(reader.dir / "b", 3)
        assert not proxy.seen("GET", "packs/")


def test_a_store_writes_then_follows_then_writes_again(tmp_path, new_node):
    first, second = new_node(env=QUICK), new_node()
    first.mount()
    save(first / "run", 1)
    first.sync()
    os.kill(first.pids()["mover"], signal.SIGSTOP)
    (first / "unpublished").write_text("only here")
    first.kill()
    first.mount("--read-only")
    assert (first / "unpublished").read_text() == "only here"

    second.mount("--takeover")
    save(second / "run", 2)
    second.sync()
    await_same(first.dir, second.dir)
    assert [path.read_text() for path in first.store.glob("set-aside/*/unpublished")] == ["only here"]
    first.umount()
    second.umount()

    first.mount()
    save(first / "run", 3)
    first.umount()
    first("verify", "--read-data")
    with Store(first.store) as store:
        assert not store.catalog.versions.waiting()
    second.mount("--read-only")
    assert all(is_intact(second / "run", step) for step in (1, 2, 3))
    assert os.listdir(second.dir) == ["run"]
