"""What encryption costs in time, CPU and bytes, beside a plain volume.

    python benchmarks/encryption.py [--size 2GiB] [--rounds 5] [--plain]

`import` and `restore` move eight safetensors files of random fp32 weights to MinIO on loopback and back, with
TLS unless `--plain` is given. No link limits them there, so all of the cipher's time shows. The two volumes
take turns at going first. Figures are medians, and a ratio is the median of the rounds' own ratios.

It exits 1 if encryption costs over 10% of the throughput or over 0.5% of the bytes.
"""

import os
import secrets
import shutil
import sys
from pathlib import Path
from statistics import median
from typing import Any

import rig

from ckptfs.text.units import parse_size


def round_trip(server: Any, source: Path, env: dict[str, str]) -> dict[str, float]:
    size, copy, found = rig.size_of(source), source.with_name("copy"), {}
    with server.bucket() as bucket:
        for way, words in (
            ("Up", ["import", source, "run/step-1"]),
            ("Down", ["restore", "run/step-1", copy]),
        ):
            os.sync()
            rig.touch_memory(source.parent, size)
            cost = rig.timed(
                [rig.mounts.CKPTFS, *words, "--remote", bucket.url], bucket.env | env, server.pid
            )
            found |= {
                f"{way}, MB/s": size / 1e6 / cost.seconds,
                f"{way}, CPU s/GB": cost.own_cpu / size * 1e9,
            }
        found["Stored, MB"] = sum(bucket.objects().values()) / 1e6
    rig.require_equal(source, copy)
    shutil.rmtree(copy)
    return found


def main() -> None:
    parser = rig.parser(__doc__)
    parser.add_argument("--size", type=parse_size, default="2GiB")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--plain", action="store_true", help="without TLS")
    args = parser.parse_args()
    volumes, rounds = [("plain", {}), ("encrypted", {"CKPTFS_KEY": secrets.token_hex(32)})], []
    with rig.scratch(args.scratch) as scratch, rig.minio(scratch, tls=not args.plain) as server:
        rig.cache_bytecode(scratch)
        size = rig.write_shards(source := scratch / "source", args.size, 8)
        for _ in range(args.rounds):
            rounds.append({name: round_trip(server, source, env) for name, env in volumes})
            volumes.reverse()
    ratios = {
        row: median(r["encrypted"][row] / r["plain"][row] for r in rounds) for row in rounds[0]["plain"]
    }
    rig.print_table(
        f"{size / 1e9:.1f} GB to MinIO on loopback and back, {'without' if args.plain else 'with'} TLS",
        ["", "Plain", "Encrypted", "Ratio"],
        (
            [
                row,
                *(f"{median(r[name][row] for r in rounds):.2f}" for name in ("plain", "encrypted")),
                f"{ratio:.5f}",
            ]
            for row, ratio in ratios.items()
        ),
    )
    sys.exit(min(ratios["Up, MB/s"], ratios["Down, MB/s"]) < 0.9 or ratios["Stored, MB"] > 1.005)


if __name__ == "__main__":
    main()
