"""A device's readings as a revision sees them: its windows, examples and units."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from covey.data import Dataset, Windows
from covey.data.neighbours import Neighbourhood, with_neighbours
from covey.data.rows import ExampleSpec
from covey.data.view import thinned
from covey.datasets import example_spec
from covey.errors import CoveyError
from covey.faults import Fault
from covey.job import Job
from covey.revision import Revision
from covey.tasks import task_of
from covey.tasks.task import Examples, Task, examples_for
from covey.wire.answers import MOST_SCORED
from covey.wire.labels import LabelRange
from edge_agent.jobs.device_units import DeviceUnits

_VIEWS_KEPT = 2  # The job's, and the live release's.


@dataclass(frozen=True)
class RevisionView:
    """The device's dataset under one revision's data settings."""

    job: Job
    """With the revision's data settings."""
    revision: Revision
    dataset: Dataset
    neighbours: Neighbourhood = ()

    @property
    def task(self) -> Task:
        return task_of(self.job)

    def examples(self, windows: Windows) -> Examples:
        """Raises `CoveyError` if there is none."""
        if not len(windows):
            raise CoveyError("it has too few windows", "Collect more data, or lower data.window.")
        windows = with_neighbours(windows, self.neighbours, self.job.data)
        return examples_for(self.task, windows, self.revision)

    def to_score(self, windows: Windows) -> Examples:
        """No more examples than a score needs."""
        found = self.examples(windows)
        return Examples(found.windows, thinned(found.indices, MOST_SCORED), found.targets)

    def units(self) -> Callable[[np.ndarray], np.ndarray]:
        """From the device's windows to what the fleet's model is given."""
        if self.task.has_device_units(self.job):
            return DeviceUnits.of(self.dataset.summary(), self.revision.profile)
        return np.asarray


class Datasets:
    """Opens the device's readings with one set of data settings or another."""

    def __init__(self, open_data: Callable[[Job], Dataset]) -> None:
        self._open_data = open_data
        self._opened: list[tuple[ExampleSpec, Dataset]] = []
        """The last used comes last."""
        self._last_job: Job | None = None
        self.labels: tuple[LabelRange, ...] = ()
        """From the centre. A dataset takes them in at its next refresh."""
        self.neighbours: Neighbourhood = ()

    def of(self, job: Job) -> Dataset:
        if job is self._last_job and not self.labels:
            return self._opened[-1][1]
        spec, self._last_job = example_spec(job), None
        known = next((each for each in self._opened if each[0] == spec), None)
        new, known = known is None, known or (spec, self._open_data(job))
        self._opened = [*(each for each in self._opened if each is not known), known]
        if len(self._opened) > _VIEWS_KEPT:
            self._opened.pop(0)[1].close()
        if self.labels:
            known[1].give_labels(self.labels)
        if new:
            known[1].refresh()
        self._last_job = job
        return known[1]

    @property
    def losses(self) -> tuple[Fault, ...]:
        return tuple(dict.fromkeys(x for _, dataset in self._opened for x in dataset.losses))

    def close(self) -> None:
        self._last_job = None
        while self._opened:
            self._opened.pop()[1].close()

    def view(self, job: Job, revision: Revision) -> RevisionView:
        if (data := revision.data_under(job.data)) == job.data:
            return RevisionView(job, revision, self.of(job), self.neighbours)
        earlier = replace(job, data=data)
        dataset = self.of(earlier)
        dataset.refresh()  # Surveys keep only the job's own up to date.
        return RevisionView(earlier, revision, dataset, self.neighbours)
