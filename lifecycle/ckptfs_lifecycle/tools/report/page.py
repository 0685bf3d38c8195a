"""The page. It has no script and loads nothing, so it can be mailed or opened from a file."""

from importlib.resources import files
from statistics import median
from xml.etree.ElementTree import Element

from ckptfs.repository.chunks import SAVING_CAUSES, Savings
from ckptfs.text.units import format_duration, format_size
from ckptfs_lifecycle.tools.report import charts, plots
from ckptfs_lifecycle.tools.report.facts import GONE, Facts, Row, Run
from ckptfs_lifecycle.tools.report.markup import document, tag
from ckptfs_lifecycle.tools.report.recovery import Miss, misses

_MAX_ROWS = 500
_MAX_MISSES = 5
_COLUMNS = ("Checkpoint", "Step", "Saved", "State", "Raw", "Stored", "Save", "To durable", "Retention")


def missed_in(facts: Facts, run: Run) -> list[Miss]:
    return misses(run.curves, facts.objectives.rpo) if facts.objectives.rpo else []


def worst_of(run: Run) -> float | None:
    return max((age for curve in run.curves for _, age in curve), default=None)


def render(facts: Facts) -> bytes:
    title = "ckptfs report" + (f": {facts.top}" if facts.top != "." else "")
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag(
            "meta",
            http_equiv="Content-Security-Policy",
            content="default-src 'none'; style-src 'unsafe-inline'",
        ),
        tag("title", title),
        tag("style", (files("ckptfs_lifecycle.tools.report") / "page.css").read_text()),
    )
    where = f"{', '.join(facts.remotes)} · {charts.date(facts.now)} · times are UTC"
    problems = facts.problems + ["The remote is inside the store, and will not survive the node."] * (
        not facts.survives_node
    )
    body = tag(
        "body",
        tag("header", tag("h1", title), tag("p", where)),
        *(tag("p.alert", problem) for problem in problems),
        tag(
            "div.tiles",
            _recovery_tile(facts),
            _drill_tile(facts),
            _count_tile(facts),
            _savings(facts.savings),
        ),
        *(
            [_run(facts, run) for run in facts.runs]
            or [tag("section", tag("p.empty", "No checkpoints yet."))]
        ),
    )
    return document(tag("html", head, body, lang="en"))


def _tile(label: str, value: str, *below: Element | str, bad: bool = False) -> Element:
    return tag(
        "div.tile.alarm" if bad else "div.tile", tag("span", label), tag("b", value), tag("div", *below)
    )


def _recovery_tile(facts: Facts) -> Element:
    label, rpo = "Worst recovery point", facts.objectives.rpo
    worst = max((age for run in facts.runs if (age := worst_of(run)) is not None), default=None)
    if worst is None:
        return _tile(label, "-", "No save was seen")
    if not rpo:
        return _tile(label, format_duration(worst), "No RPO is set")
    if not facts.survives_node:
        return _tile(label, format_duration(worst), "RPO missed: nothing has left the node", bad=True)
    count = sum(len(missed_in(facts, run)) for run in facts.runs)
    times = "once" if count == 1 else f"{count} times"
    verdict = f"RPO missed {times}. The objective is" if count else "Within the RPO of"
    return _tile(label, format_duration(worst), f"{verdict} {format_duration(rpo)}", bad=bool(count))


def _drill_tile(facts: Facts) -> Element:
    drill, rto = facts.drill, facts.objectives.rto
    if drill is None:
        return _tile("Last drill", "-", "None has been run")
    when = charts.date(drill.at, "%b %d %H:%M")
    if not drill.passed:
        return _tile("Last drill", "Failed", f"{when}. {drill.details.get('error') or ''}", bad=True)
    late = rto is not None and drill.seconds > rto
    verdict = f"{'Over' if late else 'Within'} the RTO of {format_duration(rto)}" if rto else "No RTO is set"
    return _tile(f"Last drill, {when}", format_duration(drill.seconds), verdict, bad=late)


def _count_tile(facts: Facts) -> Element:
    states = [row.state for run in facts.runs for row in run.rows]
    others = [f"{states.count(state)} {state}" for state in sorted(set(states) - {"durable"})]
    below = (
        ", ".join(others).replace(GONE, "deleted")
        or f"In {len(facts.runs)} run{'s' * (len(facts.runs) != 1)}"
    )
    return _tile("Durable checkpoints", str(states.count("durable")), below, bad="damaged" in states)


def _savings(savings: Savings) -> Element:
    parts = {
        name: size
        for name in ("stored", *SAVING_CAUSES)
        if (size := getattr(savings, name)) > savings.raw / 200
    }
    total = sum(parts.values())
    bar = tag("div.split", *(tag(f"i.{name}", style=f"width:{n / total:.2%}") for name, n in parts.items()))
    labels = {name: f"{name} {size / total:.0%}" for name, size in parts.items()}
    value = f"{format_size(savings.raw)} as {format_size(savings.stored)}"
    return _tile("The volume, raw and stored", value, bar, charts.legend(labels))


def _run(facts: Facts, run: Run) -> Element:
    missed, rpo, badge = missed_in(facts, run), facts.objectives.rpo, None
    if missed or (rpo and run.curves and facts.survives_node):
        badge = tag("span.badge.alarm", "RPO missed") if missed else tag("span.badge", "RPO met")
    alerts = [plots.describe(miss) for miss in missed[-_MAX_MISSES:]]
    alerts += [f"And {len(missed) - _MAX_MISSES} times before that."] * (len(missed) > _MAX_MISSES)
    return tag(
        "section",
        tag("div.heading", tag("h2", run.name), badge, tag("p", _summary(run.rows))),
        tag("p.alert", *(tag("span", alert) for alert in alerts)) if alerts else None,
        tag("div.plots", *plots.plots(run, rpo, missed)),
        _table(run.rows),
    )


def _summary(rows: list[Row]) -> str:
    parts = [f"{len(rows)} save{'s' * (len(rows) != 1)} of {format_size(median(row.size for row in rows))}"]
    saves = [row.save for row in rows if row.save]
    for label, times in (
        ("median save", [save.save_seconds for save in saves]),
        ("to durable", [save.upload_seconds for save in saves]),
    ):
        if known := [seconds for seconds in times if seconds is not None]:
            parts.append(f"{label} {format_duration(median(known))}")
    return " · ".join(parts)


def _table(rows: list[Row]) -> Element:
    newest = rows[::-1][:_MAX_ROWS]
    header = tag("tr", *(tag("th", column) for column in _COLUMNS))
    lines = (tag("tr", *(tag("td", cell or "-") for cell in _cells(row))) for row in newest)
    label = "Every checkpoint" if len(newest) == len(rows) else f"The newest {_MAX_ROWS} checkpoints"
    return tag("details", tag("summary", label), tag("table", header, *lines))


def _cells(row: Row) -> list[str | None]:
    times = (row.save.save_seconds, row.save.upload_seconds) if row.save else (None, None)
    return [
        row.path,
        None if row.step is None else str(row.step),
        charts.date(row.at),
        "deleted" if row.state == GONE else row.state,
        format_size(row.size),
        None if row.stored is None else format_size(row.stored),
        *(None if seconds is None else format_duration(seconds) for seconds in times),
        row.action and ": ".join(filter(None, (row.action, ", ".join(row.kept_by)))),
    ]
