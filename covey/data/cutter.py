"""Cuts rows into windows as they pass, for prediction."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import numpy as np

from covey.data.rows import window_ends
from covey.data.view import MemoryTable
from covey.job.data import Data
from covey.logs.clock import Clock

_BATCH_VALUES = 1 << 18


class WindowBatch(NamedTuple):
    """Consecutive windows of one source."""

    source: str
    """The file, or the topic."""
    windows: np.ndarray
    """float32 [n, window, channels], in raw units and always finite."""
    rows: np.ndarray
    """int64 [n]: the number of each window's last row among the source's readings, from 1."""
    times: tuple[str | float | None, ...]
    """The time of each window's last row: ISO 8601, seconds, or None if the log has none."""


class Cutter(msgspec.Struct):
    run: int = 0
    """Rows so far in the current recording."""
    rows: int = 0
    quiet: int = 0
    """The source's first so many rows end no window: theirs have been given before."""
    recent: bytes = b""
    """The values of the last rows, which the next window will start with."""

    def cut(
        self, rows: np.ndarray, data: Data, source: str, clock: Clock | None, after: float = -np.inf
    ) -> Iterator[WindowBatch]:
        """The windows that end in these rows, at a time later than `after`."""
        channels = len(data.channels)
        recent = np.frombuffer(self.recent, np.float32).reshape(-1, channels)
        values = np.concatenate([recent, rows["values"]])
        ends, counts = window_ends(rows["first"], self.run, data.window, data.step)
        self.run = int(counts[-1])
        self.recent = values[len(values) - min(self.run, data.window - 1) :].tobytes()
        ends = ends[(rows["time"][ends] > after) & (self.rows + ends >= self.quiet)]
        self.rows += len(rows)
        size = 1 + _BATCH_VALUES // (data.window * channels)
        for at in range(0, len(ends), size):
            last = ends[at : at + size]
            windows = MemoryTable(values).gather(last + len(recent) - data.window + 1, data.window)
            times = tuple(clock.show(t) if clock else None for t in rows["time"][last].tolist())
            yield WindowBatch(source, windows, rows["row"][last], times)
