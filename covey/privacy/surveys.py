"""Questions about a device's summary whose answers add up, from which the profile is made.

Under differential privacy a device's answer has a bounded length. Otherwise it counts by its
windows, as it does with no privacy. A column is a channel, or after those, a numeric target.
"""

import math

import numpy as np

from covey.errors import CoveyError
from covey.job import Job
from covey.privacy import names
from covey.privacy.log_histogram import LOG_BINS, log_histogram
from covey.profile import Summary
from covey.wire.instructions import Query

NAMES, SIZES, OFFSETS = "names", "sizes", "offsets"
SURVEYS = NAMES, SIZES, OFFSETS
"""Their numbers are: the table; each column and its centre; each column, centre and size."""
MOST_NAMES = 32
"""Of one device's, under differential privacy."""


def reach(job: Job) -> float:
    """How many sizes from the centre a device's mean may count as."""
    return 2.0 if job.privacy.epsilon else 50.0


def size_of(query: Query) -> int:
    if query.kind == NAMES:
        return names.size_of(int(query.numbers[0]))
    return (
        len(query.numbers) // 2 * LOG_BINS if query.kind == SIZES else len(query.numbers) // 3 + 1
    )


def name_values(summary: Summary, job: Job) -> dict[str, float]:
    classes = summary.classes
    if not job.privacy.epsilon:
        return dict(classes)
    commonest = sorted(classes, key=lambda name: (-classes[name], name))[:MOST_NAMES]
    # Rounded down to what fixed point holds, so that the length never passes 1.
    return {name: math.floor(2**20 / math.sqrt(len(commonest))) / 2**20 for name in commonest}


def answer(query: Query, summary: Summary, job: Job) -> np.ndarray:
    if query.kind == NAMES:
        if any(len(name.encode()) > names.MAX_NAME_BYTES for name in summary.classes):
            raise CoveyError(
                f"one of its class names is over {names.MAX_NAME_BYTES} bytes",
                "Shorten it, or list the classes in privacy.classes.",
            )
        return names.tabulate(name_values(summary, job), int(query.numbers[0]))
    weight = 1 if job.privacy.epsilon else summary.train
    columns, centres, *sizes = np.reshape(query.numbers, (-1, 2 if query.kind == SIZES else 3)).T
    means = np.array(summary.mean + summary.target_mean)[columns.astype(int)]
    stds = np.array(summary.std + summary.target_std)[columns.astype(int)]
    if query.kind == SIZES:
        return weight * log_histogram(np.hypot(means - centres, stds)).ravel()
    offsets = np.nan_to_num((means - centres) / sizes[0] / reach(job))
    # Under noise a wild device pulls as far as it may. With none, it is left out.
    kept = offsets.clip(-1, 1) if job.privacy.epsilon else offsets * (np.abs(offsets) <= 1)
    return weight * np.r_[kept, 1]
