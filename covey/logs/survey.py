"""Reads a whole log, with no job, and reports how it was read and what it holds."""

import itertools
import math
from collections import Counter
from pathlib import Path

import msgspec
import numpy as np

from covey.errors import InputError
from covey.job.data import Data
from covey.logs.converting import Series, read_series
from covey.logs.decimal_marks import with_decimal_mark
from covey.logs.failures import contained
from covey.logs.frame import Categories, Frame, Skip, median
from covey.logs.limits import MAX_COLUMNS, too_many_columns
from covey.logs.long_form import find_long_form
from covey.logs.names import find_column
from covey.logs.numbers import class_name
from covey.logs.place import Place
from covey.logs.reader import Log
from covey.logs.sorting import DistinctTimes
from covey.logs.tags import SeriesFinder

MAX_LEVELS = 50
_ROWS_AT_ONCE = 256
"""A wide log's frames have few rows, so a column's numbers wait until there are this many."""
_NINES = (99.9, 99.99, 999, 999.9, 999.99, 9999, 9999.9, 9999.99, 99999, 999999)
_LIMITS = (-32768, -32767, 32767, 65535, -(2**31), 2**31 - 1, 2**32 - 1)
_OTHERS = (-99, -127, -200, -777, -888, -999.25, -7777, -8888)
_ERROR_CODES = np.array([*_NINES[2:], *np.negative(_NINES), *_OTHERS, *_LIMITS])
"""What loggers write in place of a reading."""
_SHORT_CODES = np.sort(_ERROR_CODES.astype(np.float32))


class Column(msgspec.Struct):
    """Statistics of one column of a log, gathered a frame at a time."""

    name: str
    values: int = 0
    """Cells that are not missing."""
    mean: float | None = None
    min: float | None = None
    max: float | None = None
    levels: dict[str, int] | None = {}
    """How often each value occurs; None if there are many different ones."""
    changes: int = 0
    """How many times a value differs from the one before."""
    rises: int = 0
    whole: bool = True
    """Whether every number is a whole one."""
    error_codes: set[float] = set()
    """Those of its numbers that may stand for no reading."""
    plain_span: tuple[float, float] | None = None
    """The least and the greatest of the rest."""
    unit: str = ""
    """That of its numbers: the job's, else the first that the log states, or ""."""
    is_tag: bool = False
    """Whether it tells apart series that share the log's other columns."""

    def add_numbers(self, values: np.ndarray) -> None:
        if math.isnan(total := float(values.sum())):
            values = values[np.isfinite(values)]
            total = float(values.sum())
        if not len(values):
            return
        count = self.values + len(values)
        self.mean = ((self.mean or 0) * self.values + total) / count
        self.min = min(float(values.min()), math.inf if self.min is None else self.min)
        self.max = max(float(values.max()), -math.inf if self.max is None else self.max)
        short = values.astype(np.float32)
        coded = _SHORT_CODES.take(_SHORT_CODES.searchsorted(short), mode="clip") == short
        self.error_codes |= {
            float(_ERROR_CODES[np.abs(_ERROR_CODES - code).argmin()]) for code in set(values[coded])
        }
        if len(plain := np.r_[values[~coded], self.plain_span or ()]):
            self.plain_span = float(plain.min()), float(plain.max())
        self.whole = self.whole and bool((values == np.rint(values)).all())
        if self.levels is not None:
            found, counts = np.unique(values, return_counts=True)
            if len(found) > MAX_LEVELS:
                self.levels = None
            else:
                self._count([class_name(repr(value)) for value in found.tolist()], counts)
        self.values = count
        self.changes += int(np.count_nonzero(values[1:] != values[:-1]))
        self.rises += int(np.count_nonzero(values[1:] > values[:-1]))

    def add_texts(self, cells: Categories) -> None:
        names = [class_name(text) for text in cells.texts]
        codes = cells.codes[np.array([bool(name) for name in names])[cells.codes]]
        self.values += len(codes)
        self.changes += int(np.count_nonzero(np.diff(codes)))
        self._count(names, np.bincount(codes, minlength=len(names)))

    def _count(self, names: list[str], counts: np.ndarray) -> None:
        if self.levels is not None:
            levels = Counter(self.levels)
            for name, count in zip(names, counts.tolist(), strict=False):
                levels[name] += count
            self.levels = dict(+levels) if len(+levels) <= MAX_LEVELS else None


