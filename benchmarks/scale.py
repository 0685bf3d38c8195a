"""Time and memory at one size and at ten times that.

    python benchmarks/scale.py [CASE...] [--only small|large] [--files N] [--checkpoints N] ...

  file         One safetensors file of random fp32 weights, written through a mount and read on a new node
  files        Small files in one directory, written through a mount
  imported     As many files, imported, which is quicker and leaves them cold
  checkpoints  One run of small checkpoints, imported
  quiet        `--help`, `status`, and the requests that an idle mount makes to MinIO

A size option gives the larger size. The remote is a directory, except in `quiet`. CPU is that of the
command and the mount's three processes, and peak memory is the sum of their high-water marks in that step.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import rig
from blake3 import blake3

from ckptfs.text.units import parse_size

REPEATS = 5


class Cost(NamedTuple):
    seconds: float
    cpu: float
    peak: int


def cpu_of(pid: int) -> float:
    return time.clock_gettime(~pid << 3 | 2)  # The id that clock_getcpuclockid(3) would give.


def peak_of(pid: int) -> int:
    with suppress(OSError, IndexError):
        return 1024 * int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])
    return 0


class Bench:
    """One node, and the table of what its steps cost."""

    def __init__(self, directory: Path, remote: object, env: dict[str, str] | None = None) -> None:
        self.node = rig.mounts.Node(directory / "mnt", directory / "store", remote, env)
        self._commands = Cost(0, 0, 0)

    def command(self, name: str, *arguments: object, in_store: bool = True) -> None:
        store = () if name == "--help" or not in_store else ("--store", self.node.store)
        words = [rig.mounts.CKPTFS, name, *map(str, (*store, *arguments))]
        process, peak = subprocess.Popen(words, env=os.environ | self.node.env, stdout=subprocess.DEVNULL), 0
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            peak = max(peak, peak_of(process.pid))
            time.sleep(0.01)
        process.returncode = os.waitstatus_to_exitcode(ended[1])
        if process.returncode:
            sys.exit(f"ckptfs {name} failed.")
        cpu = self._commands.cpu + ended[2].ru_utime + ended[2].ru_stime
        self._commands = Cost(0, cpu, max(peak, self._commands.peak))

    def cost(self, work: Callable[[], object]) -> Cost:
        before = {pid: cpu_of(pid) for pid in self.node.pids().values()}
        for pid in before:
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets the high-water mark.
        self._commands, start = Cost(0, 0, 0), time.perf_counter()
        work()
        seconds, pids = time.perf_counter() - start, self.node.pids().values()
        cpu = self._commands.cpu + sum(cpu_of(pid) - before.get(pid, 0) for pid in pids)
        return Cost(seconds, cpu, self._commands.peak + sum(map(peak_of, pids)))

    def step(self, name: str, work: Callable[[], object], repeats: int = 1) -> None:
        seconds, cpu, peak = map(median, zip(*(self.cost(work) for _ in range(repeats)), strict=True))
        print(f"| {name} | {seconds:.2f} | {cpu:.3f} | {peak / 1e6:.0f} |", flush=True)

    def mount(self) -> None:
        self.command("mount", self.node.dir, "--remote", self.node.remote)

    def in_use(self, change: Callable[[int], object], idle: float) -> None:
        """What must cost about the same however large the volume, and then a new node."""
        numbers = count()

        def publish() -> None:
            change(next(numbers))
            self.command("sync")

        self.step("first small change and `sync`", publish)
        self.step("small change and `sync`", publish, REPEATS)
        self.step("`status`", lambda: self.command("status"))
        self.step(f"idle for {idle:g} s", lambda: time.sleep(idle))
        self.command("umount", self.node.dir)
        self.node.destroy()
        self.step("`mount` on a new node", self.mount)

    def small_file(self, directory: str = ".") -> Callable[[int], object]:
        return lambda number: (self.node / directory / f"note-{number}.txt").write_bytes(os.urandom(1000))


@contextmanager
def bench(title: str, directory: Path, remote: object, env: dict[str, str] | None = None) -> Iterator[Bench]:
    print(f"\n{title}\n\n| Step | Wall, s | CPU, s | Peak, MB |\n|---|---|---|---|", flush=True)
    made = Bench(directory, remote, env)
    try:
        yield made
    finally:
        made.node.clear()


def one_file(b: Bench, size: int, idle: float) -> None:
    if shutil.disk_usage(b.node.store.parent).free < 2.2 * size:
        sys.exit("This case needs a little over twice the file's size on the disk. Pass --scratch or --file.")
    path, written, back = b.node / "model.safetensors", blake3(), blake3()

    def write() -> None:
        with path.open("wb") as file:
            for block in rig.safetensors(size):
                file.write(block)
                written.update(block)
        b.command("sync")

    def read() -> None:
        with path.open("rb") as file:
            while block := file.read(4 << 20):
                back.update(block)

    b.mount()
    b.step("write and `sync`", write)
    b.in_use(b.small_file(), idle)
    b.step("read it there", read)
    if written.digest() != back.digest():
        sys.exit("The file came back changed.")


def fill(directory: Path, size: int) -> None:
    directory.mkdir()
    for number in range(size):
        (directory / f"{number}.txt").write_text(f"{number}\n" * 20)


def use_files(b: Bench, size: int, idle: float) -> None:
    def list_them() -> None:
        if sum(entry.stat().st_size > 0 for entry in os.scandir(b.node / "samples")) != size + REPEATS + 1:
            sys.exit("Files are missing on the new node.")

    b.in_use(b.small_file("samples"), idle)
    b.step("list and `stat` them there", list_them)


def many_files(b: Bench, size: int, idle: float) -> None:
    def write() -> None:
        fill(b.node / "samples", size)
        b.command("sync")

    b.mount()
    b.step("write and `sync`", write)
    use_files(b, size, idle)


def imported_files(b: Bench, size: int, idle: float) -> None:
    fill(source := b.node.store.with_name("source"), size)
    b.step("`import`", lambda: b.command("import", source, "samples", "--remote", b.node.remote))
    b.step("`mount`", b.mount)
    use_files(b, size, idle)


def save(run: Path, step: int) -> None:
    directory = run / f"checkpoint-{step}"
    directory.mkdir(parents=True)
    header = json.dumps({"w": {"dtype": "U8", "shape": [1024], "data_offsets": [0, 1024]}}).encode()
    (directory / "model.safetensors").write_bytes(
        len(header).to_bytes(8, "little") + header + os.urandom(1024)
    )
    (directory / "trainer_state.json").write_text(json.dumps({"global_step": step}))


def many_checkpoints(b: Bench, size: int, idle: float) -> None:
    source = b.node.store.with_name("source")
    for step in range(size):
        save(source, step)
    b.step("`import`", lambda: b.command("import", source, "run", "--remote", b.node.remote))
    b.step("`mount`", b.mount)
    b.in_use(lambda number: save(b.node / "run", size + number), idle)
    b.step("`latest` there", lambda: b.command("latest"))
    if list(b.node.states().values()) != ["durable"] * (size + REPEATS + 1):
        sys.exit("Checkpoints are missing on the new node.")


def quiet(scratch: Path, idle: float) -> None:
    with (
        rig.minio(scratch) as server,
        server.bucket() as bucket,
        rig.proxy.fault_proxy(bucket) as link,
        bench("A volume of three checkpoints", scratch, bucket.url, link.env) as b,
    ):
        b.mount()
        for step in range(3):
            save(b.node / "run", step)
        b.command("sync")
        b.step("`--help`", lambda: b.command("--help"), REPEATS)
        b.step("`status`", lambda: b.command("status"), REPEATS)
        before = len(link.seen())
        b.step(f"idle for {idle:g} s", lambda: time.sleep(idle))
        print("\nRequests while idle:", dict(Counter(f"{r.method} {r.key}" for r in link.seen()[before:])))


CASES: dict[str, Any] = {
    "file": one_file,
    "files": many_files,
    "imported": imported_files,
    "checkpoints": many_checkpoints,
}


def main() -> None:
    parser = rig.parser(__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="by default, all")
    parser.add_argument("--only", choices=("small", "large"), help="one of the two sizes")
    parser.add_argument("--file", type=parse_size, default="20GB", metavar="SIZE")
    for name, default in (("files", 100_000), ("checkpoints", 10_000)):
        parser.add_argument(f"--{name}", type=int, default=default, metavar="N")
    parser.add_argument("--idle", type=float, default=70, metavar="SECONDS", help="how long to watch a mount")
    args = parser.parse_args()
    if unknown := set(args.cases) - {*CASES, "quiet"}:
        parser.error(f"there is no case {min(unknown)}")
    with rig.scratch(args.scratch) as top:
        rig.cache_bytecode(top)
        for case in args.cases or [*CASES, "quiet"]:
            for part in {"small": [10], "large": [1], None: [10, 1]}[args.only] if case in CASES else ():
                size = getattr(args, "files" if case == "imported" else case) // part
                with rig.scratch(top) as here, bench(f"{case}: {size:,}", here, here / "remote") as b:
                    CASES[case](b, size, args.idle)
            if case == "quiet":
                quiet(top, args.idle)


if __name__ == "__main__":
    main()
