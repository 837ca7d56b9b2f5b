"""What a forecast reads of its neighbours: how their target differs from the device's own.

For each row of a window there are three further channels: the weighted mean of the differences, the
lowest and the highest. A neighbour with no reading for that row counts as reading what the device
does. So with no neighbour all three are 0, and the model goes by the device's own readings.
"""

import dataclasses
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from covey.data.view import Windows
from covey.errors import GarbageError
from covey.job.data import Data
from covey.plan.feed import NEIGHBOUR_CHANNELS

MOST_ROWS = 4096
"""That are sent, or kept, of one device."""
_EARLY = 0.1
"""Of a period: a reading may be stamped so much later than the device's own, and still count."""
_LARGEST = 1e15
_MOST_VALUES = 1 << 18


@dataclass(frozen=True, eq=False)
class TargetSeries:
    """A device's newest readings of the target, in order of time."""

    times: np.ndarray = field(default_factory=lambda: np.zeros(0))
    values: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))

    @classmethod
    def of(cls, parts: Iterable["TargetSeries"]) -> "TargetSeries":
        every = [cls(), *parts]
        times, values = np.hstack([x.times for x in every]), np.hstack([x.values for x in every])
        times, first = np.unique(times.round(6), return_index=True)
        return cls(times[-MOST_ROWS:], values[first[-MOST_ROWS:]])

    @property
    def newest(self) -> float:
        return float(self.times[-1]) if len(self.times) else -np.inf

    def after(self, time: float) -> "TargetSeries":
        return TargetSeries(self.times[self.times > time], self.values[self.times > time])

    def pack(self) -> bytes:
        steps = np.diff(self.times, prepend=0).astype("<f8")
        return zlib.compress(steps.tobytes() + self.values.astype("<f4").tobytes())

    @classmethod
    def unpack(cls, content: bytes) -> "TargetSeries":
        try:
            plain = zlib.decompressobj().decompress(content, 12 * MOST_ROWS + 1)
        except zlib.error:
            raise GarbageError("readings do not unpack") from None
        count, extra = divmod(len(plain), 12)
        steps = np.frombuffer(plain, "<f8", count)
        values = np.frombuffer(plain, "<f4", count, 8 * count)
        if extra or not all((np.abs(each) < _LARGEST).all() for each in (steps, values)):
            raise GarbageError("readings are absurd")
        return cls.of([cls(steps.cumsum(), values)])


Neighbourhood = Sequence[tuple[float, TargetSeries]]
"""Each neighbour's share of the device's edges, and its readings."""


def _rows(windows: np.ndarray, ends: np.ndarray, data: Data) -> tuple[np.ndarray, np.ndarray]:
    """The time of each row, and the device's own reading."""
    times = ends[:, None] - data.row_seconds * np.arange(windows.shape[1])[::-1]
    return times, windows[:, :, data.channels.index(data.target or "")]


def series_in(windows: np.ndarray, ends: np.ndarray, data: Data) -> TargetSeries:
    """`ends` has the time of each window's last row."""
    times, values = _rows(windows, ends, data)
    # Where windows overlap, their rows' times are told apart only by jitter.
    fresh = times > np.r_[-np.inf, ends[:-1]][:, None] + data.row_seconds / 2
    return TargetSeries.of([TargetSeries(times[fresh], values[fresh])])


def series_of(parts: Iterable[Windows], data: Data) -> TargetSeries:
    found = []
    for part in (each for each in parts if each.times is not None and len(each)):
        assert part.times is not None
        newest = np.argsort(part.times)[-MOST_ROWS:]
        for chosen in np.array_split(newest, 1 + len(newest) * part.window // MOST_ROWS // 64):
            found.append(series_in(part.take(chosen), part.times[chosen], data))
    return TargetSeries.of(found)


def readings_at(series: TargetSeries, times: np.ndarray, period: float) -> np.ndarray:
    """The latest by each time. NaN where that is none, or a period old."""
    if not len(series.times):
        return np.full(times.shape, np.nan, np.float32)
    by = times + _EARLY * period
    at = series.times.searchsorted(by, "right") - 1
    return np.where((at >= 0) & (series.times[at] > by - period), series.values[at], np.nan)


def beside(windows: np.ndarray, ends: np.ndarray, near: Neighbourhood, data: Data) -> np.ndarray:
    """The windows, with the further channels."""
    (times, own), period = _rows(windows, ends, data), data.row_seconds
    further = np.zeros((*own.shape, NEIGHBOUR_CHANNELS), np.float32)
    if near:
        moments, at = np.unique(times, return_inverse=True)
        theirs = np.array([readings_at(series, moments, period) for _, series in near])
        shares, at = np.array([share for share, _ in near]), at.reshape(own.shape)
        mean = (shares @ np.nan_to_num(theirs))[at] - (shares @ ~np.isnan(theirs))[at] * own
        lowest, highest = (each.reduce(theirs)[at] - own for each in (np.fmin, np.fmax))
        further = np.stack([mean, np.fmin(lowest, 0), np.fmax(highest, 0)], 2)
    return np.concatenate([windows, further], 2, dtype=np.float32)


class _Beside:
    """The further channels are worked out at once, for the newest windows that have any."""

    def __init__(self, windows: Windows, ends: np.ndarray, near: Neighbourhood, data: Data) -> None:
        first = min(series.times[0] for _, series in near)
        reached = np.flatnonzero(ends >= first - data.row_seconds)
        reached = reached[np.argsort(ends[reached])[-_MOST_VALUES // windows.window :]]
        reached = reached[np.argsort(windows.starts[reached])]
        found = beside(windows.take(reached), ends[reached], near, data)
        self._table, self._starts = windows.table, windows.starts[reached]
        self._further = np.pad(found[:, :, -NEIGHBOUR_CHANNELS:], [(0, 1), (0, 0), (0, 0)])

    def gather(self, starts: np.ndarray, length: int) -> np.ndarray:
        at = self._starts.searchsorted(starts)
        at[np.r_[self._starts, -1][at] != starts] = -1
        return np.concatenate([self._table.gather(starts, length), self._further[at]], 2)


def with_neighbours(windows: Windows, near: Neighbourhood, data: Data) -> Windows:
    """A model takes windows that lack the further channels to have no neighbour."""
    near = [each for each in near if len(each[1].times)]
    if not near or windows.times is None:
        return windows
    return dataclasses.replace(windows, table=_Beside(windows, windows.times, near, data))
