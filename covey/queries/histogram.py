"""A channel's counts, moments and quantiles, with no row leaving the device.

The query's numbers are the channel's position, then the edges of any bins that it asks for. The
sums are the count, the first two moments, counts in fine bins that widen away from the fleet's
mean, and counts in the bins asked for. A device counts in groups: see `covey.least_counts`.
"""

from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from covey.data import Dataset
from covey.errors import CoveyError
from covey.least_counts import LEAST_ROWS, exact_edges, gather_bins
from covey.profile import ChannelSummary, Profile
from covey.queries.kind import LocalQuery, QueryAnswer, Sums
from covey.revision import Revision
from covey.wire.instructions import Query

_FINE = 4096
_SHARPNESS = 4.0
_REACH = 16.0  # The last fine bin ends a million standard deviations from the mean.
_MOMENTS = 3
_FAR = 2.0  # From the middle of a device's readings, in widths of their range.
_BOUNDS = np.sinh(np.linspace(-_REACH, _REACH, _FINE + 1)) / _SHARPNESS
_MIDDLES = (_BOUNDS[:-1] + _BOUNDS[1:]) / 2


class _Told(msgspec.Struct):
    """What a device remembers of its earlier answers."""

    rows: int = 0
    edges: dict[int, list[float]] = {}
    """By channel: those at which it has counted exactly."""


class _FineBins:
    """One device's readings of a channel, before they are grouped."""

    def __init__(self, centre: float, scale: float) -> None:
        self._centre, self._scale = centre, scale
        self.counts, self._first, self._second = np.zeros((3, _FINE))
        self._lowest, self._highest = np.full(_FINE, np.inf), np.full(_FINE, -np.inf)

    def of(self, values: np.ndarray) -> np.ndarray:
        stretched = np.arcsinh((values - self._centre) / self._scale * _SHARPNESS) / _REACH
        return ((stretched + 1) * _FINE / 2).clip(0, _FINE - 1).astype(int)

    def add(self, values: np.ndarray) -> None:
        bins, z = self.of(values), (values - self._centre) / self._scale
        self.counts += np.bincount(bins, None, _FINE)
        self._first += np.bincount(bins, z, _FINE)
        self._second += np.bincount(bins, z * z, _FINE)
        np.minimum.at(self._lowest, bins, values)
        np.maximum.at(self._highest, bins, values)

    def places(self) -> np.ndarray:
        """Each bin's middle, or the one value that its many rows share, such as a set point."""
        shared = (self._lowest == self._highest) & (self.counts >= LEAST_ROWS)
        return np.where(shared, self._lowest, self._centre + self._scale * _MIDDLES)

    def moments(self, homes: np.ndarray) -> np.ndarray:
        """A few readings far from the rest would show through, so they count at their `homes`."""
        low, high = _BOUNDS[homes[0]], _BOUNDS[homes[-1] + 1]
        far = np.abs(_MIDDLES - (low + high) / 2) > _FAR * (high - low)
        moved = (self.places()[homes] - self._centre) / self._scale
        sums = np.where(far, self.counts * [moved, moved**2], [self._first, self._second])
        return np.asarray(sums.sum(1))


class Histogram(Sums):
    """The device half. `describe` is the aggregator's."""

    def size(self, query: Query, revision: Revision) -> int:
        edges = len(query.numbers) - 1
        return _MOMENTS + _FINE + (edges and edges + 1)

    def local(self, asked: LocalQuery) -> np.ndarray:
        return self._count(asked)[0]

    def answer(self, asked: LocalQuery) -> QueryAnswer:
        sums, told = self._count(asked)
        return QueryAnswer(
            self.pack(sums, asked.query, asked.revision), msgspec.msgpack.encode(told)
        )

    def _count(self, asked: LocalQuery) -> tuple[np.ndarray, _Told]:
        (position, *numbers), profile = asked.query.numbers, asked.revision.profile
        # As float32, like the readings: a reading of 0.7 is not under an edge of 0.7.
        channel, edges = int(position), np.array(numbers, np.float32).astype(np.float64)
        told = msgspec.msgpack.decode(asked.memory, type=_Told) if asked.memory else _Told()
        bins = _FineBins(profile.mean[channel], profile.scale[channel])
        exact = np.zeros(len(edges) + 1)
        for values in _readings(asked.dataset, channel, told.rows):
            bins.add(values)
            exact += np.bincount(np.searchsorted(edges, values, "right"), None, len(exact))
        homes = gather_bins(bins.counts)
        places = bins.places()[homes]
        grouped = np.bincount(np.searchsorted(edges, places, "right"), bins.counts, len(exact))
        groups = np.unique(homes, return_inverse=True)[1]
        before = np.array(told.edges.get(channel, []))
        free = exact_edges(
            edges, groups[bins.of(edges)], before, groups[bins.of(before)], groups[-1]
        )
        told.rows, told.edges[channel] = int(exact.sum()), np.union1d(before, edges[free]).tolist()
        under = np.where(free, exact.cumsum()[:-1], grouped.cumsum()[:-1])
        counted = np.diff(np.r_[0, under, told.rows]) if numbers else []
        fine = np.bincount(homes, bins.counts, _FINE)
        return np.r_[told.rows, bins.moments(homes), fine, counted], told


def _readings(dataset: Dataset, channel: int, before: int) -> Iterator[np.ndarray]:
    """Without the newest, if the last answer lacked only a few: the difference would show them."""
    left = sum(map(len, dataset.rows()))
    if before < left < before + LEAST_ROWS:
        left = before
    for rows in dataset.rows():
        yield rows["values"][: max(left, 0), channel].astype(np.float64)
        left -= len(rows)


def describe(
    sums: np.ndarray, query: Query, profile: Profile, shares: Sequence[float], bins: int
) -> ChannelSummary:
    """Where the query has no edges, `bins` bins span the rows, counted from the fine bins."""
    position, *edges = query.numbers
    centre, scale = profile.mean[int(position)], profile.scale[int(position)]
    count, first, second = sums[:_MOMENTS]
    fine = sums[_MOMENTS:][:_FINE].clip(0)
    bounds = centre + scale * _BOUNDS
    used, ranks = np.flatnonzero(fine), np.r_[0, np.cumsum(fine)]
    if not len(used):
        raise CoveyError("the devices counted no rows")
    corners = np.c_[used, used + 1].ravel()
    quantiles = np.interp(np.multiply(shares, ranks[-1]), ranks[corners], bounds[corners])
    counted = sums[_MOMENTS + _FINE :]
    if not edges:
        edges = np.linspace(bounds[used[0]], bounds[used[-1] + 1], bins + 1).tolist()
        counted = np.r_[0, np.histogram(centre + scale * _MIDDLES, edges, weights=fine)[0], 0]
    below, *counts, above = (round(each) for each in counted.tolist())
    return ChannelSummary(
        round(count),
        float(centre + scale * first / count),
        float(scale * max(0, second / count - (first / count) ** 2) ** 0.5),
        {f"{share:g}": value for share, value in zip(shares, quantiles.tolist(), strict=True)},
        edges,
        counts,
        below,
        above,
    )
