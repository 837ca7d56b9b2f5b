"""A device's readings as a revision sees them: its windows, examples and units."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from covey.data import Dataset, Windows
from covey.data.view import thinned
from covey.errors import CoveyError
from covey.job import Job
from covey.job.data import Data, with_aliases
from covey.revision import Revision
from covey.tasks import TASKS
from covey.tasks.task import Examples, Task
from edge_agent.jobs.device_units import DeviceUnits

_MAX_SCORED_WINDOWS = 2000
_VIEWS_KEPT = 2  # The job's, and the live release's.


@dataclass(frozen=True)
class RevisionView:
    """The device's dataset under one revision's data settings."""

    job: Job
    """With the revision's data settings."""
    revision: Revision
    dataset: Dataset

    @property
    def task(self) -> Task:
        return TASKS[self.revision.task]

    def examples(self, windows: Windows) -> Examples:
        """Raises `CoveyError` if there is none."""
        if not len(windows):
            raise CoveyError("it has too few windows", "Collect more data, or lower data.window.")
        return self.task.examples(windows, self.revision.profile)

    def to_score(self, windows: Windows) -> Examples:
        """No more examples than a score needs."""
        found = self.examples(windows)
        return Examples(windows, thinned(found.indices, _MAX_SCORED_WINDOWS), found.targets)

    def units(self) -> Callable[[np.ndarray], np.ndarray]:
        """From the device's windows to what the fleet's model is given."""
        if self.task.calibrates_on_device(self.job):
            return DeviceUnits.of(self.dataset.summary(), self.revision.profile)
        return np.asarray


class Datasets:
    """Opens the device's readings with one set of data settings or another."""

    def __init__(self, open_data: Callable[[Job], Dataset]) -> None:
        self._open_data = open_data
        self._opened: list[tuple[Data, str, Dataset]] = []
        """With their settings and task, the last used first."""

    def of(self, job: Job) -> Dataset:
        key = job.data, job.model.task
        known = next((each for each in self._opened if each[:2] == key), None)
        known = known or (*key, self._open_data(job))
        self._opened = [known, *(each for each in self._opened if each is not known)][:_VIEWS_KEPT]
        return known[2]

    def view(self, job: Job, revision: Revision) -> RevisionView:
        """A column that the job has since been told another name for is found by that too."""
        data = with_aliases(revision.data, job.data.aliases)
        if data == job.data:
            return RevisionView(job, revision, self.of(job))
        earlier = replace(job, data=data)
        dataset = self.of(earlier)
        dataset.refresh()  # Surveys keep only the job's own up to date.
        return RevisionView(earlier, revision, dataset)
