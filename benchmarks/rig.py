"""What the benchmarks share: a scratch directory, MinIO, mounts, timed commands and tables."""

import argparse
import filecmp
import json
import os
import resource
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
mounts, proxy, s3 = (import_module(f"support.{name}") for name in ("mounts", "proxy", "s3"))
TENSOR = 64 << 20


class Cost(NamedTuple):
    seconds: float
    cpu: float  # of the command and the server together
    own_cpu: float  # of the command alone


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    made.add_argument("--scratch", type=Path, metavar="DIR", help="a directory on the disk to measure")
    return made


def cache_bytecode(directory: Path) -> None:
    """An installed package has its bytecode, and a checkout may not."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["PYTHONPYCACHEPREFIX"] = str(directory / "bytecode")
    modules = "ckptfs_cli.main, ckptfs.remote.s3.remote, ckptfs.data.write, "
    modules += "ckptfs_lifecycle.transfer.importer"
    run([sys.executable, "-c", f"import {modules}, ckptfs_lifecycle.transfer.restorer"], {})


def tool(name: str) -> str:
    found: str | None = s3.find_tool(name)
    return found or sys.exit(f"This benchmark needs {name}. scripts/setup --bench installs it.")


@contextmanager
def scratch(parent: Path | None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="ckptfs-bench-", dir=parent) as path:
        yield Path(path).resolve()


@contextmanager
def minio(directory: Path, *, tls: bool = False, aloof: bool = False) -> Iterator[Any]:
    """An `aloof` server runs at the lowest priority, since a real one takes no CPU from the job."""
    tool("minio")
    script = "import os, sys; from ckptfs.linux.priority import give_way; give_way(19); "
    launcher = [sys.executable, "-c", script + "os.execv(sys.argv[1], sys.argv[1:])"] if aloof else []
    with s3.s3_server(directory / "minio", tls, launcher) as server:
        yield server


@contextmanager
def mounted(directory: Path, remote: str | Path, env: Mapping[str, str] | None = None) -> Iterator[Any]:
    """A mount on a new store, with the default settings."""
    node = mounts.Node(directory / "mnt", directory / "store", remote, env)
    try:
        node.mount()
        yield node
        node.umount()
    finally:
        node.clear()
        shutil.rmtree(node.store, ignore_errors=True)


def rclone_env(bucket: Any) -> dict[str, str]:
    env = {"RCLONE_S3_PROVIDER": "Minio", "RCLONE_S3_ENDPOINT": bucket.endpoint, "RCLONE_S3_ENV_AUTH": "true"}
    return env | {"RCLONE_CONFIG": os.devnull, "AWS_CA_BUNDLE": ""}


def run(command: Sequence[object], env: Mapping[str, str]) -> None:
    done = subprocess.run(list(map(str, command)), env={**os.environ, **env}, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command[0]} failed: {done.stderr}")


def touch_memory(directory: Path, size: int) -> None:
    """Write and delete a file of three times this size, just before a timing that will fill the page cache.

    On a virtual machine, memory that has lain free is slow to touch, which counts against whoever is first.
    """
    block = bytes(4 << 20)
    with tempfile.TemporaryFile(dir=directory, buffering=0) as file:
        for _ in range(min(3 * size, 4 << 30) // len(block)):
            file.write(block)


def timed(command: Sequence[object], env: Mapping[str, str], server: int) -> Cost:
    """From start to exit. What earlier commands left to write back is flushed first."""

    def clocks() -> Cost:
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        ticks = sum(map(int, Path(f"/proc/{server}/stat").read_text().rpartition(")")[2].split()[11:13]))
        own = children.ru_utime + children.ru_stime
        return Cost(time.perf_counter(), own + ticks / os.sysconf("SC_CLK_TCK"), own)

    os.sync()
    before = clocks()
    run(command, env)
    after = clocks()
    return Cost(*(end - start for start, end in zip(before, after, strict=True)))


def safetensors(size: int, shard: int = 0) -> Iterator[bytes | memoryview]:
    """Only the mantissas differ from tensor to tensor, which is quick and leaves nothing to deduplicate."""
    count, elements = -(-size // TENSOR), TENSOR // 4
    tensors = {
        f"layer{shard}.{i}": {
            "dtype": "F32",
            "shape": [elements],
            "data_offsets": [i * TENSOR, (i + 1) * TENSOR],
        }
        for i in range(count)
    }
    header = json.dumps(tensors).encode()
    yield len(header).to_bytes(8, "little") + header
    random = np.random.default_rng(shard)
    weights = (0.02 * random.standard_normal(elements, np.float32)).view(np.uint32)
    for _ in range(count):
        yield (weights ^ random.integers(0, 1 << 23, elements, np.uint32)).data.cast("B")


def write_shards(directory: Path, size: int, count: int) -> int:
    """Write about `size` bytes of weights in `count` files, and return their real size."""
    directory.mkdir()
    for shard in range(count):
        with (directory / f"shard-{shard}.safetensors").open("wb") as file:
            file.writelines(safetensors(size // count, shard))
    return size_of(directory)


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


def files_in(top: Path) -> list[Path]:
    return sorted(path for path in top.rglob("*") if path.is_file())


def size_of(top: Path) -> int:
    return sum(path.stat().st_size for path in files_in(top))


def require_equal(original: Path, copy: Path) -> None:
    filecmp.clear_cache()
    names = [path.relative_to(original) for path in files_in(original)]
    if [path.relative_to(copy) for path in files_in(copy)] != names or not all(
        filecmp.cmp(original / name, copy / name, shallow=False) for name in names
    ):
        sys.exit(f"{copy} differs from {original}.")


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"{title}\n\n| {' | '.join(header)} |\n{'|---' * len(header)}|", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    print()
