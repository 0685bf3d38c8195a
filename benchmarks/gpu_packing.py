"""The whole of packing, from file to pack, with the CUDA back end and with the CPU's.

    python benchmarks/gpu_packing.py [--device 0] [--size 2GiB] [--rounds 3] [SAVE_DIR ...]
    python benchmarks/gpu_packing.py --emulate [--size 2GiB] [--rounds 3] [SAVE_DIR ...]

The real packer reads files from the page cache, hashes, plans in a real catalog, encodes, proves and fills
packs. The remote takes each pack's CRC-32, as S3's does, and sends nothing. Without SAVE_DIRs there are two
synthetic saves of `--size` each, a step apart: bf16 weights with fp32 masters and Adam's moments. The back
ends take turns, figures are medians, and it exits 1 unless all store the same chunks.

With a GPU, each back end is timed on one core, on half of them and on all.

`--emulate` needs no GPU. The kernels run on the host once, and the rounds, on one core, repeat their answers.
The CPU time of that and of the copies is taken out. What is left gives an upper bound on the gain and no
speed, since a real driver takes CPU time too. It exits 1 if that is over half of the CPU back end's.
"""

import json
import os
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import rig

from ckptfs.config.settings import Settings
from ckptfs.data.write import Packer
from ckptfs.remote.base import Body, Parts
from ckptfs.repository.repository import Repository
from ckptfs.text.units import parse_size
from ckptfs_accel import AccelError, Backend, open_backend

dataplane = import_module("support.dataplane")
ROWS = COLUMNS = 2048
LAYER_BYTES = 14 * ROWS * COLUMNS
BOUND = 0.5


class Cost(NamedTuple):
    seconds: float
    cpu: float


class Sink:
    """A remote that keeps nothing."""

    url = "nowhere"

    def put(self, key: str, data: Body, *, exclusive: bool = False) -> None:
        Parts.of(data).crc32()

    def get(self, key: str, offset: int = 0, length: int | None = None) -> bytes:
        return bytes(length or 0)


def write_layer(saves: Sequence[Path], layer: int) -> None:
    random = np.random.default_rng(layer)

    def normal(*shape: int) -> Any:
        return random.standard_normal(shape or (ROWS, COLUMNS), np.float32)

    master, second = 0.02 * normal(), np.exp(normal(ROWS, 1) + normal(1, COLUMNS) + 0.1 * normal() - 16)
    for save in saves:
        gradient = np.sqrt(second) * (step := normal())
        master, second = master - 1e-5 * step, 0.999 * second + 0.001 * gradient**2
        state = {
            "weight": dataplane.bf16(master.ravel()),
            "master": master,
            "avg": gradient,
            "avg_sq": second,
        }
        tensors = {f"layer{layer}.{name}": tensor.ravel() for name, tensor in state.items()}
        (save / f"layer-{layer}.safetensors").write_bytes(dataplane.safetensors(**tensors))


