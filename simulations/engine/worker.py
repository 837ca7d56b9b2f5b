"""The production worker on a simulated device, and what all those in one process share."""

import functools
from typing import Any, cast

import numpy as np

from covey.data import Dataset, Windows
from covey.events import Save
from covey.job import Job
from edge_agent.jobs.runtime import Runtime
from edge_agent.jobs.work import Outcome, Work
from edge_agent.jobs.worker import Worker
from simulations.engine.pickling import StatePickler
from simulations.engine.storage import DeviceDisk
from simulations.fleet.distortions import drifted, mislabelled
from simulations.fleet.splits import FleetData

_OPEN_DATASETS = 8192


class NeedsDiskError(Exception):
    """The work needs the device's own disk, which is in another process."""


class WorkerResources:
    """The datasets, the runtime and the served models of the workers in one process.

    A pool's process has no `models`.
    """

    def __init__(
        self, fleet: FleetData, job: Job, models: DeviceDisk | None, runtime: Runtime
    ) -> None:
        self.job, self.classes, self.runtime, self._models = job, fleet.classes, runtime, models
        self.dataset = functools.lru_cache(_OPEN_DATASETS)(lambda index: fleet.open(index, job))
        self.pickler = StatePickler(runtime.memo, self, runtime)

    @property
    def models(self) -> DeviceDisk:
        """The file that each device serves, by its name."""
        if self._models is None:
            raise NeedsDiskError
        return self._models


class ScenarioDataset:
    """A device's dataset, with drift and wrong labels. It holds no windows, so it pickles small."""

    def __init__(
        self, resources: WorkerResources, index: int, drift: float, flips_labels: bool
    ) -> None:
        self._resources, self._index = resources, index
        self._drift, self._flips_labels = drift, flips_labels
        self.days = 0.0

    def open(self, job: Job) -> Dataset:
        self._resources.dataset(self._index)
        return cast(Dataset, self)

    def refresh(self) -> bool:
        return False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Unpickling asks before there is anything to answer with.
            raise AttributeError(name)
        dataset = self._resources.dataset(self._index)
        value = getattr(dataset, name)
        if isinstance(value, Windows) and self._flips_labels:
            value = mislabelled(value, self._resources.classes)
        if isinstance(value, Windows) and self._drift:
            spread = np.array(dataset.summary().std)
            random = np.random.default_rng([self._resources.job.train.seed, self._index, 1])
            value = drifted(
                value, self._drift * self.days * spread * random.normal(size=len(spread))
            )
        return value


class SimulatedWorker:
    """One device's production worker, in a form that can be pickled and run in any process."""

    def __init__(self, name: str, dataset: ScenarioDataset, resources: WorkerResources) -> None:
        self._name, self._dataset, self._resources = name, dataset, resources
        self._worker = Worker(name, dataset.open, resources.runtime, self.swap, self.installed)

    def run(self, work: Work, days: float) -> Outcome:
        self._dataset.days = days
        return self._worker.run(work)

    def swap(self, model: bytes | None) -> None:
        self._resources.models.apply(Save({self._name: model}))

    def installed(self) -> bytes | None:
        return self._resources.models.get(self._name)
