"""Saving and loading on ckptfs, `rclone mount` and s3fs, over MinIO, as multiples of the bare disk's time.

    python benchmarks/mount_peers.py [--size MB] [--rounds N]

Each peer has its local cache on: `--vfs-cache-mode full` with no delay before uploading, and `use_cache`.
They take turns, and each upload ends before the next job starts. The load is of a file that was read before.
"""

import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import rig
import torch
from mount_speed import BARE, make_state, train

from ckptfs.store.store import Store
from ckptfs_lifecycle.publish import sync

ROWS = ("`torch.save`", "Saved and in the bucket", "`torch.load`")


class Place(NamedTuple):
    name: str
    top: Path
    await_upload: Callable[[str], object]


@contextmanager
def peer(name: str, command: Sequence[object], top: Path, bucket: Any) -> Iterator[Place]:
    top.mkdir()
    env = os.environ | bucket.env | rig.rclone_env(bucket)
    process = subprocess.Popen(list(map(str, command)), env=env, stdout=subprocess.DEVNULL)
    try:
        rig.mounts.eventually(top.is_mount)
        yield Place(name, top, lambda key: rig.mounts.eventually(lambda: bucket.objects().get(key), 300))
    finally:
        subprocess.run(["fusermount3", "-uz", top], timeout=30, check=False)
        process.kill()
        process.wait()


def places(stack: ExitStack, scratch: Path) -> Iterator[Place]:
    server = stack.enter_context(rig.minio(scratch))
    ours, rclones, s3fss = (stack.enter_context(server.bucket()) for _ in range(3))
    (scratch / "bare").mkdir()
    yield Place(BARE, scratch / "bare", lambda _: None)
    node = stack.enter_context(rig.mounted(scratch / "ckptfs", ours.url, ours.env))
    store = stack.enter_context(Store(node.store))
    yield Place("ckptfs", node.dir, lambda _: sync.wait_for_mover(store, 300))
    rclone = [rig.tool("rclone"), "mount", f":s3:{rclones.name}/{rclones.prefix}", top := scratch / "rclone"]
    rclone += ["--vfs-cache-mode", "full", "--vfs-write-back", "0s", "--cache-dir", scratch / "rclone-cache"]
    yield stack.enter_context(peer("`rclone mount`", rclone, top, rclones))
    s3fss.write("", b"")  # s3fs mounts only a prefix that exists.
    options = f"url={s3fss.endpoint},use_path_request_style,use_cache={scratch / 's3fs-cache'}"
    s3fs = [rig.tool("s3fs"), f"{s3fss.name}:/{s3fss.prefix}", top := scratch / "s3fs", "-f", "-o", options]
    yield stack.enter_context(peer("s3fs", s3fs, top, s3fss))


def main() -> None:
    parser = rig.parser(__doc__)
    parser.add_argument("--size", type=int, default=400, metavar="MB")
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()
    torch.set_num_threads(1)
    state, seconds = make_state(options.size * 10**6), defaultdict[tuple[str, str], list[float]](list)
    with rig.scratch(options.scratch) as scratch, ExitStack() as stack:
        every = list(places(stack, scratch))
        for turn in range(options.rounds):
            for place in every[turn % len(every) :] + every[: turn % len(every)]:
                train(state)
                os.sync()
                rig.touch_memory(scratch, options.size * 10**6)
                path, started = place.top / f"step_{turn}.pt", time.perf_counter()
                torch.save(state, path)
                seconds[ROWS[0], place.name].append(time.perf_counter() - started)
                place.await_upload(path.name)
                seconds[ROWS[1], place.name].append(time.perf_counter() - started)
                if not all(torch.equal(state[key], tensor) for key, tensor in torch.load(path).items()):
                    sys.exit(f"{place.name}: it did not load as it was saved.")
                rig.touch_memory(scratch, options.size * 10**6)
                started = time.perf_counter()
                torch.load(path)
                seconds[ROWS[2], place.name].append(time.perf_counter() - started)
                path.unlink()
    names = [place.name for place in every[1:]]

    def cells(row: str) -> list[str]:
        ratios = (zip(seconds[row, name], seconds[row, BARE], strict=True) for name in names)
        bare = f"{median(seconds[row, BARE]) * 1000:.0f} ms"
        return [row, bare, *(f"{median(a / b for a, b in pairs):.2f}" for pairs in ratios)]

    title = f"{options.size} MB, medians of {options.rounds} rounds, as multiples of the bare disk's time"
    rig.print_table(title, ["", BARE, *names], map(cells, ROWS))


if __name__ == "__main__":
    main()
