import os
import threading

import pytest
from support.dataplane import MIB, Watched, bf16, directory, drift, flip, noise, safetensors, weights
from support.mounts import eventually

from ckptfs.data.read.check import bad_ranges
from ckptfs.data.read.download import Download
from ckptfs.data.read.reader import ChunkReader
from ckptfs.errors import Cancelled, CkptfsError, Damaged, Unreachable
from ckptfs.remote import RemoteSpec, open_remote
from ckptfs.repository.chunks import Extent
from ckptfs.repository.repository import Repository

pytestmark = pytest.mark.slow(on="postgres")


def replicate(node, path):
    replica = directory(path)
    for key, _ in node.remote.puts:
        replica.put(key, node.remote.get(key))
    return replica


def unreachable(verb, key):
    raise Unreachable("down")


def hold_gets(node):
    reached, release = threading.Event(), threading.Event()
    node.remote.before = lambda verb, key: (reached.set(), release.wait(30))
    return reached, release


def test_any_range_can_be_read(node):
    data = noise(MIB) + bytes(5 * MIB) + noise(MIB, 1)
    (source,) = node.save(data)
    extents = node.index.extents(source.version)
    for offset, size in [(0, 0), (0, 1), (extents[0].end - 1, 2), (3 * MIB, 9), (MIB - 5, 6 * MIB + 5)]:
        assert node.reader.read(extents, offset, size) == data[offset : offset + size]


def test_chunks_and_their_bases_come_in_few_requests(node):
    tensors = {f"w{number}": weights(number, 8000) for number in range(50)}
    node.save(safetensors(**tensors))
    data = safetensors(**{name: drift(tensor, 1) for name, tensor in tensors.items()})
    assert node.restore(node.save(data)[0]) == data
    assert len(node.remote.gets) == 2


@pytest.mark.parametrize("keyframe", ["hot", "downloaded", "changed since", "deleted since"])
def test_a_keyframe_that_a_local_file_holds_is_not_downloaded(node, keyframe):
    data = safetensors(w=drift(weights(1), 1))
    (first,), (second,) = node.save(safetensors(w=weights(1))), node.save(data)
    node.evict(second)
    if keyframe != "hot":
        node.evict(first)
        download, copy = node.download(first, local=True)
        download.wait()
    if keyframe == "changed since":
        copy.write_bytes(copy.read_bytes()[:-1] + b"?")
    if keyframe == "deleted since":
        copy.unlink()
    node.remote.gets.clear()
    download, target = node.download(second, local=True)
    download.wait()
    assert target.read_bytes() == data
    _, base = node.chain(second)
    fetched = [at + size > base.chunk.start for key, at, size in node.remote.gets if key == base.pack]
    assert any(fetched) == keyframe.endswith("since")


def test_small_reads_in_one_chunk_share_a_request(node):
    data = noise(50_000)
    extents = node.index.extents(node.save(data)[0].version)
    assert [node.reader.read(extents, at, 9) for at in (0, 40_000)] == [data[:9], data[40_000:40_009]]
    assert len(node.remote.gets) == 1


@pytest.mark.parametrize("fault", ["flipped", "deleted", "cut", "down"])
def test_a_later_remote_makes_up_for_the_first(node, tmp_path, fault):
    data = noise(100_000)
    (source,) = node.save(data)
    replica, place = replicate(node, tmp_path / "replica"), node.chain(source)[0]
    {
        "flipped": lambda: flip(node.remote, place),
        "deleted": lambda: node.remote.delete(place.pack),
        "cut": lambda: node.remote.put(place.pack, b"short"),
        "down": lambda: setattr(node.remote, "before", unreachable),
    }[fault]()
    assert (
        node.restore(source, ChunkReader(node.index, [Repository(node.remote), Repository(replica)])) == data
    )
    assert node.index.bad_extents(source.version) == []


