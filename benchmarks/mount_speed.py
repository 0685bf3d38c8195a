"""Saving and loading on a mount over MinIO, as a multiple of the bare disk's time.

    python benchmarks/mount_speed.py [--size MB] [--rounds N] [--uploading] [--scratch DIR]

Each round does every job on the bare disk and on two mounts, in rotating order. A figure is the median of
the rounds' own ratios. With `--uploading`, each timed save and repeated load comes just after another save,
which its mount is uploading; the table says in how many rounds it still was at the end. The bare disk's
runs compete with no such upload, and MinIO has the lowest priority. Passthrough needs root, and
MinIO about 60 times --size of disk. Exits 1 if a target is missed.
"""

import os
import shutil
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, TypeVar

import rig
import safetensors.torch
import torch

from ckptfs.catalog.state import MOUNT, PROGRESS
from ckptfs.store.store import Store
from ckptfs_lifecycle.publish import sync

T = TypeVar("T")
State = dict[str, torch.Tensor]
BARE, PASSTHROUGH, RELAY = "bare disk", "passthrough", "no passthrough"
TARGETS = {  # with passthrough, and without
    "`torch.save`": (1.1, 1.3),
    "safetensors save": (1.1, 1.8),
    "four writers": (1.1, 1.3),
    "`torch.load`": (1.1, 1.3),
    "safetensors load": (1.1, 1.8),
}
UPLOAD_ALLOWANCE = 1.1
TENSOR_BYTES = 8 << 20


class Place(NamedTuple):
    name: str
    top: Path
    store: Store | None = None

    def settle(self) -> None:
        """Leave nothing behind that the next timed job would pay for."""
        if self.store:
            sync.wait_for_mover(self.store, 120)
            self.store.collect_garbage()
        os.sync()

    def await_upload(self) -> None:
        """The mover waits for a lull before it starts, which a short save could hide in."""
        deadline = time.monotonic() + 10
        while self.store and not self.store.catalog.get(PROGRESS) and time.monotonic() < deadline:
            time.sleep(0.005)

    def is_uploading(self, path: Path) -> bool:
        if self.store is None:
            return False
        inode = self.store.catalog.tree.resolve(os.fsencode(path.relative_to(self.top)))
        return bool(inode and not self.store.catalog.versions[inode.version].durable)


