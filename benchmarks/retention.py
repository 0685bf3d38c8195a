"""What the remote holds under keep-last 3, in raw checkpoints.

    python benchmarks/retention.py SERIES_DIR [NAME...]

SERIES_DIR holds what make_series.py wrote. Each checkpoint is copied into a mount, and is followed by
`sync`, `prune --keep-last 3` and `gc --grace 0 --max-unused 0`. The figure is the most that the remote
held after any of those. At the end the kept checkpoints are restored and compared, and the run is removed.
Exits 1 if a limit is missed.
"""

import filecmp
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

LIMITS = {"pretrain": 2.55, "finetune-mixed": 2.2, "finetune-bf16": 2.0, "frozen": 1.3}
EMPTY_LIMIT = 1_000_000
KEEP = 3


def ckptfs(*arguments: object) -> str:
    command = [str(Path(sys.executable).with_name("ckptfs")), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    if done.returncode:
        sys.exit(f"ckptfs {arguments[0]} failed: {done.stderr}")
    return done.stdout


def size_of(top: Path) -> int:
    return sum(path.stat().st_size for path in top.rglob("*") if path.is_file())


def measure(series: Path, scratch: Path) -> tuple[list[float], float, int]:
    """The remote's size after each save, the bytes that gc rewrote a save, and what is left at the end."""
    mount, remote, store = scratch / "mnt", scratch / "remote", ("--store", scratch / "store")
    saves = sorted(series.glob("checkpoint-*"), key=lambda path: int(path.name.rpartition("-")[2]))
    gc = ("gc", *store, "--grace", 0, "--max-unused", 0, "--json")
    held, rewritten, raw = [], 0, size_of(saves[-1])
    ckptfs("mount", mount, *store, "--remote", remote)
    try:
        for save in saves:
            (mount / "run" / save.name).mkdir(parents=True)
            for file in sorted(save.iterdir()):
                shutil.copyfile(file, mount / "run" / save.name / file.name)
            ckptfs("sync", *store)
            ckptfs("prune", "run", *store, "--keep-last", KEEP)
            rewritten += json.loads(ckptfs(*gc))["rewritten_bytes"]
            held.append(size_of(remote) / raw)
        ckptfs("restore", "run", scratch / "copy", "--remote", remote)
        files = [file.relative_to(series) for save in saves[-KEEP:] for file in save.iterdir()]
        if any(filecmp.cmpfiles(series, scratch / "copy", files, shallow=False)[1:]):
            sys.exit(f"{series.name} did not restore to the bytes that were saved.")
        shutil.rmtree(mount / "run")
        ckptfs(*gc)
        return held, rewritten / raw / len(saves), size_of(remote)
    finally:
        ckptfs("umount", mount, *store)


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    missed = False
    print("| Series | Most held | Limit | After each save | Rewritten a save | Bytes left when removed |")
    print("|---|---|---|---|---|---|")
    for name in sys.argv[2:] or LIMITS:
        with tempfile.TemporaryDirectory() as scratch:
            held, rewritten, left = measure(Path(sys.argv[1], name), Path(scratch))
        each, limit = " ".join(f"{size:.2f}" for size in held), LIMITS.get(name)
        print(f"| {name} | {max(held):.2f} | {limit or ''} | {each} | {rewritten:.2f} | {left} |", flush=True)
        missed |= left >= EMPTY_LIMIT or (limit is not None and max(held) > limit)
    sys.exit(missed)


if __name__ == "__main__":
    main()
