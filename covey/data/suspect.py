"""Rows that are not trained on: absurd ones, and those of a sensor fault that still look faulty.

A label says what the latter are, so labelled ones are used. The rest would teach a model that the
fault is normal, unless an edit of the job has removed what was wrong with them.
"""

import functools

import numpy as np

from covey.data.cache import RowCache
from covey.data.table import Stretch

_RANGE = 20  # In standard deviations of the device's other rows.
_LEAST_STUCK_ROWS = 16
_TIMES_USUAL, _LARGEST = 1e9, 1e30


def absurd_in(values: np.ndarray) -> np.ndarray:
    """Which readings, as [rows, columns], would swamp the normalisation and overflow a model.

    Controllers write 3.4e38 for "no value", and a float that is read wrongly may be anything.
    """
    sizes = np.abs(values)
    if (absurd := sizes > _TIMES_USUAL).any():
        for at in np.flatnonzero(absurd.any(0)):
            usual = float(np.quantile(sizes[sizes[:, at] > 0, at], 0.5, method="lower"))
            absurd[:, at] &= sizes[:, at] > min(_TIMES_USUAL * usual, _LARGEST)
    return np.asarray(absurd)


class SuspectRows:
    """Judges them against the view's other rows."""

    def __init__(self, cache: RowCache) -> None:
        self._cache = cache

    def faulty(self, stretch: Stretch, values: np.ndarray) -> np.ndarray:
        """Which of the stretch's rows, which have these values, are out of range or stuck."""
        faulty = np.zeros(stretch.rows, bool)
        for run in self._marked(stretch):
            mean, spread = self._usual
            stuck = (np.ptp(values[run], axis=0) == 0) & (spread > 0)
            outside = (np.abs(values[run] - mean) > _RANGE * spread) & (spread > 0)
            faulty[run] = outside.any(1) | (stuck.any() and len(outside) >= _LEAST_STUCK_ROWS)
        return faulty

    def _marked(self, stretch: Stretch) -> list[slice]:
        base = stretch.piece.first + stretch.start
        return [
            slice(max(0, start - base), stop - base)
            for start, stop in self._cache.sources[stretch.piece.source].suspect
            if start < base + stretch.rows and base < stop
        ]

    @functools.cached_property
    def _usual(self) -> tuple[np.ndarray, np.ndarray]:
        """Each channel's middle and spread, by quantiles: a fault's first rows have no mark."""
        pieces = [piece for each in self._cache.pieces.values() for piece in each]
        samples = [np.zeros((0, *self._cache.dtype["values"].shape), np.float32)]
        for piece in pieces[:: 1 + len(pieces) // 32]:
            sound = np.ones(piece.rows, bool)
            for run in self._marked(Stretch(piece, 0, piece.rows)):
                sound[run] = False
            samples.append(self._cache.read(piece)["values"][sound])
        rows = np.concatenate(samples).astype(np.float64)
        if not len(rows):
            return rows.sum(0), rows.sum(0)
        low, middle, high = np.quantile(rows, [0.16, 0.5, 0.84], axis=0)
        return middle, np.where(high > low, (high - low) / 2, rows.std(0))
