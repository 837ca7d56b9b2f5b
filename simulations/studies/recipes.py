"""One job's recipe under another approach. In one place, it trains until it stops improving."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from aggregator.jobs.releases import ReleaseStore
from aggregator.jobs.rounds import buffer_size
from covey.algorithms import algorithm_of
from covey.algorithms.algorithm import UpdateAlgorithm
from covey.job import Job
from covey.job_file import implied_defaults, parse_job
from covey.state.records import Records

_ONLY_FOR_FLEETS = "link", "compression", "release", "privacy", "cohorts", "upload"
_MERGING = "rule", "mode", "buffer"
_PACING = "min_devices", "interval", "quorum"
_LENGTHS = 2, 4, 8, 16
_LEAST_GAIN, _LEAST_DROP = 0.02, 0.005
"""A share of the loss, and an amount: on easy data it goes on halving long after that matters."""
T = TypeVar("T")


def _table(job: Job, *dropped: str) -> dict[str, Any]:
    """The job as a table, without some keys of `[aggregate]` and what only they implied."""
    table = msgspec.to_builtins(job)
    if (algorithm := algorithm_of(job)).talks:  # The other approaches take plain local steps.
        table.pop(algorithm.section, None)
        table["train"]["method"], table["aggregate"] = "local", {}
    merging = table.setdefault("aggregate", {})
    for key in dropped:
        implied = implied_defaults().get((f"aggregate.{key}", merging.pop(key, "")), {})
        for name, value in implied.items():
            if merging.get(name.removeprefix("aggregate.")) == value:
                del merging[name.removeprefix("aggregate.")]
    return table


def in_one_place(job: Job, devices: int) -> Job:
    """The job for one machine with the data of so many devices: lossless, with one candidate."""
    table = {k: v for k, v in _table(job, *_MERGING).items() if k not in _ONLY_FOR_FLEETS}
    train = {k: v for k, v in table.get("train", {}).items() if k not in _PACING}
    at_work = min(devices, job.train.devices_per_round)
    if job.train.steps:
        train["steps"] = job.train.steps * at_work
    if job.train.epochs:
        train["epochs"] = job.train.epochs * at_work / devices
    table["train"] = train | {"min_devices": 1}
    table["compression"] = {"ratio": 1}
    table["release"] = {"every": job.train.rounds, "stages": []}
    table["release"] |= {} if job.data.held_out else {"rule": "always"}
    return parse_job(table)


def takes_steps(job: Job) -> bool:
    """If not, it is solved: more rounds or another seed would change little."""
    return isinstance(algorithm_of(job), UpdateAlgorithm)


def held_out_loss(records: Records) -> float:
    """Of the last candidate, whether or not it was released."""
    return [*ReleaseStore(records).entries.values()][-1].metrics.get("loss", math.inf)


def until_level(job: Job, train: Callable[[Job], tuple[T, float]]) -> T:
    """Trains afresh for twice as long, while that lowers the held-out loss, and keeps the best.

    `job` is from `in_one_place`, and `train` gives a result with its `held_out_loss`.
    """
    best, least = train(job)
    lengths = _LENGTHS if takes_steps(job) and least < math.inf else ()
    for rounds in (job.train.rounds * each for each in lengths):
        longer = replace(job.train, rounds=rounds), replace(job.release, every=rounds)
        result, loss = train(replace(job, train=longer[0], release=longer[1]))
        if not least - loss > max(_LEAST_GAIN * least, _LEAST_DROP):
            return result if loss < least else best
        best, least = result, loss
    return best


def for_fleet_of(job: Job, devices: int) -> Job:
    """The job, changed so that it does not wait for more devices than there are."""
    if devices >= (job.train.min_devices or 0):
        return job
    return replace(job, train=replace(job.train, min_devices=devices))


def federated(job: Job, mode: str, devices: int) -> Job:
    job = for_fleet_of(job, devices)
    if (mode == "async") == (job.aggregate.mode == "async"):
        return job
    table, settings = _table(job, "mode", "buffer"), [f"aggregate.mode={mode}", "train.quorum=1"]
    # An async round merges only a buffer of updates, so it takes more rounds to merge as many.
    at_work, other = min(devices, job.train.devices_per_round), parse_job(table, settings)
    factor = buffer_size(job.aggregate, at_work) / buffer_size(other.aggregate, at_work)
    scaled = {"train.rounds": job.train.rounds, "release.every": job.release.every}
    return parse_job(table, settings + [f"{k}={math.ceil(v * factor)}" for k, v in scaled.items()])
