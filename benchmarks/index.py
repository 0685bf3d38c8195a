"""A new node's time and memory on a volume of many chunks, beside one with a hundredth as many.

    python benchmarks/index.py [--chunks N] [--checkpoints N] [--rounds N] [--volumes DIR] [--steps ...]

Both volumes have the same number of checkpoints, each with one file, and a directory as their remote. Their
chunks have 1 MiB and random hashes, and are published by the usual code. The packs are sparse files, but for
those of the chunks that are read: both ends of each file, and the start of the newest. Each round uses a new
store, and the two volumes take turns. Peak memory is the sum over the command and the mount's processes.
Last, a new node deletes every tenth checkpoint of the larger volume and runs gc.

Exits 1 if a time is over twice the small volume's, or memory is over 300 MB, or 500 MB for gc.
"""

import os
import random
import shutil
import sys
import time
from pathlib import Path
from statistics import median

import rig
from blake3 import blake3
from scale import Bench, Cost

from ckptfs.catalog.chunks import Uploaded
from ckptfs.model import Entry
from ckptfs.repository.chunks import Chunk, Extent
from ckptfs.repository.keys import new_pack_key
from ckptfs.repository.packs import PackRecord
from ckptfs.store.store import Store
from ckptfs_accel import Codec
from ckptfs_lifecycle.checkpoints.moving import directory_at
from ckptfs_lifecycle.session.writer import Writer, writer

CHUNK, PACK_CHUNKS, READ_CHUNKS = 1 << 20, 32, 32
WRITER_CHUNKS = 200_000
STEPS = ("`mount`", "`ls --remote`", "first byte")


def real_chunks(writing: Writer, count: int) -> list[bytes]:
    lease, chunks = writing.publisher().lease, writing.store.catalog.chunks
    pack = lease.repository.new_pack(lease.epoch)
    for data in (os.urandom(CHUNK) for _ in range(count)):
        pack.add(Chunk(blake3(data).digest(), 0, 0, CHUNK, int(Codec.RAW), standalone=CHUNK), data)
    pack.seal()
    chunks.begin_pack(pack.name, pack.size)
    lease.repository.write_pack(pack)
    chunks.commit_packs([Uploaded(pack.name, pack.size, pack.chunks)])
    return [chunk.hash for chunk in pack.chunks]


def made_up_chunks(writing: Writer, remote: Path, count: int) -> list[bytes]:
    catalog, epoch = writing.store.catalog, writing.publisher().lease.epoch
    hashes = [random.randbytes(32) for _ in range(count)]
    for start in range(0, count, PACK_CHUNKS):
        chunks = [
            Chunk(
                each,
                8 + n * CHUNK,
                CHUNK,
                CHUNK,
                int(Codec.PLANES),
                standalone=CHUNK,
                born=time.time_ns() // 1000,
            )
            for n, each in enumerate(hashes[start : start + PACK_CHUNKS])
        ]
        name, size = new_pack_key(epoch), len(chunks) * (CHUNK + 50)
        with (remote / name).open("wb") as file:
            file.truncate(size)
        with catalog.write() as tx:
            catalog.chunks.load_pack(name, PackRecord(size, time.time(), chunks))
            tx.changed("pack", name.encode())
    return hashes


def add_checkpoint(store: Store, step: int, hashes: list[bytes]) -> None:
    catalog, now = store.catalog, time.time_ns()
    version = catalog.versions.add(len(hashes) * CHUNK, None, stored=1)
    catalog.chunks.set_extents(version, (Extent(n * CHUNK, CHUNK, h) for n, h in enumerate(hashes)))
    inode = catalog.tree.make(Entry(0o100644, os.getuid(), os.getgid(), 0, now, now, now, None, version))
    catalog.tree.link(directory_at(store, b"run/step-%d" % step), b"weights.dat", inode, now)


