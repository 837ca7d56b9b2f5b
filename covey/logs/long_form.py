"""Logs with one row for each sensor's reading: (time, sensor, value)."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from covey.logs.frame import Frame
from covey.logs.limits import MAX_COLUMNS, too_many_columns
from covey.logs.names import fold
from covey.logs.tags import series_of_rows

SENSOR_NAMES = [
    "field",
    "sensor",
    "sensorname",
    "entityid",
    "tag",
    "tagname",
    "variable",
    "variablename",
    "varname",
    "metric",
    "channel",
    "signal",
    "parameter",
    "topic",
    "sensorid",
    "sensortype",
    "measurement",
]
VALUE_NAMES = (
    "value", "state", "reading", "val", "measurement", "wert", "valor", "payload", "varvalue",
    "tagvalue", "sensorvalue",
)  # fmt: skip
UNIT_NAMES = ("unit", "units", "uom", "unitofmeasurement", "einheit")


class SensorRows(NamedTuple):
    """Where one sensor's readings are in a frame."""

    rows: np.ndarray
    column: str


class LongForm(NamedTuple):
    """The columns of a log that has one row for each sensor's reading."""

    key: str
    """The column that names the sensor."""
    values: tuple[str, ...]
    """With several, a sensor has a column for each: "gyro.x", "gyro.y"."""

    def columns(
        self,
        frame: Frame,
        place: str,
        tags: Sequence[str] = (),
        wanted: Sequence[str] | None = None,
    ) -> dict[str, SensorRows]:
        """Where the readings of each sensor in the frame are, by the sensor's name.

        That starts with its `tags`, as "cellar.temp" does: all, or those in a `wanted` name.
        """
        sensors, codes = frame.categories(self.key)
        if tags:
            series, codes = series_of_rows(frame, (*tags, self.key))
            sensors = [key and tagged_name(values, key, wanted) for *values, key in series]
        if len(set(sensors)) * len(self.values) > MAX_COLUMNS:
            raise too_many_columns(place)
        found: dict[str, SensorRows] = {}
        ends = np.bincount(codes, minlength=len(sensors)).cumsum()
        for sensor, rows in zip(
            sensors, np.split(codes.argsort(kind="stable"), ends), strict=False
        ):
            for value in self.values if sensor else ():
                name = sensor if len(self.values) == 1 else f"{sensor}.{value}"
                every = np.union1d(found[name].rows, rows) if name in found else rows
                found[name] = SensorRows(every, value)
        return found


def tagged_name(tags: Iterable[str], sensor: str, wanted: Sequence[str] | None) -> str:
    def is_wanted(tag: str) -> bool:
        return wanted is None or any(f".{tag}.".lower() in f".{name}".lower() for name in wanted)

    return ".".join([*(tag for tag in tags if tag and is_wanted(tag)), sensor])


def find_long_form(sample: Frame, taken: Iterable[str], sure: bool) -> LongForm | None:
    """The log's long form, or None if it has a column for each sensor.

    `taken` are the time's columns. `sure` says that the job's channels are not among the columns,
    so weaker signs will do.
    """
    taken = set(taken)
    names = [name for name in sample.columns if name not in taken]
    numeric = [name for name in names if sample.is_numeric(name)]
    keys = [name for word in SENSOR_NAMES for name in names if fold(name) == word]
    named = [name for word in VALUE_NAMES for name in names if fold(name) == word]
    keys = [key for key in keys if key not in named[:1]]
    if keys and named and named[0] in numeric:
        return LongForm(keys[0], (named[0],))
    texts = [name for name in names if name not in numeric and name not in named[:1]]
    for key in (*keys, *texts):
        values = named[:1] or [name for name in numeric if name != key]
        sensors, codes = sample.categories(key)
        if not values or "" in sensors or (len(values) > 1 and key not in keys):
            continue
        changes = np.flatnonzero(np.diff(codes))
        # A label changes now and then as time runs on. A sensor changes while time stands still.
        if sample.times is not None and len(changes):
            steps = np.diff(sample.times)
            shares_time = (steps[changes] <= 0).mean() >= 0.4
            if key not in keys:
                # On a coarse clock, time also stands still while a label or a row's id changes.
                coarse = np.count_nonzero(steps == 0) > 2 * len(changes)
                never_recurs = len(sensors) == len(codes) > 16 and steps.any()
                if never_recurs or (coarse and not (steps[changes] < 0).any() and not sure):
                    continue
            takes_turns = 2 * len(changes) > len(codes) and (key in keys or named)
            if shares_time or takes_turns:
                return LongForm(key, tuple(values))
        if sure and (key in keys or (named and len(sensors) > 1)):
            return LongForm(key, tuple(values))
    return None


def as_wide(record: dict[str, Any], default: str) -> dict[str, Any]:
    """One record of long form, with its value also under its sensor's name, or else `default`."""
    keys = {fold(key): key for key in record}
    value = next((keys[word] for word in VALUE_NAMES if word in keys), None)
    if value is None:
        named = isinstance(record.get("id"), str) and "v" in record
        return {record["id"]: record["v"], **record} if named else record
    sensors = (keys[word] for word in (*SENSOR_NAMES, "name") if word in keys)
    sensor = next((str(record[key]) for key in sensors if key != value), default)
    units = {f"{sensor}.unit": record[keys[word]] for word in UNIT_NAMES if word in keys}
    return {sensor: record[value], **units, **record}
