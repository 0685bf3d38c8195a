"""The plan command."""

import math
import os
from collections.abc import Callable
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ckptfs.config.retention import Policy, make_policy
from ckptfs.config.settings import load_settings
from ckptfs.errors import UsageError
from ckptfs.model import show
from ckptfs.store.store import is_store
from ckptfs_cli import options
from ckptfs_cli.help import Command
from ckptfs_cli.output import print_json, print_table, say
from ckptfs_cli.target import Target
from ckptfs_lifecycle.tools.plan.inputs import INPUTS, combine, flag, format_value, parse_given

if TYPE_CHECKING:
    from ckptfs_lifecycle.tools.plan.plan import Plan

_METAVARS = {"seconds": "T", "bytes": "SIZE", "rate": "RATE", "dollars": "DOLLARS"}


def _inputs(command: Callable[..., Any]) -> Callable[..., Any]:
    for name, each in reversed(INPUTS.items()):
        usual = f" ({format_value(each.default, each.unit)})." if each.default else "."
        help = each.help.removesuffix(".") + usual
        command = click.option(flag(name), metavar=_METAVARS.get(each.unit, "N"), help=help)(command)
    return command


def _has_store(target: Target, path: str | None) -> bool:
    """Whether to read a store's history. A store that was named must exist, but a plan needs none."""
    if path or target.store or target.flags.get("remote"):
        return True
    try:
        found, _ = target.locate(None)
    except UsageError:
        return False
    return found is not None and is_store(found)


@click.command(cls=Command)
@click.argument("path", required=False)
@_inputs
@options.retention_rules
@click.option("--no-history", is_flag=True, help="Take nothing from a store.")
@options.as_json
@options.with_target()
def plan(target: Target, path: str | None, no_history: bool, as_json: bool, **texts: str | None) -> None:
    """Work out how often to save, what stalls, failures and storage cost, and how long recovery takes.

    What is not given comes from the store's history of the run in PATH that was saved last.
    Example: ckptfs plan --gpus 256 --gpu-price 3.50 --mtbf 8h --restart 10min --size 1TB --bandwidth 2GB/s
    """
    from ckptfs_lifecycle.monitor.objectives import objectives_of
    from ckptfs_lifecycle.tools.plan import measurements
    from ckptfs_lifecycle.tools.plan.plan import make_plan

    given = parse_given({name: texts.pop(name) for name in INPUTS})
    asked = make_policy(texts) if any(text is not None for text in texts.values()) else None
    if not no_history and _has_store(target, path):
        with target.reading_or_cached(path) as (store, top):
            settings = store.settings
            run, known, configured = measurements.from_store(store, top, given.get("nodes"))
    else:
        settings = load_settings(Path(os.devnull), target.flags)
        run, known, configured = None, measurements.from_settings(settings), None
    policy = asked or configured or Policy()
    made = make_plan(combine(given, known), policy, objectives_of(settings))
    rules = {
        name: value
        for name, value in asdict(policy).items()
        if (value or (name == "round_optimizer_after" and value == 0)) and name not in ("path", "preset")
    }
    source = "given" if asked else "config" if configured else "assumed"
    if as_json:
        print_json({"run": run, **_as_json(made), "policy": {"rules": rules, "source": source}})
    else:
        _print(made, run, ("policy", _describe(rules), source))


def _as_json(made: "Plan") -> dict[str, object]:
    from ckptfs_lifecycle.tools.plan.plan import UNITS

    inputs = {
        name: {
            "value": each.number,
            "unit": UNITS[name],
            "source": each.source,
            "detail": each.detail or None,
        }
        for name, each in made.inputs.items()
    }
    figures = {
        name: {"value": None if each.value == math.inf else each.value, "unit": UNITS[name]}
        | {"formula": each.formula, "worked": each.worked}
        for name, each in made.figures.items()
    }
    return {"inputs": inputs, "figures": figures, "missing": made.missing, "notes": made.notes}


def _describe(rules: dict[str, Any]) -> str:
    units = dict.fromkeys(("keep_within", "weights_only_after", "round_optimizer_after"), "seconds")
    units["max_size"] = "bytes"
    return (
        ", ".join(
            f"{flag(name)[2:]} {'all' if value == -1 else format_value(value, units.get(name, 'count'))}"
            if value is not True
            else flag(name)[2:]
            for name, value in rules.items()
        )
        or "keep all"
    )


def _print(made: "Plan", run: str | None, policy: tuple[str, str, str]) -> None:
    from ckptfs_lifecycle.tools.plan.plan import UNITS, summary

    if lead := summary(made) + made.notes:
        for line in (*lead, ""):
            say(line)
    say("Inputs" if run is None else f"Inputs, with the history of {show(run)}", bold=True)
    rows = [
        (f"  {name}", format_value(each.number, UNITS[name]), ": ".join(filter(None, each[1:])))
        for name, each in made.inputs.items()
    ]
    print_table((), rows + [("  policy", "", f"{policy[2]}: {policy[1]}")] * ("kept" in made.figures))
    for section, figures in groupby(made.figures.items(), lambda item: item[1].section):
        say()
        say(section, bold=True)
        print_table((), [(f"  {n}", format_value(f.value, UNITS[n]), f"= {f.formula}") for n, f in figures])
    if wanted := sorted({each for flags in made.missing.values() for each in flags}):
        say()
        say(f"For {len(made.missing)} more figures, give {', '.join(wanted)}.")
