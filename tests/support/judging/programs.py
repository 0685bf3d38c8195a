"""The file calls of ten training programs, and the rule by which each resumes.

The programs are not run. Their calls were written down from reading their source, and the files are
stand-ins. Each program saves `SAVES` times, and all but the third save improve its metric.
"""

import io
import json
import os
import random
import re
from functools import cache

from support.judging.calls import put
from support.judging.stand_ins import contents, files_of_save

SAVES = 4
BEST = (1, 2, 4)


def tensors(name, n):
    return contents(name, f"t:{n}", 2000)


def remove(*paths):
    return [(0, "remove", path) for path in paths]


def relink(path, target):
    return [*remove(path), (0, "symlink", path, target)]


def read(run, *paths):
    return [(run / path).read_bytes() if (run / path).is_file() else None for path in paths]


def numbered(run, pattern):
    """Return the names that match, by rising number."""
    found = filter(None, (re.fullmatch(pattern, name) for name in os.listdir(run)))
    return [match[0] for match in sorted(found, key=lambda match: int(match[1]))]


class Program:
    """By default a save is one file, and a resume reads the first of `resumes_from` that exists."""

    resumes_from = ()
    pruned = ()
    """What `prune --keep-last 2` takes after a run to the end."""

    def save(self, n):
        """Return the calls of the nth save, with its rotation."""
        raise NotImplementedError

    def end(self):
        """Return the calls that follow the last save."""
        return []

    def is_unhealed(self, call, synced):
        """Whether a kill just after this call is known to leave a resume what a plain disk would."""
        return False

    def costs_a_save(self, call):
        """Whether a kill just after this call is known to set aside a save that would load."""
        return False

    def whole(self, n):
        return tensors("state.pt", n)

    def state(self, n):
        """Return what a resume from the nth save reads."""
        return [self.whole(n)]

    def resume(self, run):
        """Return what a restarted job reads, or None if it starts from the beginning."""
        return next((read(run, name) for name in self.resumes_from if (run / name).exists()), None)


class Timm(Program):
    """`CheckpointSaver`: the old name goes before the rename, and the other names are hard links."""

    resumes_from = ("last.pth.tar",)
    pruned = ("checkpoint-1.pth.tar",)

    def whole(self, n):
        """The file records the number in its name."""
        return contents("state.pt", f"t:{n}", 2000, step=n - 1)

    def save(self, n):
        last = "last.pth.tar"
        calls = put("summary.csv", b"%d,0.5\n" % n, mode="a") + put("tmp.pth.tar", self.whole(n))
        calls += [*remove(last), (0, "rename", "tmp.pth.tar", last)]
        calls += remove("checkpoint-0.pth.tar") * (n == 4)
        calls += [(0, "link", last, f"checkpoint-{n - 1}.pth.tar")]
        return calls + [*remove("model_best.pth.tar"), (0, "link", last, "model_best.pth.tar")] * (n in BEST)


class Fairseq(Program):
    """Only the first name is renamed into place. The others are copied over, and then the oldest goes."""

    resumes_from = ("checkpoint_last.pt",)
    pruned = ("checkpoint2.pt",)

    def save(self, n):
        calls = put(f"checkpoint{n}.pt", self.whole(n), scratch="{}.tmp")
        calls += put("checkpoint_best.pt", self.whole(n)) * (n in BEST)
        return calls + put("checkpoint_last.pt", self.whole(n)) + remove(f"checkpoint{n - 3}.pt") * (n > 3)


class MMEngine(Program):
    """`CheckpointHook` deletes first, and writes the epoch's file a second time after a new best."""

    keep = 3
    pruned = ("epoch_2.pth",)

    def save(self, n):
        epoch = put(f"epoch_{n}.pth", self.whole(n)) + put("last_checkpoint", b"/mnt/run/epoch_%d.pth" % n)
        calls = remove(f"epoch_{n - self.keep}.pth") * (n > self.keep) + epoch
        if n in BEST:
            calls += remove(*[f"best_accuracy_top1_epoch_{old}.pth" for old in BEST if old < n][-1:])
            calls += put(f"best_accuracy_top1_epoch_{n}.pth", tensors("weights.pt", n)) + epoch
        return calls

    def resume(self, run):
        pointer = run / "last_checkpoint"
        return read(run, os.path.basename(pointer.read_text().strip())) if pointer.exists() else None


class MMEngineKeepingOne(MMEngine):
    keep, pruned = 1, ()


class Espnet(Program):
    """The state is overwritten in place. Each epoch's weights follow, and links to them."""

    resumes_from = ("checkpoint.pth",)

    def save(self, n):
        weights = f"{n}epoch.pth"
        calls = put("checkpoint.pth", self.whole(n)) + put(weights, tensors("weights.pt", n))
        calls += relink("latest.pth", weights) + relink("valid.acc.best.pth", weights) * (n in BEST)
        return calls + remove("1epoch.pth") * (n == 4)