def build(remote: Path, chunks: int, checkpoints: int) -> None:
    """The writer changes now and then, which is quicker, since each loads only what it adds."""
    each, path = chunks // checkpoints, remote.with_suffix(".store")
    for first in range(0, checkpoints, turn := max(1, WRITER_CHUNKS // each)):
        with (
            Store(path, {"remote": [str(remote)]}, create=True) as store,
            writer(store, len, create=True) as writing,
        ):
            ends = real_chunks(writing, 1)
            for step in range(first + 1, min(first + turn, checkpoints) + 1):
                start = real_chunks(writing, min(READ_CHUNKS, each)) if step == checkpoints else []
                with store.catalog.write():
                    rest = made_up_chunks(writing, remote, each - len(start))
                    add_checkpoint(store, step, [*(start or ends), *rest, *ends])
                if step % 10 == 0:
                    writing.sync()
            writing.sync()
        shutil.rmtree(path)


def new_node(scratch: Path, remote: Path, checkpoints: int) -> list[Cost]:
    def first_byte() -> None:
        with (b.node / f"run/step-{checkpoints}/weights.dat").open("rb", buffering=0) as file:
            if len(file.read(1)) != 1:
                sys.exit("The newest checkpoint is empty.")

    with rig.scratch(scratch) as here:
        b = Bench(here, remote)
        try:
            listing = b.cost(lambda: b.command("ls", "--remote", remote, in_store=False))
            costs = [b.cost(b.mount), listing, b.cost(first_byte)]
            if list(b.node.states().values()) != ["durable"] * checkpoints:
                sys.exit("Checkpoints are missing on the new node.")
            b.command("umount", b.node.dir)
        finally:
            b.node.clear()
    return costs


def collect(scratch: Path, remote: Path, checkpoints: int) -> bool:
    with rig.scratch(scratch) as here:
        b, before = Bench(here, remote), len(os.listdir(remote / "packs"))
        try:
            b.mount()
            for step in range(5, checkpoints, 10):
                shutil.rmtree(b.node / f"run/step-{step}")
            b.command("umount", b.node.dir)
        finally:
            b.node.clear()
        cost = b.cost(lambda: b.command("gc", "--grace", "0"))
    deleted = before - len(os.listdir(remote / "packs"))
    print(f"\ngc on a new node took {cost.cpu:.0f} CPU s and {cost.peak / 1e6:.0f} MB.")
    print(f"It deleted {deleted:,} of {before:,} packs.")
    return deleted > 0 and cost.peak < 500e6


def compare(scratch: Path, remotes: dict[int, Path], checkpoints: int, rounds: int) -> bool:
    found = [[new_node(scratch, remote, checkpoints) for remote in remotes.values()] for _ in range(rounds)]
    few, many = remotes
    print(f"| Step | {few:,} chunks, s | {many:,} chunks, s | Ratio | Ratio of CPU | Peak, MB |")
    print("|---" * 6 + "|")
    met = True
    for number, step in enumerate(STEPS):
        pairs = [(small[number], large[number]) for small, large in found]
        ratio = median(large.seconds / small.seconds for small, large in pairs)
        cpu, peak = (
            median(large.cpu / small.cpu for small, large in pairs),
            max(large.peak for _, large in pairs),
        )
        seconds = " | ".join(
            f"{median(cost.seconds for cost in costs):.2f}" for costs in zip(*pairs, strict=True)
        )
        print(f"| {step} | {seconds} | {ratio:.2f} | {cpu:.2f} | {peak / 1e6:.0f} |", flush=True)
        met &= ratio <= 2 and peak < 300e6
    return met


def main() -> int:
    parser = rig.parser(__doc__)
    parser.add_argument("--chunks", type=int, default=5_000_000, metavar="N")
    parser.add_argument("--checkpoints", type=int, default=1000, metavar="N")
    parser.add_argument("--rounds", type=int, default=5, metavar="N")
    parser.add_argument(
        "--volumes", type=Path, metavar="DIR", help="keep the volumes here, and use them again"
    )
    parser.add_argument("--steps", nargs="*", choices=("compare", "gc"), default=("compare", "gc"))
    args = parser.parse_args()
    with rig.scratch(args.scratch) as top:
        rig.cache_bytecode(top)
        remotes = {n: (args.volumes or top).absolute() / str(n) for n in (args.chunks // 100, args.chunks)}
        for chunks, remote in remotes.items():
            if not remote.exists():
                build(remote, chunks, args.checkpoints)
        met = "compare" not in args.steps or compare(top, remotes, args.checkpoints, args.rounds)
        met &= "gc" not in args.steps or collect(top, remotes[args.chunks], args.checkpoints)
    return not met


if __name__ == "__main__":
    sys.exit(main())
