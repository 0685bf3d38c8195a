"""Peak memory of all ckptfs processes together while one large file goes to MinIO and comes back.

    python benchmarks/memory.py [--size 8GB]

The file is a safetensors file of random fp32 weights. It is written through a mount and synced, then read
through a mount on a new store, with `memory = "192MiB"`.
"Together" is the highest sum of resident sets, sampled every 20 ms over the
mount's processes and the commands. "Sum of peaks" adds the high-water marks that the kernel keeps for them,
so it misses nothing between samples. Both count shared libraries once a process.
Exits 1 if a sum of peaks is 600 MB or more.
"""

import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import rig
from blake3 import blake3

from ckptfs.text.units import parse_size

LIMIT = 600e6


def memory_of(store: Path) -> tuple[int, int]:
    """The resident bytes and the high-water marks of the processes that name this store, each summed."""
    resident = peaks = 0
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, KeyError):
            if bytes(store) in (process / "cmdline").read_bytes():
                status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
                now, peak = (1024 * int(status[name].split()[0]) for name in ("VmRSS", "VmHWM"))
                resident, peaks = resident + now, peaks + peak
    return resident, peaks


def watch(scratch: Path, bucket: Any, work: Callable[[Any], bytes]) -> tuple[bytes, float, int, int]:
    """Do the work on a new mount. Return its result, its seconds and the highest of both sums."""
    samples: list[tuple[int, int]] = []
    over = threading.Event()

    def sample() -> None:
        while not over.wait(0.02):
            samples.append(memory_of(scratch / "store"))

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        with rig.mounted(scratch, bucket.url, bucket.env | {"CKPTFS_MEMORY": "192MiB"}) as node:
            start = time.perf_counter()
            result = work(node)
            seconds = time.perf_counter() - start
    finally:
        over.set()
        sampler.join()
    return result, seconds, max(each[0] for each in samples), max(each[1] for each in samples)


def main() -> int:
    parser = rig.parser(__doc__)
    parser.add_argument("--size", type=parse_size, default="8GB", help="rounded up to 64 MiB")
    args = parser.parse_args()

    def write(node: Any) -> bytes:
        state = blake3()
        with (node / "model.safetensors").open("wb") as file:
            for block in rig.safetensors(args.size):
                file.write(block)
                state.update(block)
        node("sync", timeout=None)
        return state.digest()

    def read(node: Any) -> bytes:
        state = blake3()
        with (node / "model.safetensors").open("rb") as file:
            while block := file.read(4 << 20):
                state.update(block)
        return state.digest()

    with rig.scratch(args.scratch) as scratch, rig.minio(scratch) as server, server.bucket() as bucket:
        up, down = watch(scratch, bucket, write), watch(scratch, bucket, read)
    if up[0] != down[0]:
        sys.exit("The file came back changed.")
    rows = (
        [way, f"{seconds:.1f}", f"{together / 1e6:.0f}", f"{peaks / 1e6:.0f}"]
        for way, (_, seconds, together, peaks) in {"up": up, "down": down}.items()
    )
    title = f"Memory while a file of {args.size / 1e9:.1f} GB goes up and comes back"
    rig.print_table(title, ["Way", "Seconds", "Together, MB", "Sum of peaks, MB"], rows)
    return int(max(up[3], down[3]) >= LIMIT)


if __name__ == "__main__":
    sys.exit(main())
