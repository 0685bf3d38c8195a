"""What two nodes see of each other. One has passthrough, if there is any here, and the other has not."""

import errno
import fcntl
import itertools
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.cluster import Cluster
from support.live import MIB, noise, opened, refused
from support.mounts import ckptfs, eventually, tree_of
from support.runs import weights

from ckptfs.catalog.locks import Lock
from ckptfs.catalog.state import SYNC_WANTED
from ckptfs.store.hot_repair import stamp

_numbers = itertools.count()


@pytest.fixture(scope="module")
def nodes(tmp_path_factory, postgres):
    with Cluster(tmp_path_factory.mktemp("sharing"), postgres.catalog()) as cluster:
        first, second = cluster.new(), cluster.new()
        first.mount()
        second.mount("--no-passthrough")
        yield first, second


@pytest.fixture(params=[1, -1], ids=["leader-first", "follower-first"])
def tops(request, nodes):
    """One new directory, as each node sees it."""
    name = f"case{next(_numbers)}x"
    (nodes[0] / name).mkdir()
    return [node / name for node in nodes[:: request.param]]


def both(work, tops):
    with ThreadPoolExecutor() as pool:
        return list(pool.map(work, range(2), tops))


def test_names_show_at_the_next_lookup(tops):
    a, b = tops
    assert not (b / "d").exists()
    (a / "d").mkdir()
    (b / "d" / "f").write_bytes(b"one")
    (a / "d" / "link").symlink_to("f")
    os.link(a / "d" / "f", a / "hard")
    assert (a / "d" / "f").stat().st_size == 3 and (b / "d" / "link").read_bytes() == b"one"
    (a / "d").rename(a / "e")
    (b / "e" / "f").chmod(0o600)
    assert not (b / "d").exists() and tree_of(a) == tree_of(b)
    (b / "e" / "f").unlink()
    assert sorted(os.listdir(a / "e")) == ["link"] and (a / "hard").stat().st_nlink == 1


def test_what_was_closed_is_what_the_next_open_reads(tops):
    for turn, size in enumerate([5, 3 * MIB, 5, 5, 0, 70_000, 70_000]):
        writer, reader = tops[turn % 3 % 2], tops[1 - turn % 3 % 2]
        (writer / "f").write_bytes(data := noise(size, turn))
        assert (reader / "f").stat().st_size == size
        assert (reader / "f").read_bytes() == (writer / "f").read_bytes() == data


def test_appends_and_edits_take_turns(tops):
    for turn in range(4):
        with (tops[turn % 2] / "log").open("ab") as file:
            file.write(b"line %d\n" % turn)
    with (tops[0] / "log").open("r+b") as file:
        file.write(b"LINE")
    os.truncate(tops[1] / "log", 20)
    assert (tops[0] / "log").read_bytes() == b"LINE 0\nline 1\nline 2"
    assert os.listdir(tops[0]) == ["log"]


def test_a_file_held_by_a_forked_child_is_readable_once_closed(tops):
    a, b = tops
    with (a / "f").open("wb") as file:
        child = subprocess.Popen(["sleep", "100"], pass_fds=[file.fileno()])
        file.write(b"saved")
    try:
        assert (b / "f").read_bytes() == b"saved"
    finally:
        child.kill()
        child.wait()


def test_an_open_file_keeps_its_bytes_when_another_node_rewrites_it(tops):
    a, b = tops
    old, new, newer = noise(2 * MIB, 1), noise(100, 2), noise(3 * MIB, 3)
    (a / "f").write_bytes(old)
    with (b / "f").open("rb") as first:
        (a / "f").write_bytes(new)
        with (b / "f").open("rb") as second:
            (a / "f").write_bytes(newer)
            assert (b / "f").read_bytes() == newer
            assert (os.fstat(first.fileno()).st_size, first.read(), second.read()) == (len(old), old, new)
            (b / "f").write_bytes(b"mine")
            assert os.pread(first.fileno(), 9 * MIB, 0) == old
    assert (a / "f").read_bytes() == b"mine"


def test_a_file_being_written_shows_its_last_version(tops):
    a, b = tops
    (a / "old").write_bytes(b"whole")
    with (a / "old").open("wb", buffering=0) as old, (a / "new").open("wb", buffering=0) as new:
        old.write(b"ha")
        new.write(b"ha")
        assert ((b / "old").read_bytes(), (b / "new").read_bytes()) == (b"whole", b"")
        with refused(errno.EBUSY):
            (b / "old").open("r+b")
        with refused(errno.EBUSY):
            os.truncate(b / "old", 1)
    assert (b / "old").read_bytes() == (b / "new").read_bytes() == b"ha"