def test_a_chunk_is_not_called_bad_while_a_remote_is_silent(node, tmp_path):
    (source,) = node.save(noise(1000))
    replica = replicate(node, tmp_path / "replica")
    replica.before = unreachable
    flip(node.remote, node.chain(source)[0])
    with pytest.raises(Unreachable):
        node.restore(source, ChunkReader(node.index, [Repository(node.remote), Repository(replica)]))
    assert node.index.bad_extents(source.version) == []


def test_a_chunk_that_moves_during_the_read_is_found_again(node):
    (source,) = node.save(noise(1000))

    def move(verb, key):
        if verb == "get" and len(node.remote.puts) < 3:
            node.remote.put(key + "x", node.remote.remote.get(key))
            node.sql("UPDATE packs SET name = ?", key + "x")
            node.remote.delete(key)

    node.remote.before = move
    assert node.restore(source) == noise(1000)


def test_damage_fails_only_the_waits_that_need_it(node):
    data = noise(3 * MIB)
    (source,) = node.save(data)
    last, place = node.index.extents(source.version)[-1], node.chain(source)[0]
    flip(node.remote, place)
    node.sql("DELETE FROM changes")
    download, target = node.download(source)
    with pytest.raises(Damaged):
        download.wait(last.offset, 1)
    download.wait(0, last.offset)
    assert target.read_bytes() == data[: last.offset] + bytes(last.size)
    assert download.failed and not download.done
    assert node.index.bad_extents(source.version) == [last]
    assert node.sql("SELECT kind, name FROM changes") == [("pack", place.pack.encode())]
    flip(node.remote, place)
    with target.open("r+b") as file:
        again = Download(node.reader, node.index.extents(source.version), file.fileno(), then=lambda _: None)
    again.go_on_from(download)
    assert again.has(0, last.offset) and not again.done
    again.wait()
    assert target.read_bytes() == data


def test_going_on_after_a_failure_writes_nothing_twice(node):
    data, whole = noise(3 * MIB), threading.Event()
    (source,) = node.save(data)
    extents = node.index.extents(source.version)
    place = node.index.locate([extents[0].hash])[extents[0].hash]
    flip(node.remote, place)
    download, target = node.download(source)
    eventually(lambda: download.failed and download.idle)
    flip(node.remote, place)

    steps = []
    with target.open("r+b") as file:
        again = Download(node.reader, extents, file.fileno(), steps.append, then=lambda _: whole.set())
    again.go_on_from(download)
    again.wait()
    assert whole.wait(30) and target.read_bytes() == data
    assert sum(steps) == extents[0].size < len(data)


@pytest.mark.parametrize("allowed", [0, 1])
def test_a_limit_on_threads_slows_or_fails_a_download_and_never_hangs_it(node, monkeypatch, allowed):
    (source,) = node.save(data := noise(9 * MIB))
    start, left = threading.Thread.start, [None] * allowed

    def start_if_allowed(thread):
        if thread.name == "download":
            if not left:
                raise RuntimeError("can't start new thread")
            left.pop()
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_if_allowed)
    if not allowed:
        with pytest.raises(CkptfsError, match="ulimit -u"):
            node.restore(source)
        left.append(None)
    assert node.restore(source) == data


def test_what_was_queued_through_an_outage_does_not_wait_it_out_again(node):
    (source,) = node.save(data := noise(24 * MIB))
    reader, queued = ChunkReader(node.index, [Repository(node.remote)], memory=1), threading.Event()
    asked = []

    def give_up(verb, key):
        asked.append(key)
        raise Unreachable("The remote is down.")

    node.remote.before = give_up
    reader.schedule(0, lambda: queued.wait(30), queued.set)
    download, _ = node.download(source, reader)
    queued.set()
    eventually(lambda: download.idle)
    with pytest.raises(Unreachable, match="is down"):
        download.wait(len(data) - 1, 1)
    assert asked and node.chain(source)[0].pack not in asked
    node.remote.before = lambda verb, key: None
    assert node.restore(source, reader) == data


