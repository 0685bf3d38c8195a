"""How long a save takes under `ckptfs run --no-fuse`, beside the same save with no ckptfs.

    python benchmarks/without_fuse.py [--size MB] [--rounds N] [--scratch DIR]

The two directories are on one disk, and take turns at going first. Each save is durable before the next is
timed, as when training comes between saves. A ratio is the median of the rounds' own ratios, and has a 95%
confidence interval beside it. It exits 1 if a ratio is above 1.05.
"""

import math
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from itertools import tee
from pathlib import Path
from statistics import median

import rig
import torch
from safetensors.torch import save_file

from ckptfs_lifecycle.session.stores import open_store
from ckptfs_lifecycle.session.writer import Writer

BOUND = 1.05
CKPTFS = str(Path(sys.executable).with_name("ckptfs"))


def ways(size: int) -> dict[str, Callable[[Path], object]]:
    state = {f"layer{n}": torch.randn(size // 256) for n in range(64)}
    piece = os.urandom(16 << 10)

    def small_writes(top: Path) -> None:
        with (top / "model.bin").open("wb", buffering=0) as file:
            for _ in range(size // len(piece)):
                file.write(piece)

    def shards(top: Path) -> None:
        for name, tensor in state.items():
            torch.save(tensor, top / f"model-{name}.pt")

    return {
        "`torch.save`": lambda top: torch.save(state, top / "model.pt"),
        "safetensors": lambda top: save_file(state, top / "model.safetensors"),
        "64 files": shards,
        "16 KiB writes": small_writes,
    }


def timed(save: Callable[[Path], object], directory: Path, size: int) -> float:
    os.sync()
    rig.touch_memory(directory.parent.parent, size)
    started = time.perf_counter()
    directory.mkdir()
    save(directory)
    return time.perf_counter() - started


def compare(top: Path, name: str, save: Callable[[Path], object], size: int, rounds: int) -> tuple[str, ...]:
    times: dict[str, list[float]] = {"bare": [], "watched": []}
    with open_store(top / "store", {}) as store:
        for turn in range(rounds):
            step = f"step_{time.time_ns()}"
            for place in list(times)[:: -1 if turn % 2 else 1]:
                times[place].append(timed(save, top / place / step, size))
                for old in (top / place).iterdir():
                    if old.name != step or place == "bare":
                        shutil.rmtree(old)
                if place == "watched":
                    Writer(store, None).sync()
    ratios = sorted(ours / bare for bare, ours in zip(*times.values(), strict=True))
    outside = max(0, math.floor(rounds / 2 - 0.98 * math.sqrt(rounds) - 0.5))  # As in a sign test.
    interval = f"{ratios[outside]:.2f} to {ratios[-1 - outside]:.2f}"
    medians = (f"{1000 * median(each):.0f} ms" for each in times.values())
    return name, *medians, interval, f"{median(ratios):.2f}"


def main() -> None:
    parser = rig.parser(__doc__)
    parser.add_argument("--size", type=int, default=100, metavar="MB", help="of a save (default 100)")
    parser.add_argument("--rounds", type=int, default=40, metavar="N", help="default 40")
    options = parser.parse_args()
    size = options.size * 10**6
    with rig.scratch(options.scratch) as top:
        (top / "bare").mkdir()
        command = [
            CKPTFS,
            "run",
            top / "watched",
            "--no-fuse",
            "--store",
            top / "store",
            "--remote",
            top / "remote",
        ]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([*command, "--", "sh", "-c", "echo; cat"], **pipes) as run:
            assert run.stdout and run.stdout.readline()
            shown, rows = tee(compare(top, *way, size, options.rounds) for way in ways(size).items())
            header = ["Save", "No ckptfs", "`--no-fuse`", "Interval", "Ratio"]
            rig.print_table(f"Saving {options.size} MB", header, shown)
    sys.exit(any(float(row[-1]) > BOUND for row in rows))


if __name__ == "__main__":
    main()
