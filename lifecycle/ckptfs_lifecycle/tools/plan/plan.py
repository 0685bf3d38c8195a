"""Evaluate the formulas. A figure whose inputs are missing is left out, and never guessed."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ckptfs.config.retention import Policy
from ckptfs.errors import UsageError
from ckptfs.text.units import format_duration
from ckptfs_lifecycle.monitor.objectives import TIERS, Objectives
from ckptfs_lifecycle.tools.plan.formulas import SECTIONS, Formula
from ckptfs_lifecycle.tools.plan.inputs import ASSUMED, GIVEN, INPUTS, Value, flag, format_value

_FORMULAS = [formula for section in SECTIONS.values() for formula in section]
UNITS = {name: each.unit for name, each in INPUTS.items()} | {"grace": "seconds", "lease_time": "seconds"}
UNITS |= {formula.name: formula.unit for formula in _FORMULAS}
_OF_A_CLUSTER = {"nodes", "shard"}
"""One node needs neither, so they are not asked for."""
_OF_ROUNDING = {"rounded", "rounded_share"}
_MAX_WASTE = 0.5
_SUMMARY = (
    "The best interval is {best_interval}.",
    "Stalls, lost work and restarts waste {waste} of the time: {waste_per_day} a day.",
    "A failure loses up to {rpo} of work (the RPO), and the job is back in {rto} (the RTO). {tier}",
    "Storage costs {storage_per_month} a month.",
)


class Figure(NamedTuple):
    section: str
    value: float | str
    formula: str
    worked: str
    """The formula with its numbers."""


@dataclass
class Plan:
    inputs: dict[str, Value] = field(default_factory=dict)
    """The inputs that were given or used."""
    figures: dict[str, Figure] = field(default_factory=dict)
    missing: dict[str, list[str]] = field(default_factory=dict)
    """For each figure that was left out, the flags that it needs."""
    notes: list[str] = field(default_factory=list)


def make_plan(inputs: Mapping[str, Value], policy: Policy, objectives: Objectives) -> Plan:
    values: dict[str, Any] = {name: value.number for name, value in inputs.items()} | {"policy": policy}
    if not policy.keep_every:
        values["steps_per_save"] = 1
    plan, used = Plan(), set[str]()
    for section, formulas in SECTIONS.items():
        for formula in (each for each in formulas if each.name not in values):
            if "nodes" not in values and not _OF_A_CLUSTER.isdisjoint(formula.needs):
                continue
            if policy.round_optimizer_after is None and _OF_ROUNDING & {formula.name, *formula.needs}:
                continue
            if lacking := [name for name in formula.needs if name not in values]:
                flags = {each for name in lacking for each in plan.missing.get(name, [flag(name)])}
                plan.missing[formula.name] = [flag(formula.name)] if _is_basic(formula) else sorted(flags)
                continue
            plan.missing.pop(formula.name, None)
            values[formula.name] = formula.function(*(values[name] for name in formula.needs))
            used.update(formula.needs)
            text = _text(formula, values)
            plan.figures[formula.name] = Figure(section, values[formula.name], text, _worked(text, values))
    used -= set() if policy.keep_every else {"steps_per_save"}
    plan.inputs = {n: inputs[n] for n in UNITS if n in inputs and (n in used or inputs[n].source == GIVEN)}
    if "interval" in inputs and values.get("save_time", 0) > values["interval"]:
        raise UsageError(
            f"A save takes {format_duration(values['save_time'])}, which is longer than the interval "
            f"of {format_duration(values['interval'])} ({inputs['interval'].source}). "
            "Give a longer --interval: it counts from the start of one save to the start of the next."
        )
    if all(value.source == ASSUMED for value in plan.inputs.values()):
        raise UsageError(
            "There is nothing to plan from. Pass --store with a store that has seen saves, "
            "or figures such as --gpus 256 --gpu-price 3.50 --mtbf 8h --size 1TB --bandwidth 1GB/s."
        )
    plan.notes = _notes(values, plan, policy, objectives)
    return plan


def summary(plan: Plan) -> list[str]:
    """Return the main results as sentences, leaving out those that need a missing figure."""
    known = {name: format_value(each.value, UNITS[name]) for name, each in plan.figures.items()}
    if "tier" in known:
        known["tier"] = _describe_tier(known["tier"])
    return [text.format_map(known) for text in _SUMMARY if set(re.findall(r"{(\w+)}", text)) <= known.keys()]


def _describe_tier(tier: str) -> str:
    name = tier if tier in TIERS else next(iter(TIERS))
    rpo, rto = (format_duration(limit or 0) for limit in TIERS[name])
    verdict = "meets" if tier in TIERS else "misses even the loosest preset,"
    return f"That {verdict} --tier {name} (lose at most {rpo}, be back within {rto})."


def _is_basic(formula: Formula) -> bool:
    """Whether it is easier to give the figure itself than what it is worked out from."""
    return formula.name in ("size", "save_time", "interval")


def _text(formula: Formula, values: Mapping[str, Any]) -> str:
    """Return the formula as text. Daly's series holds only while a save takes under twice the MTBF."""
    return "mtbf" if formula.name == "daly" and values["save_time"] >= 2 * values["mtbf"] else formula.text


