"""Measures a source's sampling period, and resamples its rows if that is not the model's.

The period is estimated from the rows so far, again and again, so a logger may change its rate, and
a log gives the same rows whether it is read whole or as it is written. Between two estimates rows
count as evenly spaced, so jitter and coarse clocks leave no mark on the values.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import numpy as np

from covey.conventions import TOLERANCE
from covey.data.rows import join, latest

SLOWEST = 4.5
"""A log that is this many times slower than the model lacks too much to be filled in."""
_PARTS = 240  # Positions are whole parts of a row, so that they add up exactly.
_LEAST_STEPS, _MOST_STEPS = 128, 8192
_SURE = 0.05


class _Estimate(NamedTuple):
    mean: float
    error: float
    median: float


def _estimate(steps: np.ndarray) -> _Estimate:
    ranked = np.sort(steps)
    median = float(ranked[len(ranked) // 2])
    # A long step is a pause, unless rows share their times or are stamped in bunches. A double one
    # is a dropped row, unless there are so many that the clock must be rounding.
    if 10 * median * len(ranked) > ranked.sum():
        single, double = np.searchsorted(ranked, [1.6 * median, 2.5 * median], "right")
        ranked = ranked[: single if single >= 0.85 * len(ranked) else double]
    return _Estimate(float(ranked.mean()), float(ranked[-1] - ranked[0]) / len(ranked), median)


class RateMatcher(msgspec.Struct):
    """The state of this for one source. It can be saved between two batches."""

    period: float
    """The model's; 0 keeps every row."""
    measured: float = 0.0
    """The source's own; 0 until it is known."""
    settled: bool = False
    steps: bytes = b""
    """The seconds between rows, since the last estimate that was sure."""
    time: float = math.nan
    stride: int = _PARTS
    """From one row given to the next, in parts of a row of the source."""
    last: int = -_PARTS
    """Where the last row given lies, counted from the source's next."""
    recent: bytes = b""
    """The recording's last rows, which the next row given may be made from."""
    too_slow: int = 0
    """Rows that were dropped for that."""

    @property
    def is_too_slow(self) -> bool:
        return self.stride * SLOWEST < _PARTS

    def match(self, rows: np.ndarray, gap: float) -> Iterator[np.ndarray]:
        """The rows at the model's rate. A step over `gap` says nothing of the source's."""
        steps, self.time = np.diff(rows["time"], prepend=self.time), float(rows["time"][-1])
        counted = np.flatnonzero(~rows["first"] & (steps <= gap))
        held, done = np.frombuffer(self.steps), 0
        while len(counted):
            due = max(2, 1 << len(held).bit_length())
            due = max(due, _LEAST_STEPS) if self.settled else due
            taken, counted = counted[: due - len(held)], counted[due - len(held) :]
            held = np.concatenate([held, steps[taken]])
            if len(held) < due:
                break
            estimate = _estimate(held)
            sure = estimate.error < _SURE * estimate.mean or due == _MOST_STEPS
            if estimate.mean and (sure or not self.settled):
                self.measured = estimate.mean
                if (stride := self._stride_for(estimate, due)) != self.stride:
                    yield from self._convert(rows[done : taken[-1]])
                    self.stride, done = stride, int(taken[-1])
            if sure and due >= _LEAST_STEPS:
                self.settled, held = True, held[:0]
        self.steps = held.tobytes()
        yield from self._convert(rows[done:])

    def _stride_for(self, estimate: _Estimate, steps: int) -> int:
        """Rows stay as they are until it is clear that their rate is another."""
        slack = TOLERANCE + (0 if self.settled else 1 / steps)
        low, high = self.period / slack, self.period * slack
        near = low - estimate.error <= estimate.mean <= high + estimate.error
        if not self.period or near or low <= estimate.median <= high:
            return _PARTS
        return round(_PARTS * min(self.period / estimate.mean, 1e6))

    def _convert(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        if not len(rows):
            return
        if self.is_too_slow:
            self.too_slow, self.recent = self.too_slow + len(rows), b""
        elif self.stride == _PARTS:
            rows["first"][0] |= not self.recent
            self.last, self.recent = -_PARTS, rows[-1:].tobytes()
            yield rows
        else:
            recordings = np.split(rows, np.flatnonzero(rows["first"][1:]) + 1)
            if len(given := join(*map(self._resample, recordings))):
                yield given

    def _resample(self, fresh: np.ndarray) -> np.ndarray:
        """Each row is the mean over one stride, or one row if that is longer: an interpolation."""
        starts = bool(fresh["first"][0] or not self.recent)
        before = np.frombuffer(b"" if starts else self.recent, fresh.dtype)
        rows, width = join(before, fresh), max(self.stride, _PARTS)
        first = 0 if starts else max(0, len(before) * _PARTS + self.last + self.stride)
        positions = np.arange(first, (len(rows) - 1) * _PARTS + 1, self.stride)
        self.last = first + (len(positions) - 1) * self.stride - len(rows) * _PARTS
        self.recent = rows[-(width // _PARTS + 2) :].tobytes()
        ends = positions / _PARTS + 1
        begins = np.maximum(0, ends - width / _PARTS)
        nearest = np.ceil(ends - 1).astype(np.intp)
        given = rows.take(nearest)
        values = rows["values"].astype(np.float64)
        sums = np.cumsum(values, 0) - values

        def sum_before(places: np.ndarray) -> np.ndarray:
            whole = np.minimum(places.astype(np.intp), len(rows) - 1)
            return np.asarray(sums[whole] + (places - whole)[:, None] * values[whole])

        given["values"] = (sum_before(ends) - sum_before(begins)) / (ends - begins)[:, None]
        given["time"] = np.interp(ends - 1, np.arange(len(rows)), rows["time"])
        labelled = latest(np.isfinite(rows["target"]))[nearest]
        given["target"] = np.where(labelled + 1 > begins, rows["target"][labelled], np.nan)
        given["mark"] = np.maximum.reduceat(rows["mark"], begins.astype(np.intp))
        given["first"] = starts & (positions == 0)
        return given
