"""The ways in which a training script may save, and the calls that one save makes."""

import os
import re
from dataclasses import dataclass

from support.judging.calls import SCRATCH, STAGING, interleaved, put
from support.judging.stand_ins import TENSORS, files_of_save

TRAINER = ("config.json", "model.safetensors", "training_args.bin", "optimizer.pt", "scheduler.pt")
SHARDS = ("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")
FILES = {
    "one": ((), ("model.pt",)),
    "pair": ((), ("model.safetensors", "optimizer.pt")),
    "own": ((), ("config.yaml", "net.pth", "ema.pth", "opt.pth", "meta.json")),
    "numpy": ((), ("params.npz", "opt_state.npz")),
    "nested": ((), ("actor/model.pt", "actor/optim.pt", "critic/model.pt", "data.pt")),
    "trainer": ((), (*TRAINER, "rng_state.pth", "trainer_state.json")),
    "sharded": ((), (*SHARDS, "model.safetensors.index.json", "optimizer.pt")),
    "accelerate": (("random_states_{rank}.pkl",), ("model.safetensors", "optimizer.bin")),
    "ranks": (("model.rank{rank}.safetensors", "optim.rank{rank}.pt"), ()),
    "rank-folders": (("rank_{rank}/state.pt",), ("meta.json",)),
    "dcp": (("__{rank}_0.distcp",), (".metadata",)),
}
"""What is in a directory: the files that each rank writes, and those that the first writes after them."""
NAMES = {
    "step directory": (
        "step_{n}",
        "checkpoint-{n}",
        "epoch-{n:04}",
        "iter_{n:07}",
        "global_step_{n}",
        "ckpt_{n}",
    ),
    "bare number": ("{n}", "{n:06}"),
    "fixed directory": ("last", "latest", "checkpoint"),
    "step file": (
        "model-step{n}.safetensors",
        "ckpt_{n}.pt",
        "epoch=0-step={n}.ckpt",
        "weights-epoch{n:03}.npz",
    ),
    "step file a rank": (
        "step_{n}_rank{rank}.pt",
        "ep0-ba{n}-rank{rank}.pt",
        "rank{rank}-step{n}.safetensors",
    ),
    "fixed file": ("last.pt", "model.safetensors", "checkpoint.pth", "last.ckpt"),
    "fixed file a rank": ("model.rank{rank}.safetensors", "state_rank_{rank}.pt"),
}
KINDS = (*NAMES, *["step directory"] * 4, "fixed directory")
TRACKER = "latest_checkpointed_iteration.txt"
POINTERS = ("latest", "latest.txt", "last_checkpoint", TRACKER, "resume_from.txt")
CALLBACKS = ("eval_results.json", "value_head.safetensors", "rewrite")
FROZEN = "backbone.safetensors"


