"""A fifth of the devices, rounded up, are faulty from the start.

Each row has every default, the cap and the screen among them, but for the rule that it names.
"""

import dataclasses
import math
import random
from collections.abc import Iterator

from benchmarks.strategies.harness import (
    Harness,
    ResultRow,
    VirtualFleet,
    hapt_job,
    shown,
    with_windows,
)
from covey.algorithms.algorithm import Change
from edge_agent.jobs.worker import Worker

FAULTS = {
    "": "No faulty device",
    "labels": "20% flip labels",
    "signs": "20% flip signs",
    "scale": "20% scale by 100",
}
RULES = (), ("aggregate.rule=consensus",)


def _scale(worker: Worker, factor: float) -> None:
    honest = worker.run

    def run(work):
        done = honest(work)
        scaled = isinstance(done, Change)
        return dataclasses.replace(done, delta=done.delta * factor) if scaled else done

    worker.run = run


def with_fault(harness: Harness, seed: int, fault: str, *settings: str) -> float:
    devices = harness.devices(seed)
    faulty = random.Random(seed).sample(sorted(devices), math.ceil(len(devices) / 5))
    for name in faulty if fault == "labels" else ():
        parts = devices[name].train, devices[name].held_out
        flipped = (dataclasses.replace(each, targets=5 - each.targets) for each in parts)
        devices[name] = with_windows(devices[name], *flipped)
    fleet = VirtualFleet(hapt_job(seed, len(devices), *settings), devices)
    for name in faulty if fault in ("signs", "scale") else ():
        _scale(fleet.hosts[name].worker, -1 if fault == "signs" else 100)
    return harness.accuracy(fleet.finish().released(), seed)


def EXPERIMENT(harness: Harness) -> Iterator[ResultRow]:
    for fault, title in FAULTS.items():
        for rule in RULES:
            figures = harness.each_seed(with_fault, fault, *rule)
            yield ResultRow(title * (not rule), shown(rule), figures)
