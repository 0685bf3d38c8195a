"""What a GB costs the client on its way to MinIO on loopback and back, beside s5cmd and rclone.

    python benchmarks/transfer_cpu.py [--size 2GiB] [--rounds 3] [--plain]

The connection has TLS, as every real store's has, unless `--plain` is given. The data is eight safetensors
files of random fp32 weights. The tools take turns, with their default settings, and figures are medians.

Seconds and CPU are of whole commands. The last column is the CPU time for which ckptfs held Python's
interpreter lock, which no number of cores can share. It is counted by lock_time.c in a run of its own, less
that of a run on a tiny file, which is the command's start.
"""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import rig

from ckptfs.text.units import parse_size

TOOLS = ("ckptfs", "s5cmd", "rclone")


def commands(name: str, bucket: Any, source: Path, copy: Path) -> tuple[list[list[object]], dict[str, str]]:
    """Return the commands that go up and come back, and their variables."""
    url, env = bucket.url, bucket.env
    if name == "ckptfs":
        ways = [["import", source, "run/step-1"], ["restore", "run/step-1", copy]]
        return [[rig.mounts.CKPTFS, *way, "--remote", url] for way in ways], env
    if name == "s5cmd":
        start = [rig.tool(name), "--endpoint-url", bucket.endpoint, "cp"]
        return [[*start, f"{source}/", f"{url}/"], [*start, f"{url}/*", f"{copy}/"]], env
    place, start = f":s3:{bucket.name}/{bucket.prefix}", [rig.tool(name), "copy"]
    trust = {"RCLONE_CA_CERT": env["AWS_CA_BUNDLE"]} if "AWS_CA_BUNDLE" in env else {}
    return [[*start, source, place], [*start, place, copy]], env | rig.rclone_env(bucket) | trust


def round_trip(
    name: str, server: Any, source: Path, extra: dict[str, str] | None = None
) -> Iterator[rig.Cost]:
    with server.bucket() as bucket:
        ways, env = commands(name, bucket, source, copy := source.with_name("copy"))
        for command in ways:
            os.sync()
            rig.touch_memory(source.parent, rig.size_of(source))
            yield rig.timed(command, env | (extra or {}), server.pid)
    rig.require_equal(source, copy)
    shutil.rmtree(copy)


def lock_seconds(server: Any, source: Path) -> list[float]:
    library, result = source.with_name("lock_time.so"), source.with_name("lock_time")
    rig.run(["cc", "-O2", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("lock_time.c")], {})
    env = {"LD_PRELOAD": str(library), "LOCK_TIME_FILE": str(result)}
    return [float(result.read_text().split()[0]) for _ in round_trip("ckptfs", server, source, env)]


def main() -> None:
    parser = rig.parser(__doc__)
    parser.add_argument("--size", type=parse_size, default="2GiB")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plain", action="store_true", help="without TLS")
    args = parser.parse_args()
    with rig.scratch(args.scratch) as scratch, rig.minio(scratch, tls=not args.plain) as server:
        rig.cache_bytecode(scratch)
        size = rig.write_shards(source := scratch / "source", args.size, 8) / 1e9
        (tiny := scratch / "tiny").mkdir()
        shutil.copy(__file__, tiny)
        rounds = [
            {name: list(round_trip(name, server, source)) for name in TOOLS} for _ in range(args.rounds)
        ]
        whole, start = lock_seconds(server, source), lock_seconds(server, tiny)
    rig.print_table(
        f"{size:.1f} GB to MinIO on loopback and back, {'without' if args.plain else 'with'} TLS",
        [
            "Way",
            *(f"{name}, s" for name in TOOLS),
            *(f"{name}, CPU s/GB" for name in TOOLS),
            "Lock, CPU s/GB",
        ],
        (
            [
                title,
                *(f"{median(each[name][way].seconds for each in rounds):.1f}" for name in TOOLS),
                *(f"{median(each[name][way].own_cpu for each in rounds) / size:.2f}" for name in TOOLS),
                f"{(whole[way] - start[way]) / size:.2f}",
            ]
            for way, title in enumerate(("Up", "Down"))
        ),
    )


if __name__ == "__main__":
    main()
