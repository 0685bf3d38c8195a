"""Habits in which a crash, or something that looks like one, must cost no more than the unfinished save."""

import re

import pytest
from support.judging.calls import put, saving
from support.judging.stage import staged
from support.judging.stand_ins import contents

DIE = (0, "die")
PAIR = ("model.pt", "optimizer.pt")


def save(folder, tag, *names, rank=0):
    step = tag if isinstance(tag, int) else None
    return saving(folder, {name: contents(name, f"t:{tag}", 2000, step) for name in names or PAIR}, rank)


def steps(*numbers):
    return [call for step in numbers for call in save(f"step_{step}", step)]


def again(folder, tags, *names):
    return [call for tag in tags for call in save(folder, tag, *names)]


def torn(path):
    return [(0, "open", path, "w"), (0, "write", path, contents(path, "t:torn")[:500]), DIE]


def remove(*paths):
    return [(0, "remove", path) for path in paths]


RANKS = [f"rank{rank}.pt" for rank in range(4)]
INTERLEAVED = [(n, PAIR[file]) for n, file in ((20, 0), (30, 0), (20, 1), (40, 0), (30, 1), (50, 0))]
CASES = {
    # The jobs in turn, and the tag that each file then has. None means that it is gone.
    "a-killed-quantizer": (
        [steps(10, 20), torn("step_20/model.int8.pt"), save("step_20", "mine", "adapter.pt")],
        {"step_20/model.pt": "20", "step_20/adapter.pt": "mine"},
    ),
    "a-leftover-of-more-ranks": (
        [again("last", (1, 2), *RANKS) + torn("last/rank3.pt"), again("last", (5, 6), *RANKS[:2])],
        {"last/rank0.pt": "6", "last/rank1.pt": "6"},
    ),
    "a-sync-after-the-first-small-file": (
        [
            [
                *again("last", (1, 2), "config.json", *PAIR),
                *save("last", 3, "config.json"),
                (0, "pause"),
                *save("last", 3, PAIR[0]),
                DIE,
            ]
        ],
        {"last/config.json": "2", "last/model.pt": "2"},
    ),
    "unrelated-models": (
        [save(".", "old", "resnet.pt", "vit.pt"), save(".", "new", "resnet.pt") + torn("vit.pt")],
        {"resnet.pt": "new", "vit.pt": "old"},
    ),
    "models-that-are-saved-in-turn": (
        [again(".", (1, 2), "policy.pt", "value.pt") + save(".", 3, "policy.pt") + [DIE]],
        {"policy.pt": "2", "value.pt": "2"},
    ),
    "a-monitor-that-is-killed": (
        [put("gpu.log", b"98%", rank=1) + steps(10, 20) + save("step_25", 25, "model.pt") + [(1, "die")]],
        {"step_25/model.pt": "25"},
    ),
    "both-files-removed-first": (
        [again(".", (1, 2)) + remove(*PAIR) + save(".", 3, "model.pt") + [DIE]],
        {"model.pt": "2", "optimizer.pt": "2"},
    ),
    "a-converter-in-between": (
        [again(".", (1, 2)), save(".", "converted", "model.pt"), [*save(".", 3, "model.pt"), DIE]],
        {"model.pt": "converted", "optimizer.pt": "2"},
    ),
    "an-evaluation-of-half-a-save": (
        [steps(10, 20) + save("step_30", 30, "model.pt") + [DIE], save("step_30", "mine", "stats.pt")],
        {"step_20/model.pt": "20", "step_30/model.pt": None},
    ),
    "a-branch-that-was-discarded": (
        [
            steps(10, 20, 30),
            remove("step_20", "step_30") + steps(20) + save("step_30", "new", "model.pt") + [DIE],
        ],
        {"step_20/model.pt": "20", "step_30/model.pt": None},
    ),
    "an-edit-long-before-the-kill": (
        [
            save("best", 1, "config.json", *PAIR),
            [*save("best", "edited", "config.json"), (0, "pause"), *steps(10, 20), DIE],
        ],
        {"best/config.json": "edited"},
    ),
    "saves-in-the-background": (
        [steps(10) + [call for n, name in INTERLEAVED for call in save(f"step_{n}", n, name)] + [DIE]],
        {"step_30/optimizer.pt": "30", "step_40/model.pt": None, "step_50/model.pt": None},
    ),
    "a-sweep-in-one-job": (
        [again("a/last", (1, 2)) + save("a/last", 3, "model.pt") + again("b/last", (1, 2)) + [DIE]],
        {"a/last/model.pt": "3"},
    ),
    "other-names-in-latest": (
        [again("latest", (1, 2), "net.pth", "meta.json") + save("latest", 3, "net.pth") + [DIE]],
        {"latest/net.pth": "2", "latest/meta.json": "2"},
    ),
    "a-folder-for-each-rank": (
        [
            [
                (0, "mkdir", "checkpoint/rank_0"),
                *again("checkpoint", (1, 2), "rank_0/state.pt", "meta.json"),
                *save("checkpoint", 3, "rank_0/state.pt"),
                DIE,
            ]
        ],
        {"checkpoint/rank_0/state.pt": "2", "checkpoint/meta.json": "2"},
    ),
    "half-a-rotation-of-ranks": (
        [save(".", 10, "step_10_rank0.pt", "step_10_rank1.pt"), [*remove("step_10_rank0.pt"), DIE]],
        {"step_10_rank0.pt": "10"},
    ),
    "slimmed-by-a-notebook": (
        [
            save("step_10", 10, "scheduler.pt", *PAIR),
            [*remove("step_10/scheduler.pt", "step_10/optimizer.pt"), DIE],
        ],
        {"step_10/model.pt": "10", "step_10/scheduler.pt": None},
    ),
}
PRUNED = {
    "a-sweep": [
        [c for size in (64, 32) for n in (10, 20, 30) for c in save(".", n, f"bs={size}_step{n}.pt")]
    ],
    "overlapping-saves": [
        steps(10, 20) + save("step_30", 30, "model.pt") + save("step_40", 40, "model.pt") + [DIE]
    ],
}


@pytest.fixture(scope="module")
def healed(tmp_path_factory):
    with staged(tmp_path_factory.mktemp("habits")) as stage:
        stage.play_calls({name: jobs for name, (jobs, _) in CASES.items()} | PRUNED)
        stage.remount()
        yield stage


@pytest.mark.parametrize("name", CASES)
def test_what_is_left(healed, name):
    def tag(path):
        return re.search(rb"<t:(\w+)>", path.read_bytes())[1].decode() if path.exists() else None

    assert {path: tag(healed.dir / name / path) for path in CASES[name][1]} == CASES[name][1]


@pytest.mark.parametrize(
    ("name", "left"),
    [("a-sweep", ["bs=32_step30.pt", "bs=64_step30.pt"]), ("overlapping-saves", ["step_20", "step_40"])],
)
def test_what_is_kept(healed, name, left):
    healed.change("prune", name, "--keep-last", "1")
    assert sorted(path.name for path in (healed.dir / name).iterdir()) == left