def make_state(size: int) -> State:
    torch.manual_seed(0)
    return {f"layer{n}.weight": torch.randn(TENSOR_BYTES // 4) * 0.02 for n in range(size // TENSOR_BYTES)}


def train(state: State) -> None:
    """Change every tensor, so that no save is a duplicate."""
    for tensor in state.values():
        tensor.mul_(1.001)


def four_writers(state: State, path: Path) -> None:
    """Threads will do: torch.save lets go of the interpreter while it writes."""
    shards = [dict(list(state.items())[rank::4]) for rank in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(torch.save, shards, [path.with_name(f"{rank}-{path.name}") for rank in range(4)]))


def load_safetensors(path: Path) -> State:
    """The library only maps the file. A copy of each tensor reads it, as `load_state_dict` would."""
    return {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}


Save, Load = Callable[[State, Path], None], Callable[[Path], State]
JOBS: list[tuple[str, str, Save, tuple[str, Load] | None]] = [
    ("`torch.save`", "model.pt", torch.save, ("`torch.load`", torch.load)),
    (
        "safetensors save",
        "model.safetensors",
        safetensors.torch.save_file,
        ("safetensors load", load_safetensors),
    ),
    ("four writers", "shard.pt", four_writers, None),
]


class Bench:
    def __init__(self, size: int, uploading: bool, scratch: Path) -> None:
        self.scratch = scratch
        self.state, self.size, self.uploading = make_state(size), size, uploading
        self.seconds = defaultdict[tuple[str, str], list[float]](list)
        self.overlapped = defaultdict[tuple[str, str], int](int)

    def _timed(self, row: str, place: Place, job: Callable[..., T], *arguments: object) -> T:
        started = time.perf_counter()
        result = job(*arguments)
        self.seconds[row, place.name].append(time.perf_counter() - started)
        return result

    def save_and_load(
        self, place: Place, row: str, name: str, save: Save, loads: tuple[str, Load] | None
    ) -> None:
        (directory := place.top / "round").mkdir()
        earlier = directory / "earlier.pt"
        if self.uploading:
            train(self.state)
            torch.save(self.state, earlier)
        train(self.state)
        rig.touch_memory(self.scratch, self.size)
        if self.uploading:
            place.await_upload()
        self._timed(row, place, save, self.state, directory / name)
        self.overlapped[row, place.name] += place.is_uploading(earlier)
        if loads:
            load_row, load = loads
            if not self.uploading:
                place.settle()
                rig.touch_memory(self.scratch, self.size)
            self._timed(load_row, place, load, place.top / name)
            self.overlapped[load_row, place.name] += place.is_uploading(directory / name)
            if self.uploading:
                loaded = load(directory / name)
            else:
                rig.touch_memory(self.scratch, self.size)
                loaded = self._timed(f"first {load_row}", place, load, directory / name)
            if not all(torch.equal(loaded[key], tensor) for key, tensor in self.state.items()):
                sys.exit(f"{place.name}: {name} did not load as it was saved.")
        shutil.rmtree(directory)
        place.settle()

    def prepare(self, place: Place) -> None:
        """Make the files that every round loads again, and read them once."""
        for _, name, save, loads in JOBS:
            if loads:
                save(self.state, place.top / name)
                place.settle()
                loads[1](place.top / name)

    def ratio(self, row: str, place: str) -> float:
        return statistics.median(
            a / b for a, b in zip(self.seconds[row, place], self.seconds[row, BARE], strict=True)
        )

    def rows(self, mounts: list[str], missed: list[str]) -> Iterator[list[str]]:
        for row in [*TARGETS, *(f"first {row}" for row in TARGETS if "load" in row and not self.uploading)]:
            cells = [row, f"{statistics.median(self.seconds[row, BARE]) * 1000:.0f} ms"]
            for place in mounts:
                ratio, target = (
                    self.ratio(row, place),
                    TARGETS[row][place == RELAY] * UPLOAD_ALLOWANCE**self.uploading
                    if row in TARGETS
                    else None,
                )
                cells.append(f"{ratio:.2f}" + (f" ({target:.3g})" if target else ""))
                if target and ratio > target:
                    missed.append(f"{row}, {place}")
            counts = (f"{self.overlapped[row, p]}/{len(self.seconds[row, p])}" for p in mounts)
            yield [*cells, ", ".join(counts) if row in TARGETS else ""]


def mount_both(stack: ExitStack, scratch: Path) -> Iterator[Place]:
    server = stack.enter_context(rig.minio(scratch, aloof=True))
    for name, switch in ((PASSTHROUGH, "true"), (RELAY, "false")):
        bucket = stack.enter_context(server.bucket())
        env = bucket.env | {"CKPTFS_PASSTHROUGH": switch}
        node = stack.enter_context(rig.mounted(scratch / switch, bucket.url, env))
        store = stack.enter_context(Store(node.store))
        if name == PASSTHROUGH and (why := store.catalog.get(MOUNT)["no_passthrough"]):
            print(f"No passthrough here: {why}.", file=sys.stderr)
        else:
            yield Place(name, node.dir, store)


def main() -> None:
    parser = rig.parser(__doc__)
    parser.add_argument("--size", type=int, default=400, metavar="MB", help="of one save (default 400)")
    parser.add_argument("--rounds", type=int, default=6, metavar="N", help="default 6")
    parser.add_argument("--uploading", action="store_true", help="while another save is being uploaded")
    options = parser.parse_args()
    if options.size < 34 or options.rounds < 1:
        parser.error("It takes at least 34 MB and one round.")
    torch.set_num_threads(1)
    with rig.scratch(options.scratch) as scratch, ExitStack() as stack:
        bench = Bench(options.size * 10**6, options.uploading, scratch)
        (scratch / "bare").mkdir()
        places = [Place(BARE, scratch / "bare"), *mount_both(stack, scratch)]
        for place in places:
            bench.prepare(place)
        for turn in range(options.rounds):
            order = places[turn % len(places) :] + places[: turn % len(places)]
            for job in JOBS:
                for place in order:
                    bench.save_and_load(place, *job)
    mounts, missed = [place.name for place in places[1:]], list[str]()
    rig.print_table(
        f"{options.size} MB, medians of {options.rounds} rounds, {len(os.sched_getaffinity(0))} cores. "
        "Multiples of the bare disk's time, with targets in brackets.",
        ["", BARE, *mounts, "uploading throughout"],
        bench.rows(mounts, missed),
    )
    if missed:
        sys.exit(f"Missed: {'; '.join(missed)}.")


if __name__ == "__main__":
    main()
