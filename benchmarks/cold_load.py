"""Loading a checkpoint that only the bucket has, with 30 ms added to every request.

    python benchmarks/cold_load.py [--size MB] [--rounds N] [--delay SECONDS]

Each load is through a live mount, of a file that was just evicted. `restore` of the same file, as a whole
command and in turn with it, is the yardstick. A figure is the median of the rounds' own ratios.
"""

import multiprocessing
import os
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import rig
import safetensors.torch
import torch
from mount_speed import JOBS, Load, State, load_safetensors, make_state, train

from ckptfs.data.read.read_ahead import STREAK_SECONDS

SHARDS = 8


def timed_load(load: Load, path: Path, state: State) -> float:
    """In a child, since a page fault keeps the interpreter's lock from the proxy that must answer it."""
    seconds = multiprocessing.Value("d", 0.0)

    def work() -> None:
        started = time.perf_counter()
        loaded = load(path)
        seconds.value = time.perf_counter() - started
        sys.exit(not all(torch.equal(loaded[key], tensor) for key, tensor in state.items()))

    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join()
    if child.exitcode:
        sys.exit(f"{path.name} did not load as it was saved.")
    return float(seconds.value)


def save_shards(state: State, path: Path) -> None:
    path.mkdir()
    for shard in range(SHARDS):
        safetensors.torch.save_file(dict(list(state.items())[shard::SHARDS]), path / f"{shard}.safetensors")


def load_shards(path: Path) -> State:
    return {name: tensor for file in rig.files_in(path) for name, tensor in load_safetensors(file).items()}


def forget_pages(path: Path) -> None:
    """The kernel keeps the pages that the last round read."""
    for each in rig.files_in(path) or [path]:
        with each.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()


def rows(
    node: Any, proxy: Any, state: State, scratch: Path, rounds: int, delay: float
) -> Iterator[list[str]]:
    loaded_at = 0.0  # No load is to profit from the read-ahead that the one before it earned.
    for _, name, save, loads in [
        *JOBS,
        ("", "shards", save_shards, (f"{SHARDS} shards in turn", load_shards)),
    ]:
        if loads is None:
            continue
        train(state)
        proxy.delay, size = 0, sum(tensor.nbytes for tensor in state.values())
        save(state, node / name)
        node.sync()
        proxy.delay, pairs = delay, []
        for _ in range(rounds):
            forget_pages(node / name)  # Before the eviction, since an open fetches a cold file's start.
            node("evict")
            os.sync()
            rig.touch_memory(scratch, size)
            started = time.perf_counter()
            node("restore", name, scratch / "copy")
            restoring = time.perf_counter() - started
            remove(scratch / "copy")
            time.sleep(max(0, loaded_at + STREAK_SECONDS - time.monotonic()))
            rig.touch_memory(scratch, size)
            pairs.append((restoring, timed_load(loads[1], node / name, state)))
            loaded_at = time.monotonic()
        remove(node / name)
        node.sync()
        node("gc", "--grace", "0")  # Else the next file would be stored as a delta of this one.
        rates = (f"{size / 1e6 / median(seconds):.0f}" for seconds in zip(*pairs, strict=True))
        yield [loads[0], *rates, f"{median(a / b for a, b in pairs):.0%}"]


def one_tensor(node: Any, proxy: Any) -> int:
    """Return the bytes that are fetched to load one 16 MiB tensor of a cold file of 32 of them."""
    state = {f"layer{number}": torch.randn(4 << 20) * 0.02 for number in range(32)}
    safetensors.torch.save_file(state, path := node / "one.safetensors")
    node.sync()
    node("evict")
    time.sleep(STREAK_SECONDS)
    proxy.requests.clear()
    script = "import safetensors, sys; safetensors.safe_open(sys.argv[1], 'pt').get_tensor('layer20').clone()"
    rig.run([sys.executable, "-c", script, path], {})
    time.sleep(2)  # For what was on its way.
    return sum(request.downloaded for request in proxy.seen("GET", "packs/"))


def main() -> None:
    parser = rig.parser(__doc__)
    parser.add_argument("--size", type=int, default=600, metavar="MB")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--delay", type=float, default=0.03, metavar="SECONDS")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with (
        rig.scratch(options.scratch) as scratch,
        rig.minio(scratch) as server,
        server.bucket() as bucket,
        rig.proxy.fault_proxy(bucket) as proxy,
    ):
        rig.cache_bytecode(scratch)
        with rig.mounted(scratch, proxy.url, proxy.env) as node:
            rig.print_table(
                f"Cold loads of {options.size} MB at {options.delay * 1000:g} ms a request, "
                f"medians of {options.rounds}",
                ["", "`restore`, MB/s", "Load, MB/s", "Share of `restore`'s speed"],
                rows(node, proxy, make_state(options.size * 10**6), scratch, options.rounds, options.delay),
            )
            print(
                f"One 16 MiB tensor of a cold 512 MiB file fetches {one_tensor(node, proxy) / 1e6:.0f} MB.\n"
            )


if __name__ == "__main__":
    main()
