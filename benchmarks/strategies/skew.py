"""Each device keeps only two classes: of hapt's six, and of the demo's seven."""

import atexit
import functools
import itertools
import shutil
import tempfile
import tomllib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.hapt import WATCH_JOB
from benchmarks.strategies.harness import Harness, ResultRow, VirtualFleet, shown, with_windows
from covey.data import Dataset
from covey.datasets import open_dataset
from covey.evaluation import evaluate
from covey.job_file import parse_job
from simulations.demo import smartwatch

NO_MOMENTUM, SCAFFOLD = "aggregate.momentum=0", "train.method=scaffold"
ON_HAPT = [(), (SCAFFOLD,), (NO_MOMENTUM,), (NO_MOMENTUM, SCAFFOLD)]
ON_DEMO = [*ON_HAPT, ("aggregate.optimiser=adam",), ("optimiser.proximal=1",)]


def _keeping(dataset: Dataset, pair: np.ndarray) -> Dataset:
    parts = dataset.train, dataset.held_out
    return with_windows(dataset, *(each.subset(np.isin(each.targets, pair)) for each in parts))


def two_classes(harness: Harness, seed: int, *settings: str) -> float:
    pairs = np.random.default_rng(seed).permutation(list(itertools.combinations(range(6), 2)))
    named = zip(harness.devices(seed).items(), itertools.cycle(pairs))
    return harness.trained(seed, {name: _keeping(d, pair) for (name, d), pair in named}, *settings)


@functools.cache
def _wearers() -> tuple[list[Dataset], list[Dataset]]:
    job, folder = parse_job(tomllib.loads(WATCH_JOB)), Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    smartwatch.write_logs(folder)
    fleet = [open_dataset(each, job) for each in sorted((folder / "fleet").iterdir())]
    return fleet, [open_dataset(folder / "test", job, held_out=0)]


def two_exercises(harness: Harness, seed: int, *settings: str) -> float:
    fleet, test = _wearers()
    if harness.validate:
        test, fleet = fleet[seed::4], [each for each in fleet if each not in fleet[seed::4]]
    order = np.resize(np.random.default_rng(seed).permutation(7), (len(fleet), 2))
    devices = {str(n): _keeping(d, order[n]) for n, d in enumerate(fleet)}
    basics = f"train.seed={seed}", f"train.min_devices={len(fleet)}"
    job = parse_job(tomllib.loads(WATCH_JOB), [*basics, *settings])
    model = VirtualFleet(job, devices).finish().released()
    return evaluate(model, job, *(w for d in test for w in (d.train, d.held_out)))["accuracy"]


def EXPERIMENT(harness: Harness) -> Iterator[ResultRow]:
    for data, run, strategies in (
        ("the demo's", two_exercises, ON_DEMO),
        ("hapt", two_classes, ON_HAPT),
    ):
        for index, settings in enumerate(strategies):
            title = "" if index else f"Two classes on each device: {data}"
            yield ResultRow(title, shown(settings), harness.each_seed(run, *settings))