def write_saves(top: Path, size: int) -> list[Path]:
    saves = [top / "first", top / "next"]
    for save in saves:
        save.mkdir()
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(lambda layer: write_layer(saves, layer), range(max(1, size // LAYER_BYTES))))
    return saves


def pack_saves(
    saves: Sequence[Path], root: Path, backend: Backend, cores: Sequence[int], on_device: Callable[[], float]
) -> tuple[list[Cost], str]:
    """Pack the saves in turn into a new volume. Returns each one's cost, and what was stored."""
    allowed, name, costs, stored = os.sched_getaffinity(0), backend.name, [], []
    os.sched_setaffinity(0, cores)
    with closing(dataplane.Node(root, remote := Sink())) as node:
        repository = Repository(remote)  # type: ignore[arg-type]
        packer = Packer(node.db, repository, 1, backend, threads=len(cores), memory=Settings().memory)
        for save in saves:
            sources = []
            for file in rig.files_in(save):
                sources.append(node.add(b"", file.stat().st_size))
                sources[-1].file.unlink()
                sources[-1].file.symlink_to(file.resolve())
            before = time.perf_counter(), time.process_time() - on_device()
            if (failures := packer.pack(sources)) or backend.name != name:
                sys.exit(f"Packing with {name} failed: {failures or 'it fell back to the CPU'}")
            costs.append(Cost(time.perf_counter() - before[0], time.process_time() - on_device() - before[1]))
            places = node.index.locate([e.hash for each in sources for e in node.index.extents(each.version)])
            stored.append({h.hex(): (p.chunk.codec, p.chunk.length, p.chunk.nans) for h, p in places.items()})
    os.sched_setaffinity(0, allowed)
    shutil.rmtree(root)
    return costs, json.dumps(stored, sort_keys=True)


def main() -> None:
    parser = rig.parser(__doc__)
    parser.add_argument("saves", nargs="*", type=Path, metavar="SAVE_DIR", help="checkpoints, oldest first")
    parser.add_argument("--device", type=int, default=0)
    parser.add_argument("--gpu-memory", type=parse_size, default=Settings().gpu_memory)
    parser.add_argument("--emulate", action="store_true")
    parser.add_argument("--size", type=parse_size, default="2GiB")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))
    counts = [1] if args.emulate else sorted({1, max(1, len(cores) // 2), len(cores)})
    if args.emulate:
        sys.modules["cupy"] = import_module("gpu_replay").Replay()
    try:
        backends = [open_backend("cpu"), open_backend("cuda", args.device, args.gpu_memory)]
    except AccelError as error:
        sys.exit(f"{error} Without a GPU, pass --emulate.")

    def on_device() -> float:
        return float(sys.modules["cupy"].seconds) if args.emulate else 0

    rounds: dict[tuple[str, int], list[list[Cost]]] = {(b.name, n): [] for n in counts for b in backends}
    with rig.scratch(args.scratch) as scratch:
        saves = args.saves or write_saves(scratch, args.size)
        sizes, results = [rig.size_of(save) / 1e9 for save in saves], set()
        os.sync()
        pack_saves(saves, scratch / "node", backends[1], cores, on_device)  # It warms up, or records.
        for count in counts * args.rounds:
            for backend in backends:
                costs, stored = pack_saves(saves, scratch / "node", backend, cores[:count], on_device)
                rounds[backend.name, count].append(costs)
                results.add(stored)
    if len(results) > 1:
        sys.exit("The back ends did not store the same chunks.")
    spans = {save.name: slice(i, i + 1) for i, save in enumerate(saves)} | {"All": slice(None)}

    def per_gb(name: str, count: int, span: slice) -> list[Cost]:
        return [Cost(*np.sum(costs[span], axis=0) / sum(sizes[span])) for costs in rounds[name, count]]

    if not args.emulate:
        rows = [
            [name, count, title, f"{1 / seconds:.2f}", f"{cpu:.2f}"]
            for name, count in rounds
            for title, span in spans.items()
            for seconds, cpu in [np.median(per_gb(name, count, span), axis=0)]
        ]
        header = ["Back end", "Cores", "Save", "GB/s", "CPU s/GB"]
        rig.print_table(f"Packing {sum(sizes):.1f} GB, from file to pack", header, rows)
        return
    rows, ratio = [], 0.0
    for title, span in spans.items():
        cpu, gpu = ([cost.cpu for cost in per_gb(name, 1, span)] for name in ("cpu", "cuda"))
        ratio = median(ours / theirs for ours, theirs in zip(gpu, cpu, strict=True))
        rows.append([title, f"{median(cpu):.2f}", f"{median(gpu):.2f}", f"{ratio:.2f}"])
    title = f"CPU s/GB to pack {sum(sizes):.1f} GB. This is an upper bound on the gain, and no GPU's speed"
    rig.print_table(title, ["Save", "CPU", "CUDA, less kernels and copies", "Ratio"], rows)
    if ratio > BOUND:
        sys.exit(f"The CUDA back end leaves over {BOUND} of the CPU time.")


if __name__ == "__main__":
    main()
