"""The lists in offered/, each a set of (subject, fact).

In a file, lines that begin with `== ` name subjects, and each line below them is a fact about them all.
"""

from collections import defaultdict
from pathlib import Path

FOLDER = Path(__file__).with_name("offered")
_SUBJECT = "== "


def read(name):
    pairs, subjects, in_heading = set(), [], False
    for line in filter(None, (FOLDER / f"{name}.txt").read_text().splitlines()):
        if line.startswith(_SUBJECT):
            subjects = [*(subjects if in_heading else []), line.removeprefix(_SUBJECT)]
        else:
            pairs |= {(subject, line) for subject in subjects}
        in_heading = line.startswith(_SUBJECT)
    return pairs


def write(name, pairs):
    subjects_of, groups = defaultdict(list), defaultdict(list)
    for subject, fact in sorted(pairs):
        subjects_of[fact].append(subject)
    for fact, subjects in sorted(subjects_of.items()):
        groups[tuple(subjects)].append(fact)
    blocks = ([*(_SUBJECT + each for each in subjects), *facts] for subjects, facts in sorted(groups.items()))
    (FOLDER / f"{name}.txt").write_text("\n\n".join(map("\n".join, blocks)) + "\n")
