"""How fast one process creates files of 1 KiB on a mount, beside the bare disk and other versions of ckptfs.

    python benchmarks/small_files.py [--against CHECKOUT]... [--files N] [--rounds N] [--scratch DIR]

The places take turns, and each mount has published a round before the next begins. A ratio is the median of
the rounds' own ratios. A CHECKOUT is a source tree of ckptfs with its native module built.
"""

import os
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import rig

THIS = "this version"
MODES = {"Passthrough": "true", "No passthrough": "false"}


def rate(directory: Path, count: int) -> float:
    directory.mkdir()
    contents = [os.urandom(1024) for _ in range(count)]
    os.sync()
    started = time.perf_counter()
    for number, content in enumerate(contents):
        (directory / f"{number}.json").write_bytes(content)
    seconds = time.perf_counter() - started
    if (directory / f"{count - 1}.json").read_bytes() != contents[-1]:
        sys.exit(f"{directory} does not hold what was written.")
    return count / seconds


def environment(checkout: Path) -> dict[str, str]:
    folders = (checkout.resolve() / name for name in ("", "accel", "cli", "lifecycle"))
    return {"PYTHONPATH": os.pathsep.join(map(str, folders))}


def main() -> None:
    parser = rig.parser(__doc__)
    parser.add_argument("--against", type=Path, action="append", default=[], metavar="CHECKOUT")
    parser.add_argument("--files", type=int, default=500, metavar="N", help="in a round (default 500)")
    parser.add_argument("--rounds", type=int, default=6, metavar="N", help="default 6")
    options = parser.parse_args()
    versions = {THIS: {}} | {str(checkout): environment(checkout) for checkout in options.against}
    rates, bare = defaultdict[tuple[str, str], list[float]](list), []
    with rig.scratch(options.scratch) as scratch:
        for mode, switch in MODES.items():
            with ExitStack() as stack:
                nodes = []
                for number, (version, env) in enumerate(versions.items()):
                    top, switched = scratch / f"{switch}{number}", env | {"CKPTFS_PASSTHROUGH": switch}
                    nodes.append((version, stack.enter_context(rig.mounted(top, top / "remote", switched))))
                for turn in range(options.rounds):
                    bare.append(rate(scratch / f"bare-{switch}{turn}", options.files))
                    for version, node in nodes[:: -1 if turn % 2 else 1]:
                        rates[version, mode].append(rate(node / f"round{turn}x", options.files))
                        node.sync()

    def cell(version: str, mode: str) -> str:
        lead = median(a / b for a, b in zip(rates[THIS, mode], rates[version, mode], strict=True))
        return f"{median(rates[version, mode]):.0f}" + f" (this is {lead:.2f} times that)" * (version != THIS)

    rig.print_table(
        f"Files of 1 KiB created a second, medians of {options.rounds}. The bare disk: {median(bare):.0f}",
        ["", *MODES],
        ([version, *(cell(version, mode) for mode in MODES)] for version in versions),
    )


if __name__ == "__main__":
    main()
