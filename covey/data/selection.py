"""Picks a job's channels, target and group out of a log's frames."""

import zlib
from collections.abc import Sequence

import msgspec
import numpy as np

from covey.data.rows import Target, row_type, tag_number
from covey.errors import InputError
from covey.job.data import Data
from covey.logs.frame import Frame
from covey.logs.limits import MAX_CLASSES
from covey.logs.long_form import LongForm, find_long_form
from covey.logs.names import find_column, no_column
from covey.logs.numbers import class_name


class Selection(msgspec.Struct):
    target: Target
    long: LongForm | None = None
    found: dict[str, str] = {}
    """The log's name for each of the job's. The first match stands."""
    offered: list[str] = []
    """Some of the log's names, for the message if one is lacking."""
    labels: list[str] = []
    """A class is stored as its index here."""

    def choose_form(self, sample: Frame, data: Data, time: Sequence[str], place: str) -> None:
        names = list(sample.columns)
        if not all(find_column(channel, names, data, place) for channel in data.channels):
            others = (find_column(n, names, data, place) for n in (data.target, data.group) if n)
            self.long = find_long_form(sample, [*time, *filter(None, others)], sure=True)

    def check(self, data: Data, place: str) -> None:
        """Refuse a log that has shown no column for a name that the job needs."""
        needed = [(channel, "channels") for channel in data.channels]
        if data.target and self.target in ("class", "number") and not data.labels:
            needed.append((data.target, "target"))
        for name, key in [*needed, *([(data.group, "group")] if data.group else [])]:
            if name not in self.found:
                raise no_column(name, self.offered, place, key)

    def readings(self, frame: Frame, data: Data, before: int, place: str) -> np.ndarray:
        """A record for each row, with NaN for each reading it lacks. `before` rows came earlier."""
        sensors = self.long.columns(frame, place) if self.long else {}
        names = [*sensors, *frame.columns]
        if len(self.offered) < 200:
            self.offered = list(dict.fromkeys([*self.offered, *names]))[:200]
        target = data.target if self.target != "none" else None
        for wanted in (*data.channels, target, data.group):
            if not wanted or wanted in self.found:
                continue
            if name := find_column(wanted, names, data, place):
                self.found[wanted] = name

        def source(wanted: str | None) -> tuple[np.ndarray | slice, Frame, str]:
            name = self.found.get(wanted or "", "")
            if name in sensors:
                return sensors[name][0], frame.select(sensors[name][0]), sensors[name][1]
            return slice(None), frame, name

        out = np.zeros(len(frame), row_type(len(data.channels)))
        out["row"] = np.arange(before + 1, before + len(frame) + 1)
        out["time"] = out["row"] if frame.times is None else frame.times
        out["target"] = np.nan
        if self.long:
            out["values"] = np.nan
        for at, channel in enumerate(data.channels):
            rows, part, name = source(channel)
            out["values"][rows, at] = part.numbers(name, channel)
        if target in self.found:
            rows, part, name = source(target)
            out["target"][rows] = self._targets(part, name, place)
        if data.group in self.found:
            groups, codes = frame.categories(self.found[data.group])
            out["group"] = np.array([zlib.crc32(class_name(g).encode()) for g in groups])[codes]
        return out

    def _targets(self, frame: Frame, name: str, place: str) -> np.ndarray:
        if self.target not in ("class", "tag"):
            return frame.numbers(name, name)
        texts, codes = frame.categories(name)
        blank = {"", *(class_name(str(value)) for value in frame.missing)}
        if self.target == "tag":
            tags = (tag_number("" if tag in blank else tag) for tag in map(class_name, texts))
            return np.fromiter(tags, float)[codes]
        names = [class_name(text) for text in texts[: 2 * MAX_CLASSES]]
        known = {label: float(code) for code, label in enumerate(self.labels)}
        fresh = [
            label for label in dict.fromkeys(names) if label not in known and label not in blank
        ]
        if len(known) + len(fresh) > MAX_CLASSES or len(names) < len(texts):
            raise InputError(
                f'{place} has more than {MAX_CLASSES} different labels in "{name}"',
                'If they are measurements, set model.task = "regress".',
            )
        known |= {label: float(code) for code, label in enumerate(fresh, len(known))}
        self.labels += fresh
        return np.array([known.get(label, np.nan) for label in names])[codes]


def with_readings(readings: np.ndarray) -> np.ndarray:
    """Without the records that say nothing of this job: other sensors, other kinds of message."""
    return readings.compress(
        np.isfinite(readings["values"]).any(1) | np.isfinite(readings["target"])
    )
