"""The learning rate of each round."""

import math

from msgspec.structs import replace

from covey.job import Job
from covey.job.model import Optimiser
from covey.job.release import Personal

DEFAULT_RATES = {"sgd": 0.05, "adam": 0.002, "adamw": 0.002}
_PERSONAL_SHARE = 0.2
_FLOOR = 0.05
"""A schedule ends at this share of the rate, so that the last rounds still earn their traffic."""


def learning_rate(optimiser: Optimiser, round: int, rounds: int) -> float:
    """The rate in a round, counted from 1. A job with no end (`rounds` 0) never decays."""
    rate = DEFAULT_RATES[optimiser.name] if optimiser.rate is None else optimiser.rate
    rate *= min(1.0, round / (optimiser.warmup + 1))
    if not rounds or optimiser.schedule == "constant":
        return rate
    done = min((round - 1) / max(rounds - 1, 1), 1.0)
    left = (1 + math.cos(math.pi * done)) / 2 if optimiser.schedule == "cosine" else 1 - done
    return rate * (_FLOOR + (1 - _FLOOR) * left)


def personal_with_rate(job: Job) -> Personal:
    """The section as a device gets it, which is not told the optimiser."""
    if job.personal.rate or not job.personal.layers:
        return job.personal
    usual = job.optimiser.rate or DEFAULT_RATES[job.optimiser.name]
    return replace(job.personal, rate=_PERSONAL_SHARE * usual)
