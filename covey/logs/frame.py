"""A block of a log as named columns, and the tally of what could not be read."""

import itertools
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import msgspec
import numpy as np

from covey.job.data import Missing
from covey.logs.limits import MAX_TEXT_BYTES
from covey.logs.names import excerpt, fold, words
from covey.logs.numbers import (
    MULTIPLES,
    PLAIN,
    UNITS_OR_MULTIPLES,
    number_text,
    read_number,
    unit_of,
)
from covey.logs.units import is_unit

FLOAT32_MAX = float(np.finfo(np.float32).max)
LAG = "\0lag"
"""A column of the seconds by which each row of a batch follows the time that they all share."""
_HEMISPHERES = {"N": 1, "E": 1, "S": -1, "W": -1}
_COORDINATE_WORDS = frozenset(["lat", "latitude", "lon", "long", "lng", "longitude"])


class Skip(msgspec.Struct):
    """One reason for which lines or cells were left out, with a count and an example."""

    reason: str
    count: int
    line: int
    """Where it first happened."""
    example: str

    def __str__(self) -> str:
        example = f": {self.example}" if self.example else ""
        first = "" if self.count == 1 else f"{self.count:,} times, first at "
        return f"{self.reason} ({first}line {self.line}{example})"


class SkipCounts(msgspec.Struct):
    """What was left out of a log, by reason."""

    skips: dict[str, Skip] = {}

    def add(self, reason: str, line: int, example: str = "", count: int = 1) -> None:
        if reason in self.skips:
            self.skips[reason].count += count
        elif len(self.skips) < 100:
            self.skips[reason] = Skip(reason, count, int(line), excerpt(example))


class Categories(NamedTuple):
    """A column as its distinct texts, and each row's index into them."""

    texts: list[str]
    codes: np.ndarray


@dataclass(frozen=True)
class Measurements:
    """A column's numbers as they are written, and the rows whose cells name each unit."""

    values: np.ndarray
    units: dict[str, list[int]]


