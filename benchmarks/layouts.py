"""Bytes stored for the same states in other frameworks' files, and for weights that RL has updated.

    python benchmarks/layouts.py LAYOUTS_DIR

LAYOUTS_DIR has a directory from make_layouts.py for each layout, and perhaps `rl` from make_rl.py.
Each checkpoint is written through a mount and synced, and every byte in the remote counts. For `rl` the first
is left out. The peer is ZipNN on an XOR with the checkpoint before, by tensor or by file, whichever is
smaller. It exits 1 if a layout misses its bound or the peer.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import rig
from series import checkpoints, zipnn_size

BOUNDS = {
    "zero2": 0.66,
    "megatron": 0.655,
    "plain-fp16": 0.66,
    "legacy-bf16": 0.66,
    "orbax-raw": 0.765,
    "orbax": 0.83,
    "keras-h5": 0.785,
    "tf-bundle": 0.77,
    "gguf-q8": 0.37,
    "rl": 0.012,
}


def ckptfs_sizes(series: Path, scratch: Path) -> list[int]:
    """The size of the remote after each checkpoint."""
    sizes = []
    with rig.mounted(scratch, scratch / "remote") as node:
        for checkpoint in checkpoints(series):
            for path in sorted(rig.files_in(checkpoint), key=lambda path: path.stat().st_mtime_ns):
                (target := node / path.relative_to(series)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, target)
            node.sync()
            sizes.append(rig.size_of(scratch / "remote"))
    rig.mounts.ckptfs("restore", ".", scratch / "back", "--remote", scratch / "remote")
    rig.require_equal(series, scratch / "back")
    return sizes


def peer_sizes(series: Path) -> list[int]:
    """Each checkpoint's size. Files are matched by their rank in size, since Orbax's names are random."""
    from zipnn import ZipNN  # type: ignore[import-untyped]

    coders, sizes, earlier = (
        [ZipNN(bytearray_dtype=name) for name in ("float32", "bfloat16")],
        [],
        list[Path](),
    )
    for checkpoint in checkpoints(series):
        files = sorted(rig.files_in(checkpoint), key=lambda path: -path.stat().st_size)
        sizes.append(0)
        for rank, path in enumerate(files):
            data = np.fromfile(path, np.uint8)
            inputs = [np.pad(data, (0, -len(data) % 4))]
            if rank < len(earlier):
                before = np.fromfile(earlier[rank], np.uint8)[: len(inputs[0])]
                inputs.append(inputs[0] ^ np.pad(before, (0, len(inputs[0]) - len(before))))
            coded = (len(coder.compress(bytearray(each))) for each in inputs for coder in coders if len(each))
            sizes[-1] += min([len(data), *coded])
        earlier = files
    return sizes


def main() -> None:
    parser = rig.parser(__doc__)
    parser.add_argument("layouts_dir", type=Path)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="these layouts alone")
    args = parser.parse_args()
    found = [path for path in sorted(args.layouts_dir.resolve().glob("*")) if checkpoints(path)]
    if not (found := [path for path in found if not args.only or path.name in args.only]):
        parser.error(f"{args.layouts_dir} holds no such layouts; make_layouts.py writes them")
    rows, missed = [], []
    for series in found:
        with rig.scratch(args.scratch) as scratch:
            stored, files, raw = ckptfs_sizes(series, scratch), peer_sizes(series), rig.size_of(series)
        if series.name == "rl":
            raw -= rig.size_of(checkpoints(series)[0])
            ours, peer = (stored[-1] - stored[0]) / raw, sum(files[1:]) / raw
        else:
            ours, peer = stored[-1] / raw, min(sum(files), zipnn_size(series, delta=True)) / raw
        rows.append([series.name, f"{raw / 1e6:.0f}", f"{ours:.4f}", f"{peer:.4f}"])
        missed += [series.name] * (ours >= peer or ours > BOUNDS.get(series.name, 1))
    rig.print_table("Stored bytes over raw bytes", ["Layout", "Raw MB", "ckptfs", "ZipNN on an XOR"], rows)
    if missed:
        sys.exit(f"These missed their bound or the peer: {', '.join(missed)}")


if __name__ == "__main__":
    main()
