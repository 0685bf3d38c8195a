"""Pointers: the files and links that name the checkpoint to resume from.

Every rule about their names is here. A framework declares its own pointers in its `Layout`.
"""

import os
import posixpath
import re
from typing import Literal

from ckptfs_lifecycle.layouts import names
from ckptfs_lifecycle.layouts.frameworks import LAYOUTS
from ckptfs_lifecycle.layouts.model import Listing, Node, Pointer, PointerFile

_DECLARED = [pointer for layout in LAYOUTS for pointer in layout.pointers]
_OF_FRAMEWORKS = {pointer.name: pointer for pointer in _DECLARED if not pointer.copy_of}
_COPIES = {pointer.name: pointer.copy_of for pointer in _DECLARED if pointer.copy_of}
_NEWEST = ("last", "latest")
_WORDS = (*_NEWEST, "best")
_TEXT = re.compile(rf"(?:{'|'.join(_WORDS)})(?:[-_](?:checkpoint|ckpt|step))?(?:\.txt)?")
_LINK = names.words("|".join((*_WORDS, "current", "final", "checkpoint", "ckpt")))
_MAX_TEXT = 4096


def pointers(run: Listing) -> list[Pointer]:
    """Return the pointers among a run's direct children, also those that are empty or dangle."""
    found = []
    for name, node in sorted(run.items()):
        if node.kind == "link":
            target = _name_in(run, node.target or "", name)
            # A link such as `data` or `pretrained.pt` that leads out of the run is no pointer.
            if target in run or _LINK.search(name):
                found.append(Pointer(name, target, "link"))
        elif is_pointer_name(name) and (text := _text(name, node)) is not None:
            found.append(Pointer(name, _text_target(run, name, text), "text"))
    return found


def is_pointer_name(name: str) -> bool:
    """Whether a file of this name is a pointer, if it holds one line of text."""
    return (name in _OF_FRAMEWORKS and pointer_kind(name) == "text") or _TEXT.fullmatch(name) is not None


def copied_pointers() -> dict[str, str]:
    """Return the pointers that are a copy of a file in a checkpoint, each with the name of that file."""
    return _COPIES


def may_be_text_pointer(name: bytes, size: int) -> bool:
    """Whether a file could be a pointer, without reading it. This errs towards yes."""
    text = os.fsdecode(name)
    return text in _OF_FRAMEWORKS or (size <= _MAX_TEXT and text.startswith(_WORDS))


def follows_newest(name: bytes) -> bool:
    """Whether a pointer or file of this name is meant to be the run's newest checkpoint."""
    return os.fsdecode(name.lower()).startswith(_NEWEST) or os.fsdecode(name) in _OF_FRAMEWORKS


def pointer_text(pointer: str, checkpoint: str, old: bytes = b"") -> bytes:
    """Return the content that makes a text pointer name `checkpoint`, in the style of its `old` content."""
    step = names.parse(checkpoint).step
    was = os.fsdecode(old).strip()
    known = _declared(pointer)
    if known.form:
        return os.fsencode(known.form.write(checkpoint, was))
    # A framework reads the pointer that it requires in one form only, even if a tag is a number.
    if step is not None and (known.step_directory or (was.isdigit() and not known.required_by)):
        return str(step).encode()
    return os.fsencode(posixpath.join(posixpath.dirname(was.rstrip("/")), checkpoint))


def expected_pointer(layout: str) -> str | None:
    """Given an inspection's layout, return the pointer without which its framework starts from scratch."""
    return next((known.name for known in _DECLARED if known.required_by == layout), None)


def pointer_kind(pointer: str) -> Literal["text", "link"]:
    """Say how to make an expected pointer that is missing."""
    return "link" if pointer.endswith(".ckpt") else "text"


def _declared(name: str) -> PointerFile:
    return _OF_FRAMEWORKS.get(name) or PointerFile(name)


def _text(name: str, node: Node) -> str | None:
    """Return the name, path or step that a file holds, or None if it is no pointer."""
    if node.kind == "file" and (form := _declared(name).form):
        return form.read(os.fsdecode(bytes(node.read(0, min(node.size, _MAX_TEXT)))))
    if node.kind != "file" or node.size > _MAX_TEXT:
        return None
    text = os.fsdecode(bytes(node.read(0, node.size))).strip("\0").lstrip("\ufeff").strip()
    return text if text.isprintable() and not text.startswith(("{", "[")) else None


def _text_target(run: Listing, name: str, text: str) -> str:
    if not re.fullmatch(r"[0-9]{1,18}", text):
        return _name_in(run, text, name)
    if forms := [one.step_directory for one in _DECLARED if one.name == name and one.step_directory]:
        # Frameworks that share a tracker's name differ in what they call a step's directory.
        used = [form for form in forms if any(child.startswith(form.partition("{")[0]) for child in run)]
        targets = [form.format(int(text)) for form in used or forms]
        return next((target for target in targets if target in run), targets[0])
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
