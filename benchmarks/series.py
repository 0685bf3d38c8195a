"""Bytes stored and time to move them, on the series that make_series.py writes.

    python benchmarks/series.py SERIES_DIR [sizes] [transfer] [link]

sizes     Each checkpoint is written through a mount and synced, and every byte in the remote counts.
          ZipNN gets each tensor with its type, and for its delta the same tensor one checkpoint earlier.
transfer  To MinIO on loopback and back on a new store: `ckptfs import` and `restore`, `rclone copy`, and
          `restic backup` and `restore`. Whole commands with default settings, taking turns; medians.
link      Through a mount, from the first write until `ckptfs sync` returns, on a link held to 50 MB/s.

transfer and link take the smallest and the largest series unless --only names others.
"""

import os
import secrets
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import rig

from ckptfs.formats import find_tensors
from ckptfs_accel import DType

LINK = 50e6
TOOLS = ("ckptfs", "rclone", "restic")
Row = list[object]


def checkpoints(series: Path) -> list[Path]:
    return sorted(series.glob("checkpoint-*"), key=lambda path: int(path.name.rpartition("-")[2]))


def save(checkpoint: Path, node: Any) -> None:
    """File by file, in the order of their names, which leaves trainer_state.json for last."""
    (node / checkpoint.name).mkdir()
    for path in rig.files_in(checkpoint):
        shutil.copyfile(path, node / checkpoint.name / path.name)


def ckptfs_size(series: Path, scratch: Path) -> int:
    with rig.mounted(scratch, scratch / "remote") as node:
        for checkpoint in checkpoints(series):
            save(checkpoint, node)
            node.sync()
    rig.mounts.ckptfs("restore", ".", scratch / "back", "--remote", scratch / "remote")
    rig.require_equal(series, scratch / "back")
    return rig.size_of(scratch / "remote")


def zipnn_size(series: Path, *, delta: bool) -> int:
    """Bytes outside fp32 and bf16 tensors count as they are. So does a tensor that would grow."""
    from zipnn import ZipNN  # type: ignore[import-untyped]

    names = {DType.F32: "float32", DType.BF16: "bfloat16"}
    plain = {dtype: ZipNN(bytearray_dtype=name) for dtype, name in names.items()}
    deltas = {
        dtype: ZipNN(bytearray_dtype=name, delta_compressed_type="byte") for dtype, name in names.items()
    }
    earlier: dict[tuple[str, str], bytes] = {}
    total = rig.size_of(series)
    for path in (path for checkpoint in checkpoints(series) for path in rig.files_in(checkpoint)):
        for name, dtype, data in tensors_in(path):
            if dtype not in names:
                continue
            if base := earlier.get((path.name, name)):
                stored = deltas[dtype].compress(bytearray(data), delta_second_data=base)
            else:
                stored = plain[dtype].compress(bytearray(data))  # It reorders its input in place.
            total -= max(0, len(data) - len(stored))
            if delta:
                earlier[path.name, name] = data
    return total


def tensors_in(path: Path) -> Iterator[tuple[str, DType, bytes]]:
    with path.open("rb") as file:
        fd = file.fileno()
        for tensor in find_tensors(lambda offset, size: os.pread(fd, size, offset), path.stat().st_size):
            yield tensor.name, tensor.dtype, os.pread(fd, tensor.size, tensor.offset)


def zstd_size(series: Path) -> int:
    import zstandard

    compressor = zstandard.ZstdCompressor(level=3, threads=-1)
    return sum(len(compressor.compress(path.read_bytes())) for path in rig.files_in(series))


def restic_size(series: Path, scratch: Path) -> int:
    env = restic_env(str(scratch / "restic"), scratch)
    rig.run([rig.tool("restic"), "init"], env)
    rig.run([rig.tool("restic"), "backup", series], env)
    return rig.size_of(scratch / "restic")


def restic_env(repository: str, scratch: Path) -> dict[str, str]:
    return {
        "RESTIC_REPOSITORY": repository,
        "RESTIC_PASSWORD": secrets.token_hex(8),
        "RESTIC_CACHE_DIR": str(scratch / "cache"),
    }


def sizes(chosen: Sequence[Path], top: Path) -> None:
    def row(series: Path) -> Row:
        with rig.scratch(top) as scratch:
            ours, restic = ckptfs_size(series, scratch), restic_size(series, scratch)
        zipnn = [zipnn_size(series, delta=delta) for delta in (False, True)]
        raw = rig.size_of(series)
        ratios = (f"{stored / raw:.3f}" for stored in (ours, *zipnn, zstd_size(series), restic))
        return [series.name, f"{raw / 1e6:.0f}", *ratios]

    header = ["Series", "Raw MB", "ckptfs", "ZipNN", "ZipNN delta", "zstd -3", "restic"]
    with ThreadPoolExecutor(2) as pool:  # Nothing here is timed.
        rig.print_table("Stored bytes over raw bytes", header, pool.map(row, chosen))


class Trip(NamedTuple):
    up: rig.Cost
    down: rig.Cost


