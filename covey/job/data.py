"""The job file's `[data]` section: how logs are read and cut into windows."""

import codecs
import math
from collections.abc import Mapping
from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import force_setattr, replace

from covey.conventions import Conventions
from covey.errors import InputError
from covey.job.section import Section

TimeUnit = Literal["ns", "us", "ms", "s", "min", "h", "day", "spreadsheet"]
DateOrder = Literal["dmy", "mdy", "ymd"]
Seconds = Annotated[float, Meta(gt=0)]
Missing = tuple[float | str, ...] | dict[str, tuple[float | str, ...]]
Aliases = Mapping[str, str | tuple[str, ...]]


class Data(Section, frozen=True, kw_only=True):
    """`[data]`: how readings become windows."""

    channels: Annotated[
        tuple[str, ...],
        Meta(min_length=1, max_length=4096, description="The columns that the model reads."),
    ]
    source: Annotated[
        str, Meta(description="What a device records: a table of readings, sound, or images.")
    ] = "table"
    rate: Annotated[
        Annotated[int, Meta(ge=100, le=192_000)] | None,
        Meta(description="Sound: the model's samples a second. Each file is resampled to it."),
    ] = None
    size: Annotated[
        Annotated[int, Meta(ge=8, le=512)] | None,
        Meta(description="Images: the pixels of the square that each is resized to."),
    ] = None
    target: Annotated[
        str | None, Meta(description="The column to predict. A row with no target is unlabelled.")
    ] = None
    labels: Annotated[
        str | None,
        Meta(
            description='Labels that are not in a column: "folder", "file", a path pattern such as '
            '"*_{label}.csv", or the name of a side file of time ranges, such as "labels.csv".'
        ),
    ] = None
    window: Annotated[
        int, Meta(ge=1, le=1 << 18, description="Rows, or samples of sound, in one example.")
    ] = 128
    stride: Annotated[
        Annotated[int, Meta(ge=1, le=2**31)] | None,
        Meta(description="Rows from one window to the next. Half a window if omitted."),
    ] = None
    time: Annotated[
        str | tuple[str, ...] | None,
        Meta(description="The time column, or a list of them; [] for none. Found if omitted."),
    ] = None
    group: Annotated[
        str | None,
        Meta(description='Windows never cross a change in this column; "" if a log is one series.'),
    ] = None
    horizon: Annotated[int, Meta(ge=1, le=2**31, description="Forecasts: how many rows ahead.")] = 1
    held_out: Annotated[
        float,
        Meta(ge=0, lt=1, description="The share of each device's rows kept to score releases."),
    ] = 0.15
    sampling_period: Annotated[
        Annotated[float, Meta(ge=0)] | None,
        Meta(
            description="Seconds between the model's rows. Logs at another rate are resampled. "
            "Measured on the devices if omitted; 0 takes any log's rows as they are."
        ),
    ] = None
    period: Annotated[
        Seconds | None,
        Meta(
            description="Average or repeat readings to one row every so many seconds, as irregular "
            "logs need. It takes the place of sampling_period."
        ),
    ] = None
    gap: Annotated[
        Seconds | None,
        Meta(description="Seconds of silence that end a recording. 5.5 usual steps if omitted."),
    ] = None
    columns: Annotated[
        tuple[str, ...], Meta(description="Names, in order, for the columns of headerless logs.")
    ] = ()
    aliases: Annotated[
        dict[str, str | tuple[str, ...]],
        Meta(description='Other names that a column goes by: { temp = ["Temp_C", "T1"] }.'),
    ] = {}
    units: Annotated[
        dict[str, str],
        Meta(
            description='The unit of a channel or numeric target: { temp = "°C" }. '
            'A log that states another is converted; with "", it is taken as it is.'
        ),
    ] = {}
    missing: Annotated[
        Missing,
        Meta(description="Values that mean no reading: [-200], or by column, { wind = [999] }."),
    ] = ()
    date_order: Annotated[
        DateOrder | None,
        Meta(description="How to read a date like 03/04/25, where the log does not settle it."),
    ] = None
    time_unit: Annotated[
        TimeUnit | None,
        Meta(description="The unit of a numeric time. Found from its name and size if omitted."),
    ] = None
    timezone: Annotated[
        str | None,
        Meta(description='The zone of times with no offset, such as "Europe/Berlin".'),
    ] = None
    decimal: Annotated[
        Literal[".", ","] | None,
        Meta(description="The decimal mark, where the log does not settle it."),
    ] = None
    encoding: Annotated[
        str | None,
        Meta(description='The logs\' encoding if not Unicode or Windows-1252, such as "gbk".'),
    ] = None
    store_mb: Annotated[
        float, Meta(ge=1, description="The most megabytes of readings that a device keeps.")
    ] = 128

    def __post_init__(self) -> None:
        if self.encoding:
            try:
                "\n".encode(codecs.lookup(self.encoding).name).decode(self.encoding, "replace")
            except (LookupError, ValueError):
                raise InputError(
                    f'data.encoding = "{self.encoding}" is not a text encoding',
                    'Use a name such as "shift_jis", "gbk" or "cp1251".',
                ) from None
        if self.size:  # An image is one window, with a row for each pixel.
            force_setattr(self, "window", self.size**2)
            force_setattr(self, "stride", self.size**2)
        if isinstance(self.missing, dict):
            force_setattr(self, "missing", {k: _finite(v) for k, v in self.missing.items()})
        else:
            force_setattr(self, "missing", _finite(self.missing))

    def settled(self, usual: Conventions) -> "Data":
        """With the sampling period and the units that it leaves open taken from the logs'."""
        period = self.sampling_period
        if period is None and self.period is None:
            period = usual.period or None
        columns = (*self.channels, self.target)
        own = {name: unit for name, unit in usual.units.items() if name in columns}
        return replace(self, sampling_period=period, units=own | self.units)

    @property
    def step(self) -> int:
        """The stride, with its default applied."""
        return self.stride or max(1, self.window // 2)

    @property
    def row_seconds(self) -> float:
        """From one row to the next; 1 if that is not known."""
        return self.step_seconds / self.step or 1

    @property
    def step_seconds(self) -> float:
        """From one window to the next; 0 if that is not known."""
        return self.step * (
            1 / self.rate if self.rate else self.period or self.sampling_period or 0
        )

    @property
    def overlap(self) -> float:
        """How many windows share a row."""
        return max(1.0, self.window / self.step)

    @property
    def can_persist(self) -> bool:
        """Whether a forecast's windows hold its target's last value."""
        return self.target is None or self.target in self.channels


def _finite(missing: tuple[float | str, ...]) -> tuple[float | str, ...]:
    if any(isinstance(value, float) and math.isinf(value) for value in missing):
        raise InputError("data.missing lists infinity", "Remove it: it is always missing.")
    # So is NaN, which JSON can't hold and which would make the settings differ from themselves.
    return tuple(value for value in missing if value == value)


def merged_aliases(first: Aliases, then: Aliases) -> dict[str, str | tuple[str, ...]]:
    return {
        name: tuple(dict.fromkeys(aliases_of(first, name) + aliases_of(then, name)))
        for name in (*first, *then)
    }


def aliases_of(aliases: Aliases, name: str) -> tuple[str, ...]:
    found = aliases.get(name, ())
    return (found,) if isinstance(found, str) else tuple(found)
