"""How far some of a model's inner tensors reach, by which `covey export` quantises it.

The query's `frame` names the tensors. The sums are the count of windows, and for each tensor the
first two moments of a window's least value and of its greatest. No extreme leaves a device.
"""

from collections.abc import Sequence

import numpy as np

from covey.data import Windows
from covey.errors import CoveyError
from covey.least_counts import LEAST_WINDOWS
from covey.plan.record import with_outputs
from covey.predictor import Predictor
from covey.queries.kind import LocalQuery, Sums
from covey.revision import Revision
from covey.tasks import task_of
from covey.wire.instructions import Query

_MOST_WINDOWS = 1000
_DEVIATIONS = 4.0


class Ranges(Sums):
    """The device half. `ranges_from` is the operator's."""

    def size(self, query: Query, revision: Revision) -> int:
        return 1 + 4 * len(query.frame.split(b"\0"))

    def local(self, asked: LocalQuery) -> np.ndarray:
        windows = task_of(asked.job).inputs(asked.dataset.train)
        if asked.weights is None or len(windows) < LEAST_WINDOWS:
            raise CoveyError("it has too few windows to describe")
        model = asked.revision.render(asked.weights, 0, {})
        return peak_sums(model, asked.query.frame.decode().split("\0"), windows)


def peak_sums(model: bytes, tensors: Sequence[str], windows: Windows) -> np.ndarray:
    predictor = Predictor(with_outputs(model, tensors), optimise=False)
    peaks = []
    for index in np.linspace(0, len(windows) - 1, min(len(windows), _MOST_WINDOWS)).astype(int):
        values = predictor.named_outputs(windows.take(np.array([index])))
        peaks.append([end(values[name]) for name in tensors for end in (np.min, np.max)])
    table = np.array(peaks, np.float64)
    table = table[np.isfinite(table).all(1)]
    return np.r_[len(table), table.sum(0), (table * table).sum(0)]


def ranges_from(sums: np.ndarray, tensors: Sequence[str]) -> dict[str, tuple[float, float]]:
    """A few deviations beyond the usual window's, so that one wild window widens them little."""
    mean, square = np.reshape(sums[1:], (2, -1, 2)) / sums[0]
    ends = mean + _DEVIATIONS * np.sqrt((square - mean * mean).clip(0)) * [-1, 1]
    return {name: (low, high) for name, (low, high) in zip(tensors, ends.tolist(), strict=True)}
