"""A channel's counts, moments and quantiles, with no row leaving the device.

The query's numbers are the channel's position, then the edges of any exact bins. The sums are the
count, the first two moments, counts in fine bins that widen away from the fleet's mean, and counts
in the exact bins.
"""

from collections.abc import Sequence

import msgspec
import numpy as np

from covey.errors import CoveyError
from covey.profile import Profile
from covey.queries.kind import LocalQuery, Sums
from covey.revision import Revision
from covey.wire.instructions import Query

_FINE = 4096
_SHARPNESS = 4.0
_REACH = 16.0  # The last fine bin ends a million standard deviations from the mean.
_MOMENTS = 3


class ChannelSummary(msgspec.Struct, frozen=True):
    """One channel's statistics over the devices that answered."""

    rows: int
    mean: float
    std: float
    quantiles: dict[str, float]
    edges: list[float]
    counts: list[int]
    """Rows from each edge up to the next."""
    below: int
    above: int


class Histogram(Sums):
    """The device half. `describe` is the aggregator's."""

    def size(self, query: Query, revision: Revision) -> int:
        edges = len(query.numbers) - 1
        return _MOMENTS + _FINE + (edges and edges + 1)

    def local(self, asked: LocalQuery) -> np.ndarray:
        (position, *edges), profile = asked.query.numbers, asked.revision.profile
        channel, sums = int(position), np.zeros(self.size(asked.query, asked.revision))
        for rows in asked.dataset.rows():
            values = rows["values"][:, channel]
            z = (values.astype(np.float64) - profile.mean[channel]) / profile.scale[channel]
            fine = (np.arcsinh(z * _SHARPNESS) / _REACH + 1) * _FINE / 2
            sums[:_MOMENTS] += np.array([len(z), z.sum(), z @ z])
            sums[_MOMENTS:][:_FINE] += np.bincount(fine.clip(0, _FINE - 1).astype(int), None, _FINE)
            if (
                edges
            ):  # As float32, like the readings: a reading of 0.7 is not under an edge of 0.7.
                bins = np.searchsorted(np.array(edges, np.float32), values, "right")
                sums[_MOMENTS + _FINE :] += np.bincount(bins, None, len(edges) + 1)
        if not sums[0]:
            raise CoveyError("it has no rows")
        return sums


def describe(
    sums: np.ndarray, query: Query, profile: Profile, shares: Sequence[float], bins: int
) -> ChannelSummary:
    """Where the query has no edges, `bins` bins span the rows, counted from the fine bins."""
    position, *edges = query.numbers
    centre, scale = profile.mean[int(position)], profile.scale[int(position)]
    count, first, second = sums[:_MOMENTS]
    fine = sums[_MOMENTS:][:_FINE].clip(0)
    bounds = centre + scale * np.sinh(np.linspace(-_REACH, _REACH, _FINE + 1)) / _SHARPNESS
    used, ranks = np.flatnonzero(fine), np.r_[0, np.cumsum(fine)]
    if not len(used):
        raise CoveyError("the devices counted no rows")
    corners = np.c_[used, used + 1].ravel()
    quantiles = np.interp(np.multiply(shares, ranks[-1]), ranks[corners], bounds[corners])
    exact = sums[_MOMENTS + _FINE :]
    if not edges:
        edges = np.linspace(bounds[used[0]], bounds[used[-1] + 1], bins + 1).tolist()
        exact = np.r_[0, np.diff(np.interp(edges, bounds, ranks).round()), 0]
    below, *counts, above = (round(each) for each in exact.tolist())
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
