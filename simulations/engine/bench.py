"""What the simulated devices' workers share in one process, and each one's view of it."""

import functools
from typing import Any, cast

import numpy as np

from covey.data import Dataset, Windows
from covey.events import Save
from covey.job import Job
from edge_agent.jobs.runtime import Runtime
from edge_agent.jobs.work import Outcome, Work
from edge_agent.jobs.worker import Worker
from simulations.engine.packing import Packer
from simulations.engine.vault import VaultStore
from simulations.fleet.distortions import drifted, mislabelled
from simulations.fleet.splits import FleetData

_OPEN_DATASETS = 8192


class AwayError(Exception):
    """The work needs the device's own disk, which is in another process."""


class Bench:
    def __init__(
        self, fleet: FleetData, job: Job, models: VaultStore | None, runtime: Runtime
    ) -> None:
        self.job, self.classes, self.runtime, self._models = job, fleet.classes, runtime, models
        self.dataset = functools.lru_cache(_OPEN_DATASETS)(lambda index: fleet.open(index, job))
        self.packer = Packer(runtime.memo, self, runtime)

    @property
    def models(self) -> VaultStore:
        """The file that each device serves, by its name."""
        if self._models is None:
            raise AwayError
        return self._models


class View:
    """A device's dataset as the scenario bends it. It holds no windows, so it travels light."""

    def __init__(self, bench: Bench, index: int, drift: float, flips_labels: bool) -> None:
        self.bench, self._index, self._drift, self.flips_labels = bench, index, drift, flips_labels
        self.days = 0.0

    def open(self, job: Job) -> Dataset:
        self.bench.dataset(self._index)
        return cast(Dataset, self)

    def refresh(self) -> bool:
        return False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Unpickling asks before there is anything to answer with.
            raise AttributeError(name)
        dataset = self.bench.dataset(self._index)
        value = getattr(dataset, name)
        if isinstance(value, Windows) and self.flips_labels:
            value = mislabelled(value, self.bench.classes)
        if isinstance(value, Windows) and self._drift:
            spread = np.array(dataset.summary().std)
            random = np.random.default_rng([self.bench.job.train.seed, self._index, 1])
            value = drifted(
                value, self._drift * self.days * spread * random.normal(size=len(spread))
            )
        return value


class Post:
    """One device's place at a bench: the production worker, and all that it needs."""

    def __init__(self, name: str, view: View) -> None:
        self._name, self.view = name, view
        self._worker = Worker(name, view.open, view.bench.runtime, self.swap, self.installed)

    def run(self, work: Work, days: float) -> Outcome:
        self.view.days = days
        return self._worker.run(work)

    def swap(self, model: bytes | None) -> None:
        self.view.bench.models.apply(Save({self._name: model}))

    def installed(self) -> bytes | None:
        return self.view.bench.models.get(self._name)
