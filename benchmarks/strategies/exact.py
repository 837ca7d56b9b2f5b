"""Methods that should give what one machine gives: the largest difference in any weight."""

from collections.abc import Iterator

import numpy as np
from sklearn.linear_model import Ridge

from benchmarks.strategies.harness import (
    Harness,
    ResultRow,
    VirtualFleet,
    hapt_job,
    joined,
    with_windows,
)
from covey.datasets import open_dataset


def gradient(harness: Harness, seed: int) -> float:
    devices = dict(list(harness.devices(seed).items())[:6])
    each, settings = list(devices.values()), ["train.method=gradient", "train.rounds=20"]
    fleet = VirtualFleet(hapt_job(seed, 6, "compression.ratio=1", *settings), devices).finish()
    whole = with_windows(each[0], joined([d.train for d in each]), each[0].held_out)
    profile = fleet.core.run.revisions.first.profile
    whole._summary = type(each[0].summary())(
        len(whole.train),
        1,
        profile.mean,
        profile.scale,
        dict(zip(profile.classes, profile.class_counts, strict=True)),
    )
    settings = ["optimiser.batch_size=0", "train.steps=1", "optimiser.clip=0", "train.rounds=20"]
    alone = VirtualFleet(
        hapt_job(seed, 1, "compression.ratio=1", *settings), {"all": whole}
    ).finish()
    return float(np.abs(fleet.weights() - alone.weights()).max())


def ridge(harness: Harness, seed: int) -> float:
    """Forecasts `ax` from 16 rows of every channel, on a different third of the subjects."""
    logs, l2 = harness.logs(seed)[0][seed % 3 :: 3], 1e-3
    settings = "model.task=forecast", "data.target=ax", "data.window=16", "train.method=ridge"
    lossless = "model.architecture=linear", "compression.ratio=1"
    job = hapt_job(seed, len(logs), *settings, *lossless, f"optimiser.l2={l2}")
    devices = {each.name: open_dataset(each, job) for each in logs}
    fleet = VirtualFleet(job, devices).finish()
    revision = fleet.core.run.revisions.first
    pooled = joined([each.train for each in devices.values()])
    raw = np.float64(pooled.take(np.arange(len(pooled))))
    x = ((raw - revision.profile.mean) / revision.profile.scale).reshape(len(raw), -1)
    y = (pooled.targets[:, 0] - raw[:, -1, 0]) / revision.profile.target_scale[0]
    theirs = Ridge(len(x) * l2 / 2).fit(x, y)
    parts = {"head.weight": theirs.coef_, "head.bias": [theirs.intercept_]}
    expected = np.concatenate([parts[each.name] for each in revision.plan.tensors])
    return float(np.abs(fleet.weights() - expected).max())


def EXPERIMENT(harness: Harness) -> Iterator[ResultRow]:
    title = "Largest difference in a weight"
    yield ResultRow(
        title, "`train.method=ridge`, from scikit-learn", harness.each_seed(ridge), "{:.0e}"
    )
    yield ResultRow(
        "", "`train.method=gradient`, from one machine", harness.each_seed(gradient), "{:.0e}"
    )
