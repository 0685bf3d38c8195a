"""Tell from names alone whether a directory or a file is one checkpoint.

To take a run for a checkpoint is the worse mistake: its checkpoints would be pruned or set aside as one.
So a directory needs a name or a file that only checkpoints have, and nothing in it that runs have.
"""

from ckptfs_lifecycle.layouts import names, pointer_files
from ckptfs_lifecycle.layouts.frameworks import LAYOUTS
from ckptfs_lifecycle.layouts.model import Directory, Evidence, Found, Has

_RUN_ENTRIES = (
    *("checkpoints", "ckpts", "events.out.", "wandb", "runs"),
    *(entry for layout in LAYOUTS for entry in layout.run_entries),
)
_WITH_FILES = [layout for layout in LAYOUTS if layout.recognize_file]
_COUNTER_WORDS = ("checkpoint", "ckpt", "step", "global_step", "iter", "epoch")


def directory(run: str, name: str, has: Has) -> Found | None:
    """Return the directory `name` in `run` as a checkpoint of the layout with the strongest evidence."""
    candidate = Directory(run, name, names.final_name(name), has)
    claims = ((layout.recognize(candidate), layout) for layout in reversed(LAYOUTS))
    evidence, layout = max(claims, key=lambda claim: claim[0])
    if evidence in (Evidence.NONE, Evidence.RUN) or (evidence < Evidence.CERTAIN and _is_run(candidate)):
        return None
    series, step, *_ = names.parse(candidate.final_name)
    staging = candidate.final_name != name
    return Found(candidate.path, run, layout.name, layout.series or series, step, staging)


def file(run: str, name: str, has: Has) -> Found | None:
    """Return the loose file `name` in `run` as a checkpoint."""
    claims = (one.name for one in _WITH_FILES if one.recognize_file and one.recognize_file(run, name, has))
    layout = next(claims, "file" if names.is_checkpoint_file(name) else None)
    if layout is None or name in pointer_files.copied_pointers():
        return None
    series, step, *_ = names.parse(name)
    return Found(f"{run}/{name}" if run else name, run, layout, series, step, False)


def _is_run(candidate: Directory) -> bool:
    """Whether the directory holds logs or numbered checkpoints, as only a run does."""
    if any(map(candidate.holds, _RUN_ENTRIES)):
        return True
    for word in filter(candidate.holds, _COUNTER_WORDS):
        for prefix in (word, f"{word}-", f"{word}_", f"{word}="):
            ranks = word in ("checkpoint", "ckpt") and candidate.holds(f"{prefix}0.")
            if candidate.holds_numbered(prefix) and not ranks and not candidate.holds_own_number(prefix):
                return True
    return False
