"""Times the CUDA back end beside the CPU's, from host memory to host memory: `python -m` this module."""

import argparse
import os
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from ckptfs_accel import AccelError, Backend, Job, open_backend
from ckptfs_accel.cuda.batches import group
from ckptfs_accel.cuda.samples import sample_jobs

CHUNK_ELEMENTS = 512 << 10
ROUNDS = 3


def rates(backend: Backend, threads: int, jobs: Sequence[Job]) -> tuple[float, float]:
    """Measure the bytes a second of hashing alone, and of hashing and encoding."""
    sizes = [len(job.data) for job in jobs]
    calls = [jobs[g.start : g.stop] for g in group(sizes, backend.batch_bytes)]

    def only_hash(call: Sequence[Job]) -> None:
        backend.hash([job.data for job in call])

    def hash_and_encode(call: Sequence[Job]) -> None:
        only_hash(call)
        backend.encode(call)

    def rate(work: Callable[[Sequence[Job]], None]) -> float:
        with ThreadPoolExecutor(threads) as pool:
            start = time.perf_counter()
            list(pool.map(work, calls))
            return sum(sizes) / (time.perf_counter() - start)

    return max(rate(only_hash) for _ in range(ROUNDS)), max(rate(hash_and_encode) for _ in range(ROUNDS))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=int, default=0)
    parser.add_argument("--mib", type=int, default=1024, help="about how much synthetic data to use")
    args = parser.parse_args(argv)
    try:
        backends = [open_backend("cpu"), open_backend("cuda", args.device)]
    except AccelError as error:
        sys.exit(str(error))
    jobs: list[Job] = []
    while sum(len(job.data) for job in jobs) < args.mib << 20:
        jobs += sample_jobs(CHUNK_ELEMENTS, seed=len(jobs))
    print("| Back end | Threads | Hash GB/s | Hash and encode GB/s |\n|---|---|---|---|")
    for backend in backends:
        for threads in sorted({1, len(os.sched_getaffinity(0))}):
            hashing, both = rates(backend, threads, jobs)
            print(f"| {backend.name} | {threads} | {hashing / 1e9:.2f} | {both / 1e9:.2f} |")


if __name__ == "__main__":
    main()
