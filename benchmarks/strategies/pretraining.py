"""Each subject has labels on 5% of its windows, drawn at random: about 18 of them.

Pre-training reads all of the training subjects' rows, and no label. With so few labels none is
held out, so both arms release their last round. --validate runs a grid of settings for both. The
test subjects get the one that is best from scratch, in both arms.
"""

import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from aggregator.monitoring.lineage import read_model
from benchmarks.strategies.harness import (
    Harness,
    ResultRow,
    VirtualFleet,
    hapt_job,
    shown,
    with_windows,
)
from covey.datasets import open_dataset

SHARE = 0.05
PRETRAINING = "model.task=pretrain", "optimiser.name=adam", "train.rounds=30", "train.steps=10"
UNGATED = "data.held_out=0", "release.rule=always", "release.every=1000"
CHOSEN = "train.steps=3", "optimiser.rate=0.15"
GRID = [CHOSEN, (), ("train.steps=3",), ("train.steps=3", "augment.rotation=15")]


@functools.cache
def _pretrained(logs: tuple[Path, ...], seed: int, model: str) -> bytes:
    job = hapt_job(seed, len(logs), *PRETRAINING, model, "release.every=30")
    fleet = VirtualFleet(job, {each.name: open_dataset(each, job) for each in logs})
    return read_model(fleet.finish().aggregator.records)


def few_labels(harness: Harness, seed: int, pretrained: bool, model: str, *settings: str) -> float:
    devices, random = harness.devices(seed), np.random.default_rng(seed)
    for name, dataset in devices.items():
        count = round(SHARE * (len(dataset.train) + len(dataset.held_out)))
        labelled = dataset.train.subset(np.sort(random.permutation(len(dataset.train))[:count]))
        devices[name] = with_windows(dataset, labelled, labelled.subset(np.arange(0)))
    with tempfile.TemporaryDirectory() as folder:
        if pretrained:
            start = Path(folder, "pretrained.onnx")
            start.write_bytes(_pretrained(tuple(harness.logs(seed)[0]), seed, model))
            settings += (f"model.start={start}",)
        return harness.trained(seed, devices, *UNGATED, model, *settings)


def EXPERIMENT(harness: Harness) -> Iterator[ResultRow]:
    title, solved = f"Labels on {SHARE:.0%} of windows", "model.architecture=features"
    yield ResultRow(title, "solved `features`", harness.each_seed(few_labels, False, solved))
    for model in ("model.architecture=cnn", "model.architecture=hybrid"):
        for pretrained, name in ((False, "from scratch"), (True, "pre-trained")):
            for settings in GRID if harness.validate else [CHOSEN]:
                figures = harness.each_seed(few_labels, pretrained, model, *settings)
                yield ResultRow("", f"{name}, {shown([model, *settings])}", figures)
