"""The production worker on a simulated device, and what all those in one process share."""

import copy
import functools
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

import numpy as np

from covey.data import Dataset, Windows
from covey.events import Save
from covey.job import Job
from covey.wire.labels import LabelRange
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


@dataclass(frozen=True)
class View:
    """How a device's logs are read: as a job says, and with labels from the centre."""

    key: bytes
    job: Job = field(compare=False)
    labels: tuple[LabelRange, ...] = ()


class WorkerResources:
    """The datasets, the runtime and the served models of the workers in one process.

    A pool's process has no `models`.
    """

    def __init__(
        self, fleet: FleetData, job: Job, models: DeviceDisk | None, runtime: Runtime
    ) -> None:
        self.job, self.classes, self.runtime, self._models = job, fleet.classes, runtime, models
        self._fleet, self.dataset = fleet, functools.lru_cache(_OPEN_DATASETS)(self._open)
        self.pickler = StatePickler(runtime.memo, self, runtime)

    def view_of(self, job: Job) -> View:
        return View(self._fleet.view_of(job), job)

    def _open(self, index: int, view: View) -> Dataset:
        dataset = self._fleet.open(index, view.job if view.key else self.job)
        if view.labels:
            dataset.give_labels(view.labels)
            dataset.refresh()
        return dataset

    @property
    def models(self) -> DeviceDisk:
        """The file that each device serves for each job, by `model_key`."""
        if self._models is None:
            raise NeedsDiskError
        return self._models


class ScenarioDataset:
    """A device's dataset, with drift and wrong labels. It holds no windows, so it pickles small."""

    losses = ()

    def __init__(
        self, resources: WorkerResources, index: int, drift: float, flips_labels: bool
    ) -> None:
        self._resources, self._index = resources, index
        self._drift, self._flips_labels = drift, flips_labels
        self._view, self._changed = resources.view_of(resources.job), False
        self.days = 0.0

    def open(self, job: Job) -> Dataset:
        opened = copy.copy(self)
        opened._view = self._resources.view_of(job)
        self._resources.dataset(self._index, opened._view)
        return cast(Dataset, opened)

    def give_labels(self, labels: tuple[LabelRange, ...]) -> None:
        self._changed |= labels != self._view.labels
        self._view = replace(self._view, labels=labels)

    def refresh(self) -> bool:
        changed, self._changed = self._changed, False
        return changed

    def close(self) -> None:
        """Other devices' work may share what it reads."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Unpickling asks before there is anything to answer with.
            raise AttributeError(name)
        dataset = self._resources.dataset(self._index, self._view)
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


def model_key(device: str, job: int) -> str:
    return f"{job}/{device}"


class SimulatedWorker:
    """One device's production workers, in a form that can be pickled and run in any process."""

    def __init__(self, name: str, dataset: ScenarioDataset, resources: WorkerResources) -> None:
        self._name, self._dataset, self._resources = name, dataset, resources
        self._workers: dict[int, Worker] = {}
        """By job."""
        self._opened: list[Any] = []

    def run(self, work: Work, days: float) -> Outcome:
        for each in (self._dataset, *self._opened):
            each.days = days
        if (job := work.owner) not in self._workers:
            swap, installed = partial(self._swap, job), partial(self._installed, job)
            runtime = self._resources.runtime
            self._workers[job] = Worker(self._name, self._open, runtime, swap, installed)
        return self._workers[job].run(work)

    def drop(self, job: int | None = None) -> None:
        """Delete one job's model, or every job's."""
        for each in [*self._workers] if job is None else [job]:
            self._swap(each, None)
            self._workers.pop(each, None)

    def _open(self, job: Job) -> Dataset:
        self._opened.append(self._dataset.open(job))
        return self._opened[-1]

    def _swap(self, job: int, model: bytes | None) -> None:
        self._resources.models.apply(Save({model_key(self._name, job): model}))

    def _installed(self, job: int) -> bytes | None:
        return self._resources.models.get(model_key(self._name, job))
