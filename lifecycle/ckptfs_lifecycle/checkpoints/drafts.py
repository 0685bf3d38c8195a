"""Tells a save's drafts, locks and scratch from its real files. Names are relative to the checkpoint."""

import os
import re
from collections import Counter
from collections.abc import Collection

from ckptfs_lifecycle.layouts import contents, names

_UNFINISHED = {"new", "next", "tmp", "temp", "draft", "writing", "saving", "staging", "pending", "inprogress"}
_UNFINISHED_WORD = re.compile("^(?:{0})[-_.]|[-_.](?:{0})".format("|".join(sorted(_UNFINISHED))).encode())


def is_draft_of(draft: bytes, final: bytes) -> bool:
    """Whether renaming `draft` to `final` finishes a file, as from `shard.bin.new` to `shard.bin`.

    Renaming `shard.bin` to `shard.bin.old` does not: that begins to destroy the earlier save.
    """
    if draft == final:
        return False
    before, after = os.fsdecode(draft), os.fsdecode(final)
    if _UNFINISHED.intersection(_words(before) - _words(after)) or _scratch(before) > _scratch(after):
        return True
    old, new = before.split("/"), after.split("/")
    return len(old) == len(new) and all(a == b or _has_mark(a, b) for a, b in zip(old, new, strict=True))


def is_placeholder(name: bytes) -> bool:
    """Whether an empty file of this name is a lock, or a file of tensors that is yet to be filled."""
    return os.fsdecode(name).lower().endswith((*names.STATE_SUFFIXES, ".lock"))


def is_lock(name: str) -> bool:
    return "lock" in _words(contents.base(name))


def drafts_among(files: Collection[bytes]) -> set[bytes]:
    """Return the temporary files, and those that are drafts of another of these files."""

    def finals(name: bytes) -> set[bytes]:
        directory, slash, base = name.rpartition(b"/")
        forms = {base.rpartition(b".")[0], base.rstrip(b"~"), _UNFINISHED_WORD.sub(b"", base, 1)}
        return {directory + slash + each for form in forms for each in (form, form.removeprefix(b"."))}

    return {
        name
        for name in files
        if names.is_temporary(os.fsdecode(name))
        or any(final in files and is_draft_of(name, final) for final in finals(name) - {b""})
    }


def is_scratch_directory(name: bytes) -> bool:
    return bool(_scratch(os.fsdecode(name)) or _UNFINISHED.intersection(_words(os.fsdecode(name))))


def _words(path: str) -> Counter[str]:
    return Counter(re.findall("[a-z]+", path.lower()))


def _scratch(path: str) -> int:
    return sum(map(names.is_temporary, path.split("/")))


def _has_mark(draft: str, final: str) -> bool:
    """Whether `draft` is `final` with an ending that no loader reads: `.41`, `~`, or rsync's `.Xk3a9Q`."""
    if draft.lower().endswith(names.STATE_SUFFIXES) or not contents.may_be_state(draft):
        return False
    bare = draft if final.startswith(".") else draft.removeprefix(".")
    if bare.startswith(final) and not bare[len(final) :][:1].isalnum():
        return True
    return final.lower().endswith(names.STATE_SUFFIXES) and draft.startswith(final.rpartition(".")[0] + ".")
