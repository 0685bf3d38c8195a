"""What the benchmarks share: a scratch directory, MinIO, mounts, timed commands and tables."""

import argparse
import filecmp
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
mounts, proxy, s3 = (import_module(f"support.{name}") for name in ("mounts", "proxy", "s3"))


class Cost(NamedTuple):
    seconds: float
    cpu: float  # of the command and the server together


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
def minio(directory: Path) -> Iterator[Any]:
    tool("minio")
    with s3.s3_server(directory / "minio") as server:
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


def timed(command: Sequence[object], env: Mapping[str, str], server: int) -> Cost:
    """From start to exit. What earlier commands left to write back is flushed first."""

    def clocks() -> Cost:
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        ticks = sum(map(int, Path(f"/proc/{server}/stat").read_text().rpartition(")")[2].split()[11:13]))
        cpu = children.ru_utime + children.ru_stime + ticks / os.sysconf("SC_CLK_TCK")
        return Cost(time.perf_counter(), cpu)

    os.sync()
    before = clocks()
    run(command, env)
    after = clocks()
    return Cost(after.seconds - before.seconds, after.cpu - before.cpu)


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