def _worked(text: str, values: Mapping[str, Any]) -> str:
    def number(found: re.Match[str]) -> str:
        return format_value(values[found[0]], UNITS[found[0]]) if found[0] in UNITS else found[0]

    return re.sub(r"[a-z_]+", number, text)


def _notes(values: Mapping[str, Any], plan: Plan, policy: Policy, objectives: Objectives) -> list[str]:
    notes = []
    if values.get("keeps_up") is False:
        notes.append(
            "Uploads do not keep up, so some checkpoints reach the remote late or never. "
            f"Save no more often than every {format_duration(values['upload_time'])}, or get "
            f"{format_value(values['bandwidth_needed'], 'rate')}."
        )
    if values.get("nodes", 1) > 1:
        notes.append(
            "Each node saves and loads an equal share, and the rates and the disk are one node's. "
            "If one rank saves it all, or each loads it all, leave --nodes out."
        )
    if values.get("waste", 0) > _MAX_WASTE:
        notes.append(
            "Over half the time is wasted. The costs are first-order estimates, and only rough at this level."
        )
    if "lost_work" in values and "upload_time" not in values:
        notes.append("Lost work leaves out the upload. Give --size and --bandwidth to count it.")
    if "downtime" in values and "rto" not in values:
        notes.append("Downtime leaves out the restore. Give --restore-time, or --size and --bandwidth.")
    for name, most in objectives._asdict().items():
        if most is not None and name in values:
            verdict = "meets" if values[name] <= most else "misses"
            notes.append(f"This {verdict} the {name.upper()} of {format_duration(most)}.")
    if objectives.rpo and values.get("rpo", 0) > objectives.rpo:
        longest = objectives.rpo - values["save_time"] - values["upload_time"]
        notes.append(
            f"To meet the RPO, save at least every {format_duration(longest)}."
            if longest >= max(values["save_time"], values["upload_time"])
            else "No interval meets the RPO, since saving and uploading take too long."
        )
    if "kept" in values and not policy.selects and policy.max_size is None:
        notes.append(
            "No rule deletes anything, so every save is kept. Try --keep-last 3 or --preset standard."
        )
    if "kept" in values and policy.weights_only_after is not None:
        notes.append("Storage counts whole checkpoints. Dropping optimizer state will make it less.")
    if values.get("rounded") and "rounded_share" in plan.figures:
        notes.append(
            "The saving from rounding is that of Adam in mixed precision. For your own checkpoints, see "
            "`ckptfs prune --dry-run`, and give --rounded-share."
        )
    if "size" in plan.figures and plan.inputs["bytes_per_parameter"].source == ASSUMED:
        least = format_value(8 * values["parameters"], "bytes")
        notes.append(f"At 8 bytes a parameter instead of 14, a checkpoint would be {least}.")
    return notes
