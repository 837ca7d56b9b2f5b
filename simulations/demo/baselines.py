"""What the same model reaches with no fleet: on one device's data, or on all of it pooled."""

import os
import threading
from collections.abc import Generator, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path

from aggregator.monitoring.status import read_status
from covey.data import Dataset
from covey.datasets import open_dataset
from covey.evaluation import evaluate
from covey.job import Job
from covey.predictor import Predictor
from simulations.engine.run import running
from simulations.fleet.splits import OwnDatasets
from simulations.report.measures import final_model
from simulations.studies.recipes import held_out_loss, in_one_place, until_level


def train_each(
    job: Job, sources: Mapping[Path, int], test: Dataset
) -> Generator[tuple[Path, float], None, None]:
    """Each folder of logs, with the accuracy of a model that trained on it alone.

    `sources` says how many devices' data each holds. They train side by side, as onnxruntime lets
    go of the interpreter.
    """
    abandoned = threading.Event()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        try:
            begun = {
                pool.submit(
                    until_level, in_one_place(job, devices), partial(_train, logs, abandoned)
                ): logs
                for logs, devices in sources.items()
            }
            for done in as_completed(begun):
                yield begun[done], evaluate(Predictor(done.result()), job, test.train)["accuracy"]
        finally:
            abandoned.set()


def _train(logs: Path, abandoned: threading.Event, job: Job) -> tuple[bytes, float]:
    """The model after the job's own recipe, on one machine that has these logs."""
    if abandoned.is_set():
        raise CancelledError
    devices = OwnDatasets({logs.name: partial(open_dataset, logs)})
    with running(job, devices) as run:
        for _ in run.rounds():
            if abandoned.is_set():
                raise CancelledError
        records = run.aggregator.records
        return final_model(records, read_status(records, running=False)), held_out_loss(records)
