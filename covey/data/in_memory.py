"""Writes arrays and data frames as logs, so that they take the same way in as any file does."""

import csv
from pathlib import Path
from typing import Any

import numpy as np

from covey.data.rows import ExampleSpec
from covey.errors import InputError
from covey.job.data import Data


def is_frame(table: Any) -> bool:
    return hasattr(table, "columns") and hasattr(table, "to_csv")


def timed(frame: Any) -> Any:
    """With its index as a column, if that has a name or holds times."""
    index = frame.index
    if index.dtype.kind == "m":
        frame = frame.set_axis(index.total_seconds())
    if any(index.names):
        return frame.reset_index(allow_duplicates=True)
    return frame.reset_index(names="time") if index.dtype.kind in "Mm" else frame


def as_numbers(readings: Any) -> np.ndarray:
    try:
        return np.asarray(readings, np.float32)
    except (TypeError, ValueError):
        raise InputError(
            f"the {type(readings).__name__} that was given is no array of numbers",
            "Give a path, a data frame, or an array.",
        ) from None


def holds_windows(table: Any) -> bool:
    readings = table[0] if isinstance(table, tuple) and table else table
    return not is_frame(readings) and as_numbers(readings).ndim == 3


def write_log(table: Any, spec: ExampleSpec, path: Path) -> None:
    """`table` is a frame, an array of rows or of windows, or a pair of such and its targets."""
    data, paired = spec.data, isinstance(table, tuple) and len(table) == 2
    readings, targets = table if paired else (table, ())
    if (spec.horizon or spec.life) and holds_windows(readings):
        raise InputError(
            "this task's targets lie beyond each window, so windows can't be given ready cut",
            "Give the rows, in their order.",
        )
    if paired and data.target in data.channels:
        raise InputError(f'the target "{data.target}" is a channel', "Give the rows alone.")
    if paired and (data.target is None or np.shape(targets) != (len(readings),)):
        raise InputError(
            f"{len(readings):,} rows or windows came with targets of shape {np.shape(targets)}",
            "Give one for each, and name them in the job: data.target.",
        )
    if is_frame(readings):
        frame = readings.assign(**{str(data.target): np.asarray(targets)}) if paired else readings
        timed(frame).to_csv(path, index=False)
        return
    values, width = as_numbers(readings), len(data.channels)
    values = values[:, None] if values.ndim == 1 else values
    if values.shape[1:] not in ((width,), (data.window, width)):
        raise shape_error(values, data)
    if values.ndim == 3 and not np.isfinite(values).all():
        raise InputError("some windows hold numbers that are not finite", "Leave those out.")
    rows: list[list[Any]] = values.reshape(-1, width).tolist()
    for row, target in zip(
        rows, np.repeat(targets, len(rows) // max(1, len(values))), strict=False
    ):
        row += [target] * paired
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([[*data.channels, *[data.target] * paired], *rows])


def shape_error(values: np.ndarray, data: Data) -> InputError:
    width = len(data.channels)
    return InputError(
        f"the array has the shape {list(values.shape)}",
        f"Give {data.window} rows or more, [rows, {width}], or windows, "
        f"[windows, {data.window}, {width}]. The channels are {', '.join(data.channels):.200}.",
    )
