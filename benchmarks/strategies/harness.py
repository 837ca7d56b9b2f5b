"""What the experiments share: hapt's subjects, a virtual fleet, and a file of finished runs.

An experiment is a module whose `EXPERIMENT` takes a `Harness` and yields `ResultRow`s.
"""

import copy
import functools
import json
import statistics
import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from aggregator.monitoring.lineage import read_model
from benchmarks.hapt import HAPT_JOB
from covey.data import Dataset, Windows
from covey.data.view import MemoryTable
from covey.datasets import open_dataset
from covey.evaluation import evaluate
from covey.job import Job
from covey.job_file import parse_job
from covey.predictor import Predictor
from covey.wire.token import Token
from edge_agent.jobs.runtime import Runtime
from edge_agent.session.identity import Identity
from simulations.virtual import AggregatorHost, DeviceHost, World

Readings = Dataset | Callable[[Job], Dataset]
"""A function, where the job's data settings will change."""


@dataclass(frozen=True)
class ResultRow:
    """One line of the table of results."""

    fleet: str
    setting: str
    figures: Sequence[float]
    """One for each seed."""
    form: str = "{:.1%}"

    def __str__(self) -> str:
        mean, *each = map(self.form.format, [statistics.mean(self.figures), *self.figures])
        return f"| {self.fleet} | {self.setting} | {mean} | {', '.join(each)} |"


def shown(settings: Sequence[str]) -> str:
    return ", ".join(f"`{each}`" for each in settings) or "defaults"


def hapt_job(seed: int, devices: int, *settings: str) -> Job:
    basics = f"train.seed={seed}", f"train.min_devices={devices}"
    return parse_job(tomllib.loads(HAPT_JOB), [*basics, *settings])


@functools.cache
def _opened(logs: Path, held_out: float | None) -> Dataset:
    return open_dataset(logs, hapt_job(0, 1), held_out=held_out)


def with_windows(dataset: Dataset, train: Windows, held_out: Windows) -> Dataset:
    other = copy.copy(dataset)
    other.train, other.held_out, other._summary = train, held_out, None
    return other


def joined(parts: Sequence[Windows]) -> Windows:
    """All of their windows as one set. Their classes must be the same."""
    values = np.concatenate([each.take(np.arange(len(each))) for each in parts])
    count, window, channels = values.shape
    table, targets = MemoryTable(values.reshape(-1, channels)), [each.targets for each in parts]
    starts = np.arange(count) * window
    return Windows(table, starts, window, parts[0].classes, np.concatenate(targets))


class VirtualFleet:
    """An aggregator and a device for each dataset, in virtual time."""

    def __init__(self, job: Job, datasets: Mapping[str, Readings], **owner: Any) -> None:
        self.job, self.world, self._runtime = job, World(job.train.seed), Runtime()
        self.aggregator = AggregatorHost(self.world, job)
        self.aggregator.start()
        self.core, self.hosts = self.aggregator.core, {}
        for name, dataset in datasets.items():
            self.join(name, dataset, self.aggregator.token(), **owner)

    def join(self, name: str, dataset: Readings, token: Token, **owner: Any) -> None:
        identity = Identity(name, self.world.secret(name), token, **owner)
        open_data = dataset if callable(dataset) else lambda _: dataset
        self.hosts[name] = DeviceHost(self.world, identity, open_data, self._runtime)
        self.hosts[name].start()

    def until(self, condition: Callable[[], Any]) -> None:
        if not self.world.run(condition, 86400):
            run = self.core.run
            reasons = {x.reported.reason or x.record.fault for x in run.participants.members()}
            raise SystemExit(f"the fleet is stuck: {run.rounds.progress.waiting} {reasons}")

    def finish(self) -> "VirtualFleet":
        self.until(lambda: self.core.done)
        return self

    def weights(self) -> np.ndarray:
        return self.core.run.history.weights(self.core.run.rounds.progress.head)

    def newest(self) -> Predictor:
        """The broadcast copy, released or not."""
        return Predictor(self.core.run.revisions.first.render(self.weights(), 0, {}))

    def released(self) -> Predictor:
        """What devices serve; the newest weights if the gate let nothing through."""
        live = self.core.run.releases.live
        return Predictor(read_model(self.aggregator.records)) if live else self.newest()


@dataclass(frozen=True)
class Harness:
    """The data, the seeds and the file of finished runs that an experiment is given."""

    results: Path
    hapt: Path
    seeds: Sequence[int]
    validate: bool

    def logs(self, seed: int) -> tuple[list[Path], list[Path]]:
        """The subjects that train, and those that are scored."""
        train = sorted((self.hapt / "train").iterdir())
        scored = train[seed % 3 :: 3] if self.validate else sorted((self.hapt / "test").iterdir())
        return [each for each in train if each not in scored], scored

    def devices(self, seed: int) -> dict[str, Dataset]:
        return {each.name: _opened(each, None) for each in self.logs(seed)[0]}

    def accuracy(self, model: Predictor, seed: int) -> float:
        parts = (_opened(each, 0).train for each in self.logs(seed)[1])
        return evaluate(model, hapt_job(0, 1), *parts)["accuracy"]

    def trained(self, seed: int, devices: Mapping[str, Dataset], *settings: str) -> float:
        fleet = VirtualFleet(hapt_job(seed, len(devices), *settings), devices).finish()
        return self.accuracy(fleet.released(), seed)

    def each_seed(self, run: Callable[..., Any], *arguments: Any) -> list[Any]:
        """`run(harness, seed, *arguments)`, or what it gave before. Both must fit in JSON."""
        found = []
        for seed in self.seeds:
            name = f"{run.__module__.rpartition('.')[2]}.{run.__name__}"
            key = json.dumps([name, self.validate, seed, arguments])
            lines = self.results.read_text().splitlines() if self.results.exists() else []
            known = dict(map(json.loads, lines))
            if key not in known:
                known[key] = run(self, seed, *arguments)
                with self.results.open("a") as file:
                    print(json.dumps([key, known[key]]), file=file)
            found.append(known[key])
        return found
