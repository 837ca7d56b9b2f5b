"""The live release as an operator sees it: how it does now, beside how it did at the gate."""

import math
from collections.abc import Sequence

import msgspec

from aggregator.jobs.live_quality import pooled
from aggregator.jobs.records import LiveReport
from aggregator.moments import moment
from aggregator.monitoring.job_state import JobState
from covey.live_score import accuracy_of
from covey.wire.answers import LiveScore

_FLOWING_SECONDS = 600
_MOST_EVENTS = 50


class EventStatus(msgspec.Struct):
    """An event that a device's owner has shared."""

    device: str
    kind: str
    raised: str
    seconds: int | None
    """How long it lasted; None while it is open."""
    channel: str | None
    """That with the largest share of its score."""


class LiveStatus(msgspec.Struct):
    """A figure is None until devices have given it. Each time is that of the figures above it."""

    accuracy: float | None
    rmse: float | None
    windows: int
    """The newest that were labelled after the release came."""
    labelled_at: str | None
    gate: dict[str, float]
    """The same release's scores at its gate."""
    gate_at: str | None
    mix: dict[str, float]
    """The share of each class in recent predictions."""
    unfamiliar: float | None
    """The share of those whose window was unlike any that its device trained on."""
    predicting: int
    """How many devices had just made a prediction when they last reported."""
    predicted_at: str | None
    withheld: bool
    """Under secure aggregation a device says only whether its score has fallen."""
    events: list[EventStatus]
    """The newest first."""


def figures(score: LiveScore, *, classifies: bool) -> tuple[float | None, float | None]:
    """The accuracy and the RMSE."""
    if not score.windows:
        return None, None
    return (
        (accuracy_of(score), None)
        if classifies
        else (None, math.sqrt(score.squares / score.windows))
    )


def last_prediction(report: LiveReport | None) -> float | None:
    ago = report.live.predicted_ago if report else None
    return None if report is None or ago is None else max(0.0, report.at - ago)


def read_live(state: JobState) -> LiveStatus:
    entry, reports = state.releases.live, [*state.reports.values()]
    newest = max((each.at for each in reports), default=0.0)
    whole, classes = pooled(reports, newest), entry.classes if entry else ()
    names = dict(enumerate(classes or ("normal", "alarm")))
    mix = {
        names[at]: n / whole.predicted
        for at, n in whole.mix.items()
        if at in names and whole.predicted
    }
    present = {
        x.device.address for x in state.enrolled if not (x.device.silent or x.part.reported.stopped)
    }
    ages = (x.live.predicted_ago for address, x in state.reports.items() if address in present)

    def when(ago: int | None) -> str | None:
        return None if ago is None else moment(max(0.0, newest - ago))

    return LiveStatus(
        *figures(whole.score, classifies=state.classifies),
        whole.score.windows,
        when(whole.labelled_ago),
        entry.metrics if entry else {},
        moment(entry.created) if entry and entry.metrics else None,
        mix,
        min(1.0, whole.unfamiliar / whole.predicted) if whole.predicted else None,
        sum(ago is not None and ago <= _FLOWING_SECONDS for ago in ages),
        when(whole.predicted_ago),
        bool(state.job and state.job.privacy.secure_aggregation),
        _events(state, classes),
    )


def _events(state: JobState, classes: Sequence[str]) -> list[EventStatus]:
    kinds = dict[int | None, str](enumerate(classes))
    channels = dict[int | None, str](enumerate(state.job.data.channels if state.job else ()))
    found = [
        EventStatus(
            member.device.name,
            kinds.get(each.label, "anomaly"),
            moment(max(0.0, report.at - each.raised_ago)),
            each.seconds,
            channels.get(each.channel),
        )
        for member in state.enrolled
        if (report := member.part.live_report)
        for each in report.live.events
    ]
    return sorted(found, key=lambda each: each.raised, reverse=True)[:_MOST_EVENTS]
