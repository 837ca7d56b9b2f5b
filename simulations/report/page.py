"""Renders a simulation's report as one HTML file, with no script and nothing to fetch."""

import math
import statistics
from pathlib import Path

import msgspec
from markupsafe import Markup

from aggregator.monitoring.privacy import privacy_line
from covey.commands.text import size
from covey.job import Job
from covey.tasks import task_of
from covey.tasks.task import LOWER
from simulations.fleet.scenario import LINKS, Conditions, Group, Scenario
from simulations.fleet.splits import Split
from simulations.report.markup import (
    ChartPoint,
    Format,
    card,
    document,
    histogram,
    line_chart,
    tag,
    tile,
    trace,
)
from simulations.report.records import (
    Confusion,
    Curve,
    SimulationReport,
    Spread,
    Timeline,
    headline,
)
from simulations.report.wording import (
    comparison_rows,
    counted,
    duration,
    is_share,
    metric_name,
    metric_value,
    number,
    step_rows,
    time_unit,
)

_MOST_CLASSES = 24
_MOST_NAMED = 10


def render_page(report: SimulationReport, job: Job, split: Split, scenario: Scenario) -> bytes:
    release = f"release {report.release}" if report.release else "nothing released"
    summary = f"{counted(len(report.devices), 'device')} · {counted(report.rounds, 'round')}"
    cards = [
        *_curves(report.curve),
        *_confusion(report.confusion),
        *map(_timeline, report.timelines),
        *_spread(report.spread, job),
        _traffic(report),
        _set_up(report, job, split, scenario),
        *_comparison(report),
        *_steps(report),
    ]
    if report.notes:
        notes = tag("ul", [tag("li", each) for each in report.notes])
        cards.insert(0, tag("section", tag("h2", "Notes"), notes, class_="wide notes"))
    about = f"{summary} · {job.model.task} · {release}"
    return document("Covey rehearsal", job.name, about, _tiles(report), cards)


def _tiles(report: SimulationReport) -> list[Markup]:
    traffic, bill, tiles = report.traffic, report.mb_per_month, []
    if metric := headline(report.metrics):
        value = metric_value(metric, report.metrics[metric])
        name, about = metric_name(metric), f"on {report.scored_on}"
        if report.confusion and metric == "accuracy":
            sizes = list(map(sum, report.confusion.counts))
            about += f"; always saying the commonest class scores {max(sizes) / sum(sizes):.1%}"
        tiles.append(tile(name if report.release else f"{name}, not released", value, about))
    if "faults" in (found := report.metrics):
        delay = f"usually after {duration(x)}" if (x := found.get("delay_seconds")) else "as events"
        tiles.append(
            tile("Faults found", f"{found['faults_found']:,} of {found['faults']:,}", delay)
        )
    if math.isfinite(daily := found.get("false_alarms_per_day", math.nan)):
        tiles.append(
            tile(
                "False alarms a day",
                number(daily),
                f"for a device; {found['false_alarms']:,} in all",
            )
        )
    tiles.append(tile("Virtual time", duration(report.seconds or 0), "from enrolment to the end"))
    against = f"float32 would send {number(traffic.ratio or 0)}× as much"
    tiles.append(tile("Traffic", size(traffic.up + traffic.down), against))
    if bill:
        about = f"as billed; {number(bill.least)} to {number(bill.most)} across devices"
        tiles.append(tile("A device's month", f"{number(bill.median)} MB", about))
    return tiles


def _axis_format(metric: str) -> Format:
    return (lambda value: f"{100 * value:.4g}%") if is_share(metric) else "{:.4g}".format


