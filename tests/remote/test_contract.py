"""What every back end promises."""

import array
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ckptfs.errors import Damaged
from ckptfs.remote import AlreadyExists, NotFound, RemoteSpec, open_remote, refuses_overwrites


@pytest.fixture(
    params=[
        "directory",
        "s3",
        "gcs",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("azure", "seaweedfs", "garage")),
    ]
)
def remote(request, tmp_path):
    url = (
        str(tmp_path / "remote")
        if request.param == "directory"
        else request.getfixturevalue(request.param).url
    )
    return open_remote(RemoteSpec(url), create=True)


@pytest.fixture
def fencing(remote, request):
    if request.node.callspec.id == "garage":
        assert not refuses_overwrites(remote)
        pytest.skip("Garage ignores conditional writes, and the probe finds that out")


def keys(remote, *args):
    return [info.key for info in remote.list(*args)]


def test_any_buffer_comes_back_and_a_put_replaces(remote):
    large = os.urandom(3 << 20)
    for data in (b"", b"x", bytearray(b"abc"), memoryview(large)[5:], memoryview(array.array("I", [1, 2]))):
        remote.put("a/b c+é", data)
        assert remote.get("a/b c+é") == bytes(data)
    assert keys(remote) == ["a/b c+é"]


def test_a_range_is_exact_or_an_error(remote):
    remote.put("k", b"0123456789")
    remote.put("empty", b"")
    for offset, length in [(0, 10), (3, 4), (9, 1), (4, None), (10, None), (0, 0), (5, 0), (10, 0)]:
        assert remote.get("k", offset, length) == b"0123456789"[offset:][:length]
    for key, offset, length in [
        ("k", 0, 11),
        ("k", 10, 1),
        ("k", 11, None),
        ("k", 2, 1 << 50),
        ("empty", 0, 1),
    ]:
        with pytest.raises(Damaged, match="bytes long"):
            remote.get(key, offset, length)


def test_a_missing_key(remote):
    remote.put("a/b", b"1")
    for key, length in [("c", None), ("c", 0), ("a", 1), ("a/b/c", 1)]:
        with pytest.raises(NotFound):
            remote.get(key, 0, length)
    remote.delete("a/b")
    remote.delete("a/b")
    assert keys(remote) == []


def test_an_exclusive_put_accepts_only_its_own_bytes(remote, fencing):
    remote.put("k", b"mine", exclusive=True)
    remote.put("k", memoryview(b"mine"), exclusive=True)
    for other in (b"your", b"", bytes(2 << 20)):
        with pytest.raises(AlreadyExists):
            remote.put("k", other, exclusive=True)
    assert remote.get("k") == b"mine"
    assert refuses_overwrites(remote)
    assert keys(remote) == ["k"]


def test_one_of_many_exclusive_puts_wins(remote, fencing, request):
    if request.node.callspec.id == "s3" and not request.getfixturevalue("s3").server.is_minio:
        pytest.skip("moto's conditional PUT is not atomic")

    def wins(number):
        try:
            remote.put("new/dir/k", b"%d" % number, exclusive=True)
        except AlreadyExists:
            return False
        return True

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(wins, range(8)))
    assert results.count(True) == 1
    assert remote.get("new/dir/k") == b"%d" % results.index(True)


def test_listings_are_sorted_and_filtered(remote):
    names = ["a-b", "a/b", "a/c/d", "a/c0", "a0", "b/1", "b/10", "b/2"]
    for name in reversed(names):
        remote.put(name, name.encode())
    for prefix in ("", "a", "a/", "a/c", "b/1", "c/"):
        for after in ("", "a", "a/b", "a/c/", "b/1", "z"):
            expected = [name for name in names if name.startswith(prefix) and name > after]
            assert keys(remote, prefix, after) == expected, (prefix, after)
    for info in remote.list():
        assert info.size == len(info.key)
        assert abs(info.modified - time.time()) < 600


@pytest.mark.parametrize("key", ["../out", "/etc/x", "a//b", "", "a\0"])
def test_no_key_leaves_the_remote(remote, key):
    for call in (lambda: remote.put(key, b""), lambda: remote.get(key), lambda: remote.delete(key)):
        with pytest.raises(Damaged, match="not a valid object name"):
            call()
