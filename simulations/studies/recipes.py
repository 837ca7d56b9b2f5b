"""One job's recipe under another approach, with about as much training in all."""

import math
from typing import Any

import msgspec
from msgspec.structs import replace

from aggregator.jobs.rounds import buffer_size
from covey.algorithms import algorithm_of
from covey.job import Job
from covey.job_file import implied_defaults, parse_job

_ONLY_FOR_FLEETS = "link", "compression", "release", "privacy", "cohorts", "upload"
_MERGING = "rule", "mode", "buffer"
_PACING = "min_devices", "interval", "quorum"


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
    """The job for one machine with the data of so many devices: lossless, and with no gate."""
    table = {k: v for k, v in _table(job, *_MERGING).items() if k not in _ONLY_FOR_FLEETS}
    train = {k: v for k, v in table.get("train", {}).items() if k not in _PACING}
    at_work = min(devices, job.train.devices_per_round)
    if job.train.steps:
        train["steps"] = job.train.steps * at_work
    if job.train.epochs:
        train["epochs"] = job.train.epochs * at_work / devices
    table["train"] = train | {"min_devices": 1}
    table["compression"] = {"ratio": 1}
    table["release"] = {"every": job.train.rounds, "rule": "always", "stages": []}
    return parse_job(table)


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
