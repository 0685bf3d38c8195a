"""The rules for a verdict, on histories that are written out by hand."""

import itertools
import stat

import pytest

from ckptfs.model import Entry
from ckptfs.repository.evidence import Ending, Job, Mark
from ckptfs.repository.generation import CheckpointInfo, Generation, State
from ckptfs.repository.judgement import Evidence, File
from ckptfs_lifecycle.checkpoints.judge import judge
from ckptfs_lifecycle.layouts import names

FULL = "model.pt optimizer.pt"


class History:
    """Each call of `write` or `remove` is a new generation, as if a survey had seen the tree then."""

    def __init__(self):
        self.generations, self.jobs, self._ids = [], {}, itertools.count(1)

    def start(self):
        job = next(self._ids)
        self.jobs[job] = Job(Ending.RUNNING, job)
        return job

    def end(self, job, ending):
        self.jobs[job] = Job(ending, job, next(self._ids))

    def write(self, job, path, files="", *, pid=1, marks=0, without=(), **seen):
        last = next(
            (g.evidence.files for g in self.generations[::-1] if g.path == b"run/" + path.encode()), {}
        )
        now = {name: file for name, file in last.items() if name.decode() not in without}
        for name in files.split() or [""] * path.endswith(".pt"):
            now[name.encode()] = File(next(self._ids), not name.endswith(".json"), job, pid, marks)
        number, (series, step, *_) = next(self._ids), names.parse(path)
        entries = {b"": Entry(stat.S_IFDIR, 0, 0, 0, 0, number, number)}
        entries |= {
            n: Entry(stat.S_IFREG, 0, 0, 0, 0, f.serial, f.serial, None, f.serial) for n, f in now.items()
        }
        info, evidence = (
            CheckpointInfo("", series, step),
            Evidence(number, now, self.jobs, {b"": job}, **seen),
        )
        self.generations.append(
            Generation(number, b"run/" + path.encode(), entries, State.CURRENT, 0, info, evidence)
        )

    def verdicts(self):
        """By path, of the last generation there. A `?` marks an unconfirmed one that counts as whole."""
        judged = judge(self.generations)
        return {
            g.path[4:].decode(): judged[g.id].evidence.verdict
            + "?" * (judged[g.id].whole and judged[g.id].evidence.verdict != "finished")
            for g in self.generations
        }


@pytest.fixture
def history():
    return History()


@pytest.fixture
def job(history):
    """One that has made two saves, each ending with a marker."""
    job = history.start()
    for step in (10, 20):
        history.write(job, f"step_{step}", f"{FULL} state.json")
    return job


@pytest.mark.parametrize(
    ("files", "seen", "ending", "verdict"),
    [
        (f"{FULL} state.json", {}, Ending.FAILED, "finished"),
        (f"{FULL} state.json", {"proof": "it is cut short"}, Ending.WELL, "broken"),
        (f"{FULL} state.json", {"marks": Mark.LEFT_OPEN}, Ending.FAILED, "unconfirmed"),
        (f"{FULL} state.json", {"marks": Mark.LEFT_OPEN}, Ending.WELL, "finished"),
        (f"{FULL} state.json", {"marks": Mark.WRITE_FAILED}, Ending.WELL, "unconfirmed"),
        (f"{FULL} state.json", {"lacks": "a new rank's shard"}, Ending.FAILED, "unconfirmed"),
        ("model.pt state.json", {}, Ending.FAILED, "finished"),
        ("state.json model.pt", {}, Ending.FAILED, "unconfirmed"),
        ("model.pt", {"renamed_by": 1}, Ending.FAILED, "finished"),
        ("model.pt", {"pointed_by": 1}, Ending.FAILED, "finished"),
        ("model.pt", {"pointed_by": 99}, Ending.FAILED, "unconfirmed"),
        ("model.pt", {"lacks": "the optimizer"}, Ending.WELL, "finished"),
        ("model.pt", {}, Ending.IDLE, "finished"),
        ("model.pt", {}, Ending.RUNNING, "unconfirmed"),
        ("model.pt", {}, Ending.UNKNOWN, "unconfirmed"),
        ("model.pt", {}, Ending.IMPORTED, "unconfirmed?"),
    ],
)
def test_the_table(history, job, files, seen, ending, verdict):
    history.write(job, "step_30", files, **seen)
    history.end(job, ending)
    assert history.verdicts() == {"step_10": "finished", "step_20": "finished", "step_30": verdict}


