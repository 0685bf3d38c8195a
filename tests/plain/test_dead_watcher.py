"""A save that a watcher had copied in part when it died."""

import shutil

import pytest
from support.plain import PAIR, heard, pair, save, steps, tags
from support.volumes import restored

from ckptfs_lifecycle.heal.healer import heal
from ckptfs_lifecycle.plain.copier import Copier

LAYOUTS = {
    "directory": lambda step: [f"run/step_{step}/{name}" for name in PAIR],
    "loose": lambda step: [f"run/model_{step}.pt", f"run/optimizer_{step}.pt"],
}
each_layout = pytest.mark.parametrize("files", LAYOUTS.values(), ids=LAYOUTS)


def saves(files, *numbers):
    return {name: str(step) for step in numbers for name in files(step)}


def die_amid_the_third(machine, files):
    with machine.session() as session:
        for step, names in {1: files(1), 2: files(2), 3: files(3)[:1]}.items():
            heard(session, machine.dir, step, *names)
            session.work()
        assert session.store.catalog.tree.resolve(files(3)[0].encode())


def replace_watcher(machine, job, *, well):
    with machine.session(resumed=True) as session:
        job(session)
        session.work()
        session.end(well=well)


@each_layout
def test_the_next_run_finds_it_whole(machine, files):
    die_amid_the_third(machine, files)
    save(machine.dir, 3, files(3)[1])
    assert tags(machine.run()) == saves(files, 1, 2, 3)
    assert tags(machine.twin("other").run()) == saves(files, 3)


@each_layout
@pytest.mark.parametrize("unseen", [True, False])
def test_the_next_watcher_finds_it_whole_though_the_job_then_fails(machine, files, unseen):
    die_amid_the_third(machine, files)
    if unseen:
        save(machine.dir, 3, files(3)[1])
    replace_watcher(machine, lambda s: unseen or heard(s, machine.dir, 3, files(3)[1]), well=False)
    assert tags(machine.run()) == saves(files, 1, 2, 3)
    assert tags(machine.twin("other").run()) == saves(files, 3)


@each_layout
@pytest.mark.parametrize("replaced", [True, False])
def test_one_that_the_job_never_finished_is_set_aside(machine, files, replaced):
    die_amid_the_third(machine, files)
    if replaced:
        replace_watcher(machine, lambda _: None, well=False)
    assert tags(machine.run()) == saves(files, 1, 2)


def test_the_job_can_still_rotate_it_out(machine):
    die_amid_the_third(machine, files := LAYOUTS["directory"])
    save(machine.dir, 3, files(3)[1])

    def job(session):
        session.work()
        steps(4)(machine.dir)
        for name in files(3):
            (machine.dir / name).unlink()
        (machine.dir / "run/step_3").rmdir()

    replace_watcher(machine, job, well=True)
    assert tags(restored(machine.remote)) == saves(files, 1, 2, 4)


def is_whole(machine, path):
    with machine.volume.writing() as writing:
        return any(g.visible and g.whole for g in writing.store.catalog.generations.at(path))


@pytest.mark.parametrize(("name", "replaced"), [(PAIR[1], False), (PAIR[1], True), ("eval.log", True)])
def test_what_an_earlier_run_left_is_not_joined_to_a_later_file(machine, name, replaced):
    die_amid_the_third(machine, LAYOUTS["directory"])
    steps(4)(machine.dir)
    with machine.session(fetch="all"):
        assert tags(machine.dir / "run/step_3") == {PAIR[0]: "3"}
    save(machine.dir / "run/step_3", "later", name)
    if replaced:
        replace_watcher(machine, lambda _: None, well=name != PAIR[1])
    machine.run()
    assert not is_whole(machine, b"run/step_3")


@each_layout
def test_a_second_death_before_the_new_copy_changes_nothing(machine, files):
    die_amid_the_third(machine, files)
    save(machine.dir, 3, files(3)[1])
    with machine.session(resumed=True):
        pass
    assert tags(machine.run()) == saves(files, 1, 2, 3)


