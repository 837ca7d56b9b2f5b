"""The production worker on a simulated device, and what all those in one process share."""

import functools
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np

from covey.data import Dataset, Windows
from covey.events import Save
from covey.job import Job
from covey.profile import Summary
from covey.wire.labels import LabelRange
from edge_agent.jobs.runtime import Runtime
from edge_agent.jobs.work import Outcome, Work
from edge_agent.jobs.worker import Worker
from simulations.engine.pickling import PoolPickler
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
        self.usual_view = self.view_of(job)
        self.pickler = PoolPickler(runtime.memo, self, runtime)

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


@dataclass
class Age:
    """How long a device's sensors have drifted. All its datasets share one."""

    days: float


class ScenarioDataset:
    """A device's dataset, with drift and wrong labels. It holds no windows, so it pickles small."""

    losses = ()

    def __init__(
        self, resources: WorkerResources, index: int, age: Age, drift: float, flips_labels: bool
    ) -> None:
        self._resources, self._index, self.age = resources, index, age
        self._drift, self._flips_labels = drift, flips_labels
        self._view, self._changed = resources.usual_view, False
        self._summary: Summary | None = None

    def open(self, job: Job) -> Dataset:
        resources = self._resources
        opened = ScenarioDataset(resources, self._index, self.age, self._drift, self._flips_labels)
        opened._view = resources.runtime.memo(WorkerResources.view_of, resources, job)
        resources.dataset(self._index, opened._view)
        return cast(Dataset, opened)

    def give_labels(self, labels: tuple[LabelRange, ...]) -> None:
        self._changed |= labels != self._view.labels
        self._view, self._summary = replace(self._view, labels=labels), None

    def summary(self) -> Summary:
        """Kept here, as the windows may have been dropped and dealt again by the next survey."""
        self._summary = self._summary or self._resources.dataset(self._index, self._view).summary()
        return self._summary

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
                value, self._drift * self.age.days * spread * random.normal(size=len(spread))
            )
        return value


def model_key(device: str, job: int) -> str:
    return f"{job}/{device}"


class _ModelFile:
    """The file that one device serves for one job."""

    def __init__(self, resources: WorkerResources, key: str) -> None:
        self._resources, self._key = resources, key

    def read(self) -> bytes | None:
        return self._resources.models.get(self._key)

    def write(self, model: bytes | None) -> None:
        self._resources.models.apply(Save({self._key: model}))


class SimulatedWorker:
    """One device's production workers, in a form that can be pickled and run in any process.

    Nothing in it refers back to it, so it is freed as soon as it is swapped out.
    """

    def __init__(self, name: str, dataset: ScenarioDataset, resources: WorkerResources) -> None:
        self._name, self._dataset, self._resources = name, dataset, resources
        self._workers: dict[int, Worker] = {}
        """By job."""

    def run(self, work: Work, days: float) -> Outcome:
        self._dataset.age.days = days
        if (job := work.owner) not in self._workers:
            file, runtime = self._file(job), self._resources.runtime
            self._workers[job] = Worker(
                self._name, self._dataset.open, runtime, file.write, file.read
            )
        return self._workers[job].run(work)

    def drop(self, job: int | None = None) -> None:
        """Delete one job's model, or every job's."""
        for each in [*self._workers] if job is None else [job]:
            self._file(each).write(None)
            self._workers.pop(each, None)

    def _file(self, job: int) -> _ModelFile:
        return _ModelFile(self._resources, model_key(self._name, job))