@pytest.mark.parametrize(
    ("saves", "verdict"),
    [([FULL, "model.pt", FULL, "model.pt"], "unconfirmed"), ([FULL, "model.pt", "model.pt"], "finished")],
    ids=["callback", "frozen"],
)
def test_a_callback_that_rewrites_one_file_is_not_what_a_save_looks_like(history, saves, verdict):
    for ending, each in ((Ending.WELL, saves), (Ending.FAILED, ["model.pt"])):
        job = history.start()
        for files in each:
            history.write(job, "last", files)
        history.end(job, ending)
    assert history.verdicts() == {"last": verdict}


def test_a_first_save_has_nothing_against_it(history):
    history.write(job := history.start(), "step_10", "model.pt")
    history.end(job, Ending.FAILED)
    assert history.verdicts() == {"step_10": "unconfirmed?"}


def test_one_rank_that_goes_on_does_not_speak_for_a_slow_one(history):
    job = history.start()
    for step, ranks in ((10, (0, 1)), (20, (0, 1)), (30, (0,)), (40, (0,))):
        for rank in ranks:
            history.write(job, f"step_{step}", f"rank{rank}.pt", pid=rank)
    history.end(job, Ending.FAILED)
    assert list(history.verdicts().values()) == ["finished", "finished", "unconfirmed", "unconfirmed"]


def test_a_node_that_ends_well_does_not_speak_for_one_that_died(history):
    nodes = history.start(), history.start()
    for step, rank in ((10, 0), (10, 1), (20, 0), (20, 1), (30, 0)):
        history.write(nodes[rank], f"step_{step}", f"rank{rank}.pt")
    history.end(nodes[0], Ending.WELL)
    history.end(nodes[1], Ending.LOST)
    assert history.verdicts()["step_30"] == "unconfirmed"


def test_names_may_hold_the_step_and_a_rank_that_equals_it(history):
    job = history.start()
    for step in (1, 2):
        history.write(job, f"step_{step}", f"model_{step}.pt optim-1.pt optim-2.pt optim-3.pt")
    history.write(job, "step_3", "model_3.pt optim-3.pt optim-1.pt")
    history.end(job, Ending.FAILED)
    assert list(history.verdicts().values()) == ["finished", "finished", "unconfirmed"]


def test_an_editor_neither_confirms_nor_casts_doubt(history, job):
    history.write(job, "step_30", "model.pt")
    history.end(job, Ending.FAILED)
    history.write(editor := history.start(), "step_30", "state.json")
    history.end(editor, Ending.WELL)
    history.write(killed := history.start(), "step_20", "state.json", without=["optimizer.pt"])
    history.end(killed, Ending.FAILED)
    assert list(history.verdicts().values()) == ["finished", "finished", "unconfirmed"]


def test_a_small_file_that_is_written_twice_does_not_split_a_save(history):
    job = history.start()
    for _ in range(2):
        history.write(job, "last", f"state.json {FULL}")
        history.write(job, "last", "state.json")
    history.write(job, "last", "state.json model.pt")
    history.write(job, "last", "state.json")
    history.write(job, "last", "optimizer.pt")
    history.end(job, Ending.FAILED)
    assert history.verdicts() == {"last": "finished"}


@pytest.mark.parametrize(("same_job", "verdict"), [(True, "unconfirmed"), (False, "finished")])
def test_loose_files_are_one_save_only_if_one_job_writes_them(history, same_job, verdict):
    one = history.start()
    other = one if same_job else history.start()
    for _ in range(2):
        history.write(one, "actor.pt")
        history.write(other, "critic.pt")
        history.write(one, "best.pt")
    history.write(one, "actor.pt")
    history.end(one, Ending.FAILED)
    found = history.verdicts()
    assert (found["actor.pt"], found["best.pt"]) == (verdict, "finished")


@pytest.mark.parametrize(
    ("ending", "verdict"),
    [(Ending.RUNNING, "unconfirmed"), (Ending.LOST, "unconfirmed"), (Ending.WELL, "finished")],
)
@pytest.mark.parametrize("ranks", [(1, 0), (0,)])
def test_a_node_that_saves_elsewhere_does_not_speak_for_one_that_was_restarted(
    history, ranks, ending, verdict
):
    first = history.start()
    for step in (10, 20):
        second = history.start()
        history.write(first, f"step_{step}", "rank0.pt")
        history.write(second, f"step_{step}", "rank1.pt state.json")
        history.end(second, Ending.LOST) if step == 10 else None
    for rank in ranks:
        history.write((first, second)[rank], "step_30", f"rank{rank}.pt")
    for name in ("one", "two"):
        history.write(first, f"{name}/model.pt")
    if ending is not Ending.RUNNING:
        history.end(second, ending)
    assert history.verdicts()["step_30"] == verdict
