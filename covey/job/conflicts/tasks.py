"""The rows of `conflicts` for clustering, pre-training and personal models."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from covey.job.aggregate import Aggregate
from covey.job.augment import Augment
from covey.job.cluster import Cluster
from covey.job.conflicts import Row
from covey.job.model import Model, Optimiser
from covey.job.personal import Personal

if TYPE_CHECKING:
    from covey.job.schema import Job

MAX_CENTRE_VALUES = 1 << 20


def _clustering(job: "Job") -> Iterator[Row]:
    model, cluster, train = job.model, job.cluster, job.train
    if model.task != "cluster":
        yield (
            cluster != Cluster(),
            f'[cluster] is set, but the task is "{model.task}"',
            "Remove it.",
        )
        return
    yield (
        model != Model(task="cluster", normalise=model.normalise),
        "k-means has centres, and no architecture or loss to choose",
        "Under [model], keep only task and normalise. Its settings are under [cluster].",
    )
    yield (
        train.method != "local" or train.steps or train.epochs or job.optimiser != Optimiser(),
        "k-means takes no steps of an optimiser",
        "Remove train.method, train.steps, train.epochs and [optimiser].",
    )
    yield (
        job.aggregate != Aggregate() or job.augment != Augment(),
        "a round of k-means is solved from plain sums of the devices' windows",
        "Remove [aggregate] and [augment].",
    )
    size = math.prod(cluster.shape(job.data))
    yield (
        cluster.count * size > MAX_CENTRE_VALUES,
        f"the centres would hold {cluster.count * size:,} numbers, over {MAX_CENTRE_VALUES:,}",
        'Lower cluster.k or data.window, or set cluster.features = "summary".',
    )
    yield (
        cluster.centres and len(cluster.centres) != max(cluster.count, 2),
        f"cluster.centres has {len(cluster.centres)} of {max(cluster.count, 2)} centres",
        "Give it one for each cluster, and at least two; cluster.k may then be left out.",
    )
    yield (
        any(len(centre) != size for centre in cluster.centres),
        f"each centre of cluster.centres must have {size:,} numbers",
        "List a window's readings, row by row."
        if cluster.features == "raw"
        else "List each channel's mean, then each channel's standard deviation.",
    )


def _pretraining(job: "Job") -> Iterator[Row]:
    model = job.model
    yield (
        (model.task == "pretrain" or model.start)
        and (model.architecture or "").lower().endswith(".onnx"),
        "an .onnx architecture has a fixed head, which pre-training must be able to change",
        "Give model.architecture a zoo name or a .py file, or remove it.",
    )
    yield (
        model.task == "pretrain" and job.data.window < 4,
        "pre-training hides some rows of a window, and needs a window of at least 4",
        "Raise data.window.",
    )
    yield (
        model.start and (model.task not in ("classify", "regress") or job.train.method == "ridge"),
        "model.start is for fine-tuning a network to classify or regress",
        "Remove it, or change model.task and train.method.",
    )
    yield (
        model.start and not model.normalise,
        "a job with model.start keeps that release's normalisation",
        "Remove model.normalise.",
    )


def _personalising(job: "Job") -> Iterator[Row]:
    layers, task = job.personal.layers, job.model.task
    yield (
        not layers and job.personal != Personal(),
        "[personal] does not say what a device tunes",
        'Set personal.layers = ["head"], or ["*"] for the whole release.',
    )
    yield (
        layers and task not in ("classify", "regress", "forecast"),
        f'a personal model must win on known answers, and the task "{task}" has none',
        "Remove [personal]." + ' Try anomaly.scope = "device".' * (task == "anomaly"),
    )
    yield (
        layers and job.data.held_out == 0,
        "data.held_out is 0, so a device has nothing to judge its personal model on",
        "Hold some data out, or remove [personal].",
    )


TASK_ROWS = _clustering, _pretraining, _personalising
