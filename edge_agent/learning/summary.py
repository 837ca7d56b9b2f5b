"""What a device tells the aggregator before round 1, beyond its dataset's own statistics."""

import numpy as np
from msgspec.structs import replace

from covey.data import Dataset
from covey.job import Job
from covey.predictor import outputs_for
from covey.profile import Summary
from covey.scoring import last_values
from covey.sensors import stillest

_SAMPLED_WINDOWS = 2000


def first_summary(dataset: Dataset, job: Job) -> Summary:
    windows, data = dataset.train, job.data
    summary = replace(dataset.summary(), stillest=stillest(windows, data))
    if job.model.task != "forecast" or not data.can_persist or windows.targets is None:
        return summary
    # Such a model predicts the target's change, which may be far smaller than its spread.
    chosen = np.arange(0, len(windows), -(-len(windows) // _SAMPLED_WINDOWS))
    last = outputs_for(lambda batch: last_values(batch, data), windows, chosen)
    sizes = np.sqrt(((windows.targets[chosen].astype(np.float64) - last) ** 2).mean(0))
    return replace(summary, target_mean=(0.0,) * len(sizes), target_std=tuple(sizes.tolist()))
