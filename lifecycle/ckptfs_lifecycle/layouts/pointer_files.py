"""Files and links that name the checkpoint to resume from."""

import os
import posixpath
import re
from typing import Literal

from ckptfs_lifecycle.layouts import names
from ckptfs_lifecycle.layouts.model import Listing, Node, Pointer

TRACKER = "latest_checkpointed_iteration.txt"
_TEXT = re.compile(r"latest_universal|(?:latest|last|best)(?:[-_](?:checkpoint|ckpt|step))?(?:\.txt)?")
_LINK = names.words("last|latest|best|current|final|checkpoint|ckpt")
_EXPECTED = {"deepspeed": "latest", "megatron": TRACKER, "lightning-last": "last.ckpt"}
_MAX_TEXT = 4096


def pointers(run: Listing) -> list[Pointer]:
    """Return the pointers among a run's direct children, also those that are empty or dangle."""
    found = []
    for name, node in sorted(run.items()):
        if node.kind == "link":
            target = _name_in(run, node.target or "", name)
            # A link such as `data` or `pretrained.pt` that leads out of the run is none of our business.
            if target in run or _LINK.search(name):
                found.append(Pointer(name, target, "link"))
        elif is_pointer_name(name) and (text := _line(node)) is not None:
            found.append(Pointer(name, _text_target(run, name, text), "text"))
    return found


def is_pointer_name(name: str) -> bool:
    """Whether a file of this name is a pointer, if it holds one line of text."""
    return name == TRACKER or _TEXT.fullmatch(name) is not None


def pointer_text(pointer: str, checkpoint: str, old: bytes = b"") -> bytes:
    """Return the content that makes a text pointer name `checkpoint`, in the style of its `old` content."""
    step = names.parse(checkpoint).step
    was = os.fsdecode(old).strip()
    if step is not None and (pointer == TRACKER or (was.isdigit() and pointer != "latest")):
        return str(step).encode()
    return os.fsencode(posixpath.join(posixpath.dirname(was.rstrip("/")), checkpoint))


def expected_pointer(layout: str) -> str | None:
    """Given a verdict's layout, return the pointer without which its framework starts from nothing."""
    return _EXPECTED.get(layout)


def pointer_kind(pointer: str) -> Literal["text", "link"]:
    """Say how to make an expected pointer that is missing."""
    return "link" if pointer.endswith(".ckpt") else "text"


def _line(node: Node) -> str | None:
    if node.kind != "file" or node.size > _MAX_TEXT:
        return None
    text = os.fsdecode(bytes(node.read(0, node.size))).strip("\0").lstrip("\ufeff").strip()
    return text if text.isprintable() and not text.startswith(("{", "[")) else None


def _text_target(run: Listing, name: str, text: str) -> str:
    if not re.fullmatch(r"[0-9]{1,18}", text):
        return _name_in(run, text, name)
    if name == TRACKER:
        return f"iter_{int(text):07d}"
    at_step = (child for child in sorted(run) if names.parse(child).step == int(text))
    return text if text in run else next(at_step, text)


def _name_in(run: Listing, path: str, pointer: str) -> str:
    """Find the child that `path` leads to. The mount may have moved since an absolute one was written."""
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if not parts:
        return ""
    if not path.startswith(("/", "..")) and parts[0] in run:
        return parts[0]
    return next((part for part in parts[:-3:-1] if part in run and part != pointer), parts[-1])
