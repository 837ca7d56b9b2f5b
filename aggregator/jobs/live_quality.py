"""What the devices' live reports add up to. Status reads this too, so it loads nothing heavy."""

import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from aggregator.jobs.records import LiveReport, Participation
from covey.classes import merged_classes
from covey.live_score import LEAST_SCORED, accuracy_of, added, has_fallen
from covey.wire.answers import MOST_EVENTS, Live, LiveScore

_BELOW_THE_GATE = 0.15
_FAR_BELOW, _FAR_ABOVE = 0.4, 10.0
_MOST_IN_A_MIX = 8


def reports_on(parts: Iterable[Participation], releases: set[int]) -> dict[str, LiveReport]:
    """By address, of the devices that serve one of these releases."""
    said = ((each.address, each.live_report, each.reported.release) for each in parts)
    return {a: live for a, live, now in said if live and live.release == now and now in releases}


def pooled(reports: Sequence[LiveReport], now: float) -> Live:
    """As if one device had made them all. Its ages are those of the newest."""

    def age(ago: int | None, report: LiveReport) -> list[int]:
        return [] if ago is None else [round(ago + max(0.0, now - report.at))]

    lives, mix = [each.live for each in reports], Counter[int]()
    for live in lives:
        mix.update(live.mix)
    scored = [each for each in lives if each.score.windows]
    events = (
        replace(x, raised_ago=age(x.raised_ago, r)[0]) for r in reports for x in r.live.events
    )
    return Live(
        predicted_ago=min((x for r in reports for x in age(r.live.predicted_ago, r)), default=None),
        predicted=sum(each.predicted for each in lives),
        unfamiliar=sum(each.unfamiliar for each in lives),
        mix=dict(mix.most_common(_MOST_IN_A_MIX)),
        usual=added([each.usual for each in scored or lives]),
        score=added([each.score for each in scored]),
        labelled=sum(each.labelled for each in lives),
        labelled_ago=min((x for r in reports for x in age(r.live.labelled_ago, r)), default=None),
        fallen=sum(each.fallen for each in lives),
        events=tuple(sorted(events, key=lambda each: -each.raised_ago)[-MOST_EVENTS:]),
    )


def disagreeing(reports: Mapping[str, LiveReport], *, classifies: bool) -> list[str]:
    """The few devices, by address, on which the release does far worse than on all the others."""

    def worst(scores: dict[str, LiveScore]) -> list[str]:
        enough = {k: each for k, each in scores.items() if 2 * each.windows >= LEAST_SCORED}
        if len(enough) < 3:
            return []
        errors = {
            k: 1 - accuracy_of(x) if classifies else x.loss / x.windows for k, x in enough.items()
        }
        usual = statistics.median_low(errors.values())
        limit = usual + _FAR_BELOW if classifies else usual * _FAR_ABOVE + 0.1
        found = [address for address, error in errors.items() if error > limit]
        return found if len(found) <= max(1, len(enough) // 10) else []

    now = {k: x.live.score for k, x in reports.items() if x.live.score.windows >= LEAST_SCORED}
    return sorted({*worst(now), *worst({k: x.live.usual for k, x in reports.items()})})


def is_falling(
    reports: Mapping[str, LiveReport], gate: Mapping[str, float], *, classifies: bool
) -> bool:
    """Whether the release does worse than it did, but for any device that is at odds with the rest.

    Each device is compared with itself, as some are harder than others.
    """
    odd = disagreeing(reports, classifies=classifies)
    rest = [each for address, each in reports.items() if address not in odd]
    whole = pooled(rest, 0.0)
    if not (score := whole.score).windows:  # Under masks a device says only whether it has fallen.
        return 0 < len(rest) <= 3 * whole.fallen
    at_the_gate = _as_score(gate, _BELOW_THE_GATE)
    earlier = [whole.usual, *[at_the_gate] * (classifies or not whole.usual.windows)]
    return any(has_fallen(score, each, classifies=classifies) for each in earlier)


def _as_score(gate: Mapping[str, float], less: float = 0.0) -> LiveScore:
    windows = round(gate.get("windows", 0))
    hits = round(windows * max(0.0, gate.get("accuracy", 0.0) - less))
    return LiveScore(windows, hits, windows * gate.get("loss", 0.0))


def is_about_level(score: LiveScore, gate: Mapping[str, float]) -> bool:
    """Whether a device's new labels agree with a release about as well as those at its gate did."""
    enough = score.windows >= LEAST_SCORED and "accuracy" in gate
    return enough and accuracy_of(score) >= gate["accuracy"] - _BELOW_THE_GATE


def is_far_below(gate: Mapping[str, float], earlier: Mapping[str, float]) -> bool:
    """Of two releases' scores at their gates. A winner may only be the better of two bad ones."""
    return has_fallen(_as_score(gate), _as_score(earlier), classifies="accuracy" in gate)


def unknown_classes(parts: Iterable[Participation]) -> dict[str, int]:
    """The windows of each label that the model lacks."""
    total = Counter[str]()
    for each in parts:
        total.update(each.unknown)
    return merged_classes(total)
