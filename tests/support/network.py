"""Cluster nodes that each have a network namespace too, joined by a link that delays every packet.

The link is a thread that carries packets between TUN devices, since not every kernel has netem. Nothing
leads out of it.
"""

import ctypes
import fcntl
import os
import select
import socket
import struct
import subprocess
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from support.cluster import Cluster
from support.namespaces import IsolatedNode

INTERFACE = "link0"
_TUNSETIFF, _TUN_WITHOUT_HEADER, _CLONE_NEWNET = 0x400454CA, 0x1001, 0x40000000


class Link:
    def __init__(self, round_trip):
        self._delay, self._devices, self._open = round_trip / 2, {}, True
        self._thread = threading.Thread(target=self._carry)
        self._thread.start()

    def plug(self, address, device):
        self._devices = self._devices | {socket.inet_aton(address): device}

    def _carry(self):
        on_the_way = deque()
        while self._open:
            wait = max(0, on_the_way[0][0] - time.monotonic()) if on_the_way else 0.1
            for device in select.select(list(self._devices.values()), [], [], wait)[0]:
                with suppress(OSError):
                    on_the_way.append((time.monotonic() + self._delay, os.read(device, 1 << 16)))
            while on_the_way and on_the_way[0][0] <= time.monotonic():
                packet = on_the_way.popleft()[1]
                with suppress(KeyError, OSError):  # A node that is down drops it.
                    os.write(self._devices[packet[16:20]], packet)

    def close(self):
        self._open = False
        self._thread.join()
        for device in self._devices.values():
            os.close(device)


class NetworkedNode(IsolatedNode):
    more_namespaces = ("--net",)

    def connect(self, link, address):
        """Its host name is its address, which so resolves with no name server."""
        self.address = address
        with ThreadPoolExecutor(1) as own_thread:
            link.plug(address, own_thread.submit(self._make_device).result())
        self._run("hostname", address)
        self._run("ip", "address", "add", f"{address}/24", "dev", INTERFACE)
        self._run("ip", "link", "set", INTERFACE, "mtu", 60000, "up")
        self._run("ip", "link", "set", "lo", "up")

    def disconnect(self):
        """From now on it answers nothing, as a machine that has lost power."""
        self._run("ip", "link", "set", INTERFACE, "down")

    def _make_device(self):
        with open(f"/proc/{self._holder.pid}/ns/net") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0
        device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
        fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", INTERFACE.encode(), _TUN_WITHOUT_HEADER))
        return device

    def _run(self, *command):
        subprocess.run(self.inside(*command), check=True, timeout=60)


class NetworkedCluster(Cluster):
    """Under `--catalog auto`, with the address left to ckptfs. The remote is a directory that all can see."""

    def __init__(self, top, round_trip=0.001, **settings):
        super().__init__(top, "auto", **settings)
        del self.env["CKPTFS_CATALOG_ADDRESS"]
        self._link = Link(round_trip)

    def new(self):
        env = self.env | {"CKPTFS_CATALOG": "auto"}
        node = NetworkedNode(self.top / "mnt", self.top / f"store{len(self.nodes)}", self.remote, env)
        self.nodes.append(node)
        node.connect(self._link, f"10.77.0.{len(self.nodes)}")
        return node

    def __exit__(self, *problem):
        try:
            super().__exit__(*problem)
        finally:
            self._link.close()
