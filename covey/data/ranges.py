"""Reads a side file of labels: one row for each range of time."""

import itertools
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from covey.errors import InputError
from covey.job.data import Data
from covey.logs.clock import Clock
from covey.logs.frame import Frame, text_column
from covey.logs.names import find_column, listed, words
from covey.logs.numbers import class_name
from covey.logs.reader import Log

MAX_RANGES = 100_000

_ROLES = {
    "start": ("start", "from", "begin", "onset", "starttime", "begintime"),
    "end": ("end", "to", "stop", "until", "finish", "offset", "endtime", "stoptime"),
    "duration": ("duration",),
    "label": ("label", "class", "activity", "state", "event", "target", "annotation", "value"),
    "file": ("file", "filename", "log"),
}


class Ranges(NamedTuple):
    """A side file's labelled ranges, in order of their starts. Both ends are inside a range."""

    starts: np.ndarray
    ends: np.ndarray
    labels: np.ndarray
    files: np.ndarray
    """The log that each is for, or "" for any."""
    zoned: bool


def read_ranges(path: Path, data: Data) -> Ranges:
    place = str(path)
    log = Log(path, msgspec.structs.replace(data, time=(), columns=("start", "end", "label")))
    frames = []
    for frame in itertools.chain(log.frames(), log.last_line()):
        frames.append(frame)
        if log.place.rows > MAX_RANGES:
            raise InputError(f"{place} has more than {MAX_RANGES:,} ranges", "Split it in parts.")
    names = list(dict.fromkeys(name for frame in frames for name in frame.columns))
    columns = _find_roles(names, data, place)
    table = Frame(
        {name: np.concatenate([f.text(name) for f in frames]) for name in columns.values()},
        np.concatenate([frame.lines for frame in frames]),
        commas=frames[0].commas,
    )
    starts, clock = _times(table, columns["start"], data, place)
    if "end" in columns:
        ordered = msgspec.structs.replace(data, date_order=clock.order)
        ends = _times(table, columns["end"], ordered, place)[0]
    elif "duration" in columns:
        ends = starts + table.numbers(columns["duration"])
    else:
        ends = np.full(len(starts), np.nan)
    written = table.text(columns.get("end", "")) != b""
    if (bad := np.isnan(starts) | (ends < starts) | (np.isnan(ends) & written)).any():
        raise InputError(
            f"{place}, line {table.lines[bad.argmax()]}: not a range of time",
            "Give it a start, and an end that is not before it.",
        )
    order = np.argsort(starts, kind="stable")
    starts, ends = starts[order], ends[order]
    # A range with no end lasts until the next one starts.
    ends = np.where(np.isnan(ends), np.r_[starts[1:], np.inf], ends)
    labels, files = (
        np.array([class_name(text) for text in texts], object)[codes][order]
        for texts, codes in map(table.categories, (columns["label"], columns.get("file", "")))
    )
    return Ranges(starts, ends, labels, files, clock.offset is not None)


def holds_ranges(path: Path, data: Data) -> bool:
    """Whether a file that failed as a log is a side file, which `data.labels` need not name."""
    try:
        log = Log(path, msgspec.structs.replace(data, time=(), columns=()))
        first = next(itertools.chain(log.frames(), log.last_line()), None)
        names = list(first.columns) if first else []
        columns = _find_roles(names, data, str(path))
    except (InputError, OSError):
        return path.name.lower().startswith("labels.")  # It may be half written.
    has_ends = "end" in columns or "duration" in columns
    return "label" in path.name.lower() or (has_ends and len(columns) == len(names))


def _find_roles(names: list[str], data: Data, place: str) -> dict[str, str]:
    columns = {}
    if data.target and (label := find_column(data.target, names, data, place)):
        columns["label"] = label
    for role, spellings in _ROLES.items():
        free = [name for name in names if name not in columns.values()]
        found = [name for word in spellings for name in free if word in words(name)]
        if found and role not in columns:
            columns[role] = found[0]
    if "label" not in columns and len(rest := set(names) - set(columns.values())) == 1:
        columns["label"] = rest.pop()
    if not {"start", "label"} <= set(columns):
        raise InputError(
            f"{place} needs the columns start, end and label (data.labels)",
            f"Its columns are: {listed(names)}.",
        )
    return columns


def _times(table: Frame, name: str, data: Data, place: str) -> tuple[np.ndarray, Clock]:
    filled = table.select(table.text(name) != b"")
    sample = filled.head(200) if len(filled) else Frame({name: text_column(["0"])}, table.lines[:1])
    clock = Clock.find(sample, msgspec.structs.replace(data, time=name), place)
    assert clock is not None
    return clock.read(table, place), clock
