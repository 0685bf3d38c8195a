"""What the nodes of a cluster do at the same time, and what one of them then waits for."""

import errno
import itertools
import os
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
from support.mounts import eventually
from support.unmounted import Node

from ckptfs.catalog.chunks import Uploaded
from ckptfs.catalog.garbage import Garbage
from ckptfs.catalog.state import FULL
from ckptfs.model import ROOT, Entry
from ckptfs.mount.vfs.rules import Refused
from ckptfs.repository.chunks import Chunk
from ckptfs.store.store import Store
from ckptfs_accel import Codec


def upload(node, name, *chunks):
    node.catalog.chunks.begin_pack(name, 99)
    node.catalog.chunks.commit_packs([Uploaded(name, 99, chunks)])


@pytest.fixture
def nodes(tmp_path, catalog_url):
    flags = {"catalog": catalog_url, "lease_time": 3600}
    with ExitStack() as stack:
        stores = [stack.enter_context(Store(tmp_path / name, flags, create=True)) for name in "ab"]
        stores[0].catalog.tree.make(Entry(stat.S_IFDIR | 0o755, 0, 0, 0, 0, 0, 0), ROOT)
        yield [Node(store) for store in stores]


@contextmanager
def before_commit(node, work, nth=1):
    """Do `work`, and keep the transaction that it commits `nth` open during the block."""
    engine, reached, resume = node.catalog.server, threading.Event(), threading.Event()
    transaction, count = engine.transaction, itertools.count(1)

    @contextmanager
    def paused(mode):
        with transaction(mode) as tx:
            yield tx
            if mode.writes and next(count) == nth:
                reached.set()
                resume.wait(100)

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor() as pool:
        patch.setattr(engine, "transaction", paused)
        done = pool.submit(work)
        assert reached.wait(100), done.result()
        try:
            yield pool
        finally:
            resume.set()
        done.result()


def blocked(postgres, pool, work):
    """Start `work`, and return its future once it waits for a lock."""
    future, query = pool.submit(work), "SELECT 1 FROM pg_stat_activity WHERE wait_event_type = 'Lock'"
    eventually(lambda: future.done() or postgres.sql(query))
    assert not future.done(), future.result()
    return future


def chunk(letter, base=None):
    return Chunk(letter * 32, 8, 1, 4, Codec.DELTA if base else Codec.PLANES, base and base * 32)


@pytest.mark.parametrize("nth", [1, 2, 3, 4, 5], ids=["create", "close", "seal", "rename", "unlink"])
def test_a_save_waits_for_no_step_of_another_nodes(nodes, nth):
    a, b = nodes
    with before_commit(a, lambda: (a.save(b"a.tmp"), a.rename(b"a.tmp", b"a"), a.remove(b"a")), nth) as pool:
        pool.submit(lambda: (b.save(b"b.tmp"), b.rename(b"b.tmp", b"b"), upload(b, "p"))).result(30)
    assert a.names() == {b"b"}


@pytest.mark.parametrize("how", ["open", "rename"])
def test_nodes_overwrite_their_own_files_at_once(nodes, how):
    def overwrite(node, name):
        return node.open(name) if how == "open" else node.rename(name + b".tmp", name)

    a, b = nodes
    for name in (b"a", b"a.tmp", b"b", b"b.tmp"):
        a.save(name)
    with before_commit(a, lambda: overwrite(a, b"a")) as pool:
        pool.submit(overwrite, b, b"b").result(30)
    assert len(a.catalog.tree.at_work(anywhere=True)) == 2 if how == "open" else a.names() == {b"a", b"b"}


def test_of_two_nodes_that_overwrite_one_file_the_later_has_it(nodes, postgres):
    a, b = nodes
    a.save(b"f")
    with before_commit(a, lambda: a.open(b"f")) as pool:
        second = blocked(postgres, pool, lambda: b.open(b"f"))
    assert b.catalog.tree.inode_of_handle(second.result()).id == b.catalog.tree.lookup(ROOT, b"f").id
    assert [inode.nlink for inode in a.catalog.tree.at_work()] == [0]


def test_packs_are_committed_while_another_node_has_the_writers_lock(nodes, postgres):
    a, b = nodes
    with before_commit(a, lambda: a.catalog.set(FULL, "for now")) as pool:
        pool.submit(upload, b, "p", chunk(b"x")).result(30)
        saving = blocked(postgres, pool, lambda: b.save(b"b"))
    saving.result()
    assert a.catalog.chunks.good_among([b"x" * 32])


@pytest.mark.parametrize(("flags", "code"), [(0, errno.ESTALE), (os.O_EXCL, errno.EEXIST)])
def test_one_of_two_nodes_creates_a_name(nodes, postgres, flags, code):
    a, b = nodes
    with before_commit(a, lambda: a.create(b"f")) as pool:
        second = blocked(postgres, pool, lambda: b.create(b"f", flags))
    assert isinstance(second.exception(), Refused) and second.exception().errno == code
    assert [inode.elsewhere for inode in b.catalog.tree.at_work(anywhere=True)] == [a.catalog.node]


def test_one_of_two_nodes_renames_a_file(nodes, postgres):
    a, b = nodes
    a.save(b"f")
    with before_commit(a, lambda: a.rename(b"f", b"one")) as pool:
        second = blocked(postgres, pool, lambda: b.rename(b"f", b"two"))
    assert second.exception().errno == errno.ENOENT and a.names() == {b"one"}


def test_a_file_that_is_deleted_while_its_last_reader_closes_it_goes(nodes, postgres):
    a, b = nodes
    a.save(b"f")
    inode = a.catalog.tree.lookup(ROOT, b"f").id
    handle = a.open(b"f", os.O_RDONLY)
    with before_commit(a, lambda: a.fs.files.closer.release(handle)) as pool:
        removing = blocked(postgres, pool, lambda: b.remove(b"f"))
    removing.result()
    assert a.catalog.tree.inode(inode) is None


def test_no_delta_rests_on_a_chunk_that_another_node_has_just_stored_as_a_delta(nodes, postgres):
    a, b = nodes
    upload(a, "first", chunk(b"k"))
    with before_commit(a, lambda: upload(a, "delta", chunk(b"x", b"k")), 2) as pool:
        second = blocked(postgres, pool, lambda: upload(b, "whole", chunk(b"x"), chunk(b"y", b"x")))
    second.result()
    assert a.catalog.chunks.known_among([b"x" * 32, b"y" * 32]) == {b"x" * 32}


def test_gc_drops_no_base_of_a_pack_that_is_being_committed(nodes, postgres):
    a, b = nodes
    upload(a, "first", chunk(b"k"))
    (first,) = Garbage(b.catalog).usage()
    with before_commit(a, lambda: upload(a, "delta", chunk(b"x", b"k")), 2) as pool:
        dropping = blocked(postgres, pool, lambda: Garbage(b.catalog).drop_dead_chunks([first]))
    assert dropping.result() == 0


def test_an_exact_read_has_all_that_is_before_its_id_and_nothing_after(nodes, postgres):
    a, b = nodes

    def read():
        with b.catalog.read(exact=True) as tx:
            return tx.last_id(), b.catalog.tree.lookup(ROOT, b"slow")

    with before_commit(a, lambda: a.create(b"slow")) as pool:
        b.save(b"quick")
        reading = blocked(postgres, pool, read)
    moment, slow = reading.result()
    a.save(b"later")
    assert (
        slow.id
        < b.catalog.tree.lookup(ROOT, b"quick").id
        <= moment
        < a.catalog.tree.lookup(ROOT, b"later").id
    )
