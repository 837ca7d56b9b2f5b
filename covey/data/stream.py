"""One log file as complete rows, read from where the last reading stopped."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np

from covey.data.resample import Resampler
from covey.data.rows import Target, row_type
from covey.data.selection import Selection, with_readings
from covey.job.data import Data
from covey.logs.clock import Clock
from covey.logs.files import Fingerprint
from covey.logs.frame import Frame
from covey.logs.long_form import LongForm
from covey.logs.reader import Log, Place
from covey.logs.sorting import in_order
from covey.logs.survey import no_rows

_BATCH_VALUES = 1 << 16


class Progress(msgspec.Struct):
    place: Place
    selection: Selection
    resampler: Resampler | None = None
    unordered: bool = False
    rows: int = 0


class Stream:
    def __init__(self, path: Path, data: Data, target: Target, saved: bytes | None = None) -> None:
        progress = msgspec.msgpack.decode(saved, type=Progress) if saved else None
        self.log = Log(path, data, progress.place if progress else None)
        self.progress = progress or Progress(self.log.place, Selection(target))
        self.saved: bytes | None = None
        """After `read`: where to go on from, or None if the file must be read afresh."""
        self.fingerprint: Fingerprint | None = None
        self.last_reported = np.zeros(len(data.channels), np.int64)
        """When following: the number of the last row in which each channel had a reading."""
        self._data, self._name = data, str(path)

    @property
    def clock(self) -> Clock | None:
        return self.log.place.clock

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
                self.last_reported = np.maximum(self.last_reported, numbers.max(0, initial=0))
            yield from self._push(readings)
        place = log.place
        by_lines = place.format in ("delimited", "json lines")
        if not to_end or (by_lines and not progress.unordered):
            self.saved = msgspec.msgpack.encode(progress)
        offset = place.offset if by_lines else min(4096, max(1, log.path.stat().st_size - 16))
        self.fingerprint = Fingerprint.of(log.path, offset)
        if to_end:
            for readings in rest:
                yield from self._push(readings)
            if not place.rows:
                raise no_rows(log)
            progress.selection.check(self._data, self._name)
            yield from self._push(np.zeros(0, row_type(len(self._data.channels))), final=True)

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
                selection.choose_form(frame.head(2000), data, time, self._name)
                progress.resampler = Resampler.start(data, timed=place.clock is not None)
            # In JSON and in long form, a channel may first appear far down the file.
            open_ended = selection.long is not None or place.format.startswith("json")
            for at in range(0, len(frame), size):
                part, before = frame.select(slice(at, at + size)), place.rows - len(frame) + at
                readings = selection.readings(part, data, before, self._name)
                if fresh and not at:
                    if not open_ended:
                        selection.check(data, self._name)
                    group = selection.found.get(data.group or "")
                    progress.unordered = _is_unordered(frame, group, selection.long, place.clock)
                yield with_readings(readings) if open_ended else readings


def _is_unordered(
    frame: Frame, group: str | None, long: LongForm | None, clock: Clock | None
) -> bool:
    """Whether a log that starts like this must be sorted, rather than cut where time goes back."""
    same_group = np.diff(frame.categories(group or "")[1]) == 0
    if len(same_group) > 8 and same_group.mean() < 0.5:
        return True
    if clock is None or frame.times is None:
        return False
    steps = np.diff(frame.times)[same_group]
    back, forward = np.count_nonzero(steps < 0), np.count_nonzero(steps > 0)
    if long:
        turns = np.count_nonzero(np.diff(frame.categories(long.key)[1]))
        return bool(back or 100 * turns < len(frame))
    return bool(back > forward or (clock.dated and back >= 3 and 100 * back > len(steps)))
