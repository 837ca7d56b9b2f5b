"""Formats a simulation's metrics, numbers and durations, for the terminal and the HTML report."""

import math
from typing import NamedTuple

from covey.commands.text import size
from simulations.report.records import Comparison, SimulationReport, headline

_SHARES = {
    "accuracy",
    "false_alarm_rate",
    "alarm_rate",
    "precision",
    "recall",
    "purity",
    "coverage",
}
_NAMES = {"f1": "F1", "rmse": "RMSE", "mae": "MAE", "auroc": "AUROC"}
_NAMES |= {"nmi": "NMI", "mse": "MSE"}


class TimeUnit(NamedTuple):
    """A unit in which to show a duration."""

    name: str
    seconds: int


_SECOND = TimeUnit("s", 1)
_LONGER_UNITS = (TimeUnit("days", 86400), TimeUnit("h", 3600), TimeUnit("min", 60))


def metric_name(metric: str) -> str:
    name = _NAMES.get(metric) or " ".join(_NAMES.get(word, word) for word in metric.split("_"))
    return name[:1].upper() + name[1:]


def is_share(metric: str) -> bool:
    return metric in _SHARES


def metric_value(metric: str, value: float) -> str:
    if not math.isfinite(value):
        return "-"
    return f"{value:.1%}" if is_share(metric) else number(value)


def number(value: float) -> str:
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e12 else f"{value:.3g}"


def time_unit(seconds: float) -> TimeUnit:
    """The longest unit that fits three times into the duration."""
    return next((unit for unit in _LONGER_UNITS if seconds >= 3 * unit.seconds), _SECOND)


def duration(seconds: float) -> str:
    unit = time_unit(seconds)
    return f"{number(seconds / unit.seconds)} {unit.name}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def comparison_rows(report: SimulationReport) -> list[list[str]]:
    """The table of compared approaches: a row of headings, then a row for each approach."""
    rows, metric = report.comparison, headline(report.metrics)
    heading = ["Devices", "Approach", metric_name(metric), "CPU, a device", "CPU, cloud"]
    return [
        [*heading, "Memory", "Network", "Windows/s"],
        *([f"{each.devices:,}", each.approach, *_figures(each, metric)] for each in rows),
    ]


def _figures(row: Comparison, metric: str) -> list[str]:
    if row.note:
        return ["-"] * 6
    spread = f" ± {metric_value(metric, row.spreads[metric])}" if metric in row.spreads else ""
    return [
        metric_value(metric, row.metrics.get(metric, math.nan)) + spread,
        f"{row.device_cpu_seconds:,.2f} s",
        f"{row.cloud_cpu_seconds:,.2f} s",
        f"{row.memory_bytes / 1e6:,.0f} MB",
        size(row.network_bytes),
        f"{row.windows_per_second:,.0f}",
    ]


def step_rows(report: SimulationReport) -> list[list[str]]:
    """The table of steps: a row of headings, then a row for each step."""
    rows = [
        ["Then", "Job", "Revision", "Rounds", "Network", "Release", "Devices", "Score", "Health"]
    ]
    for each in report.steps:
        metric, devices = headline(each.metrics), each.serving.get(each.release or 0, 0)
        score = metric and f"{metric_name(metric)} {metric_value(metric, each.metrics[metric])}"
        cells = (
            each.step,
            each.job,
            each.revision,
            each.rounds,
            size(each.bytes),
            each.release or "-",
        )
        rows.append([*map(str, cells), f"{devices:,}", score or "-", each.health])
    return rows