class LogSurvey(msgspec.Struct):
    """What `covey inspect` and `covey init` learn of one log: its format, times and columns."""

    place: Place
    rows: int
    """In long form, one for each distinct time."""
    start: str | float | None
    end: str | float | None
    step: float | None
    """The usual seconds between rows."""
    sensor_column: str | None
    """For a log in long form, the column that names the sensor."""
    columns: list[Column]
    skipped: list[Skip]
    span: tuple[float, float]
    """`start` and `end`, in seconds."""
    tags: tuple[str, ...]
    """The columns that tell several series apart. In long form, each series is a column."""


def survey(path: Path, data: Data, most_rows: float = math.inf) -> LogSurvey:
    try:
        with contained(path):
            found = _survey(Log(path, data), data, most_rows, ())
            if found.sensor_column and found.tags:
                found = _survey(Log(path, data), data, most_rows, found.tags)
            return found
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror}", "Check the path.") from None


def _survey(log: Log, data: Data, most_rows: float, tags: tuple[str, ...]) -> LogSurvey:
    place, name = log.place, str(log.path)
    frames = itertools.chain(log.frames(), log.last_line())
    first = next(frames, None)
    if first is None:
        raise no_rows(log)
    clock = place.clock
    time_names = clock.names if clock else ()
    group = find_column(data.group, list(first.columns), data, name) if data.group else None
    taken = [*time_names, *filter(None, [group])]
    long = find_long_form(first.head(2000), taken, sure=False) if clock else None
    series = SeriesFinder([*taken, *(long.values if long else ())], long.key if long else None)
    columns: dict[str, Column] = {}
    numeric: dict[str, bool] = {}
    units: dict[str, str] = {}
    marks: dict[str, str] = {}
    waiting: dict[str, np.ndarray] = {}
    times, low, high = DistinctTimes(), math.inf, -math.inf

    def add(key: str, frame: Frame, source: str) -> None:
        column = columns.setdefault(key, Column(key))
        if not column.values:
            numeric[key] = frame.columns[source].dtype.kind != "S" or frame.is_numeric(source)
        if numeric[key]:
            frame = with_decimal_mark(frame, source, data.decimal, marks, name)
            sensor = key if long else ""
            values = read_series(frame, source, _series(key, data), units, name, sensor)
            waiting[key] = np.concatenate([waiting[key], values]) if key in waiting else values
            if not column.values or len(waiting[key]) >= _ROWS_AT_ONCE:
                column.add_numbers(waiting.pop(key))
            column.unit = units.get(key, "")
        else:
            column.add_texts(frame.categories(source))

    for frame in itertools.chain([first], frames):
        if frame.times is not None:
            low, high = min(low, frame.times.min()), max(high, frame.times.max())
            if long:
                times.add(frame.times)
        series.add(frame)
        if long:
            for key, sensor in long.columns(frame, name, tags).items():
                add(key, frame.select(sensor.rows), sensor.column)
            if group in frame.columns:
                add(group, frame, group)
        else:
            for key in frame.columns:
                if key not in time_names:
                    add(key, frame, key)
        if len(columns) > MAX_COLUMNS:
            raise too_many_columns(name)
        if place.rows >= most_rows:
            break
    for key, values in waiting.items():
        columns[key].add_numbers(values)
    tags = series.found()
    for tag in columns.keys() & {*tags, group}:
        columns[tag].is_tag = True
    return LogSurvey(
        place=place,
        rows=times.count() if long else place.rows,
        start=clock.show(float(low)) if clock else None,
        end=clock.show(float(high)) if clock else None,
        step=usual_step(first, long.key if long else None),
        sensor_column=long.key if long else None,
        columns=list(columns.values()),
        skipped=sorted(place.tally.skips.values(), key=lambda skip: skip.line),
        span=(float(low), float(high)),
        tags=tags,
    )


def _series(column: str, data: Data) -> Series:
    """The column, with the unit that `data.units` gives it under any of its names."""
    own = (name for name in data.units if find_column(name, [column], data, ""))
    return Series(column, data.units.get(column, next(map(data.units.get, own), None)))


def no_rows(log: Log) -> InputError:
    skips = sorted(log.place.tally.skips.values(), key=lambda skip: -skip.count)
    fix = f"Its lines were skipped: {skips[0]}." if skips else "Is it a sensor log?"
    return InputError(f"{log.path} has no rows of readings", fix)


def usual_step(frame: Frame, sensor_column: str | None) -> float | None:
    if frame.times is None:
        return None
    times = frame.times
    if sensor_column:
        codes = frame.categories(sensor_column).codes
        times = times[codes == np.bincount(codes).argmax()]
    steps = np.abs(np.diff(times))
    return float(f"{median(steps[steps > 0]):.4g}") if steps.any() else None
