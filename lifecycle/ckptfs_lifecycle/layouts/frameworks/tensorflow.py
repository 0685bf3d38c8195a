"""TensorFlow: loose data files and an index with one prefix, and a `checkpoint` file that names it."""

import posixpath
import re

from ckptfs_lifecycle.layouts import names
from ckptfs_lifecycle.layouts.model import Has, Layout, PointerFile, PointerForm

_NEWEST = re.compile(r'model_checkpoint_path: *"([^"\n]+)"')
_KEPT = re.compile(r'all_model_checkpoint_paths: *"([^"\n]+)"')
_TIME = re.compile(r"all_model_checkpoint_timestamps: *\S+")
_PRESERVED = re.compile(r"last_preserved_timestamp: *\S+")


def recognize_file(run: str, name: str, has: Has) -> bool:
    """Search indexes end in .index too, so an index needs its data beside it or a checkpoint's name."""
    suffix = names.TENSORFLOW.search(name)
    if suffix is None or name.startswith(".") or names.is_temporary(name):
        return False
    prefix = name[: suffix.start()]
    return suffix[1].startswith("data-") or "ckpt" in prefix or has(run, f"{prefix}.data-00000-of-")


def read_pointer(text: str) -> str | None:
    return f"{newest[1]}.index" if (newest := _NEWEST.match(text)) else None


def write_pointer(checkpoint: str, old: str) -> str:
    """Name the checkpoint, and keep the list of those before it, by which a manager deletes old ones."""
    newest = _NEWEST.match(old)
    path = posixpath.join(
        posixpath.dirname(newest[1]) if newest else "", names.TENSORFLOW.sub("", checkpoint)
    )
    kept = _KEPT.findall(old)
    count = kept.index(path) + 1 if path in kept else 0
    lines = [f'model_checkpoint_path: "{path}"']
    lines += [f'all_model_checkpoint_paths: "{each}"' for each in kept[:count] or [path]]
    return "\n".join([*lines, *_TIME.findall(old)[:count], *_PRESERVED.findall(old), ""])


LAYOUT = Layout(
    "tensorflow",
    recognize_file=recognize_file,
    pointers=(PointerFile("checkpoint", form=PointerForm(read_pointer, write_pointer)),),
)
