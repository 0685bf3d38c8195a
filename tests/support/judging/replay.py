"""Playing the calls of programs.py, to the end or up to a kill, and judging what a resume then finds."""

from itertools import accumulate, chain

from support.judging.player import Calls
from support.judging.programs import PROGRAMS, SAVES
from support.judging.stage import lines_about

STEPS = range(1, SAVES + 1)
AFRESH, TORN = 0, -1


def calls_of(name):
    """Return the calls of all the program's saves."""
    return [call for n in STEPS for call in PROGRAMS[name].save(n)]


def resumed(name, run):
    """Return the number of the save that a restarted job loads, or AFRESH, or TORN for any other bytes."""
    program = PROGRAMS[name]
    found = program.resume(run)
    return AFRESH if found is None else next((n for n in STEPS if found == program.state(n)), TORN)


def on_a_disk(name, calls, run):
    """Make the calls in a plain directory. Return what a resume finds at first, and after each call."""
    run.mkdir(parents=True)
    player, found = Calls(run), [AFRESH]
    for _, call, *arguments in calls:
        getattr(player, call)(*arguments)
        found.append(resumed(name, run))
    return found


def _killed_after(name, count, synced):
    starts = set(accumulate(len(PROGRAMS[name].save(n)) for n in STEPS)) if synced else ()
    made = ([(0, "pause")] * (at in starts) + [call] for at, call in enumerate(calls_of(name)[:count]))
    return [*chain.from_iterable(made), (0, "die")]


def kill_faults(stage, kills, synced):
    """Kill each program after each of the given numbers of calls. Return what went wrong, by case.

    A resume must get at least the newest save that it could have loaded from a disk at any time before the
    kill. If there was none, it may start afresh, or be warned. With `synced`, each save is uploaded before
    the next begins. Otherwise the saves follow each other at once.
    """
    cases = {f"{name}@{count}": (name, count) for name, counts in kills.items() for count in counts}
    disk = {name: on_a_disk(name, calls_of(name), stage.top / "disk" / name) for name in kills}
    stage.play_calls({case: [_killed_after(*which, synced)] for case, which in cases.items()})
    stage.node.umount()
    faults = {}
    for where, node in {"the same store": stage.node, "a new store": stage.twin()}.items():
        said = node.mount().stderr
        for case, (name, count) in cases.items():
            found, least = resumed(name, node / case), max(disk[name][: count + 1])
            last, told = calls_of(name)[count - 1], lines_about(case, said)
            least -= least > 1 and PROGRAMS[name].costs_a_save(last)
            is_known = PROGRAMS[name].is_unhealed(last, synced) and found == disk[name][count] and not told
            if found < least and (least or not told) and not is_known:
                got = {AFRESH: "nothing", TORN: "no whole save"}.get(found, f"save {found}")
                faults.setdefault(case, f"after {last[1:3]}, {where} gives {got}, not save {least}: {told}")
        node.clear()
    return faults
