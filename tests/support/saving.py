"""Checkpoints of a chosen size that do not compress, and what the hot tier holds of them."""

import os
from contextlib import suppress

from support.live import MIB, noise


def contents(step, size=MIB, parts=2):
    return {f"part{n}.dat": noise(size // parts, f"{step} {n}") for n in range(parts)}


def save(run, step, size=MIB, parts=2):
    directory = run / f"step-{step}"
    directory.mkdir(parents=True, exist_ok=True)
    for name, data in contents(step, size, parts).items():
        (directory / name).write_bytes(data)
    return directory


def is_intact(run, step, size=MIB, parts=2):
    found = {path.name: path.read_bytes() for path in (run / f"step-{step}").iterdir()}
    return found == contents(step, size, parts)


def hot_bytes(store_path):
    total = 0
    for entry in os.scandir(store_path / "hot"):
        with suppress(FileNotFoundError):
            total += entry.stat().st_blocks * 512
    return total


def hot_names(catalog, top=b""):
    """The names in the directory `top` that have files, all of which are hot."""
    tree = catalog.tree
    with catalog.read():
        directory = tree.resolve(top)
        return {
            os.fsdecode(name)
            for _, name, child in (tree.children(directory.id) if directory else ())
            if (versions := [catalog.versions[i.version] for _, i in tree.walk(child) if i.version])
            and all(version.complete for version in versions)
        }