def test_of_two_that_replace_one_file_the_later_to_open_wins(tops):
    a, b = tops
    with (a / "f").open("w+b", buffering=0) as early:
        early.write(b"early and long")
        with (b / "f").open("wb", buffering=0) as late:
            late.write(b"late")
            early.write(b" and longer")
        assert os.pread(early.fileno(), 99, 0) == b"early and long and longer"
        assert (a / "f").read_bytes() == b"late"
    assert (a / "f").read_bytes() == (b / "f").read_bytes() == b"late"


def test_an_appender_that_has_lost_its_file_does_not_show_in_it(tops):
    a, b = tops
    (a / "log").write_bytes(b"before\n")
    with (a / "log").open("ab", buffering=0) as held, (b / "log").open("wb"):
        held.write(b"into nothing\n")
        assert (a / "log").read_bytes() == b"before\n"


def test_every_node_saves_the_same_paths_at_once(tops):
    contents = [noise(200_000, rank) for rank in range(2)]

    def save(rank, top):
        for step in range(6):
            (top / str(step)).mkdir(exist_ok=True)
            (top / str(step) / "model").write_bytes(contents[rank])
            (top / f"draft{rank}").write_bytes(contents[rank])
            (top / f"draft{rank}").rename(top / "pointer")
            assert (top / "pointer").read_bytes() in contents

    both(save, tops)
    assert tree_of(tops[0]) == tree_of(tops[1])
    assert all((tops[0] / str(step) / "model").read_bytes() in contents for step in range(6))


@pytest.mark.parametrize("reopening", [False, True])
def test_every_node_appends_to_one_log_and_no_line_is_lost(tops, reopening):
    def log(rank, top):
        for first in range(0, 20, 1 if reopening else 20):
            with (top / "log").open("a", buffering=1) as file:
                for number in range(first, first + (1 if reopening else 20)):
                    print(rank, number, file=file)

    both(log, tops)
    lines = [line for path in tops[0].iterdir() for line in path.read_text().splitlines()]
    assert sorted(lines) == sorted(f"{rank} {number}" for rank in range(2) for number in range(20))


def test_a_second_appender_gets_a_file_of_its_own_even_while_it_reads_the_first(tops):
    a, b = tops
    (a / "log").write_bytes(b"before\n")
    with (a / "log").open("ab", buffering=0) as held, (b / "log").open("rb") as reading:
        held.write(b"from a\n")
        for _ in range(2):
            with (b / "log").open("ab") as file:
                file.write(b"from b\n")
        assert reading.read() == b"before\n"
    (own,) = set(os.listdir(a)) - {"log"}
    assert own.startswith("log.") and (a / own).read_bytes() == b"from b\n" * 2
    assert (b / "log").read_bytes() == b"before\nfrom a\n"


