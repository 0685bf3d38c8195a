"""Jobs that all end well, whatever they do, and what a volume must then show: the same as a plain directory.

The calls are made in the plain directory as they are drawn, so that it also says which calls can come next.
"""

import json
import os
import random
from dataclasses import dataclass, field, replace

from support.judging.calls import SCRATCH, described, put
from support.judging.habits import FROZEN, Habit
from support.judging.player import Calls
from support.judging.stage import differences, lines_about, tree
from support.judging.stand_ins import TENSORS, contents

JOBS = 4
KEEP = 2
BYSTANDERS = (
    ("train.log",),
    ("dataset.zip.part",),
    ("notes.txt", "config.json"),
    ("runs/Dec01_node3/events.out.tfevents.1764.node3",),
    ("best.pt",),
    ("final/model.safetensors", "final/config.json"),
    ("step_7.tmp/model.pt",),
    tuple(f"fold_{n}/model.pt" for n in range(4)),
    tuple(f"model_seed{n}.pt" for n in (10, 20, 30, 40)),
    tuple(f"shard_{n}.pt" for n in range(4)),
    tuple(f"expert_{n:05}.safetensors" for n in range(4)),
    tuple(f"consolidated.{n:02}.pth" for n in range(4)),
    tuple(f"jobs/{n}/model.pt" for n in (48213, 48217, 48990, 51002)),
    tuple(f"samples/step_{n}/grid.png" for n in (10, 20, 30, 40)),
)
"""Files that are written together, and that no rule for the last few checkpoints may take."""


@dataclass(eq=False)
class Save:
    step: int
    places: list
    """Its names in the run."""
    renamed: bool = False
    edited: bool = False


@dataclass(eq=False)
class Run:
    path: str
    habit: Habit
    gap: int
    step: int = 0
    saves: list = field(default_factory=list)
    """Those that are still there, in the order of saving."""
    count: int = 0
    in_order: bool = True
    alone: bool = True
    """Whether nothing but its habit has put tensors in it."""
    is_plain: bool = True
    """Whether a prune has no cause to keep more than the rule says, such as times that were set by hand."""


