"""Decide whether the number in a series' names counts steps. These functions are pure.

It may as well count shards, ranks or seeds, and then every file is needed. So retention takes it for a step
only on evidence, and otherwise keeps the whole series.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from itertools import pairwise
from typing import NamedTuple

from ckptfs_lifecycle.layouts import names

IDLE_SECONDS = 120
_SLOWEST_WRITE = 10e6
"""In bytes a second. The time that a checkpoint may have taken to write does not count as idle."""
_NUMBER = re.compile(r"([0-9]+\.[0-9]+|[0-9]+)")


class Saved(NamedTuple):
    """A checkpoint of a series, which may since have been deleted."""

    name: str
    is_file: bool
    time: float
    size: int
    jobs: frozenset[int] = frozenset()
    pids: frozenset[int] = frozenset()


def counts_steps(
    series: Sequence[Saved],
    records_step: Callable[[str], bool],
    tensor_names: Callable[[str], Collection[str]] = lambda _: (),
) -> bool:
    """Whether each checkpoint of the series succeeds the one before it.

    `records_step` says whether a checkpoint's files confirm the number in its name, and `tensor_names` what
    a loose file holds. They are asked last, because they read the files.
    """
    name = series[-1].name
    parsed = names.parse(name)
    if parsed.step is None:  # The names are all one, or differ in a date, a metric or some setting.
        return "*" not in parsed.series or parsed.word == "date" or bool(names.METRIC_WORDS.search(name))
    by_number = {names.parse(each.name).step or 0: each for each in series}
    numbers = sorted(by_number)
    may_count_files = series[-1].is_file and parsed.word in names.SAVE_WORDS
    like_ranks, like_shards = (may_count_files and numbers[:2] == first for first in ([0, 1], [1, 2]))
    jobs = [job for each in series for job in each.jobs]
    like_job_ids = numbers[0] > 9999 and numbers[0] % 100 and len(set(jobs)) == len(jobs) > 1
    is_doubtful = like_ranks or like_shards or (like_job_ids and parsed.word in names.SAVE_WORDS)
    if names.has_step_word(name) and not is_doubtful:
        return True
    if not names.IDENTITY_WORDS.search(name):
        for a, b, c in zip(numbers, numbers[1:], numbers[2:], strict=False):
            if b - a == c - b > 1 or _are_idle_between([by_number[a], by_number[b], by_number[c]]):
                return True
    if like_shards and _is_one_model([by_number[number] for number in numbers], tensor_names):
        return True
    # One shard's number can equal the step by chance, but two cannot.
    return len(numbers) > 1 and all(records_step(by_number[number].name) for number in numbers[-2:])


def settings(known: Collection[str]) -> dict[str, list[str]]:
    """Return the numbers in each name that are settings, such as `bs=64`, and so tell a sweep's runs apart.

    They are no metrics by their names, and several saves have the same value.
    """
    parsed = {name: names.parse(name) for name in known}
    values = {
        name: [f"{key}={value}" for key, value in each.metrics.items() if not names.METRIC_WORDS.search(key)]
        for name, each in parsed.items()
    }
    uses = Counter((parsed[name].series, value) for name in known for value in values[name])
    keys = {(series, value.partition("=")[0]) for (series, value), count in uses.items() if count > 1}
    return {
        name: [v for v in values[name] if _is_scored(name) or (each.series, v.partition("=")[0]) in keys]
        for name, each in parsed.items()
    }


def _is_scored(name: str) -> bool:
    """Whether a name has a metric and no step, so that every other number in it is a setting."""
    return names.parse(name).step is None and bool(names.METRIC_WORDS.search(name))


def _is_one_model(saves: list[Saved], tensor_names: Callable[[str], Collection[str]]) -> bool:
    """Whether one process saved the same tensors again. Shards hold others, and each rank is a process."""
    if not any((a.jobs, a.pids) == (b.jobs, b.pids) for a, b in pairwise(saves)):
        return False
    before, last = (set(tensor_names(save.name)) for save in saves[-2:])
    return bool(last) and last == before


def _are_idle_between(saves: list[Saved]) -> bool:
    """Whether training went on between the saves. If each has a job of its own, they may be separate runs."""
    pairs = list(pairwise(saves))
    is_idle = all(b.time - a.time - b.size / _SLOWEST_WRITE >= IDLE_SECONDS for a, b in pairs)
    return is_idle and any(a.jobs == b.jobs or a.jobs & b.jobs for a, b in pairs)


def shape(name: str) -> str:
    """Return the name with all its numbers masked. One layout can settle all the names of one shape."""
    return _NUMBER.sub("*", name)


def layout_for(run: str, oldest_first: Sequence[str]) -> str:
    """Return a `[[layout]]` table that declares a run's names of one shape to be successive checkpoints.

    Of several numbers, the step is one that rose from save to save and never fell.
    """
    rows = [_NUMBER.split(name) for name in oldest_first]
    columns = {at: [row[at] for row in rows] for at in range(1, len(rows[0]), 2)}
    whole = {at: list(map(int, texts)) for at, texts in columns.items() if all(map(str.isdigit, texts))}
    varying = [at for at, values in whole.items() if len(set(values)) > 1]
    step = max(varying, key=lambda at: (whole[at] == sorted(whole[at]), len(rows[0][at])), default=None)
    numbers = {at: r"(?P<step>\d+)" if at == step else r"\d+" if at in whole else r"[\d.]+" for at in columns}
    pattern = "".join(numbers.get(at) or re.escape(text) for at, text in enumerate(rows[0]))
    return f'[[layout]]\nname = "numbered"\npath = {_toml(run or ".")}\npattern = {_toml(pattern)}\n'


def _toml(text: str) -> str:
    return f"'{text}'" if "'" not in text and text.isprintable() else json.dumps(text, ensure_ascii=False)
