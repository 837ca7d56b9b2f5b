"""Federated k-means with 6 clusters, beside scikit-learn's on the pooled windows."""

import functools
import tomllib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from sklearn.cluster import KMeans

from aggregator.monitoring.lineage import read_model
from benchmarks.hapt import HAPT_JOB
from benchmarks.strategies.harness import Harness, ResultRow, VirtualFleet
from covey.data import Dataset
from covey.datasets import open_dataset
from covey.job import Job
from covey.job_file import parse_job
from covey.predictor import Predictor

K = 6
ROUNDS = 40


def _job(*settings: str) -> Job:
    return parse_job(tomllib.loads(HAPT_JOB) | {"model": {"task": "cluster"}}, settings)


@functools.cache
def _every_window(logs: Path) -> Dataset:
    return open_dataset(logs, _job())


def against_scikit_learn(harness: Harness, seed: int) -> list[float]:
    """From one start: the largest gap between centres, and the share of windows that agree.

    Then, from its own start, its inertia over the mean of ten runs from k-means++.
    """
    devices = {each.name: _every_window(each) for each in harness.logs(seed)[0]}
    windows = np.concatenate([d.train.take(np.arange(len(d.train))) for d in devices.values()])
    points = np.c_[windows.mean(1, float), windows.std(1, float)]
    start = points[np.random.default_rng(seed).choice(len(points), K, replace=False)]

    def released(setting: str) -> bytes:
        basics = f"train.seed={seed}", f"train.min_devices={len(devices)}"
        job = _job(*basics, f"train.rounds={ROUNDS}", setting)
        return read_model(VirtualFleet(job, devices).finish().aggregator.records)

    model = released(f"cluster.centres={start.tolist()}")
    [stored] = [x for x in onnx.load_from_string(model).graph.initializer if x.name == "centres"]
    scale = np.tile(Predictor(model).profile.scale, 2)
    ours, points = onnx.numpy_helper.to_array(stored).reshape(K, -1) / scale, points / scale
    theirs = KMeans(K, init=start / scale, n_init=1, max_iter=ROUNDS, tol=0).fit(points)
    agreed = (Predictor(model)(windows).argmax(1) == theirs.labels_).mean()

    inertia = -Predictor(released(f"cluster.k={K}"))(windows).max(1).sum() * windows.shape[2]
    rivals = [KMeans(K, random_state=10 * seed + n).fit(points).inertia_ for n in range(10)]
    gap = np.abs(ours - theirs.cluster_centers_).max()
    return [float(gap), float(agreed), float(inertia / np.mean(rivals))]


def EXPERIMENT(harness: Harness) -> Iterator[ResultRow]:
    gaps, agreed, ratios = zip(*harness.each_seed(against_scikit_learn), strict=True)
    title = "k-means, against scikit-learn"
    yield ResultRow(title, "one start: largest gap between centres, in deviations", gaps, "{:.0e}")
    yield ResultRow("", "one start: windows in the same cluster", agreed)
    yield ResultRow("", "its own start: inertia over that of k-means++", ratios, "{:.2f}")
