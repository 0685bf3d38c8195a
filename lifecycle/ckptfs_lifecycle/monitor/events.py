"""Find the events that happened between two readings of the status."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ckptfs.model import show
from ckptfs_lifecycle.checkpoints.history import Save


class Event(NamedTuple):
    event: str
    """durable, damaged or objective_missed."""
    message: str
    time: float
    run: str | None = None
    path: str | None = None
    step: int | None = None
    size: int | None = None
    objective: str | None = None


class Announced(NamedTuple):
    """What has been announced. The catalog keeps it, so that a restart repeats nothing."""

    durable_until: float
    standing: list[str]
    """The damage and the misses that were there at the last reading."""


def new_events(
    found: Mapping[str, Any], saves: Sequence[Save], announced: Announced
) -> tuple[list[Event], Announced]:
    """Return the events to announce. A problem is announced once, and again only if it recurs."""
    events = [
        Event("durable", f"{show(s.path)} is durable.", s.durable_at, s.run, s.path, s.step, s.size)
        for s in saves
        if s.durable_at is not None and s.durable_at > announced.durable_until
    ]
    events.sort(key=lambda event: event.time)
    until, standing = events[-1].time if events else announced.durable_until, dict[str, Event]()
    for bad in found["unsound"]:  # A read that meets damage sets the checkpoint aside before anybody looks.
        fault = str(bad["fault"] or "it was set aside").rstrip(".")
        message = f"{show(bad['path'])} is damaged: {fault}."
        facts = bad["run"], bad["path"], bad["step"], bad["size"]
        standing[f"damaged {bad['saved_at']} {bad['path']}"] = Event(
            "damaged", message, found["time"], *facts
        )
    for miss in found["problems"]:
        if (kind := miss["kind"]) != "damaged":
            standing[f"{kind} {miss['run'] or ''}"] = Event(
                "objective_missed", miss["message"], found["time"], miss["run"], miss["path"], objective=kind
            )
    events += [event for key, event in standing.items() if key not in announced.standing]
    return events, Announced(until, sorted(standing))
