"""No device has labels. They upload a 39th of their bytes, in instalments, and one desk trains.

The desk starts with two labelled windows of each activity. hapt's own labels stand in for the
person at the desk, so devices choose only among the stretches that have one.
"""

import statistics
from collections.abc import Iterator

import numpy as np

from aggregator.jobs.uploads import UNWRITTEN, UploadedWindows
from benchmarks.strategies.harness import (
    Harness,
    ResultRow,
    VirtualFleet,
    hapt_job,
    joined,
    shown,
    with_windows,
)
from covey.data import Windows
from covey.queries.picks import record_type

SHARE = 1 / 39
ROUNDS_APART = 10
DRAWS = 5
MODEL = "model.architecture=hybrid"


def _apart(windows: Windows) -> Windows:
    kept = [0]
    for index, start in enumerate(windows.starts):
        kept += [index] * int(start >= windows.starts[kept[-1]] + windows.window)
    return windows.subset(np.array(kept))


def uploading(harness: Harness, seed: int, *settings: str) -> float:
    devices, pools, random = harness.devices(seed), [], np.random.default_rng(seed)
    for name, dataset in devices.items():
        pools.append(_apart(dataset.train))
        nothing = dataset.train.subset(np.arange(0))
        devices[name] = with_windows(dataset, nothing, nothing)
        devices[name].unlabelled = lambda pool=pools[-1]: pool
    every = joined(pools)
    places = {w.tobytes(): at for at, w in enumerate(every.take(np.arange(len(every))))}
    labelled = [
        at for c in range(6) for at in random.permutation(np.flatnonzero(every.targets == c))[:2]
    ]
    desk = with_windows(dataset, every.subset(np.sort(labelled)), nothing)

    instalments, record = int(SHARE * len(every) / len(devices)), record_type(hapt_job(0, 1).data)
    plan = [
        f"upload.bytes={record.itemsize}",
        f"release.every={ROUNDS_APART}",
        "release.rule=always",
    ]
    plan += [f"train.rounds={(instalments + 2) * ROUNDS_APART}", "train.interval=30"]
    job = hapt_job(seed, 1, *plan, "compression.ratio=1", *settings)
    fleet = VirtualFleet(job, devices | {"desk": desk}, may_upload=True)
    desk.unlabelled, records = lambda: nothing, fleet.aggregator.records
    seen: set[str] = set()
    for _ in range(instalments):
        fleet.until(lambda: set(records.names(UNWRITTEN)) - seen)
        for key in sorted(set(records.names(UNWRITTEN)) - seen):
            windows = np.frombuffer(records.need(key, UploadedWindows).windows, record)["values"]
            labelled += [places[window.tobytes()] for window in windows]
            seen.add(key)
        desk.train = every.subset(np.unique(labelled))
    return harness.accuracy(fleet.finish().released(), seed)


def averaged(harness: Harness, seed: int, *settings: str) -> float:
    """With under a hundred labels, one run differs from the next by five points."""
    return statistics.mean(uploading(harness, seed + 3 * draw, *settings) for draw in range(DRAWS))


def EXPERIMENT(harness: Harness) -> Iterator[ResultRow]:
    for choice in ("random", "novel", "uncertain"):
        setting, title = f"upload.selection={choice}", "No labels; a 39th is uploaded"
        figures = harness.each_seed(averaged, MODEL, setting)
        yield ResultRow(title * (choice == "random"), shown([MODEL, setting]), figures)
