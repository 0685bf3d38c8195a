"""ckptfs beside s5cmd, through a link that behaves like a cloud store's.

    python benchmarks/fill_link.py [--size 2GiB] [--slowdown 20] [--files 8 1] [--only TOOL ...]

cloud_link.py stands in front of MinIO, and gives each connection 90 MB/s and each request 50 ms, both slowed
down. The data is safetensors files of random fp32 weights. Every tool has its default settings, unless its
row says otherwise, and every copy that comes back is compared with the original.

`import` and `restore` are whole commands without a store, so they include attaching to the volume. The mount
is already running: up is from the first write until `sync` returns, and down is on a new store, with one
reader for each file. Exits 1 if ckptfs, on a volume that exists, is slower than s5cmd's defaults.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import rig

from ckptfs.text.units import parse_size


class Trip(NamedTuple):
    seconds: float
    connections: int
    requests: int


class Link:
    def __init__(
        self, process: "subprocess.Popen[str]", bucket: Any, port: int, prepare: Callable[[], None]
    ) -> None:
        self._prepare = prepare
        self._process, self.url = process, bucket.url
        self.env = bucket.env | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"}

    def time(self, work: Callable[[], object]) -> Trip:
        os.sync()
        self._prepare()
        self._counts()
        started = time.perf_counter()
        work()
        seconds, counts = time.perf_counter() - started, self._counts()
        return Trip(seconds, counts.get("connections", 0), counts.get("requests", 0))

    def _counts(self) -> dict[str, int]:
        assert self._process.stdout
        self._process.send_signal(signal.SIGUSR1)
        return dict(json.loads(self._process.stdout.readline()))


@contextmanager
def link_to(bucket: Any, slowdown: float, prepare: Callable[[], None]) -> Iterator[Link]:
    port, script = rig.s3.free_port(), Path(__file__).with_name("cloud_link.py")
    command = [sys.executable, script, port, bucket.endpoint.rpartition(":")[2], "--slowdown", slowdown]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        try:
            rig.mounts.eventually(lambda: rig.is_listening(port))
            yield Link(process, bucket, port, prepare)
        finally:
            process.kill()


def by_s5cmd(options: str, link: Link, _: Any, source: Path, copy: Path) -> tuple[Trip, Trip]:
    command = [rig.tool("s5cmd"), "--endpoint-url", link.env["AWS_ENDPOINT_URL"], "cp", *options.split()]
    up = link.time(lambda: rig.run([*command, f"{source}/", f"{link.url}/"], link.env))
    return up, link.time(lambda: rig.run([*command, f"{link.url}/*", f"{copy}/"], link.env))


def by_commands(exists: bool, link: Link, bucket: Any, source: Path, copy: Path) -> tuple[Trip, Trip]:
    ckptfs = partial(rig.mounts.ckptfs, timeout=None)
    if exists:
        ckptfs("import", __file__, "--remote", bucket.url, env=bucket.env)
    up = link.time(lambda: ckptfs("import", source, "run/step-1", "--remote", link.url, env=link.env))
    return up, link.time(lambda: ckptfs("restore", "run/step-1", copy, "--remote", link.url, env=link.env))


def by_mount(link: Link, _: Any, source: Path, copy: Path) -> tuple[Trip, Trip]:
    def copy_all(origin: Path, target: Path) -> None:
        target.mkdir(parents=True)
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda file: rig.run(["cp", file, target], {}), rig.files_in(origin)))

    def save() -> None:
        copy_all(source, node / "run/step-1")
        node.sync(timeout=None)

    with rig.mounted(copy.parent, link.url, link.env) as node:
        up = link.time(save)
    with rig.mounted(copy.parent, link.url, link.env) as node:
        return up, link.time(lambda: copy_all(node / "run/step-1", copy))


TOOLS: dict[str, tuple[str, Callable[[Link, Any, Path, Path], tuple[Trip, Trip]]]] = {
    "s5cmd": ("s5cmd", partial(by_s5cmd, "")),
    "tuned": ("s5cmd `-c 16 -p 16`", partial(by_s5cmd, "-c 16 -p 16")),
    "commands": ("`import`, `restore`", partial(by_commands, True)),
    "new": ("The same, creating the volume", partial(by_commands, False)),
    "mount": ("A mount", by_mount),
}


def main() -> int:
    parser = rig.parser(__doc__)
    parser.add_argument("--size", type=parse_size, default="2GiB")
    parser.add_argument("--slowdown", type=float, default=20)
    parser.add_argument("--files", type=int, nargs="+", default=[8, 1])
    parser.add_argument("--only", nargs="+", choices=TOOLS, default=list(TOOLS))
    args = parser.parse_args()
    slower = []

    def rows(scratch: Path, server: Any) -> Iterator[list[object]]:
        source, copy = scratch / "source", scratch / "copy"
        for count in args.files:
            size, trips = rig.write_shards(source, args.size, count), {}
            prepare = partial(rig.touch_memory, scratch, size)
            for name in args.only:
                with server.bucket() as bucket, link_to(bucket, args.slowdown, prepare) as link:
                    trips[name] = both = TOOLS[name][1](link, bucket, source, copy)
                rig.require_equal(source, copy)
                shutil.rmtree(copy)
                cells = (
                    (f"{trip.seconds:.1f}", f"{size / 1e9 / trip.seconds * args.slowdown:.2f}", *trip[1:])
                    for trip in both
                )
                yield [count, TOOLS[name][0], *(cell for way in cells for cell in way)]
            for name in trips.keys() & {"commands", "mount"} if "s5cmd" in trips else ():
                slower.extend(a.seconds > b.seconds for a, b in zip(trips[name], trips["s5cmd"], strict=True))
            shutil.rmtree(source)

    with rig.scratch(args.scratch) as scratch, rig.minio(scratch) as server:
        rig.cache_bytecode(scratch)
        columns = ["GB/s", "Connections", "Requests"]
        rig.print_table(
            f"{args.size / 1e9:.1f} GB on a link slowed {args.slowdown:g} times. GB/s is multiplied by that",
            ["Files", "Tool", "Up, s", *columns, "Down, s", *columns],
            rows(scratch, server),
        )
    return int(any(slower))


if __name__ == "__main__":
    sys.exit(main())
