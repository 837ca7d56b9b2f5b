"""What a forecast reads besides its window: the calendar, and values that are known in advance.

Both are added to a window as further channels, which `covey.plan.feed` takes off again.
"""

import contextlib
import datetime as dt
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from covey.data.cutter import WindowBatch
from covey.data.labels import sort_files
from covey.data.scan import scan_windows
from covey.data.view import Windows
from covey.errors import InputError
from covey.job.data import Data
from covey.job.tasks import ForecastSettings
from covey.logs.files import Stamp, folder_of
from covey.logs.zones import find_zone, to_wall

_DAY, _THURSDAY = 86400, 3
_Series = dict[str, tuple[np.ndarray, np.ndarray]]
"""Times in order and their values, by group. Those under "" are for any group."""


def _extended(
    windows: np.ndarray, coming: np.ndarray, times: np.ndarray | None, data: Data
) -> np.ndarray:
    """`coming` is [windows, steps, known]. With `times`, the calendar follows."""
    count, rows, _ = windows.shape
    parts = [windows]
    if coming.shape[2]:
        parts.append(np.pad(coming, [(0, 0), (rows - coming.shape[1], 0), (0, 0)]))
    if times is not None:
        local = to_wall(times, find_zone(data.timezone)) if data.timezone and count else times
        calendar = np.c_[local % _DAY / 3600, (local // _DAY + _THURSDAY) % 7]
        parts.append(np.broadcast_to(calendar[:, None], (count, rows, 2)))
    return np.concatenate(parts, 2, dtype=np.float32)


class InputsAhead:
    """A table for a dataset's windows, whose known values are those that were logged next."""

    def __init__(self, windows: Windows, data: Data, settings: ForecastSettings) -> None:
        self._windows, self._data, self._settings = windows, data, settings
        self._order = np.argsort(windows.starts)

    def gather(self, starts: np.ndarray, length: int) -> np.ndarray:
        windows, data, steps = self._windows, self._data, self._settings.steps
        rows = windows.table.gather(starts, length + data.horizon + steps - 1)
        coming = rows[:, -steps:, [*map(data.channels.index, self._settings.known)]]
        at = self._order[windows.starts.searchsorted(starts, sorter=self._order)]
        times = None if windows.times is None else windows.times[at]
        return _extended(rows[:, :length], coming, times, data)


class LiveInputs:
    """For predictions. Known values are looked up by time, in any log that has their columns."""

    def __init__(self, logs: Path | None, data: Data, settings: ForecastSettings) -> None:
        self._logs, self._data, self._settings = logs, data, settings
        self._files: dict[str, tuple[Stamp, _Series]] = {}
        self.lacking = False
        """The newest window was left out, as its known values are not in the logs."""

    def extend(self, batch: WindowBatch) -> WindowBatch:
        settings, data = self._settings, self._data
        if not (settings.known or settings.calendar):
            return batch
        times = seconds_of(batch)
        coming = np.zeros((len(times), settings.steps, 0), np.float32)
        if settings.known:
            coming = self._coming(times, batch)
        windows = _extended(batch.windows, coming, times if settings.calendar else None, data)
        whole = np.asarray(np.isfinite(coming).all((1, 2)))
        self.lacking = not whole[-1]
        return batch._replace(windows=windows).only(whole)

    def _coming(self, times: np.ndarray, batch: WindowBatch) -> np.ndarray:
        """NaN where no log has a value. The batch's own, which grows, is read only if need be."""
        data, groups = self._data, np.array(batch.groups or [""] * len(times))
        period = data.row_seconds
        wanted = times[:, None] + period * (data.horizon + np.arange(self._settings.steps))
        coming = np.full((*wanted.shape, len(self._settings.known)), np.nan, np.float32)
        for series in self._read(batch.source):
            for group in series.keys() & {"", *groups.tolist()}:
                moments, values = series[group]
                at = moments.searchsorted(wanted + period / 2).clip(1) - 1
                near = (np.abs(moments[at] - wanted) < period) & np.isnan(coming[:, :, 0])
                near &= ((groups == group) | (not group))[:, None]
                coming[near] = values[at[near]]
            if np.isfinite(coming).all():
                break
        return coming

    def _read(self, last: str) -> Iterator[_Series]:
        """The newest file first."""
        if self._logs is None:
            return
        folder, files = folder_of(self._logs), {}
        with contextlib.suppress(InputError, OSError):
            found = sort_files(self._logs, self._data)
            files = found.logs | found.coming
        self._files = {k: x for k, x in self._files.items() if files.get(k) == x[0]}
        for name in sorted(files, key=lambda x: (str(folder / x) == last, -files[x].modified)):
            if name not in self._files:
                self._files[name] = files[name], self._series_in(folder / name)
            yield self._files[name][1]

    def _series_in(self, path: Path) -> _Series:
        columns = replace(
            self._data, channels=self._settings.known, target=None, window=1, stride=1
        )
        for data in (columns, replace(columns, group=None))[: 1 + bool(columns.group)]:
            with contextlib.suppress(InputError, OSError):
                parts = [
                    (
                        seconds_of(x),
                        x.windows[:, 0],
                        x.groups or [""] * len(x.rows),
                    )
                    for x in scan_windows(path, data)
                ]
                if parts:
                    times, values, groups = map(np.concatenate, zip(*parts, strict=True))
                    order = np.argsort(times, kind="stable")
                    own = {name: order[groups[order] == name] for name in set(groups.tolist())}
                    return {name: (times[at], values[at]) for name, at in own.items()}
        return {}


def seconds_of(batch: WindowBatch) -> np.ndarray:
    """The time of each window's last row, as `Windows.times` would have it."""
    return np.array([*map(_seconds, batch.times, batch.rows.tolist())], float)


def _seconds(time: str | float | None, row: int) -> float:
    if not isinstance(time, str):
        return row if time is None else time
    moment = dt.datetime.fromisoformat(time)
    return moment.replace(tzinfo=moment.tzinfo or dt.UTC).timestamp()
