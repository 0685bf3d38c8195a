"""Building and printing the lists of calls that player.py makes."""

import re

SCRATCH = ("{}.tmp", "{}.new", ".{}.4qsbXR", "{}.part", "tmp_{}", ".tmpA81xQz", "{}.tmp.4711", "{}~")
"""Names under which a file is written before it is renamed."""
STAGING = ("{}.tmp", "tmp-{}", ".{}.partial", "{}_incomplete", "staging")
"""The same for a directory."""


def put(path, data, rank=0, scratch=None, mode="w"):
    """Return the calls that write a file, in two halves if it is long."""
    folder, slash, name = path.rpartition("/")
    first = folder + slash + scratch.format(name) if scratch else path
    halves = [data[: len(data) // 2], data[len(data) // 2 :]] if len(data) > 20 else [data] if data else []
    writes = [(rank, "write", first, half) for half in halves]
    renames = [(rank, "rename", first, path)] if scratch else []
    return [(rank, "open", first, mode), *writes, (rank, "close", first), *renames]


def saving(folder, files, rank=0):
    """Return the calls that make a directory and write `files` in it."""
    calls = [(rank, "mkdir", folder)]
    return calls + [call for name, data in files.items() for call in put(f"{folder}/{name}", data, rank)]


def interleaved(rng, lists):
    """Merge the lists at random, each in its own order."""
    turns = list(map(iter, lists))
    order = [index for index, each in enumerate(lists) for _ in each]
    rng.shuffle(order)
    return [next(turns[index]) for index in order]


def _shown(argument):
    if not isinstance(argument, bytes):
        return str(argument)
    tag = re.search(rb"<t:[\w.-]+>", argument)
    return repr(argument)[1:] if len(argument) <= 20 else f"{len(argument)}B{tag[0].decode() if tag else ''}"


def described(jobs):
    """Return the calls as text, with a line for each file."""
    text = ""
    for number, calls in enumerate(jobs, 1):
        text += f"\n  job {number}:" if calls else ""
        before = None
        for rank, name, *arguments in calls:
            if (rank, arguments[:1]) == before:
                text += f", {' '.join([name, *map(_shown, arguments[1:])])}"
            else:
                text += f"\n    [{rank}] {' '.join([name, *map(_shown, arguments)])}"
            before = rank, arguments[:1]
    return text