def test_the_wanted_range_goes_first(node):
    (source,) = node.save(noise(36 * MIB))
    reached, release = hold_gets(node)
    steps, reader = [], ChunkReader(node.index, [Repository(node.remote)], memory=1)
    download, _ = node.download(source, reader, steps.append)
    assert reached.wait(30)
    threading.Timer(0.2, release.set).start()
    download.wait(source.size - 1, 1)
    download.wait()
    last = node.chain(source)[0]
    order = [key == last.pack and at + size > last.chunk.start for key, at, size in node.remote.gets]
    assert order.index(True) < len(order) - 2
    assert download.done and sum(steps) == source.size


@pytest.mark.parametrize("how", ["cancel", "close"])
def test_a_stopped_download_wakes_its_waiters_and_writes_no_more(node, how):
    (source,) = node.save(noise(8 * MIB))
    reached, release = hold_gets(node)
    download, target = node.download(source)
    assert reached.wait(30)
    download.cancel() if how == "cancel" else node.reader.close()
    release.set()
    with pytest.raises(Cancelled):
        download.wait()
    threading.Event().wait(0.2)
    assert target.read_bytes() == bytes(source.size)
    assert str(target) not in [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]


def test_a_lazy_download_fetches_what_is_wanted_until_it_is_paused(node, tmp_path):
    data, whole = noise(40 * MIB), threading.Event()
    (source,) = node.save(data)
    reader = ChunkReader(node.index, [Repository(node.remote)], memory=1)
    with (target := tmp_path / "lazy").open("wb") as file:
        file.truncate(source.size)
        extents = node.index.extents(source.version)
        download = Download(reader, extents, file.fileno(), local=False, then=lambda _: whole.set())
    reached, release = hold_gets(node)
    download.want(8 * MIB)
    assert reached.wait(30)
    download.pause()
    release.set()
    eventually(lambda: download.idle)
    assert download.has(8 * MIB, 1) and sum(size for *_, size in node.remote.gets) <= 4 * MIB
    assert str(target) not in [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
    download.wait()
    assert whole.wait(30) and target.read_bytes() == data
    assert sum(size for *_, size in node.remote.gets) == len(data)


def test_a_full_disk_stops_the_download(node):
    (source,) = node.save(noise(1000))
    with open("/dev/full", "wb") as full, pytest.raises(OSError, match="No space"):
        Download(node.reader, node.index.extents(source.version), full.fileno(), local=False).wait()


def test_a_series_survives_a_faulty_link_to_s3(proxy, make_node):
    node = make_node(Watched(open_remote(RemoteSpec(proxy.url))))
    proxy.inject_at_random(0.3, seed=1)
    tensors = [drift(weights(1, 1_200_000), number) for number in range(2)]
    contents = [safetensors(master=tensor, w=bf16(tensor)) for tensor in tensors]
    sources = []
    for data in contents:
        sources += node.save(data)
        node.evict(sources[-1])
    assert [node.restore(source) for source in sources] == contents
    assert any(request.fault for request in proxy.requests)


def test_a_hot_file_check_finds_each_kind_of_damage(node):
    (source,) = node.save(noise(9 * MIB) + bytes(6 * MIB))
    extents = node.index.extents(source.version)
    with source.file.open("r+b", buffering=0) as file:
        fd = file.fileno()
        os.pwrite(fd, b"appended later", source.size)
        assert bad_ranges(fd, source.size, extents) == []
        os.pwrite(fd, b"wrong", extents[3].offset)
        assert bad_ranges(fd, source.size, extents) == [extents[3]]
        os.pwrite(fd, b"x", source.size - 1)
        gap = bad_ranges(fd, source.size, extents)[-1]
        assert (gap.end, gap.hash) == (source.size, b"")
        os.ftruncate(fd, extents[-1].end - 1)
        tail = Extent(extents[-1].end, source.size - extents[-1].end, b"")
        assert bad_ranges(fd, source.size, extents) == [extents[3], extents[-1], tail]
