"""Reads a column's numbers in one unit, whichever its name, unit row or cells state."""

import re
from dataclasses import dataclass

import numpy as np

from covey.errors import InputError
from covey.job.data import Data
from covey.logs.frame import Frame
from covey.logs.long_form import UNIT_NAMES, VALUE_NAMES
from covey.logs.names import excerpt, fold, words
from covey.logs.units import ALSO_WORDS, Conversion, conversion, is_unit, second_of, split_unit

_DIFFERENCES = frozenset(["delta", "δ", "δt", "dt", "diff", "difference", "rise", "std"])
"""A difference of 1 K is one of 1 °C."""


@dataclass(frozen=True)
class Series:
    """A channel, a numeric target, or a column of a log that is read with no job."""

    name: str
    unit: str | None
    """None if the job states none, so that the log's first holds; "" to convert nothing."""

    @classmethod
    def of(cls, name: str, data: Data) -> "Series":
        return cls(name, data.units.get(name, split_unit(name, data.channels).unit or None))


def read_series(
    frame: Frame, column: str, series: Series, units: dict[str, str], place: str, name: str = ""
) -> np.ndarray:
    """The column in the series' unit. In long form, `name` is the sensor's.

    `units` has the unit of each series that has had a reading ("" for none), and is added to.
    """
    cells = frame.measurements(column, series.name)
    values, first = cells.values, series.name not in units
    stated = {} if series.unit == "" else _rows_by_unit(frame, column, name, cells.units)
    if not stated:
        if series.unit and (unknown := _in_brackets(name or column, series.name)):
            raise _unconvertible(place, name or column, unknown, series.name, series.unit)
        if first and not np.isnan(values).all():
            units[series.name] = series.unit or ""
        return values
    present = ~np.isnan(values)
    stated = {unit: own for unit, rows in stated.items() if (own := rows & present).any()}
    wanted = series.unit or units.get(series.name) or next(iter(stated), "")
    values = values.astype(np.float64)
    for unit, rows in stated.items():
        change = conversion(unit, wanted) or (Conversion() if unit in ALSO_WORDS else None)
        if change is not None:
            offset = 0 if _DIFFERENCES.intersection(words(series.name)) else change.offset
            values[rows] = values[rows] * change.scale + offset
        elif (first and 2 * rows.sum() > present.sum()) or _in_heading(frame, column, name) == unit:
            raise _unconvertible(place, name or column, unit, series.name, wanted)
        else:  # Noise on the line can make a unit's letters.
            reason = f'not in {wanted}, the unit of "{excerpt(series.name)}" (data.units)'
            frame.tally.add(reason, frame.lines[rows.argmax()], unit, int(rows.sum()))
            values[rows] = np.nan
    if present.any():
        units[series.name] = wanted
    return values


def _in_brackets(name: str, series: str) -> str:
    """What a column adds to the channel's name where a unit would stand."""
    added = re.fullmatch(r"(.+?)\s*[(\[]([^()\[\]]+)[)\]]\s*", name)
    return added[2] if added and fold(added[1]) == fold(split_unit(series).stem) else ""


def _in_heading(frame: Frame, column: str, name: str) -> str:
    beside = frame.names_folding_to(fold(second)) if (second := second_of(column)) else ()
    return (
        split_unit(name).unit or frame.unit_row.get(column, "") or split_unit(column, beside).unit
    )


def _rows_by_unit(
    frame: Frame, column: str, name: str, in_cells: dict[str, list[int]]
) -> dict[str, np.ndarray]:
    """A mask for each unit that is stated, the log's first before the rest. The nearest holds."""
    heading = _in_heading(frame, column, name)
    beside = _unit_column(frame, column)
    if not (heading or beside or in_cells):
        return {}
    codes = {heading: 0}
    by_row = np.zeros(len(frame), np.intp)
    if beside:
        texts, cells = frame.categories(beside)
        found = [codes.setdefault(text, len(codes)) if is_unit(text) else 0 for text in texts]
        by_row = np.array(found, np.intp)[cells]
    for unit, rows in in_cells.items():
        by_row[rows] = codes.setdefault(unit, len(codes))
    return {unit: by_row == code for unit, code in codes.items() if unit}


def _unit_column(frame: Frame, column: str) -> str:
    """The column that gives each row's unit: temp_unit for temp, or unit beside value."""
    parent, _, last = column.rpartition(".")
    stems = [fold(column), *([fold(parent)] if fold(last) in VALUE_NAMES else [])]
    spellings = (stem + word for stem in stems for word in UNIT_NAMES)
    return next((name for each in spellings for name in frame.names_folding_to(each)), "")


def _unconvertible(place: str, column: str, unit: str, series: str, wanted: str) -> InputError:
    return InputError(
        f'{place}: "{excerpt(column)}" is in {unit}, which does not convert to {wanted}, '
        f'the unit of "{series}" (data.units)',
        f'Log it in {wanted}, or correct data.units. With units = {{ "{series}" = "" }}, '
        "its numbers are taken as they are.",
    )
