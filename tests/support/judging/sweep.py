"""Runs the generated jobs of well_ended.py and killed.py over many seeds. Exits 1 if any goes wrong."""

import argparse
import sys
import tempfile
from itertools import product
from pathlib import Path

from support.judging import killed, outrun, well_ended
from support.judging.stage import MODES, staged

CHECKS = {"well-ended": well_ended.check, "killed": killed.check}
EVERY_MODE = (*MODES, "no-fuse")


def failures_of(kind, mode, seeds):
    if mode == "no-fuse":
        return outrun.check(kind, seeds)
    with tempfile.TemporaryDirectory(prefix="judging-") as top, staged(Path(top), mode, 1800) as stage:
        return CHECKS[kind](stage, seeds)


def report(kind, mode, failures):
    return "\n".join(
        f"FAILED scripts/judging-sweep --kind {kind} --mode {mode} --seeds 1 --seed {seed}\n{fault}"
        for seed, fault in sorted(failures.items())
    )


def main():
    parser = argparse.ArgumentParser(prog="scripts/judging-sweep", description=__doc__)
    parser.add_argument("--kind", choices=CHECKS, help="jobs that end well, or that are killed (both)")
    parser.add_argument(
        "--mode", choices=EVERY_MODE, help="on a mount, under `ckptfs run`, or without FUSE (all)"
    )
    parser.add_argument("--seed", type=int, default=1, help="the first seed (1)")
    parser.add_argument("--seeds", type=int, default=200, help="how many seeds (200)")
    parser.add_argument("--batch", type=int, default=50, help="how many seeds share a volume (50)")
    options, failed = parser.parse_args(), False
    seeds = range(options.seed, options.seed + options.seeds)
    for kind, mode in product(
        [options.kind] if options.kind else CHECKS, [options.mode] if options.mode else EVERY_MODE
    ):
        count = 0
        for first in range(0, len(seeds), options.batch):
            failures = failures_of(kind, mode, seeds[first : first + options.batch])
            if failures:
                print(report(kind, mode, failures), flush=True)
            count += len(failures)
        print(f"{kind}, {mode}: {len(seeds)} seeds, {count} failed", flush=True)
        failed |= bool(count)
    return failed


if __name__ == "__main__":
    sys.exit(main())
