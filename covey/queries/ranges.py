"""How far some of a model's inner tensors reach, by which `covey export` quantises it.

The query's `frame` names the tensors. The sums are the count of windows, and for each tensor the
first two moments of a window's least value and of its greatest. No extreme leaves a device.
"""

from collections.abc import Sequence

import numpy as np

from covey.data import Windows
from covey.errors import CoveyError, InputError
from covey.job import Job
from covey.least_counts import LEAST_WINDOWS
from covey.plan.record import with_outputs
from covey.predictor import Predictor
from covey.queries.kind import LocalQuery, Sums
from covey.revision import Revision
from covey.sensors import all_in_range
from covey.tasks import has_range, task_of
from covey.wire.instructions import Query

_MOST_WINDOWS = 1000
_DEVIATIONS = 4.0


class TensorRanges(Sums):
    """The device half. `ranges_from` is the operator's."""

    def size(self, query: Query, revision: Revision) -> int:
        return 1 + 4 * len(query.frame.split(b"\0"))

    def local(self, asked: LocalQuery) -> np.ndarray:
        if asked.weights is None:
            raise CoveyError("it does not hold that release's weights")
        model = asked.revision.render(asked.weights, 0, {})
        tensors = asked.query.frame.decode().split("\0")
        return peak_sums(model, tensors, asked.job, asked.dataset.train)


def peak_sums(model: bytes, tensors: Sequence[str], job: Job, windows: Windows) -> np.ndarray:
    """A window with a reading out of range is left out: one would leave the rest few levels."""
    predictor = Predictor(with_outputs(model, tensors), optimise=False)
    windows, ranged, peaks = task_of(job).inputs(windows), has_range(job), []
    for index in np.linspace(0, len(windows) - 1, min(len(windows), _MOST_WINDOWS)).astype(int):
        window = windows.take(np.array([index]))
        if not ranged or all_in_range(window[..., : len(job.data.channels)], predictor.profile):
            values = predictor.named_outputs(window)
            peaks.append([end(values[name]) for name in tensors for end in (np.min, np.max)])
    if len(peaks) < LEAST_WINDOWS:
        raise InputError(
            f"ranges take {LEAST_WINDOWS} windows whose readings are in range", "Give more logs."
        )
    table = np.array(peaks, np.float64)
    table = table[np.isfinite(table).all(1)]
    return np.r_[len(table), table.sum(0), (table * table).sum(0)]


def ranges_from(sums: np.ndarray, tensors: Sequence[str]) -> dict[str, tuple[float, float]]:
    """A few deviations beyond the usual window's."""
    mean, square = np.reshape(sums[1:], (2, -1, 2)) / sums[0]
    ends = mean + _DEVIATIONS * np.sqrt((square - mean * mean).clip(0)) * [-1, 1]
    return {name: (low, high) for name, (low, high) in zip(tensors, ends.tolist(), strict=True)}