@pytest.mark.parametrize("staging", ["tmp-step_3", "checkpoint.tmp"])
@pytest.mark.parametrize("ending", ["well", "fails", "unseen"])
def test_one_that_is_then_renamed_is_whole(machine, staging, ending):
    die_amid_the_third(
        machine, lambda step: [f"run/{staging if step == 3 else f'step_{step}'}/{name}" for name in PAIR]
    )

    def finish(session=None):
        save(machine.dir / "run" / staging, 3, PAIR[1])
        if session:
            session.hear()
        (machine.dir / "run" / staging).rename(machine.dir / "run/step_3")

    if ending == "unseen":
        finish()
    replace_watcher(machine, lambda session: ending == "unseen" or finish(session), well=ending == "well")
    assert tags(restored(machine.remote)) == saves(LAYOUTS["directory"], 1, 2, 3)
    assert tags(machine.run()) == saves(LAYOUTS["directory"], 1, 2, 3)


def heal_without_a_watcher(machine):
    with machine.volume.writing() as writing:
        heal(writing.store, machine.said.append)


@pytest.mark.parametrize("finished", [True, False])
@pytest.mark.parametrize("later", [[], ["eval.log"]])
def test_healing_between_the_runs_changes_no_verdict(machine, finished, later):
    def files(step):
        return [f"run/step_{step}/{name}" for name in (*PAIR, "scheduler.pt")]

    die_amid_the_third(machine, files)
    save(machine.dir, 3, *files(3)[1 : 2 + finished])
    heal_without_a_watcher(machine)
    for name in later:
        (machine.dir / "run/step_3" / name).write_text("later")
    assert tags(machine.run()) == saves(files, *range(1, 3 + finished))


@pytest.mark.parametrize("replaced", [True, False])
def test_what_healing_set_aside_does_not_return_as_the_next_jobs_save(machine, replaced):
    die_amid_the_third(machine, files := LAYOUTS["directory"])
    heal_without_a_watcher(machine)
    (machine.dir / "run/step_3/eval.log").write_text("later")
    if replaced:
        replace_watcher(machine, lambda _: None, well=True)
    assert tags(machine.run()) == saves(files, 1, 2)


def test_the_new_copy_puts_no_doubt_on_files_that_cannot_prove_themselves_whole(machine):
    files = {"model.bin": b"\x01\x93" * 2000, "optimizer.bin": b"\x02\x93" * 2000, "state.json": b"{}"}

    def write(step, names):
        (directory := machine.dir / f"run/step_{step}").mkdir(parents=True, exist_ok=True)
        for name in names:
            (directory / name).write_bytes(files[name])

    with machine.session() as session:
        for step in (1, 2, 3):
            write(step, list(files)[: 2 if step == 3 else 3])
            session.work()
    write(3, ["state.json"])
    assert {path.name: path.read_bytes() for path in machine.run().glob("run/step_3/*")} == files


def test_a_run_that_is_removed_before_the_new_copy_stays_removed(machine):
    die_amid_the_third(machine, LAYOUTS["directory"])
    replace_watcher(machine, lambda _: shutil.rmtree(machine.dir / "run"), well=True)
    assert tags(machine.run()) == {}


def test_whole_saves_are_not_copied_again(machine, monkeypatch):
    die_amid_the_third(machine, files := LAYOUTS["directory"])
    save(machine.dir, 3, files(3)[1])
    save(machine.dir / "run/step_2", 2, "ema.pt")
    copied, content = set(), Copier.content
    monkeypatch.setattr(
        Copier,
        "content",
        lambda self, item, **how: copied.add(item.path.decode()) or content(self, item, **how),
    )
    assert tags(machine.run()).items() >= pair("run/step_3", 3).items()
    assert copied == {*files(3), "run/step_2/ema.pt"}
