"""An operator's questions about a channel, put to the fleet or a cohort while training goes on."""

import contextlib
import math

import msgspec
import numpy as np

from aggregator.context import Context
from aggregator.devices.poll import Poll
from aggregator.privacy.masked_poll import poll_kind
from aggregator.rounds import steps
from aggregator.steering.controls import Stats
from covey.errors import CoveyError, InputError, did_you_mean
from covey.queries import histogram
from covey.wire.tasks import Query

_MOST_AT_ONCE = 4
_RESULTS_KEPT = 20


class Result(msgspec.Struct, frozen=True):
    channel: str
    cohort: str | None
    asked: int
    devices: int
    """How many answered."""
    spread: histogram.Spread | None


class Analytics:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._polls = poll_kind(context).resume_all(context, "stats")

    @property
    def wake_at(self) -> float:
        return min((poll.deadline for poll in self._polls), default=math.inf)

    def ask(self, stats: Stats) -> str:
        context, channels = self._context, self._context.job.data.channels
        if stats.channel not in channels:
            raise InputError(
                f'the job has no channel "{stats.channel}"',
                f"Its channels are: {', '.join(channels):.300}."
                + did_you_mean(stats.channel, channels),
            )
        if context.job.privacy.epsilon:
            raise InputError(
                "exact statistics would be outside the budget of privacy.epsilon",
                "Ask a fleet whose job does not set it.",
            )
        if context.kit is None:
            raise InputError("the fleet has not begun", "`covey status` says what it waits for.")
        if len(self._polls) >= _MOST_AT_ONCE:
            raise InputError(f"{_MOST_AT_ONCE} questions are open already", "Wait for one to end.")
        members = context.members(stats.cohort or "")
        chosen = sorted(d.address for d in members if d.can_answer(context.now + stats.seconds))
        if not chosen:
            raise InputError(
                f"no device {'in reach can answer' if members else f'has the tag {stats.cohort}'}",
                "`covey status --json` shows each device's tags and state.",
            )
        if len(chosen) < (least := context.job.privacy.least_devices):
            raise InputError(
                f"{len(chosen)} device(s) can answer, and privacy.min_group is {least}",
                "Ask a larger cohort, or when more devices are in reach.",
            )
        edges = np.linspace(*stats.range, stats.bins + 1).tolist() if stats.range else []
        position = float(channels.index(stats.channel))
        query = steps.ask_for_sums(context, "histogram", b"", position, *edges)
        query = msgspec.structs.replace(query, seconds=stats.seconds)
        context.records.put(f"asked/{query.task}", stats)
        name = f"stats/{query.task}"
        self._polls.append(poll_kind(context).open(context, name, query, chosen, stats.seconds))
        return f"asked {len(chosen):,} devices about {stats.channel}"

    def advance(self) -> None:
        for poll in [each for each in self._polls if each.over()]:
            self._conclude(poll)
            self._polls.remove(poll)
            poll.close()

    def _conclude(self, poll: Poll) -> None:
        context, records = self._context, self._context.records
        query = poll.subject
        assert isinstance(query, Query) and context.kit is not None
        stats = records.need(f"asked/{query.task}", Stats)
        total, spread = sum(steps.sums_of(context, poll)), None
        if isinstance(total, np.ndarray):
            with contextlib.suppress(CoveyError):
                spread = histogram.describe(
                    total, query, context.kit.profile, stats.quantiles, stats.bins
                )
        result = Result(stats.channel, stats.cohort, poll.asked, poll.useful, spread)
        records.delete(f"asked/{query.task}")
        records.put(f"stats/{stats.id}", result)
        for key in records.names("stats/")[:-_RESULTS_KEPT]:
            records.delete(key)
