"""The fewest readings behind any figure that a device gives. No job or query can lower them.

Holding back small counts is not enough: two answers that differ by one reading would give it away.
So a device first puts its readings into groups that no question has a say in, and then answers for
whole groups (microaggregation: Domingo-Ferrer and Mateo-Sanz, 2002).
"""

import numpy as np

from covey.faults import Code, Fault, FaultError
from covey.job.data import Data
from covey.profile import Summary

LEAST_ROWS = 10
LEAST_WINDOWS = 5
"""For figures that have one value from each window, such as its target or its features."""


def require(count: int, least: int) -> None:
    if count < least:
        raise FaultError(Fault(Code.TOO_FEW))


def rows_in(windows: int, data: Data) -> int:
    """The fewest distinct rows that so many windows can hold."""
    return (windows - 1) * min(data.step, data.window) + data.window if windows else 0


def require_enough_to_train(summary: Summary, data: Data) -> None:
    require(rows_in(summary.train, data), LEAST_ROWS)
    if summary.target_mean:
        require(summary.train, LEAST_WINDOWS)


def gather_bins(counts: np.ndarray) -> np.ndarray:
    """For each bin, the bin that its rows are counted in. Those get `LEAST_ROWS` or more.

    The range is halved for as long as a half holds enough, and each part that is left counts at its
    middle. Rows in no such part join the nearest. So no place follows from a single reading.
    """
    ranks, middles, parts = np.r_[0, np.cumsum(counts)], [], [(0, len(counts))]
    require(ranks[-1], LEAST_ROWS)
    while parts:
        low, high = parts.pop()
        middle = (low + high) // 2
        halves = [(middle, high), (low, middle)] if high - low > 1 else []
        full = [(start, end) for start, end in halves if ranks[end] - ranks[start] >= LEAST_ROWS]
        parts += full
        if not full:
            middles.append((low, middle, high))
    lows, places, highs = np.array(middles).T
    borders = (highs[:-1] + lows[1:]) // 2
    return places[np.searchsorted(borders, np.arange(len(counts)), "right")]


def exact_edges(
    edges: np.ndarray, groups: np.ndarray, earlier: np.ndarray, spent: np.ndarray, last: int
) -> np.ndarray:
    """Which of a histogram's edges may cut their `groups`, so that wide bins are exact.

    Each needs a whole group on either side. A group that one of the `earlier` edges has cut is
    `spent`, or moving an edge a little at a time would find each reading.
    """
    apart = np.diff(np.r_[-1, groups, last + 1]) >= 2
    return apart[:-1] & apart[1:] & (np.isin(edges, earlier) | ~np.isin(groups, spent))


def group_points(points: np.ndarray) -> np.ndarray:
    """A group's number for each point. Each group has `LEAST_WINDOWS` or more that lie together.

    A group is cut across its widest feature, where that best parts its points, until it is too
    small to cut.
    """
    require(len(points), LEAST_WINDOWS)
    groups, parts, count = np.zeros(len(points), np.int64), [np.arange(len(points))], 0
    while parts:
        members = parts.pop()
        spreads = points[members].var(0) if len(members) >= 2 * LEAST_WINDOWS else np.zeros(1)
        if not spreads.any():
            groups[members], count = count, count + 1
            continue
        members = members[np.argsort(points[members, spreads.argmax()], kind="stable")]
        values, left = points[members, spreads.argmax()], np.arange(1, len(members))
        gains = np.cumsum(values - values.mean())[:-1] ** 2 / (left * left[::-1])
        allowed = np.minimum(left, left[::-1]) >= LEAST_WINDOWS
        parts += np.split(members, [left[np.where(allowed, gains, -1).argmax()]])
    return groups