class NnUNet(Program):
    """Three fixed names, each written in place. The final one replaces the latest."""

    resumes_from = ("checkpoint_final.pth", "checkpoint_latest.pth", "checkpoint_best.pth")

    def save(self, n):
        if n == SAVES:
            return put("checkpoint_final.pth", self.whole(n)) + remove("checkpoint_latest.pth")
        calls = put("checkpoint_latest.pth", self.whole(n))
        calls += put("checkpoint_best.pth", self.whole(n)) * (n in BEST)
        return calls + put("progress.png", b"\x89PNG %d" % n)


class KerasBackup(Program):
    """`BackupAndRestore` copies its two files aside and overwrites them. At the end it removes them all."""

    names = ("latest.weights.h5", "training_metadata.json")

    @staticmethod
    @cache
    def _weights(n):
        import h5py

        with h5py.File(buffer := io.BytesIO(), "w") as file:
            file["w"] = list(random.Random(n).randbytes(300))
        return buffer.getvalue()

    def state(self, n):
        return [self._weights(n), json.dumps({"epoch": n, "batch": 0}).encode()]

    def save(self, n):
        calls = [(0, "mkdir", "backup")] * (n == 1)
        for mark, saved in [("_", n - 1), ("", n)][n == 1 :]:
            for name, data in zip(self.names, self.state(saved), strict=True):
                calls += put(f"backup/{mark}{name}", data)
        return calls

    def end(self):
        return remove("backup")

    def is_unhealed(self, call, synced):
        """Nothing ties the two files together, so new weights may be left beside an old or torn epoch."""
        _, verb, path, *_ = call
        return path == "backup/training_metadata.json" or (
            path == "backup/latest.weights.h5" and verb != "open"
        )

    def resume(self, run):
        found = read(run / "backup", *self.names)
        if found[0] is not None and found[0] not in map(self._weights, range(1, SAVES + 1)):
            return read(run / "backup", *(f"_{name}" for name in self.names))
        return found if any(data is not None for data in found) else None


class OpenClip(Program):
    """With `--delete-previous-checkpoint` and `--resume latest`, which takes the highest epoch."""

    def save(self, n):
        return put(f"epoch_{n}.pt", self.whole(n)) + remove(f"epoch_{n - 1}.pt") * (n > 1)

    def resume(self, run):
        return read(run, *numbered(run, r"epoch_(\d+)\.pt")[-1:]) or None


class Sharded(Program):
    """A save is a directory."""

    def files(self, n):
        """Return the content of each file that a resume reads, in the order of writing."""
        raise NotImplementedError

    def state(self, n):
        return list(self.files(n).values())

    def load(self, folder):
        return read(folder, *self.files(1))


class OpenClipSharded(Sharded):
    """With `--save-most-recent` under FSDP: the old directory is renamed away, and the new one into place."""

    def files(self, n):
        return files_of_save(["__0_0.distcp", "__1_0.distcp", ".metadata"], f"t:{n}")

    def save(self, n):
        calls = [(0, "mkdir", "_tmp_latest")]
        for name, data in self.files(n).items():
            scratch = "{}.tmp" if name == ".metadata" else None
            calls += put(f"_tmp_latest/{name}", data, int("__1" in name), scratch)
        calls += [(0, "rename", "epoch_latest", "_trash_latest")] * (n > 1)
        calls += [(0, "rename", "_tmp_latest", "epoch_latest")]
        return calls + remove(*(f"_trash_latest/{name}" for name in self.files(n)), "_trash_latest") * (n > 1)

    def is_unhealed(self, call, synced):
        """A save comes back under its name only if the mount had time to see it there."""
        return not synced and call[1:3] == ("rename", "epoch_latest")

    def resume(self, run):
        return self.load(run / "epoch_latest") if (run / "epoch_latest").is_dir() else None


