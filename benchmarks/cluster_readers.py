"""The bytes that leave the bucket when the nodes of a cluster each read their own slice of one cold file.

    python benchmarks/cluster_readers.py [--nodes N] [--size 1GiB]

Every node is a real mount, and all read at once: one file with `read`, and then another through a mapping.
It exits 1 if either fetches over 1.5 times the file's stored size.
"""

import hashlib
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path
from typing import Any

import rig

from ckptfs.data.read.read_ahead import STREAK_SECONDS
from ckptfs.text.units import parse_size

postgres, cluster = (import_module(f"support.{name}") for name in ("postgres", "cluster"))
BOUND = 1.5
_READER = """
import hashlib, mmap, os, sys
fd, start, size = os.open(sys.argv[1], os.O_RDONLY), *map(int, sys.argv[2:])
print(hashlib.sha256({}).hexdigest())
"""
WAYS = {
    "`read`": "os.pread(fd, size, start)",
    "A mapping": "mmap.mmap(fd, 0, prot=mmap.PROT_READ)[start : start + size]",
}


def read_slices(paths: list[Path], data: bytes, expression: str) -> None:
    size = len(data) // len(paths)
    command = [sys.executable, "-c", _READER.format(expression)]
    readers = [
        subprocess.Popen([*command, path, str(rank * size), str(size)], stdout=subprocess.PIPE, text=True)
        for rank, path in enumerate(paths)
    ]
    found = [reader.communicate(timeout=600)[0].strip() for reader in readers]
    if found != [hashlib.sha256(data[n * size : (n + 1) * size]).hexdigest() for n in range(len(paths))]:
        sys.exit("A node did not read what was written.")


def measure(nodes: list[Any], proxy: Any, number: int, size: int, expression: str) -> tuple[int, int]:
    """Return the bytes that a new file stores, and those that its readers fetch."""
    name, data = f"model-{number}.safetensors", b"".join(rig.safetensors(size, number))
    savings = nodes[0].opened.catalog.chunks.savings
    before = savings().packed
    (nodes[0] / name).write_bytes(data)
    nodes[0].sync()
    nodes[0]("evict")
    time.sleep(STREAK_SECONDS)
    proxy.requests.clear()
    read_slices([node / name for node in nodes], data, expression)
    time.sleep(STREAK_SECONDS)  # For what was on its way.
    return savings().packed - before, sum(request.downloaded for request in proxy.seen("GET", "packs/"))


def main() -> None:
    parser = rig.parser(__doc__)
    parser.add_argument("--nodes", type=int, default=8, metavar="N")
    parser.add_argument("--size", type=parse_size, default="1GiB")
    options = parser.parse_args()
    with (
        rig.scratch(options.scratch) as scratch,
        postgres.postgres_server(max_connections=40 * options.nodes) as database,
        rig.minio(scratch) as server,
        server.bucket() as bucket,
        rig.proxy.fault_proxy(bucket) as proxy,
        cluster.Cluster(scratch, database.catalog(), proxy.url, proxy.env) as mounts,
    ):
        nodes = mounts.mount(options.nodes)
        found = {way: measure(nodes, proxy, n, options.size, WAYS[way]) for n, way in enumerate(WAYS)}
    rig.print_table(
        f"{options.nodes} nodes read one cold file",
        ["With", "Stored, MB", "Fetched, MB", "Ratio"],
        ([way, f"{a / 1e6:.0f}", f"{b / 1e6:.0f}", f"{b / a:.2f}"] for way, (a, b) in found.items()),
    )
    sys.exit(any(fetched > BOUND * stored for stored, fetched in found.values()))


if __name__ == "__main__":
    main()
