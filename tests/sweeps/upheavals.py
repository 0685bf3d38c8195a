"""A volume that goes through restarts and takeovers, none of which may change what it shows."""

import os
import signal
import threading
from contextlib import contextmanager

from support.live import need_fuse
from support.mounts import Node, eventually

from ckptfs.store.store import Store
from ckptfs_lifecycle.publish import sync
from ckptfs_lifecycle.session import stores
from ckptfs_lifecycle.transfer.restorer import restore

UPHEAVALS = ("crash", "hand_over", "remount", "lose_node")
"""Each needs all files closed, and may move the volume to another mount point."""


class Volume:
    def __init__(self, top, flags):
        self._flags, self._remote = flags, top / "remote"
        self.nodes = [Node(top / name / "mnt", top / name / "store", self._remote) for name in "ab"]

    @property
    def node(self):
        return self.nodes[0]

    def mount(self, *flags):
        self.node.mount(*self._flags, *flags)

    def sync(self):
        with Store(self.node.store) as store:
            sync.wait_for_mover(store, 100)
            sync.outcome(store)

    def evict(self, chosen=lambda: True):
        with Store(self.node.store) as store:
            for hot in store.catalog.versions.hot_files():
                if chosen():
                    store.catalog.versions.evict(hot)
            store.collect_garbage()

    def restore(self, path, target):
        with stores.reading(None, {"remote": [str(self._remote)]}, print) as store:
            restore(store, os.fsencode(path), target, print)

    def kill_worker(self):
        os.kill(pid := eventually(lambda: self.node.pids().get("worker")), signal.SIGKILL)
        eventually(lambda: self.node.pids().get("worker") != pid)

    def remount(self):
        self.node.umount()
        self.mount()

    def crash(self):
        self.node.kill()
        self.mount()

    def hand_over(self):
        """To the other store, which may have been the writer before, while this one is still mounted."""
        self.sync()
        self.nodes.reverse()
        self.mount("--takeover")
        self.nodes[1].clear()

    def lose_node(self):
        self.sync()
        assert "Traceback" not in self.node.log, self.node.log
        self.node.destroy()
        self.mount("--takeover")

    def kill(self):
        for node in self.nodes:
            node.kill()


@contextmanager
def troubled_volume(top, *flags, seconds=280):
    """A call that hangs in a mount ignores signals, so a timer ends the mount instead."""
    need_fuse()
    volume = Volume(top, flags)
    (watchdog := threading.Timer(seconds, volume.kill)).start()
    try:
        volume.mount()
        yield volume
    finally:
        watchdog.cancel()
        for node in volume.nodes:
            node.clear()
    assert not any("Traceback" in node.log for node in volume.nodes), [node.log for node in volume.nodes]