def _curves(curve: Curve | None) -> list[Markup]:
    if curve is None or not curve.points:
        return []
    name, last, show = metric_name(curve.metric), curve.points[-1], _axis_format(curve.metric)
    unit, by_time, by_bytes = time_unit(last.seconds), [], []
    for each in curve.points:
        tooltip = (
            f"Round {each.round}: {metric_value(curve.metric, each.value)} after "
            f"{duration(each.seconds)} and {size(each.bytes)}"
        )
        by_time.append(ChartPoint(each.seconds / unit.seconds, each.value, tooltip))
        by_bytes.append(ChartPoint(each.bytes / 1e6, each.value, tooltip))
    about = "The newest weights, released or not, on a sample of the scored windows."
    return [
        card(
            f"{name} over time",
            "The devices' mean loss in training." if curve.metric == "loss" else about,
            line_chart(by_time, f"Virtual time, {unit.name}", show),
        ),
        card(
            f"{name} over bytes",
            "Every MQTT byte of the whole fleet, both ways, from enrolment on.",
            line_chart(by_bytes, "Traffic, MB", show),
        ),
    ]


def _confusion(confusion: Confusion | None) -> list[Markup]:
    if confusion is None:
        return []
    classes, counts = confusion.classes, confusion.counts
    common = sorted(range(len(classes)), key=lambda each: -sum(counts[each]))[:_MOST_CLASSES]
    shown = sorted(common)
    numbers = [tag("th", str(each + 1), scope="col", title=classes[each]) for each in shown]
    rows = [tag("tr", tag("th"), numbers)]
    for true in shown:
        cells = [_cell(counts[true][said], sum(counts[true]), true == said) for said in shown]
        name = tag("th", f"{true + 1} · {classes[true]}", scope="row", title=classes[true])
        rows.append(tag("tr", name, cells))
    about = "Windows, with a row for each true class and a column for each predicted one."
    if len(shown) < len(classes):
        about += f" These are the {len(shown)} commonest of {len(classes):,} classes."
    matrix = tag("div", tag("table", rows, class_="matrix"), class_="scroll")
    return [card("Confusion matrix", about, matrix, class_="wide" * (len(shown) > 9))]


def _cell(count: int, total: int, right: bool) -> Markup:
    share = count / max(total, 1)
    tint = share if right else share**0.5  # A few errors should still show.
    kinds = ["right"] * right + ["strong"] * (tint > 0.7) + ["none"] * (not count)
    style = f"--share:{tint:.0%}"
    return tag("td", f"{count:,}", class_=" ".join(kinds), style=style, title=f"{share:.1%}")


def _timeline(own: Timeline) -> Markup:
    logs, level = (
        [math.log10(max(each, 1e-3 * own.threshold)) for each in own.scores],
        math.log10(own.threshold),
    )
    chart = trace(logs, own.windows, "Windows", lambda x: f"{10**x:.3g}", level, own.faults)
    about = "The score, on a log scale. The dashed line is the threshold, and faults are shaded."
    return card(f"Alarms on {own.device}", about, chart)


def _spread(spread: Spread | None, job: Job) -> list[Markup]:
    if spread is None:
        return []
    metric, values = spread.metric, list(spread.devices.values())
    better = task_of(job).ranking.get(metric, LOWER)
    ranked, median = (
        sorted(spread.devices.items(), key=lambda x: better * x[1]),
        statistics.median(values),
    )
    best = metric_value(metric, ranked[-1][1])
    behind = [
        f"{name} ({shown})"
        for name, value in ranked
        if better * value <= better * median and (shown := metric_value(metric, value)) != best
    ]
    about = (
        f"{counted(len(values), 'device')}, each on its own held-out windows. The median is "
        f"{metric_value(metric, median)}."
    )
    about += f" Worst first: {', '.join(behind[:_MOST_NAMED])}." if behind else " All are level."
    chart = histogram(values, metric_name(metric), _axis_format(metric))
    return [card("Spread across devices", about, chart)]


