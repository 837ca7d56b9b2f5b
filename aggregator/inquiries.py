"""Puts an operator's question to a running fleet, and waits for what its devices answer."""

import math
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from aggregator.controls import Calibrate, Stats
from aggregator.fleet.job_list import records_of
from aggregator.jobs.findings import FleetRanges, StatsResult
from aggregator.remote import send, snapshot
from covey.errors import CoveyError, InputError
from covey.profile import ChannelSummary
from covey.state.lock import in_use

_GRACE_SECONDS = 10
_RANGES_SECONDS = 60.0
T = TypeVar("T")


class StatsQuestion(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Count a channel's readings across the fleet, as `covey stats` does."""

    channel: str
    job: str | None = None
    tag: str | None = None
    quantiles: tuple[Annotated[float, Meta(ge=0, le=1)], ...] = (0.01, 0.25, 0.5, 0.75, 0.99)
    bins: Annotated[int, Meta(ge=1, le=1000)] = 10
    range: tuple[float, float] | None = None
    wait: Annotated[float, Meta(ge=1, le=1e6)] = 60


class Statistics(ChannelSummary, frozen=True):
    """The document of `covey stats --json`."""

    channel: str
    cohort: str | None
    asked: int
    devices: int


def ask_stats(
    folder: Path, asked: StatsQuestion, by: str, say: Callable[[str], Any] = str
) -> Statistics:
    span, tag = asked.range, asked.tag
    if (span and not -1e38 < span[0] < span[1] < 1e38) or math.isnan(
        sum(asked.quantiles, asked.wait)
    ):
        raise InputError("--range, --quantile or --wait can't be used", "Write --range 0 100.")
    if tag is not None and not all(tag.partition("=")):
        raise InputError(f'--tag "{tag}" is not KEY=VALUE', "Write it like --tag city=oslo.")
    control = Stats(
        _new_id(), asked.channel, tag, asked.quantiles, asked.bins, span, asked.wait, job=asked.job
    )
    result = _answer_to(folder, control, StatsResult, by, say)
    if result is None or result.spread is None:
        raise CoveyError("no device answered", "Raise --wait; `covey status` may say why.")
    spread = msgspec.structs.astuple(result.spread)
    return Statistics(*spread, result.channel, result.cohort, result.asked, result.devices)  # type: ignore[call-arg]


def ask_ranges(
    folder: Path,
    job: str | None,
    release: int,
    tensors: Sequence[str],
    by: str,
    say: Callable[[str], Any],
) -> FleetRanges:
    control = Calibrate(_new_id(), release, tuple(tensors), _RANGES_SECONDS, job=job)
    result = _answer_to(folder, control, FleetRanges, by, say)
    if result is None or not result.ranges:
        raise CoveyError("no device answered", "`covey status` may say why.")
    return result


def _new_id() -> str:
    """They sort by age."""
    return f"{time.time_ns()}-{uuid.uuid4().hex[:8]}"


def _answer_to(
    folder: Path, control: Stats | Calibrate, kind: type[T], by: str, say: Callable[[str], Any]
) -> T | None:
    with snapshot(folder):
        if not in_use(folder):
            raise InputError("the aggregator is not running", "Start it with `covey serve`.")
    say(send(folder, control, by).text)
    give_up, result = time.monotonic() + control.seconds + _GRACE_SECONDS, None
    while result is None and time.monotonic() < give_up:
        time.sleep(0.2)
        with snapshot(folder) as records:
            result = records_of(records, control.job).get(f"stats/{control.id}", kind)
    return result
