"""Opens a device's readings as a job's task and data settings say."""

import dataclasses
from pathlib import Path

from covey.data.dataset import Dataset
from covey.data.rows import ExampleSpec
from covey.job import Job
from covey.sources import source_of
from covey.tasks import task_of


def example_spec(job: Job) -> ExampleSpec:
    return dataclasses.replace(task_of(job).example_spec(job.data), classes=job.model.classes)


def open_dataset(
    path: Path,
    job: Job,
    cache: Path | None = None,
    held_out: float | None = None,
    *,
    needs_windows: bool = True,
) -> Dataset:
    """The windows in a device's file or folder. Raises `InputError` if there are none.

    `cache` is the folder of the device's store of readings. Without it, all rows are in memory.
    An agent can answer queries from rows alone, so for it `needs_windows` is false.
    """
    dataset = source_of(job.data).open(path, example_spec(job), cache, held_out)
    try:
        dataset.refresh()
        if needs_windows or next(dataset.rows(), None) is None:
            dataset.check()
    except BaseException:
        dataset.close()
        raise
    return dataset
