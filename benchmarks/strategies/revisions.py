"""How many rounds a revision needs to reach the last model's accuracy, warm and from a cold start.

Each fleet trains a lesser job to its end, and is then given the full one. The cold start is the
full job on a new fleet. Both are scored after every round, and one that never gets there counts
as all of its rounds.
"""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from aggregator.controls import Apply, Request
from benchmarks.strategies.harness import Harness, ResultRow, VirtualFleet, hapt_job
from covey.data import Dataset
from covey.datasets import open_dataset
from covey.evaluation import evaluate
from covey.job import Job
from covey.predictor import Predictor

_ROUNDS = 30
_LESSER = {
    "a new sensor": 'data.channels=["ax", "ay", "az", "gx", "gy"]',
    "a new class": 'model.classes=["laying", "sitting", "standing", "walking", "walking_upstairs"]',
    "a wider model": "model.options.width=16",
}
_opened: dict[tuple[Path, str, float | None], Dataset] = {}


def _open(logs: Path, job: Job, held_out: float | None = None) -> Dataset:
    if (key := (logs, repr(job.data), held_out)) not in _opened:
        _opened[key] = open_dataset(logs, job, held_out=held_out)
        _opened[key].close = lambda: None  # type: ignore[method-assign]
    return _opened[key]


def _start(harness: Harness, seed: int, *settings: str) -> tuple[VirtualFleet, Callable[[], float]]:
    """A fleet, and what gives the accuracy of its newest weights on the classes that they have."""
    train, scored = harness.logs(seed)
    job = hapt_job(seed, len(train), f"train.rounds={_ROUNDS}", *settings)
    fleet = VirtualFleet(job, {each.name: functools.partial(_open, each) for each in train})

    def accuracy() -> float:
        run = fleet.core.run
        job, revision = run.settings.job, run.revisions.current
        parts = [_open(each, job, 0).train for each in scored]
        known = [[name in revision.profile.classes for name in x.classes] for x in parts]
        parts = [x.subset(np.take(has, x.targets)) for x, has in zip(parts, known, strict=True)]
        return evaluate(Predictor(revision.render(fleet.weights(), 0, {})), job, *parts)["accuracy"]

    return fleet, accuracy


def _curve(fleet: VirtualFleet, accuracy: Callable[[], float], goal: float = 1) -> list[float]:
    rounds, found = fleet.core.run.rounds, [0.0]
    while len(found) <= _ROUNDS and found[-1] < goal:
        fleet.until(lambda before=rounds.progress.round: rounds.progress.round > before)
        found.append(accuracy())
    return found[1:]


def cold(harness: Harness, seed: int) -> list[float]:
    return _curve(*_start(harness, seed))


def warm(harness: Harness, seed: int, lesser: str) -> tuple[float, int]:
    """The lesser job's accuracy, and the rounds that the revision takes to reach it."""
    fleet, accuracy = _start(harness, seed, lesser)
    fleet.finish()
    old, full = accuracy(), hapt_job(seed, len(fleet.hosts), f"train.rounds={_ROUNDS}")
    fleet.aggregator.feed(Request("revise", Apply(full)))
    return old, len(_curve(fleet, accuracy, old))


def revisions(harness: Harness) -> Iterator[ResultRow]:
    curves = harness.each_seed(cold)
    for change, lesser in _LESSER.items():
        goals, rounds = zip(*harness.each_seed(warm, lesser), strict=True)
        reached = [
            next((n for n, each in enumerate(curve, 1) if each >= goal), _ROUNDS)
            for curve, goal in zip(curves, goals, strict=True)
        ]
        yield ResultRow(change, "the last model's accuracy", goals)
        yield ResultRow(change, "rounds to reach it, warm", rounds, "{:.1f}")
        yield ResultRow(change, "rounds to reach it, cold", reached, "{:.1f}")


EXPERIMENT = revisions