class SpeechBrain(Sharded):
    """Directories named by the time. The file that makes one a checkpoint comes first, and some are text."""

    pruned = ("CKPT+2026-03-01+10-30-00+00",)

    def files(self, n):
        return {
            "CKPT.yaml": b"# yamllint disable\nend-of-epoch: true\nunixtime: %d\n" % n,
            "model.ckpt": tensors("model.ckpt", n),
            "counter.ckpt": b"%d" % n,
            "brain.ckpt": b"step: %d\n" % n,
            "optimizer.ckpt": tensors("optimizer.ckpt", n),
        }

    def _folder(self, n):
        return f"CKPT+2026-03-01+{8 + n:02}-30-00+00"

    def save(self, n):
        calls = [(0, "mkdir", self._folder(n))]
        for name, data in self.files(n).items():
            calls += put(f"{self._folder(n)}/{name}", data)
        old = self._folder(n - 3)
        return calls + remove(*(f"{old}/{name}" for name in reversed(self.files(n))), old) * (n > 3)

    def resume(self, run):
        """It parses the `CKPT.yaml` of every directory, and takes the latest."""
        found = sorted(run.glob("CKPT*/CKPT.yaml"))
        if not all(path.read_bytes().endswith(b"\n") for path in found):
            return []
        return self.load(found[-1].parent) if found else None


class OlmoCore(Sharded):
    """It renames `stepN-tmp`, and only then commits. A rotation takes the commit away first.

    A callback adds `config.json`. A resume does not need that, but ckptfs cannot know, so it counts here.
    """

    in_background = False
    pruned = ("step200",)

    def files(self, n):
        shards = [f"model_and_optim/{name}" for name in ("__0_0.distcp", "__1_0.distcp", ".metadata")]
        files = files_of_save(["train/rank0.pt", "train/rank1.pt", *shards], f"t:{n}")
        return files | {".metadata.json": b'{"ephemeral": false}', "config.json": b'{"seed": 1}'}

    def save(self, n):
        final = f"step{100 * n}"
        folder, calls = f"{final}-tmp", []
        for name, data in self.files(n).items():
            if name == ("model_and_optim/__0_0.distcp" if self.in_background else ".metadata.json"):
                calls, folder = [*calls, (0, "rename", folder, final)], final
            if name.endswith(("rank0.pt", "__0_0.distcp")):
                calls += [(0, "mkdir", os.path.dirname(f"{folder}/{name}"))]
            suffix = ".tmp" if name.endswith("/.metadata") else ".distcp" * name.endswith(".distcp")
            scratch = None if name.startswith("train") else f"tmpk3_x9a{n}{len(calls) % 10}{suffix}"
            calls += put(f"{folder}/{name}", data, int("1" in name), scratch)
        old = f"step{100 * (n - 3)}"
        return calls + remove(f"{old}/.metadata.json", f"{old}/train", old) * (n > 3)

    def resume(self, run):
        needed = ("train/rank0.pt", "model_and_optim/.metadata", ".metadata.json")
        found = [name for name in numbered(run, r"step(\d+)") if None not in read(run / name, *needed)]
        return self.load(run / found[-1]) if found else None


class OlmoCoreAsync(OlmoCore):
    """The directory has its final name before any weights are in it."""

    in_background = True


class Nanotron(Sharded):
    """Bare numbers with a folder for each part. A file follows the pointer, which is overwritten."""

    pruned = ("10", "20")

    def files(self, n):
        place = "pp-0-of-1_tp-0-of-1_exp-0-of-1"
        names = [
            "config.yaml",
            "model/model/lm_head/pp_block/model_weight_pp-rank-0-of-1_tp-rank-0-of-1.safetensors",
            "optimizer/optimizer_config.json",
            f"optimizer/optimizer_{place}.pt",
            f"lr_scheduler/lr_scheduler_{place}.pt",
            "checkpoint_metadata.json",
            "random/tp-0-of-1_dp-0-of-1_pp-0-of-1.pt",
        ]
        return files_of_save(names, f"t:{n}")

    def save(self, n):
        calls = []
        for name, data in self.files(n).items():
            made = (0, "mkdir", os.path.dirname(f"{10 * n}/{name}"))
            calls += [made] * (made not in calls) + put(f"{10 * n}/{name}", data)
        return calls + put("latest.txt", b"%d" % (10 * n)) + put(f"{10 * n}/model_config.json", b'{"a": 1}')

    def costs_a_save(self, call):
        """The save then has an empty file that was never closed."""
        return call[1] == "open" and call[2].endswith("/model_config.json")

    def resume(self, run):
        if not (pointer := run / "latest.txt").exists():
            return None
        return self.load(run / text) if (text := pointer.read_text().strip()).isdigit() else []


PROGRAMS = {
    "timm": Timm(),
    "fairseq": Fairseq(),
    "mmengine": MMEngine(),
    "mmengine-keeping-one": MMEngineKeepingOne(),
    "espnet": Espnet(),
    "nnunet": NnUNet(),
    "keras-backup": KerasBackup(),
    "openclip": OpenClip(),
    "openclip-sharded": OpenClipSharded(),
    "speechbrain": SpeechBrain(),
    "olmo-core": OlmoCore(),
    "olmo-core-async": OlmoCoreAsync(),
    "nanotron": Nanotron(),
}
