"""The model of a clustering job: centres in sensor units, and how near a window is to each."""

import json

import numpy as np

from covey.graph import ops
from covey.graph.objective import Objective
from covey.graph.tensor import BATCH, Tensor, scope, weight
from covey.job import Job
from covey.profile import Profile
from covey.queries.kmeans import units_of


def nearest_centre(job: Job, profile: Profile, windows: Tensor) -> Objective:
    count, shape = job.cluster.count, job.cluster.shape(job.data)
    raw = job.cluster.features == "raw"
    with scope("features"):
        features = windows if raw else _summary(windows)
    centres = weight("centres", [count, *shape], value=_first_centres(job, profile))
    with scope("output"):
        units = units_of(profile, job.model.normalise)
        gaps = (ops.reshape(features, [BATCH, 1, *shape]) - centres) / units
        # A mean square for each reading, so that it compares with a window's own: the square of a
        # channel's mean and that of its deviation add up to that.
        readings = shape[1] * (shape[0] if raw else 1)
        nearness = ops.reduce("ReduceSum", gaps * gaps, [2, 3], keep=False) * (-1 / readings)
    with scope("loss"):
        loss = -ops.total(ops.reduce("ReduceMax", nearness, [1])) / ops.count(BATCH)
    names = json.dumps([f"cluster-{index}" for index in range(count)])
    outputs = {"nearness": nearness, "features": features}
    return Objective([windows], outputs, loss, {"covey.classes": names})


def _summary(windows: Tensor) -> Tensor:
    mean = ops.reduce("ReduceMean", windows, [1])
    motion = windows - mean
    deviation = ops.elementwise("Sqrt", ops.reduce("ReduceMean", motion * motion, [1]))
    return ops.concat([mean, deviation], 1)


def _first_centres(job: Job, profile: Profile) -> np.ndarray:
    """With no start they coincide, so the first takes every window and the rest are empty."""
    shape = job.cluster.shape(job.data)
    if job.cluster.centres:
        return np.array(job.cluster.centres, np.float32).reshape(-1, *shape)
    centres = np.zeros((job.cluster.count, *shape), np.float32)
    centres[:, : shape[0] if job.cluster.features == "raw" else 1] = profile.mean
    return centres
