"""Reads one log as complete rows of a job's channels, from where the last reading stopped."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np

from covey.conventions import Conventions
from covey.data.columns import ColumnChoice, ColumnNames, has_readings
from covey.data.groups import GroupTurns
from covey.data.resample import Resampler
from covey.data.rows import Target, row_type
from covey.logs.clock import LogClock
from covey.logs.frame import Frame
from covey.logs.long_form import LongForm
from covey.logs.reader import Log, Place
from covey.logs.rotation import open_log
from covey.logs.sorting import in_order
from covey.logs.survey import no_rows

BY_LINES = "delimited", "json lines"
"""The formats that can be entered at any line."""
_BATCH_VALUES = 1 << 16


class LogProgress(msgspec.Struct):
    """All that it takes to go on reading a log."""

    place: Place
    selection: ColumnChoice
    heading: str = ""
    """The lines that name its columns: its own, or those of the file that it was rotated to."""
    resampler: Resampler | None = None
    turns: GroupTurns = msgspec.field(default_factory=GroupTurns)
    """When following. A finished log is sorted by its groups instead."""
    unordered: bool = False
    rows: int = 0
    """Complete rows so far."""
    last_reported: list[int] = []
    """When following: the number of the last row in which each channel had a reading."""


class LogRows:
    """One reading of a log: `covey.logs` parses it, and its job's columns are resampled."""

    def __init__(
        self,
        path: Path,
        names: ColumnNames,
        target: Target,
        saved: bytes | None = None,
        heading: str = "",
    ) -> None:
        """`heading` is that of an earlier file of the same log, for if this one has none."""
        progress = None
        with contextlib.suppress(msgspec.DecodeError):  # Then the log is read from its start.
            progress = msgspec.msgpack.decode(saved, type=LogProgress) if saved else None
        if progress:
            self.log = Log(path, names.data, progress.place)
        else:
            self.log, heading = open_log(path, names.data, heading)
        self.progress = progress or LogProgress(self.log.place, ColumnChoice(target), heading)
        self.resumed = progress is not None
        self.saved: bytes | None = None
        """After `read`: where to go on from, or None if the file must be read afresh."""
        self._names, self._data, self._name = names, names.data, str(path)

    @property
    def clock(self) -> LogClock | None:
        return self.log.place.clock

    @property
    def line_by_line(self) -> bool:
        """Whether rows come in the order of the file's lines, as soon as those are read."""
        return self.log.place.format in BY_LINES and not self.progress.unordered

    @property
    def conventions(self) -> Conventions:
        resampler = self.progress.resampler
        period = resampler.sampling_period if resampler else 0.0
        return self.progress.selection.conventions(self._data, period)

    @property
    def notes(self) -> list[str]:
        skips = self.log.place.tally.skips.values()
        notes = [f"skipped {skip}" for skip in skips if "comment" not in skip.reason]
        dropped = self.progress.resampler.dropped if self.progress.resampler else {}
        return notes + [f"dropped {count:,} rows {why}" for why, count in dropped.items()]

    def read(self, to_end: bool) -> Iterator[np.ndarray]:
        """New rows. `to_end` takes the file as finished, adding rows that growth may change."""
        progress, log = self.progress, self.log
        batches = self._select(log.frames())
        batches = itertools.chain(list(itertools.islice(batches, 1)), batches)
        rest = self._select(log.last_line() if to_end else iter(()))
        if progress.unordered:
            batches = in_order(itertools.chain(batches, rest))
        for readings in batches:
            if not to_end:
                numbers = readings["row"][:, None] * np.isfinite(readings["values"])
                last = np.maximum(progress.last_reported or 0, numbers.max(0, initial=0))
                progress.last_reported = last.tolist()
            if to_end or not self._data.group:
                yield from self._push(readings)
                continue
            assert progress.resampler is not None
            for resampler, own in progress.turns.take(progress.resampler, readings):
                progress.resampler = resampler
                yield from self._push(own)
        if not to_end or self.line_by_line:
            self.saved = msgspec.msgpack.encode(progress)
        if to_end:
            for readings in rest:
                yield from self._push(readings)
            if not log.place.rows:
                raise no_rows(log)
            progress.selection.check(self._data, self._name)
            yield from self._push(np.zeros(0, row_type(len(self._data.channels))), final=True)

    def skip_to_line(self, line: int) -> None:
        """The file now holds a later part of the log, which starts after this many lines."""
        place = self.log.place
        place.rows += max(0, line - place.line)
        place.offset, place.line = 0, line
        if self.progress.resampler:
            self.progress.resampler.interrupt()

    def _push(self, readings: np.ndarray, final: bool = False) -> Iterator[np.ndarray]:
        assert self.progress.resampler is not None
        for rows in self.progress.resampler.push(readings, self._name, final):
            self.progress.rows += len(rows)
            yield rows

    def _select(self, frames: Iterator[Frame]) -> Iterator[np.ndarray]:
        progress, data, place = self.progress, self._data, self.log.place
        selection, size = progress.selection, 1 + _BATCH_VALUES // len(data.channels)
        for frame in frames:
            fresh = progress.resampler is None
            if fresh:
                time = place.clock.columns.names if place.clock else ()
                selection.choose_form(frame.head(2000), self._names, time, self._name)
                progress.resampler = Resampler.start(data, timed=place.clock is not None)
            # In JSON and in long form, a channel may first appear far down the file.
            keys_vary = selection.long is not None or place.format.startswith("json")
            for at in range(0, len(frame), size):
                part, before = frame.select(slice(at, at + size)), place.rows - len(frame) + at
                readings = selection.readings(part, self._names, before, self._name, keys_vary)
                if fresh and not at:
                    if not keys_vary:
                        selection.check(data, self._name)
                    group = selection.found.get(data.group or "")
                    progress.unordered = _is_unordered(frame, group, selection.long, place.clock)
                yield readings.compress(has_readings(readings)) if keys_vary else readings


def _is_unordered(
    frame: Frame, group: str | None, long: LongForm | None, clock: LogClock | None
) -> bool:
    """Whether a log that starts like this must be sorted, rather than cut where time goes back."""
    groups = frame.categories(group or "")[1]
    same_group = np.diff(groups) == 0
    if len(same_group) > 8 and same_group.mean() < 0.5:
        return True
    if clock is None or frame.times is None:
        return False
    if np.count_nonzero(~same_group) >= len(np.unique(groups)):
        order = np.argsort(groups, kind="stable")
        if (np.diff(frame.times[order]) >= 0)[np.diff(groups[order]) == 0].all():
            return True  # Groups take turns, and each one's time goes on.
    steps = np.diff(frame.times)[same_group]
    back, forward = np.count_nonzero(steps < 0), np.count_nonzero(steps > 0)
    if long:
        turns = np.count_nonzero(np.diff(frame.categories(long.key)[1]))
        return bool(back or 100 * turns < len(frame))
    return bool(back > forward or (clock.dated and back >= 3 and 100 * back > len(steps)))
