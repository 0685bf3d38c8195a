"""Codes for the faults that other code acts on.

A checkpoint's fault is stored as a sentence for people. `code_of` is the only place that compares one.
"""

from enum import Enum

from ckptfs.repository.generation import Generation


class FaultCode(Enum):
    """Each value is the sentence in catalogs and snapshots, so it must not be reworded."""

    WRITING = "it is being written"
    UPLOADING = "other nodes are still uploading its files"
    DAMAGED = "a file in it is damaged"
    UNREADABLE = "the disk cannot read a file in it"
    UNPROVEN = "it was set aside, but nothing proves that it is broken"


_BY_SENTENCE = {code.value: code for code in FaultCode}


def code_of(fault: str | None) -> FaultCode | None:
    """Return the code of a stored fault. The faults that layouts find have none."""
    return _BY_SENTENCE.get(fault or "")


def is_judged(generation: Generation) -> bool:
    """Whether its files could be inspected."""
    return code_of(generation.info.fault) not in (
        FaultCode.WRITING,
        FaultCode.UPLOADING,
        FaultCode.UNREADABLE,
    )
