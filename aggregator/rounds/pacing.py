"""Who trains next, and when their updates are merged.

A sync round is one poll. In async mode (FedBuff, arXiv:2106.06639) polls overlap: whenever the
buffer is full it is merged, and a new poll puts as many devices back to work on the new weights.
"""

import bisect
import math
import operator
from collections.abc import Sequence

from aggregator.context import Context
from aggregator.devices.poll import Poll
from aggregator.devices.roster import Device
from covey.job.aggregate import ROBUST_RULES, Aggregate

_BUFFER_SHARE = 0.2
_MOST_VALUES_AT_ONCE = 1 << 28  # Any rule but the mean holds all of a round's updates in memory.


def buffer_size(settings: Aggregate, at_work: int) -> int:
    if settings.mode == "sync":
        return at_work
    least = 5 if settings.rule in ROBUST_RULES else 2
    return min(at_work, settings.buffer or max(least, math.ceil(_BUFFER_SHARE * at_work)))


def at_work(polls: list[Poll]) -> int:
    return sum(len(poll.waiting) + poll.useful for poll in polls)


def is_ready(context: Context, polls: list[Poll], least: int = 1) -> bool:
    """An async buffer with fewer than `least` updates waits for the next poll."""
    if context.job.aggregate.mode == "sync":
        return all(poll.over(context.job.train.quorum) for poll in polls)
    size = buffer_size(context.job.aggregate, at_work(polls))
    return not size or sum(poll.useful for poll in polls) >= max(size, least)


def places(context: Context, polls: list[Poll]) -> int:
    """How many more devices may start now."""
    job = context.job
    most = job.train.devices_per_round
    if job.aggregate.rule != "mean":
        most = min(most, max(3, _MOST_VALUES_AT_ONCE // max(context.codec.size, 1)))
    return 0 if polls and job.aggregate.mode == "sync" else max(0, most - at_work(polls))


def choose(context: Context, free: Sequence[Device], count: int, purpose: str) -> list[str]:
    """`free` is in the order of `context.workers`."""
    if context.job.train.selection == "random" or count >= len(free):
        return context.sample(free, count, purpose)
    cut, waited = free[count - 1].last_chance, operator.attrgetter("last_chance")
    tied = range(bisect.bisect_left(free, cut, key=waited), bisect.bisect(free, cut, key=waited))
    lucky = [free[at] for at in context.draw(tied, count - tied.start, purpose)]
    return context.sample([*free[: tied.start], *lucky], count, purpose)


def freshness(rounds_late: int) -> float:
    """What is left of an update that was trained on older weights."""
    return (1 + rounds_late) ** -0.5
