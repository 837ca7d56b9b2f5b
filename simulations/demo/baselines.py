"""What the same model reaches with no fleet: on one device's data, or on all of it pooled."""

import os
import threading
from collections.abc import Generator
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from pathlib import Path

from msgspec.structs import replace

from aggregator.monitoring.status import read_model
from covey.evaluation import evaluate
from covey.job import Job
from covey.job.privacy import Privacy
from covey.job.release import Releasing
from covey.job.traffic import Compression, Link
from covey.predictor import Predictor
from covey.windows import Dataset, open_dataset
from simulations.rehearsal import rehearse


def train_each(
    job: Job, sources: list[Path], test: Dataset
) -> Generator[tuple[Path, float], None, None]:
    """Side by side: onnxruntime lets go of the interpreter while it trains."""
    abandoned = threading.Event()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        try:
            running = {pool.submit(_train, job, logs, abandoned): logs for logs in sources}
            for done in as_completed(running):
                yield running[done], evaluate(Predictor(done.result()), job, test.train)["accuracy"]
        finally:
            abandoned.set()


def _train(job: Job, logs: Path, abandoned: threading.Event) -> bytes:
    """The model after the job's own recipe, with one device, no compression and no gate."""
    alone = replace(
        job,
        train=replace(job.train, min_devices=1, interval=0),
        compression=Compression(ratio=1),
        link=Link(),
        privacy=Privacy(),
        release=Releasing(every=job.train.rounds, rule="always", stages=()),
    )

    def check(round: int) -> None:
        if abandoned.is_set():
            raise CancelledError

    check(0)
    devices = {logs.name: lambda brief: open_dataset(logs, brief)}
    return read_model(rehearse(alone, devices, on_round=check))