def round_trip(name: str, series: Path, server: Any, top: Path) -> Trip:
    with rig.scratch(top) as scratch, server.bucket() as bucket:
        back, env = scratch / "back", dict(bucket.env)
        up: Row
        down: Row
        if name == "ckptfs":
            up = [rig.mounts.CKPTFS, "import", series, "run", "--remote", bucket.url]
            down = [rig.mounts.CKPTFS, "restore", "run", back, "--remote", bucket.url]
        elif name == "rclone":
            env |= rig.rclone_env(bucket)
            up = [rig.tool(name), "copy", series, f":s3:{bucket.name}"]
            down = [rig.tool(name), "copy", f":s3:{bucket.name}", back]
        else:
            env |= restic_env(f"s3:{bucket.endpoint}/{bucket.name}", scratch)
            rig.run([rig.tool(name), "init"], env)
            up = [rig.tool(name), "backup", series]
            down = [rig.tool(name), "restore", "--no-cache", "latest", "--target", back]
            back /= series.relative_to("/")
        trip = Trip(rig.timed(up, env, server.pid), rig.timed(down, env, server.pid))
        rig.require_equal(series, back)
    return trip


def transfer(chosen: Sequence[Path], top: Path, rounds: int) -> None:
    def rows(server: Any) -> Iterator[Row]:
        for series in chosen:
            raw = rig.size_of(series)
            rig.require_equal(series, series)  # Reads it into the page cache, for the first tool too.
            trips: dict[str, list[Trip]] = {name: [] for name in TOOLS}
            for turn in range(rounds):
                for name in TOOLS[turn % 3 :] + TOOLS[: turn % 3]:
                    trips[name].append(round_trip(name, series, server, top))
            for way, direction in enumerate(Trip._fields):
                costs = [[trip[way] for trip in trips[name]] for name in TOOLS]
                rates = (f"{raw / 1e6 / median(cost.seconds for cost in each):.0f}" for each in costs)
                pairs = (zip(costs[0], each, strict=True) for each in costs[1:])
                ratios = (f"{median(b.seconds / a.seconds for a, b in each):.2f}" for each in pairs)
                cpu = (f"{median(cost.cpu for cost in each) / raw * 1e9:.1f}" for each in costs)
                yield [series.name, direction, *rates, *ratios, " / ".join(cpu)]

    header = ["Series", "Way", *TOOLS, "Times rclone", "Times restic", "CPU s/GB, with MinIO's"]
    with rig.minio(top) as server:
        rig.print_table(f"Raw MB/s to MinIO and back, medians of {rounds}", header, rows(server))


def link_rate(server: Any) -> float:
    """What plain PUTs get through the limiter."""
    from ckptfs.remote import RemoteSpec, open_remote

    os.environ.update(server.env)
    with server.bucket() as bucket, rig.proxy.fault_proxy(bucket) as proxy, ThreadPoolExecutor(4) as pool:
        remote, data = open_remote(RemoteSpec(proxy.url, endpoint=proxy.endpoint)), os.urandom(10_000_000)
        remote.put("first", b"")
        proxy.bandwidth, start = LINK, time.perf_counter()
        list(pool.map(remote.put, map(str, range(20)), [data] * 20))
        return 20 * len(data) / (time.perf_counter() - start)


def time_to_durable(series: Path, server: Any, top: Path, at_once: int) -> Row:
    with (
        rig.scratch(top) as scratch,
        server.bucket() as bucket,
        rig.proxy.fault_proxy(bucket) as proxy,
        rig.mounted(scratch, proxy.url, proxy.env) as node,
    ):
        proxy.bandwidth, saves, seconds = LINK, checkpoints(series), 0.0
        for first in range(0, len(saves), at_once):
            start = time.perf_counter()
            for checkpoint in saves[first : first + at_once]:
                save(checkpoint, node)
            node.sync()
            seconds += time.perf_counter() - start
        stored = sum(bucket.objects().values())
    figures = (f"{figure:.2f}" for figure in (stored / LINK, seconds, seconds * LINK / stored))
    return [series.name, at_once, f"{stored / 1e6:.0f}", *figures]


def link(chosen: Sequence[Path], top: Path) -> None:
    header = ["Series", "Checkpoints a sync", "Stored MB", "Link s", "Durable s", "Ratio"]
    with rig.minio(top) as server:
        rate = link_rate(server)
        if abs(rate / LINK - 1) > 0.05:
            sys.exit(f"The limiter gives {rate / 1e6:.1f} MB/s, not {LINK / 1e6:.0f}. Is the machine busy?")
        rows = (
            time_to_durable(series, server, top, at_once)
            for series in chosen
            for at_once in (len(checkpoints(series)), 1)
        )
        rig.print_table(
            f"Time to durable at {LINK / 1e6:.0f} MB/s (plain PUTs: {rate / 1e6:.1f})", header, rows
        )


def main() -> None:
    parts = ("sizes", "transfer", "link")
    parser = rig.parser(__doc__)
    parser.add_argument("series_dir", type=Path, help="a directory of series")
    parser.add_argument("parts", nargs="*", help="the default is all three")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="these series alone")
    parser.add_argument("--rounds", type=int, default=3, help="of transfer")
    args = parser.parse_args()
    found = {path.name: path for path in sorted(args.series_dir.resolve().glob("*")) if checkpoints(path)}
    if not found or not set(args.only or ()) <= found.keys():
        parser.error(f"{args.series_dir} holds no such series; make_series.py writes them")
    if not set(args.parts) <= set(parts) or args.rounds < 1:
        parser.error(f"the parts are {', '.join(parts)}, and there must be at least one round")
    every = [found[name] for name in args.only or found]
    ends = every if args.only else list(dict.fromkeys(pick(every, key=rig.size_of) for pick in (min, max)))
    with rig.scratch(args.scratch) as top:
        rig.cache_bytecode(top)
        if "sizes" in (args.parts or parts):
            sizes(every, top)
        if "transfer" in (args.parts or parts):
            transfer(ends, top, args.rounds)
        if "link" in (args.parts or parts):
            link(ends, top)


if __name__ == "__main__":
    main()
