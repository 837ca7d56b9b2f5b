"""The fleet's anomaly threshold, from the devices' sketches of their normal windows' scores."""

import math
import statistics
from collections.abc import Sequence

from aggregator.rounds.merge import credible
from covey.job import Job
from covey.predictor import THRESHOLD
from covey.sketch import Sketch, merged, overlap_of, threshold_for, upper_edge

_ABSURD = 100  # Scores are squared errors, so this is ten times the usual device's worst.


def _limit(sketches: Sequence[Sketch], rate: float) -> float:
    return _ABSURD * statistics.median_low(threshold_for(each, rate) for each in sketches if each)


def release_metadata(
    sketches: Sequence[Sketch], job: Job, heads: Sequence[int] | int = 1
) -> dict[str, str]:
    """Empty unless the task has scores. No one device can raise the threshold out of reach."""
    if not any(sketches):
        return {}
    rate = job.anomaly.false_alarm_rate
    limit = _limit(sketches, rate)
    counts = credible([sum(sketch.values()) for sketch in sketches], heads)

    def tamed(sketch: Sketch, count: float) -> Sketch:
        share = count / max(1, sum(sketch.values()))
        return {k: math.ceil(n * share) for k, n in sketch.items() if upper_edge(k) <= limit}

    fleet = merged(map(tamed, sketches, counts.tolist()))
    return {THRESHOLD: f"{threshold_for(fleet, rate, overlap_of(job.data)):.6g}"}


def shortfall(sketches: Sequence[Sketch], job: Job) -> str:
    """A warning if the sketches are too unlike, or hold too few scores, to back the rate."""
    count, rate = sum(sum(each.values()) for each in sketches), job.anomaly.false_alarm_rate
    separate = count / overlap_of(job.data)
    if not count or job.anomaly.scope == "device":
        return ""
    limit = _limit(sketches, rate)
    if apart := sum(threshold_for(each, rate) > limit for each in sketches if each):
        return (
            f"{apart} of {len(sketches)} devices score over {_ABSURD} times the usual, and were "
            "left out of the threshold, so they will alarm. Check them, or set "
            'anomaly.scope = "device".'
        )
    if rate * (separate + 1) >= 1:
        return ""
    return (
        f"anomaly.false_alarm_rate = {rate:g} needs {round(1 / rate):,} separate held-out windows, "
        f"and there are {separate:,.0f}: the threshold is extrapolated. Collect more data, or "
        "raise data.held_out."
    )