def _traffic(report: SimulationReport) -> Markup:
    kinds = sorted(report.traffic.by_kind.items(), key=lambda each: -sum(each[1].values()))
    most = max([sum(ways.values()) for _, ways in kinds] + [1])
    keys = [tag("th", tag("span", class_=way), way.title()) for way in ("up", "down")]
    rows = [tag("tr", tag("th", "Kind"), tag("th"), keys)]
    for kind, ways in kinds:
        bars = [tag("span", style=f"width:{0.99 * count / most:.1%}") for count in ways.values()]
        sizes = [tag("td", size(count)) for count in ways.values()]
        rows.append(tag("tr", tag("td", kind), tag("td", bars), sizes))
    about = f"Counted from the encoded messages. An idle link costs {report.idle_mb_per_month:.2g}"
    table = tag("table", rows, class_="traffic")
    return card("Where the bytes went", f"{about} MB a month.", table)


def _set_up(report: SimulationReport, job: Job, split: Split, scenario: Scenario) -> Markup:
    dealt = "one for each sub-folder or file" if split == Split() else f"split by {split.by}"
    dealt += f", alpha {split.alpha:g}" if split.alpha else ""
    dealt += f", {split.windows:,} windows each" if split.windows else ""
    facts = [
        _fact("Devices", dealt),
        _fact("Model", Path(job.model.architecture or "the task's default").name),
        _fact("Merging", f"{Path(job.aggregate.rule).name}, {job.aggregate.mode}"),
        _fact("Seed", str(job.train.seed)),
        _fact("Conditions", _described(scenario.usual, Conditions()) or "ideal"),
    ]
    facts += [_fact("Privacy", privacy_line(report.privacy))] if report.privacy else []
    for group in scenario.groups:
        facts.append(_fact(_members(group), _described(group, scenario.usual) or "the same"))
    scores = [f"{metric_name(key)} {metric_value(key, x)}" for key, x in report.metrics.items()]
    facts.append(_fact("Scores", " · ".join(scores) or "none"))
    return card("Set-up", "", tag("table", facts, class_="facts"))


def _fact(name: str, text: str) -> Markup:
    return tag("tr", tag("th", name, scope="row"), tag("td", text))


def _members(group: Group) -> str:
    return f"{100 * group.share:.3g}% of devices" if group.share else ", ".join(group.devices)[:30]


def _described(conditions: Conditions, usual: Conditions) -> str:
    """The conditions that differ from the `usual` ones, in words."""
    names, words = {link: name for name, link in LINKS.items()}, []
    for key in Conditions.__struct_fields__:
        if (value := getattr(conditions, key)) != getattr(usual, key):
            plain = msgspec.to_builtins(names.get(value, value) if key == "link" else value)
            words.append(f"{key.replace('_', ' ')} {_plain(plain)}")
    return " · ".join(words)


def _plain(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key}={_plain(each)}" for key, each in value.items())
    if isinstance(value, tuple | list):
        return " to ".join(dict.fromkeys(map(_plain, value)))
    return f"{value:g}" if isinstance(value, float) else str(value)


def _comparison(report: SimulationReport) -> list[Markup]:
    if not report.comparison:
        return []
    about = (
        "Each row ran in a process of its own, on the same data. Memory is that process's peak. "
        "A ± is the standard deviation over three seeds. In the cloud and alone, training is "
        "doubled until the held-out loss stops falling. "
        "Windows a second take the devices to work side by side, and leave out the network."
    )
    return [
        card("Approaches side by side", about, _grouped(comparison_rows(report)), class_="wide")
    ]


def _steps(report: SimulationReport) -> list[Markup]:
    about = "Each step began once the last was done. The rest of this page is from before them."
    return [card("Steps", about, _grouped(step_rows(report)), class_="wide")] * bool(report.steps)


def _grouped(table: list[list[str]]) -> Markup:
    """Rows that begin alike are a group."""
    heading, *figures = table
    rows, before = [tag("tr", [tag("th", each) for each in heading])], ""
    for group, *cells in figures:
        first, before = group != before, group
        titled = zip(heading, (group * first, *cells), strict=True)
        cells = [tag("td", each, data_title=title) for title, each in titled]
        rows.append(tag("tr", cells, class_="first" * first))
    return tag("div", tag("table", rows, class_="compared"), class_="scroll")