class Case:
    def __init__(self, seed, plain):
        self.name, self._rng = f"seed{seed}", (rng := random.Random(f"well ended {seed}"))
        self.plain = plain / self.name
        self.plain.mkdir(parents=True)
        self._calls, self._runs, self._torn, self._count = Calls(self.plain), [], set(), 0
        self.jobs, self.trees, self.habits = [], [], []
        idle = rng.randrange(JOBS)
        for number in range(JOBS):
            self.jobs.append([])
            if number >= idle:
                self._draw_job()
            self.trees.append(tree(self.plain))

    def _draw_job(self):
        rng = self._rng
        actions = [self._train] * 6 + [
            self._overwrite_some,
            self._edit,
            self._delete_file,
            self._delete_save,
        ] * 2
        actions += [self._rename_file, self._rename_save, self._rename_run, self._delete_run, self._go_back]
        actions += [self._add_bystanders, self._copy_in, self._point, self._tear, self._start_run, self._link]
        for _ in range(rng.randint(1, 4)):
            run = rng.choice(self._runs) if self._runs else None
            (rng.choice(actions) if run and run.saves else self._train if run else self._start_run)(run)
        for run in self._runs:
            self._avoid_the_exception(run)
        for _ in range(rng.choice((0, 0, 1, 2))):
            self.jobs[-1].insert(rng.randint(0, len(self.jobs[-1])), (0, "pause"))

    def _do(self, *calls):
        for _, name, *arguments in calls:
            getattr(self._calls, name)(*arguments)
        self.jobs[-1] += calls

    def _tag(self):
        self._count += 1
        return f"t:{self._count}"

    def _put(self, path, **how):
        self._do((0, "mkdir", os.path.dirname(path)), *put(path, contents(path, self._tag()), **how))

    def _files(self, run, save):
        """Return the paths of a save's files, from the case's directory."""
        places = [self.plain / run.path / place for place in save.places]
        found = (path for place in places for path in [place, *sorted(place.rglob("*"))] if path.is_file())
        return [str(path.relative_to(self.plain)) for path in found]

    def _pick(self, run):
        """Return a save that is about to be changed, and its files."""
        save = self._rng.choice([*run.saves, run.saves[-1]])
        save.edited = True
        return save, self._files(run, save)

    def _start_run(self, _):
        free = [
            path
            for path in ("run", "exp/lr3", "exp/7", "out/checkpoints")
            if not (self.plain / path).exists()
        ]
        if free:
            self._runs.append(
                Run(self._rng.choice(free[:2]), Habit.drawn(self._rng), self._rng.choice((1, 10, 500)))
            )
            self.habits.append(f"{self._runs[-1].path}: {self._runs[-1].habit}")
            self._train(self._runs[-1])

    def _train(self, run):
        rng = self._rng
        if run.count and rng.random() < 0.3:  # It is restarted with other options.
            fewest = 2 if run.habit.ranks > 1 and not run.habit.files else 1
            ranks = rng.randint(fewest, 3) if run.habit.ranks > 1 else 1
            run.habit = replace(run.habit, ranks=ranks, marker=rng.choice((None, run.habit.marker)))
        habit, keep = run.habit, rng.choice((None, None, None, 1, 3))
        for _ in range(rng.randint(1, 4)):
            if habit.frozen and not run.saves:
                self._put(f"{run.path}/{habit.name}/{FROZEN}")
            step, tag = self._next(run), self._tag()
            self._do(*habit.writing(rng, run.path, step, tag), *habit.committing(run.path, step))
            for path, data in habit.called_back(step, tag).items():
                self._do(*put(f"{run.path}/{path}", data))
            while keep and len(run.saves) > keep:
                self._remove(run, run.saves[0])

    def _next(self, run):
        """Note the run's next save, in place of any that has its name, and return its step."""
        run.step, run.count = run.step + run.gap, run.count + 1
        places = set(run.habit.places(run.step))
        for old in [old for old in run.saves if places & set(old.places)]:
            places |= set(old.places)
            run.saves.remove(old)
        run.saves.append(Save(run.step, sorted(places)))
        return run.step

    def _copy_in(self, run):
        """As `rsync -a` does: by name, through scratch names, and with old times."""
        step, run.is_plain = self._next(run), False
        for name, (_, data) in sorted(run.habit.state(step, self._tag()).items()):
            path = f"{run.path}/{name}"
            *writes, rename = put(path, data, scratch=".{}.Zk3v9Q")
            times = [(0, "utime", rename[2], 1_700_000_000 + step), (0, "chmod", rename[2], 0o640)]
            self._do((0, "mkdir", os.path.dirname(path)), *writes, *times, rename)

    def _go_back(self, run):
        run.step, run.gap, run.in_order = (
            self._rng.choice(run.saves).step,
            self._rng.choice((run.gap, 3)),
            False,
        )
        self._train(run)

    def _overwrite_some(self, run):
        save, files = self._pick(run)
        files = [path for path in files if path.endswith(TENSORS)]
        how = self._rng.choice((None, None, "remove", *SCRATCH[:3]))
        chosen = self._rng.sample(files, self._rng.randint(bool(files), len(files)))
        self._note_rewrite(run, save, chosen)
        for path in chosen:
            old, new = (self.plain / path).read_bytes(), contents(path, self._tag())
            if path.endswith(".distcp"):  # Its size is in `.metadata`.
                new = old
            self._do(
                *[(0, "remove", path)] * (how == "remove"),
                *put(path, new, scratch=how if how in SCRATCH else None),
            )

    def _note_rewrite(self, run, save, paths):
        """Writing all the tensors of an old save again may be an edit, or going back to that step."""
        run.is_plain &= len(save.places) == 1
        if save is not run.saves[-1] and {p for p in self._files(run, save) if p.endswith(TENSORS)} <= set(
            paths
        ):
            run.in_order = False

    def _edit(self, run):
        save, files = self._pick(run)
        path, how = self._rng.choice(files), self._rng.randrange(5)
        data = (self.plain / path).read_bytes()
        if how == 0:
            run.is_plain = False
            self._do((0, "chmod", path, 0o600), (0, "utime", path, self._rng.choice((10**9, 2 * 10**9))))
        elif how == 1 and run.habit.files:
            self._put(
                f"{run.path}/{save.places[0]}/{self._rng.choice(('README.md', 'eval.json', 'merged.pt'))}"
            )
        elif texts := [each for each in files if each.endswith((".json", ".yaml"))]:
            path = self._rng.choice(texts)
            data = (self.plain / path).read_bytes().replace(b"<t:", b"<t:e")
            self._do(*put(path, data, scratch=self._rng.choice((None, "sedX4bq0z"))))
        elif path.endswith(".safetensors") and data not in self._torn:
            self._note_rewrite(run, save, [path])
            self._do(*put(path, data[: len(data) // 2].replace(b"<t:", b"<e:"), mode="r+"))

    def _delete_file(self, run):
        save, files = self._pick(run)
        self._do((0, "remove", self._rng.choice(files)))
        run.is_plain &= len(save.places) == 1
        if not self._files(run, save):
            self._remove(run, save)

    def _remove(self, run, save):
        self._do(*((0, "remove", f"{run.path}/{place}") for place in save.places))
        run.saves.remove(save)

    def _delete_save(self, run):
        self._remove(run, self._pick(run)[0])

    def _delete_run(self, run):
        self._do((0, "remove", run.path))
        self._runs.remove(run)
        if self._rng.random() < 0.7:
            self._runs.append(Run(run.path, run.habit, run.gap))
            self._train(self._runs[-1])

    def _rename_file(self, run):
        if run.habit.files:
            path = self._rng.choice(self._pick(run)[1])
            name = self._rng.choice(("{}.bak", "old_{}")).format(os.path.basename(path))
            self._do((0, "rename", path, f"{os.path.dirname(path)}/{name}"))

    def _rename_save(self, run):
        save, form = (
            self._pick(run)[0],
            self._rng.choice(("best_{}", "keep-{}", "{}.bak", "{}.tmp", "old/{}")),
        )
        places = [form.format(place) for place in save.places]
        if not save.renamed and not any((self.plain / run.path / place).exists() for place in places):
            self._do((0, "mkdir", os.path.dirname(f"{run.path}/{places[0]}")))
            for old, new in zip(save.places, places, strict=True):
                self._do((0, "rename", f"{run.path}/{old}", f"{run.path}/{new}"))
            save.places, save.renamed, run.alone = places, True, False

    def _rename_run(self, run):
        path = self._rng.choice(("{}-old", "archive/{}", "{}.1")).format(run.path)
        if not (self.plain / path).exists():
            self._do((0, "mkdir", os.path.dirname(path)), (0, "rename", run.path, path))
            run.path = path

    def _add_bystanders(self, run):
        names = self._rng.choice(BYSTANDERS)
        run.alone &= not names[0].endswith(TENSORS)
        for name in names:
            self._put(f"{run.path}/{name}")

    def _link(self, run):
        path = f"{run.path}/best"
        self._do((0, "remove", path), (0, "symlink", path, self._rng.choice(run.saves).places[0]))

    def _point(self, run):
        """Turn the pointer back by hand, empty it, or remove it."""
        if pointer := run.habit.pointer:
            path = f"{run.path}/{pointer}"
            back = run.habit.pointing(run.path, self._rng.choice(run.saves).step)
            self._do(
                *self._rng.choice((back, back, [(0, "remove", path)], [(0, "remove", path), *put(path, b"")]))
            )

    def _tear(self, run):
        if files := [path for path in self._pick(run)[1] if path.endswith(TENSORS)]:
            path = self._rng.choice(files)
            self._torn.add(data := contents(path, self._tag())[:5000])
            self._do(*put(path, data))
            if self._rng.random() < 0.7:
                self._train(run)

    def _cannot_load(self, run, save):
        files = {path: (self.plain / path).read_bytes() for path in self._files(run, save)}
        names = {os.path.basename(path) for path in files}
        listed = {".metadata"} if any(".distcp" in name for name in names) else set()
        for path, data in files.items():
            if path.endswith(".index.json"):
                listed |= set(json.loads(data)["weight_map"].values())
            elif path.endswith("/.metadata"):
                listed |= {name for rank in range(3) if (name := f"__{rank}_0.distcp").encode() in data}
        return not listed <= names or not self._torn.isdisjoint(files.values())

    def _named(self, run):
        """Return the saves that the pointer or the link `best` names."""
        top = self.plain / run.path
        step = run.habit.pointed_at(top) if run.habit.pointer else None
        names = set(run.habit.places(step) if step else [])
        names |= {os.readlink(top / "best")} if (top / "best").is_symlink() else set()
        return [save for save in run.saves if names & set(save.places)]

    def _avoid_the_exception(self, run):
        """Remove each save that provably cannot load, if it may be the newest and follow a good one."""
        for save in reversed(list(run.saves)):
            later = [each for each in run.saves[run.saves.index(save) + 1 :] if each.step > save.step]
            is_old = any(not each.renamed and not each.edited for each in later) and save not in self._named(
                run
            )
            is_first = run.count == 1 and run.alone and not self._torn
            if self._cannot_load(run, save) and not is_first and (save.renamed or not is_old):
                self._remove(run, save)

    def pruning_faults(self, found):
        """Say what is wrong with `found`, the tree after a prune that keeps the last few."""
        rest, faults = dict(self.trees[-1]), []
        for run in self._runs:
            series = [save for save in run.saves if not save.renamed and not self._cannot_load(run, save)]
            with_tensors = [
                save for save in series if any(p.endswith(TENSORS) for p in self._files(run, save))
            ]
            newest = series[-KEEP:] if run.in_order else series[-1:] if run.is_plain else []
            kept = newest + self._named(run)
            sure = run.in_order and run.alone and run.is_plain and run.habit.kind.startswith("step")
            for save in run.saves:
                tops = [f"{run.path}/{place}" for place in save.places]
                own = {path for path in rest if any(f"{path}/".startswith(f"{top}/") for top in tops)}
                if not own & found.keys():
                    faults += [f"{tops[0]} is gone, though the rule keeps it"] * (save in kept)
                    rest = {path: each for path, each in rest.items() if path not in own}
                elif sure and save not in kept and save in with_tensors[:-KEEP]:
                    faults.append(f"{tops[0]} is left, though the rule does not keep it")
        return faults + differences(found, rest)

    def __str__(self):
        return "".join(f"  {habit}\n" for habit in self.habits).rstrip() + described(self.jobs)


def check(stage, seeds):
    """Return what went wrong, by seed."""
    cases = {seed: Case(seed, stage.top / "plain") for seed in seeds}
    failures, said = {}, ""

    def note(after, faults_of):
        for seed, case in cases.items():
            if seed not in failures and (faults := faults_of(case)):
                told = "".join(f"\n  {line}" for line in lines_about(case.name, said))
                failures[seed] = f"after {after}, {'; '.join(faults[:6])}{told}\n{case}"

    def compare(after, top, expected):
        note(after, lambda case: differences(tree(top / case.name), expected(case)))

    for number in range(JOBS):
        stage.play([stage.command(c.jobs[number], c.name) for c in cases.values() if c.jobs[number]])

        def plain(case, number=number):
            return case.trees[number]

        compare(f"job {number + 1}", stage.dir, plain)
        compare(f"job {number + 1} and a restore", stage.restore(), plain)
        for new_store in ((), (False,), (True,), (False, True))[number]:
            said = stage.remount(new_store)
            compare(
                f"job {number + 1} and a mount on {'a new' if new_store else 'the same'} store",
                stage.dir,
                plain,
            )

    said = stage.change("prune", stage.dir, "--keep-last", KEEP, "--verbose", code=None).stderr
    pruned = {case: tree(stage.dir / case.name) for case in cases.values()}
    note(f"prune --keep-last {KEEP}", lambda case: case.pruning_faults(pruned[case]))
    said = stage.remount()
    compare("a prune and a remount", stage.dir, pruned.get)
    compare("a prune and a restore", stage.restore(), pruned.get)
    return failures