def test_exclusive_creation_has_one_winner_and_locks_are_a_nodes_own(tops):
    def claim(_, top):
        won = set()
        for number in range(20):
            try:
                (top / str(number)).touch(exist_ok=False)
                won.add(number)
            except FileExistsError:
                pass
        return won

    first, second = both(claim, tops)
    assert first.isdisjoint(second) and len(first | second) == 20
    with opened(tops[0] / "0", os.O_RDONLY) as here, opened(tops[1] / "0", os.O_RDONLY) as there:
        for fd in (here, there):
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with opened(tops[0] / "0", os.O_RDONLY) as again, refused(errno.EWOULDBLOCK):
            fcntl.flock(again, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_a_directory_cannot_be_moved_into_itself_by_way_of_another_node(tops):
    a, b = tops
    for name in "xy":
        (a / name).mkdir()
    with opened(a / "y", os.O_DIRECTORY) as y:
        (b / "y").rename(b / "x" / "y")
        with refused(errno.EINVAL):
            os.rename(a / "x", "x", dst_dir_fd=y)
    assert os.listdir(b / "x") == ["y"]


@pytest.mark.parametrize("held", ["optimizer.safetensors", "DONE"])
def test_a_file_that_a_child_on_another_node_holds_past_its_save_mixes_no_saves(nodes, held):
    a, b = (node / f"held-{held[:4]}/last" for node in nodes)
    a.mkdir(parents=True)

    def files(save):
        paths = a / "model.safetensors", b / "optimizer.safetensors"
        shards = {path: weights((path, save)) for path in paths}
        return shards | ({b / "DONE": b""} if held == "DONE" else {})

    for path, data in files(1).items():
        path.write_bytes(data)
    nodes[0].quick_sync()
    with nodes[0].opened.catalog.lock(Lock.PUBLISH):
        for path, data in files(2).items():
            with path.open("wb") as file:
                file.write(data)
                if path.name == held:
                    child = os.dup(file.fileno())
        (a / "model.safetensors").write_bytes(weights(3))
        os.close(child)
    assert bytes(a.relative_to(nodes[0].dir)) in nodes[0].quick_sync().held_back
    copy = nodes[0].store.with_name(f"copy-{held}")
    ckptfs("restore", a.relative_to(nodes[0].dir), copy, "--remote", nodes[0].remote)
    assert all((copy / path.name).read_bytes() == data for path, data in files(2).items())


def test_a_save_is_not_judged_before_the_one_that_it_is_compared_with(nodes):
    a, b = (node / "queue" for node in nodes)
    with nodes[0].opened.catalog.lock(Lock.PACKING):  # Nothing is uploaded.
        for path, data in (
            (a / "step_1/shard-0.safetensors", weights(0)),
            (b / "step_1/state.json", b"{}"),
            (a / "step_2/shard-0.safetensors", weights(1)),
        ):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        eventually(lambda: not nodes[0].opened.catalog.tree.at_work(anywhere=True))
        assert nodes[0].states("queue") == {"queue/step_1": "writing", "queue/step_2": "writing"}
    nodes[0].quick_sync()
    assert nodes[0]("latest", "queue").stdout.strip().endswith("queue/step_1")


def test_a_sync_fails_for_a_shard_that_a_live_node_loses_meanwhile(nodes):
    a, b = nodes
    (b / "losing/step_1").mkdir(parents=True)
    catalog = b.opened.catalog
    with ThreadPoolExecutor() as pool:
        with catalog.lock(Lock.PACKING):
            (b / "losing/step_1/shard-0.safetensors").write_bytes(weights("lost"))
            inode = b"losing/step_1/shard-0.safetensors"
            version = eventually(lambda: catalog.versions.find(catalog.tree.resolve(inode).version))
            b.opened.hot_files.path(version.hot).unlink()
            asked = catalog.get(SYNC_WANTED)
            syncing = pool.submit(a.sync, code=1)
            eventually(lambda: catalog.get(SYNC_WANTED) > asked)
        assert "shard-0.safetensors was lost" in syncing.result().stderr
    a.quick_sync()


def test_a_path_in_one_mount_is_never_taken_to_the_store_of_another(nodes):
    a, b = nodes
    status = ckptfs("status", "--json", a.dir, env={"CKPTFS_STORE": str(b.store)}).stdout
    assert str(a.store) in status and str(b.store) not in status
    assert "Leave --store out" in b("ls", a.dir, code=2).stderr


def test_content_is_stored_once_and_deleted_files_leave_every_disk(nodes):
    def packed():
        return sum(path.stat().st_size for path in (nodes[0].remote / "packs").rglob("*") if path.is_file())

    data, sizes = noise(4 * MIB, 77), []
    for node in nodes:
        (node / f"copy{len(sizes)}").write_bytes(data)
        node.quick_sync()
        sizes.append(packed())
    assert sizes[1] - sizes[0] < 10_000
    assert (nodes[1] / "copy0").read_bytes() == data
    for name in ("copy0", "copy1"):
        (nodes[0] / name).unlink()
    nodes[0].quick_sync()

    def hot_sizes():
        stamps = (stamp(path) for node in nodes for path in node.store.glob("hot/*"))
        return [size for size, *_ in filter(None, stamps)]

    eventually(lambda: len(data) not in hot_sizes())


def test_status_lists_the_nodes_and_nothing_shows_the_password(nodes, postgres):
    found = nodes[1].json("status")
    assert [(node["state"], node["self"]) for node in found["nodes"]] == [
        ("leading", False),
        ("joined", True),
    ]
    script = "cat /proc/$PPID/cmdline"
    url = nodes[0].env["CKPTFS_CATALOG"]
    job = nodes[0]("run", nodes[0].dir, "--catalog", url, "--", "sh", "-c", script)
    assert "run" in job.stdout
    shown = [
        job.stdout,
        job.stderr,
        str(found),
        nodes[1]("status").stdout,
        nodes[1]("doctor", code=None).stdout,
    ]
    shown += [node.log for node in nodes]
    shown += [Path(f"/proc/{pid}/cmdline").read_text() for node in nodes for pid in node.pids().values()]
    shown += map(str, postgres.sql("SELECT * FROM facts", url))
    assert not [text for text in shown if postgres.password in text]
    assert f"127.0.0.1:{postgres.port}" in found["catalog"]
