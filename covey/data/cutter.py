"""Cuts rows into windows as they pass, for prediction."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import numpy as np

from covey.data.columns import ColumnNames
from covey.data.rows import MOST_GROUPS, window_ends
from covey.data.view import MemoryTable
from covey.faults import Code, Fault
from covey.job.data import Data
from covey.logs.clock import LogClock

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
    groups: tuple[str, ...] = ()
    """Each window's value of `data.group`, if the job has one."""

    def only(self, chosen: np.ndarray) -> "WindowBatch":
        """The windows for which `chosen` is true."""
        times, groups = (tuple(itertools.compress(x, chosen)) for x in (self.times, self.groups))
        return WindowBatch(self.source, self.windows[chosen], self.rows[chosen], times, groups)  # type: ignore[arg-type]

    def places(self) -> Iterator[dict[str, object]]:
        """The fields that say which window a prediction is for."""
        source = self.source.encode(errors="replace").decode()
        for at, (row, time) in enumerate(zip(self.rows.tolist(), self.times, strict=True)):
            group = {"group": self.groups[at]} if self.groups else {}
            yield {"source": source, "row": row, "time": time, **group}


class _Stream(msgspec.Struct):
    """The rows of one group."""

    run: int = 0
    """Rows so far in the current recording."""
    rows: int = 0
    quiet: int = 0
    """How many of its first rows end no window, as the source is being read a second time."""
    recent: bytes = b""
    """The values of the last rows, which the next window will start with."""


class WindowCutter(msgspec.Struct):
    """The state of this for one source. Its groups may take turns, a batch at a time."""

    streams: dict[int, _Stream] = {}
    windows: int = 0
    since_window: int = 0
    """Rows since the last one that ended a window."""
    ended_short: int = 0
    """Rows in recordings that ended before their first window."""

    def skip_past(self, other: "WindowCutter") -> "WindowCutter":
        """Give none of the windows that another has given of the same source."""
        for group, stream in other.streams.items():
            self.streams.setdefault(group, _Stream()).quiet = max(stream.quiet, stream.rows)
        return self

    def go_on_from(self, other: "WindowCutter", rows: np.ndarray) -> None:
        """The first `rows` of its source continue the recording that the other's ended in."""
        for group, last in other.streams.items():
            stream = self.streams.setdefault(group, _Stream())
            stream.run, stream.recent, rows["first"][0] = last.run, last.recent, False

    def unused(self, data: Data) -> int:
        """At the source's end: how many of its rows are in recordings too short for a window."""
        runs = (each.run for each in self.streams.values())
        return self.ended_short + sum(run for run in runs if run < data.window)

    def fault(self, data: Data, earlier: int = 0) -> Fault | None:
        """Why its newest rows, and so many `earlier` ones of other files, have given no window."""
        groups = max(1, sum(each.run >= data.window for each in self.streams.values()))
        overdue = earlier + self.since_window >= 3 * groups * (data.window + data.step)
        return Fault(Code.SHORT_RECORDINGS) if overdue else None

    def cut(
        self,
        rows: np.ndarray,
        names: ColumnNames,
        source: str,
        clock: LogClock | None,
        after_time: float = -np.inf,
        after_row: float = 0,
        known: np.ndarray | None = None,
    ) -> Iterator[WindowBatch]:
        """The windows that end in these rows, later than `after_time` and `after_row`.

        None ends in a row that is `known` to have come before.
        """
        data, channels = names.data, len(names.data.channels)
        stream = self.streams.pop(int(rows["group"][0]), None) or _Stream()
        self.streams[int(rows["group"][-1])] = stream
        if len(self.streams) > MOST_GROUPS:
            run = self.streams.pop(next(iter(self.streams))).run
            self.ended_short += run * (run < data.window)
        recent = np.frombuffer(stream.recent, np.float32).reshape(-1, channels)
        values = np.concatenate([recent, rows["values"]])
        ends, counts = window_ends(rows["first"], stream.run, data.window, data.step)
        lengths = np.r_[stream.run, counts[:-1]][rows["first"]]
        self.ended_short += int(lengths[lengths < data.window].sum())
        self.windows += len(ends)
        self.since_window = len(rows) + (-1 - int(ends[-1]) if len(ends) else self.since_window)
        stream.run = int(counts[-1])
        stream.recent = values[len(values) - min(stream.run, data.window - 1) :].tobytes()
        later = (rows["time"][ends] > after_time) & (rows["row"][ends] > after_row)
        later &= True if known is None else ~known[ends]
        ends = ends[later & (stream.rows + ends >= stream.quiet)]
        stream.rows += len(rows)
        size = 1 + _BATCH_VALUES // (data.window * channels)
        for at in range(0, len(ends), size):
            last = ends[at : at + size]
            windows = MemoryTable(values).gather(last + len(recent) - data.window + 1, data.window)
            times = tuple(clock.show(t) if clock else None for t in rows["time"][last].tolist())
            codes = rows["group"][last].tolist() if data.group else ()
            groups = tuple(names.groups.get(code, "") for code in codes)
            yield WindowBatch(source, windows, rows["row"][last], times, groups)