@dataclass(frozen=True)
class Habit:
    kind: str
    name: str
    ranks: int = 1
    files: str | None = None
    scratch: str | None = None
    staging: str | None = None
    lock: str | None = None
    marker: str | None = None
    pointer: str | None = None
    pointer_by: str = "write"
    """Or "rename", "link" or "link and rename"."""
    callback: str | None = None
    frozen: bool = False
    records_step: bool = False

    @classmethod
    def drawn(cls, rng):
        def maybe(chance, options):
            return rng.choice(options) if rng.random() < chance else None

        kind = rng.choice(KINDS)
        name = rng.choice(NAMES[kind])
        files = None if "file" in kind else rng.choice(list(FILES))
        name = "checkpoint-{n}" if files == "trainer" and "{n" in name else name
        ranks = rng.randint(1 + ("rank" in name), 3) if "rank" in name or (files and FILES[files][0]) else 1
        more = {
            "scratch": maybe(0.25, SCRATCH if ranks == 1 else SCRATCH[:5]),
            "records_step": rng.random() < 0.3,
        }
        if files:
            more |= {"staging": maybe(0.25, STAGING), "lock": maybe(0.15, (".lock", "SAVING", "save.lock"))}
            more |= {"marker": maybe(0.3, ("DONE", "_SUCCESS", "COMMIT")), "callback": maybe(0.25, CALLBACKS)}
            more["frozen"] = kind == "fixed directory" and not more["staging"] and rng.random() < 0.4
        if "{n" in name and "rank" not in name and (pointer := maybe(0.4, POINTERS)):
            ways = (
                ("write", "rename", "link", "link and rename") if pointer == "latest" else ("write", "rename")
            )
            more |= {"pointer": pointer, "pointer_by": rng.choice(ways)}
        return cls(kind, name, ranks, files, **more)

    @property
    def fixed(self):
        return "{n" not in self.name

    def places(self, step):
        """Return the names that a save has in its run: a directory, or a file for each rank."""
        return sorted({self.name.format(n=step, rank=rank) for rank in range(self.ranks)})

    def step_of(self, name):
        """Return the step in a name that this habit gives, or None."""
        pattern = re.sub(r"\\{n.*?\\}", r"(\\d+)", re.escape(self.name)).replace(r"\{rank\}", r"\d")
        return int(found[1]) if not self.fixed and (found := re.fullmatch(pattern, name)) else None

    def state(self, step, tag):
        """Return the rank and the content of each file that a resume needs, by its path in the run."""
        each, first = FILES[self.files] if self.files else ((self.name,), ())
        writers = {name.format(n=step, rank=rank): rank for rank in range(self.ranks) for name in each}
        writers |= dict.fromkeys(first, 0)
        files = files_of_save(writers, tag, step if self.records_step or self.files == "trainer" else None)
        folder = f"{self.places(step)[0]}/" if self.files else ""
        return {folder + name: (writers[name], data) for name, data in files.items()}

    def writing(self, rng, run, step, tag):
        """Return the calls after which the save's state is in place."""
        final = f"{run}/{self.places(step)[0]}" if self.files else run
        folder = f"{run}/{self.staging.format(self.places(step)[0])}" if self.staging else final
        calls = [(0, "remove", folder)] if self.staging else []
        calls += [(0, "mkdir", folder)]
        calls += [(0, "remove", f"{folder}/{self.marker}")] if self.marker and self.fixed else []
        calls += put(f"{folder}/{self.lock}", b"") if self.lock else []
        by_rank, after = [[] for _ in range(self.ranks)], []
        for path, (rank, data) in self.state(step, tag).items():
            name = path.partition("/")[2] if self.files else path
            own = after if self.files and name in FILES[self.files][1] else by_rank[rank]
            own += [(rank, "mkdir", f"{folder}/{os.path.dirname(name)}")] if "/" in name else []
            own += put(f"{folder}/{name}", data, rank, self.scratch)
        calls += interleaved(rng, by_rank) + after
        calls += [(0, "remove", f"{folder}/{self.lock}")] if self.lock else []
        if self.staging:
            calls += put(f"{folder}/{self.marker}", b"") if self.marker else []
            calls += [(0, "remove", final), (0, "rename", folder, final)]
        return calls

    def committing(self, run, step):
        """Return the calls that write the marker and the pointer."""
        place = self.places(step)[0]
        calls = put(f"{run}/{place}/{self.marker}", b"") if self.marker and not self.staging else []
        return calls + (self.pointing(run, step) if self.pointer else [])

    def pointing(self, run, step):
        path, place = f"{run}/{self.pointer}", self.places(step)[0]
        if self.pointer_by == "link":
            return [(0, "remove", path), (0, "symlink", path, place)]
        if self.pointer_by == "link and rename":
            return [
                (0, "remove", f"{path}.tmp"),
                (0, "symlink", f"{path}.tmp", place),
                (0, "rename", f"{path}.tmp", path),
            ]
        text = str(step) if self.pointer == TRACKER else place
        return put(path, text.encode(), scratch="{}.tmp" if self.pointer_by == "rename" else None)

    def pointed_at(self, run):
        """Return the step that the pointer in the directory `run` names, or None."""
        path = run / self.pointer
        text = os.readlink(path) if path.is_symlink() else path.read_text() if path.is_file() else ""
        return (
            (int(text) if text.strip().isdigit() else None)
            if self.pointer == TRACKER
            else self.step_of(text.strip())
        )

    def called_back(self, step, tag):
        """Return the file that a callback writes after the save, by its path in the run."""
        if not self.callback:
            return {}
        path = f"{self.places(step)[0]}/{self.callback}"
        if self.callback == "rewrite":
            path = next(path for path in self.state(step, tag) if path.endswith(TENSORS))
        return files_of_save(
            [path], f"{tag}.cb", step if self.records_step or self.files == "trainer" else None
        )

    def __str__(self):
        chosen = {key: value for key, value in vars(self).items() if value}
        return ", ".join(f"{key}={value}" for key, value in chosen.items())
