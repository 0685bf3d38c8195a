"""The lease, fencing, and old stores that come back."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.mounts import ckptfs, eventually
from support.proxy import Gate

from ckptfs.errors import Held
from ckptfs.remote import RemoteSpec
from ckptfs.repository.lease import claim
from ckptfs.repository.repository import Repository


def test_of_many_claimants_one_wins(s3):
    remote = Repository.open(RemoteSpec(s3.url))

    def attempt(number):
        try:
            return claim(remote, f"store{number}", 30).epoch
        except Held:
            return None

    with ThreadPoolExecutor(8) as pool:
        assert [epoch for epoch in pool.map(attempt, range(8)) if epoch] == [1]


def test_a_second_mount_is_told_who_writes_and_takes_over_when_that_dies(new_node):
    first, second = new_node(), new_node()
    first.mount("--lease-time", "6s")
    (first / "file").write_text("1")
    first.sync()
    refusal = second.mount(code=3).stderr
    assert f"is being written by {os.uname().nodename}" in refusal and "--takeover" in refusal
    assert "--takeover" in ckptfs("heal", "--remote", first.remote, code=3).stderr
    first.kill()
    second.mount()
    assert (second / "file").read_text() == "1"


def test_a_fenced_mount_fails_saves_and_its_files_are_set_aside(new_node, proxy, s3):
    old, new = new_node(s3.url), new_node(s3.url)
    old.mount()
    (old / "shared").write_text("published")
    old.sync()
    gate = Gate()
    proxy.inject(gate, times=2, method="PUT", key="snapshots/")
    (old / "late").write_text("only here")
    assert gate.reached.wait(60)
    eventually(lambda: sum(request.fault is gate for request in proxy.requests) == 2)

    new.mount("--takeover")
    (new / "fresh").write_text("new node")
    new.sync()
    gate.opened.set()  # The paused writer finishes its snapshot.
    assert "taken over" in old.sync(code=3).stderr
    assert "taken over" in old.json("status")["fenced"]
    with pytest.raises(OSError) as refused:
        (old / "more").write_text("x")
    assert refused.value.errno == errno.EIO
    old.umount(code=3)
    new.umount()

    assert "1 unpublished files" in old.mount().stderr
    assert sorted(os.listdir(old.dir)) == ["fresh", "shared"]
    assert [path.read_text() for path in old.store.glob("set-aside/*/late")] == ["only here"]


def test_a_lease_that_only_ran_out_fences_nobody(new_node, proxy, s3):
    node = new_node(s3.url)
    node.mount("--lease-time", "0.3s")
    with proxy.outage():
        (node / "file").write_text("x")
        node("sync", "--timeout", "1s", code=1)
    node.sync()
    assert node.json("status")["fenced"] is None


@pytest.mark.slow
def test_nodes_take_turns(new_node):
    nodes = new_node(), new_node()
    for turn in range(4):
        node = nodes[turn % 2]
        assert "unpublished" not in node.mount().stderr
        assert sorted(os.listdir(node.dir)) == [str(earlier) for earlier in range(turn)]
        (node / str(turn)).write_text(str(turn))
        node.umount()