@dataclass
class Frame:
    """Consecutive rows of a log, as named columns."""

    columns: dict[str, np.ndarray]
    """Each is of floats, or UTF-8 text (dtype S) that is read as numbers when asked."""
    lines: np.ndarray
    """Each row's line in the file."""
    tally: SkipCounts = field(default_factory=SkipCounts)
    commas: frozenset[str] = frozenset()
    """The columns whose decimal mark is a comma."""
    missing: Missing = ()
    """The values that stand for no reading (data.missing)."""
    times: np.ndarray | None = None
    """Each row's time in seconds; None if the log has no time."""
    units: dict[str, str] = field(default_factory=dict)
    """The first letters that followed each series' numbers, shared by all the frames of a log."""
    unit_row: dict[str, str] = field(default_factory=dict)
    """The unit that a row under the header gives each column."""
    marks_known: bool = True
    """False where there is no layout, so that only a column's own cells show its decimal mark."""
    _folded: dict[str, list[str]] = field(default_factory=dict)
    """Filled when first needed, and shared with the frames that are made of this one."""

    def __len__(self) -> int:
        return len(self.lines)

    def names_folding_to(self, folded: str) -> list[str]:
        for name in () if self._folded else self.columns:
            self._folded.setdefault(fold(name), []).append(name)
        return self._folded.get(folded, [])

    def select(self, rows: np.ndarray | slice) -> "Frame":
        columns = {name: cells[rows] for name, cells in self.columns.items()}
        times = None if self.times is None else self.times[rows]
        return replace(self, columns=columns, lines=self.lines[rows], times=times)

    def head(self, rows: int) -> "Frame":
        """The first rows, to examine without adding to the tally."""
        sample = self.select(slice(rows))
        sample.tally = SkipCounts()
        return sample

    def missing_in(self, name: str, series: str) -> tuple[float | str, ...]:
        if isinstance(self.missing, dict):
            return self.missing.get(series, self.missing.get(name, ()))
        return self.missing

    def numbers(self, name: str, series: str = "") -> np.ndarray:
        """The column as float64, with NaN wherever there is no finite reading."""
        return self.measurements(name, series).values

    def measurements(self, name: str, series: str) -> Measurements:
        """Letters that are no known unit must be the `series`' first, or their cell is missing."""
        cells = self.columns.get(name)
        if cells is None:
            return Measurements(np.full(len(self), np.nan), {})
        read = self._parse(name, cells, series) if cells.dtype.kind == "S" else None
        values = read.values if read else cells
        absent = np.abs(values) > np.float64(FLOAT32_MAX)
        for sentinel in self.missing_in(name, series):
            number = read_number(sentinel) if isinstance(sentinel, str) else sentinel
            if number is not None:
                absent |= values == number
        values = np.where(absent, np.nan, values) if absent.any() else values
        return Measurements(values.astype(np.float64, copy=False), read.units if read else {})

    def text(self, name: str) -> np.ndarray:
        cells = self.columns.get(name)
        if cells is None:
            return np.zeros(len(self), "S1")
        if cells.dtype.kind == "S":
            return cells
        values, codes = np.unique(cells, return_inverse=True)
        return text_column(_number_texts(values))[codes]

    def categories(self, name: str) -> Categories:
        cells = self.columns.get(name, np.zeros(len(self), "S1"))
        # Labels come in long runs, so looking at one cell of each run is far cheaper.
        starts = np.flatnonzero(_differs_from_last(cells))
        heads: list[Any] = [head if head == head else math.inf for head in cells[starts].tolist()]
        values = {value: code for code, value in enumerate(dict.fromkeys(heads))}
        codes = np.array([values[value] for value in heads], np.intp)
        if cells.dtype.kind == "S":
            texts = [value.decode(errors="ignore").strip() for value in values]
        else:
            texts = _number_texts(np.array(list(values), cells.dtype))
        return Categories(texts, np.repeat(codes, np.diff(starts, append=len(cells))))

    def is_numeric(self, name: str) -> bool:
        """Whether most of the column's cells that hold anything hold a number."""
        if self.columns[name].dtype.kind != "S":
            return bool(np.isfinite(self.columns[name]).any())
        cells = self.columns[name]
        filled = np.flatnonzero(cells != b"")
        sample = filled[:: 1 + len(filled) // 24]
        texts, codes = Frame({name: cells[sample]}, sample).categories(name)
        read = [read_number(text) for text in texts]
        votes = np.array([-1 if value is None else int(value == value) for value in read])
        return bool(len(codes) and votes[codes].sum() > 0)

    def _parse(self, name: str, cells: np.ndarray, series: str) -> Measurements:
        comma = name in self.commas
        values = []
        absent = self.missing_in(name, series)
        known: dict[bytes, float | None] = {str(word).encode(): math.nan for word in absent}
        reasons: dict[bytes, str] = {}
        letters: dict[str, float | str | None] = {}
        units: dict[bytes, str] = {}
        rows: dict[str, list[int]] = {}
        for row, cell in enumerate(cells.tolist()):
            try:
                if b"_" in cell or (comma and b"." in cell):
                    raise ValueError
                values.append(float(cell.replace(b",", b".") if comma else cell or b"nan"))
            except ValueError:
                if cell not in known:
                    text = cell.decode(errors="ignore")
                    known[cell] = number = read_number(text, ".,"[comma])
                    if number is not None and (unit := unit_of(text)):
                        if unit not in letters:
                            letters[unit] = self._unit_factor(unit, name, series)
                        if (factor := letters[unit]) is None:
                            units[cell] = unit
                        elif isinstance(factor, str):
                            known[cell], reasons[cell] = None, factor
                        else:
                            known[cell] = number * factor if factor != -1 else -abs(number)
                value = known[cell]
                if cell in units:
                    rows.setdefault(units[cell], []).append(row)
                if value is None:
                    reason = reasons.get(cell) or f'not a number in "{excerpt(name)}"'
                    self.tally.add(reason, self.lines[row], cell.decode(errors="ignore"))
                values.append(math.nan if value is None else value)
        return Measurements(np.array(values, np.float64), rows)

    def _unit_factor(self, unit: str, name: str, series: str) -> float | str | None:
        """What the letters after a number multiply it by, why it can't be read, or None: a unit."""
        point = unit.removeprefix("°")
        if point in _HEMISPHERES and (point != unit or self._is_coordinate(name, series)):
            return _HEMISPHERES[point]
        began = self.units.get(series)
        if unit in UNITS_OR_MULTIPLES and began != unit:
            texts = [cell.decode(errors="ignore").strip() for cell in self.columns[name].tolist()]
            if began in MULTIPLES or (not began and any(unit_of(t) in MULTIPLES for t in texts)):
                return UNITS_OR_MULTIPLES[unit]
            if any(PLAIN.fullmatch(text) and float(text) for text in texts):
                return f'"{unit}" could be a unit or a multiple in "{excerpt(series or name)}"'
        began = self.units.setdefault(series, unit) if series else unit
        if unit not in MULTIPLES and is_unit(unit):
            return None
        if began == unit or (began in MULTIPLES and unit in MULTIPLES):
            return 1
        return f'not in {began}, as "{excerpt(series)}" began'

    def _is_coordinate(self, name: str, series: str) -> bool:
        """Whether N or W is a compass point here, and not newtons or watts."""
        if _COORDINATE_WORDS.intersection(words(f"{name} {series}")):
            return True
        for pair in itertools.pairwise(self.columns if re.fullmatch(r"column\d+", name) else ()):
            if name in pair:
                for cells in zip(*(self.text(each)[:200].tolist() for each in pair), strict=True):
                    points = "".join(unit_of(cell.decode(errors="ignore")) for cell in cells)
                    if re.fullmatch("[NS][EW]|[EW][NS]", points):
                        return True
        return False


def _number_texts(values: np.ndarray) -> list[str]:
    shortest = values if values.itemsize == 8 else values.astype(str).astype(np.float64)
    return list(map(number_text, shortest.tolist()))


def _differs_from_last(cells: np.ndarray) -> np.ndarray:
    differs = np.zeros(len(cells), bool)
    differs[:1] = True
    by_words = cells.itemsize % 8 == 0 and len(cells)
    parts = (
        np.ascontiguousarray(cells).view(np.uint64).reshape(len(cells), -1).T
        if by_words
        else [cells]
    )
    for part in parts:
        differs[1:] |= part[1:] != part[:-1]
    return differs


def median(values: np.ndarray) -> float:
    """The upper median. `np.median` would load numpy.ma, which costs the agent 2 MB."""
    return float(np.sort(values)[len(values) // 2])


def text_column(cells: Iterable[str]) -> np.ndarray:
    return np.array([cell.encode(errors="replace")[:MAX_TEXT_BYTES] for cell in cells], "S")
