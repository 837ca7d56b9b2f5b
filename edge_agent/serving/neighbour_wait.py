"""Holds a forecast's live windows until the neighbours' readings for them come, or are late."""

import math
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from covey.data import WindowBatch
from covey.data.ahead import seconds_of
from covey.data.neighbours import (
    Neighbourhood,
    TargetSeries,
    beside,
    readings_at,
    series_in,
)
from covey.job.data import Data

_ACTIVE_PERIODS = 3.5
"""A neighbour that has missed more readings is not waited for."""
_MOST_UNSENT = 64


class NeighbourWait:
    """The agent's thread assigns `near` and `wait`, and takes from `unsent`."""

    def __init__(self) -> None:
        self.near: Neighbourhood = ()
        self.wait: float | None = None
        """None in a job whose devices do not read their neighbours."""
        self.unsent: deque[TargetSeries] = deque(maxlen=_MOST_UNSENT)
        """The device's own readings."""
        self._held: deque[tuple[float, WindowBatch, np.ndarray]] = deque()

    @property
    def wake_at(self) -> float:
        return self._held[0][0] if self._held else math.inf

    def through(
        self, batches: Sequence[WindowBatch], data: Data, now: float
    ) -> Iterator[tuple[WindowBatch, list[int]]]:
        """Those whose time has come, in order, each with how many neighbours each window has."""
        if self.wait is None:
            yield from ((each, []) for each in batches)
            return
        for batch in batches:
            ends = seconds_of(batch)
            self.unsent.append(series_in(batch.windows, ends, data))
            self._held.append((now + self.wait, batch, ends))
        near, period = self.near, data.row_seconds
        while self._held:
            until, batch, ends = self._held[0]
            there = [np.isfinite(readings_at(series, ends, period)) for _, series in near]
            awaited = (
                not found[-1] and 0 < ends[-1] - series.newest < _ACTIVE_PERIODS * period
                for found, (_, series) in zip(there, near, strict=True)
            )
            if now < until <= now + self.wait and any(awaited):
                return
            self._held.popleft()
            counts = sum(there, np.zeros(len(ends), int)).tolist()
            yield batch._replace(windows=beside(batch.windows, ends, near, data)), counts
