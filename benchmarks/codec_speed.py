"""The codec's speed beside ZipNN's, on the series that make_series.py writes.

    python benchmarks/codec_speed.py SERIES_DIR [--json]

Both sides get the same tensor chunks and hash each with BLAKE3, before encoding and after decoding. With a
delta, a chunk's base is the same chunk one checkpoint earlier. Exits 1 if a target is missed.
"""

import argparse
import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from zipnn import ZipNN  # type: ignore[import-untyped]

from ckptfs.formats import pieces
from ckptfs_accel import Buffer, DType, Job, decode, digest, open_backend

TARGETS = {"encode": 1.4, "decode": 1.2, "two_threads": 1.8}
ZIPNN_TYPES = {DType.F32: "float32", DType.BF16: "bfloat16"}
SAMPLE_BYTES = 48 << 20
ROUNDS = 5


class Ours:
    def __init__(self) -> None:
        self.backend = open_backend("cpu")

    def encode(self, job: Job) -> Any:
        self.backend.hash([job.data])
        return self.backend.encode([job])[0]

    def decode(self, job: Job, encoded: Any) -> bytes:
        return digest(decode(encoded.codec, encoded.payload, len(job.data), job.base))

    def size(self, encoded: Any) -> int:
        return len(encoded.payload)


class Theirs:
    def __init__(self, delta: bool) -> None:
        self.coders = {
            dtype: ZipNN(bytearray_dtype=name, threads=1, delta_compressed_type="byte" if delta else 0)
            for dtype, name in ZIPNN_TYPES.items()
        }

    def encode(self, job: Job) -> Any:
        digest(job.data)
        return self.coders[job.dtype].compress(job.data, delta_second_data=job.base)

    def decode(self, job: Job, encoded: Any) -> bytes:
        return digest(self.coders[job.dtype].decompress(encoded, delta_second_data=job.base))

    def size(self, encoded: Any) -> int:
        return len(encoded)


def tensor_chunks(checkpoint: Path) -> dict[tuple[str, str, int], Job]:
    jobs = {}
    for path in sorted(checkpoint.iterdir()):
        with path.open("rb") as file:
            for piece in pieces(file.fileno(), path.stat().st_size):
                if piece.tensor is not None and piece.dtype in ZIPNN_TYPES:
                    data = os.pread(file.fileno(), piece.size, piece.offset)
                    jobs[path.name, piece.tensor, piece.index] = Job(data, piece.dtype)
    return jobs


def sample_jobs(series: Path) -> list[Job]:
    """Chunks from all over the last checkpoint, each with its base, less those that dedup would take."""
    *_, before, last = sorted(series.glob("checkpoint-*"), key=lambda path: int(path.name.split("-")[-1]))
    bases = tensor_chunks(before)
    jobs = [replace(job, base=bases[key].data) for key, job in tensor_chunks(last).items()]
    jobs = sorted((job for job in jobs if job.data != job.base), key=lambda job: digest(job.data))
    return jobs[: len(jobs) * SAMPLE_BYTES // sum(len(job.data) for job in jobs)]


def fresh(jobs: Sequence[Job]) -> list[Job]:
    """ZipNN reorders its input in place, so each run gets its own copy, made outside the timing."""
    return [replace(job, data=bytearray(job.data)) for job in jobs]


def encode_all(side: Ours | Theirs, jobs: Sequence[Job]) -> None:
    for job in jobs:
        side.encode(job)


def decode_all(
    side: Ours | Theirs, jobs: Sequence[Job], encoded: Sequence[Buffer], hashes: list[bytes]
) -> None:
    if [side.decode(job, one) for job, one in zip(jobs, encoded, strict=True)] != hashes:
        sys.exit(f"{type(side).__name__}: a chunk did not come back")


def seconds(clock: Callable[[], float], work: Callable[..., object], *args: object) -> float:
    start = clock()
    work(*args)
    return clock() - start


def one_core(sides: Sequence[Ours | Theirs], jobs: Sequence[Job]) -> list[dict[str, float]]:
    """Each side's best round. The sides take turns, so that a busy moment falls on both."""
    raw = sum(len(job.data) for job in jobs)
    hashes = [digest(job.data) for job in jobs]
    encodings = [[side.encode(job) for job in fresh(jobs)] for side in sides]
    results = [
        {"encode": 0.0, "decode": 0.0, "stored": sum(map(side.size, encoded)) / raw}
        for side, encoded in zip(sides, encodings, strict=True)
    ]
    for _ in range(ROUNDS):
        for side, encoded, best in zip(sides, encodings, results, strict=True):
            encoding = seconds(time.process_time, encode_all, side, fresh(jobs))
            decoding = seconds(time.process_time, decode_all, side, jobs, encoded, hashes)
            best["encode"] = max(best["encode"], raw / encoding / 1e6)
            best["decode"] = max(best["decode"], raw / decoding / 1e6)
    return results


def two_threads(jobs: Sequence[Job]) -> float:
    """Two threads' speed over one's, each thread encoding as much as the one did."""
    side = Ours()
    with ThreadPoolExecutor(2) as pool:

        def run(threads: int) -> None:
            list(pool.map(encode_all, [side] * threads, [[*jobs] * 2, [*reversed(jobs)] * 2]))

        times = [[seconds(time.perf_counter, run, threads) for threads in (1, 2)] for _ in range(ROUNDS)]
    return 2 * min(one for one, _ in times) / min(two for _, two in times)


def measure(series: Path) -> list[dict[str, Any]]:
    rows = []
    with_bases = sample_jobs(series)
    for delta in (False, True):
        jobs = with_bases if delta else [replace(job, base=None) for job in with_bases]
        ours, theirs = one_core([Ours(), Theirs(delta)], jobs)
        ratios = {name: ours[name] / theirs[name] for name in ("encode", "decode")}
        ratios["two_threads"] = two_threads(jobs)
        rows.append(
            {"series": series.name, "delta": delta, "ckptfs": ours, "zipnn": theirs, "ratios": ratios}
        )
    return rows


def table_row(row: dict[str, Any]) -> str:
    ours, theirs, ratios = row["ckptfs"], row["zipnn"], row["ratios"]
    speeds = [f"{ours[k]:.0f} / {theirs[k]:.0f} = {ratios[k]:.2f}" for k in ("encode", "decode")]
    cells = [row["series"], "yes" if row["delta"] else "no", *speeds, f"{ratios['two_threads']:.2f}"]
    return f"| {' | '.join(cells)} | {ours['stored']:.3f} / {theirs['stored']:.3f} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("series_dir", type=Path, help="one series, or a directory of them")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    found = [p for p in (args.series_dir, *sorted(args.series_dir.glob("*"))) if any(p.glob("checkpoint-*"))]
    if not found:
        parser.error(f"{args.series_dir} holds no series; make_series.py writes them")
    rows = [row for series in found for row in measure(series)]
    if args.json:
        print(json.dumps(rows, indent=2))
    else:
        print("| Series | Delta | Encode MB/s, ckptfs / ZipNN | Decode MB/s | Two threads | Stored |")
        print("|---" * 6 + "|", *map(table_row, rows), sep="\n")
    worst = {name: min(row["ratios"][name] for row in rows) for name in TARGETS}
    for name, target in TARGETS.items():
        print(f"{name}: lowest ratio {worst[name]:.2f}, target {target}", file=sys.stderr)
    return int(any(worst[name] < target for name, target in TARGETS.items()))


if __name__ == "__main__":
    sys.exit(main())
