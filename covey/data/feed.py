"""Windows from the JSON payloads of a sensor topic. The caller owns the socket and the clock."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from covey.data.cutter import Cutter, WindowBatch
from covey.data.dataset import Dataset
from covey.data.presence import Presence
from covey.data.resample import Resampler
from covey.data.selection import Selection, with_readings
from covey.errors import InputError
from covey.job.data import Data
from covey.logs.clock import Clock
from covey.logs.frame import Frame, Tally
from covey.logs.json_records import Record, decode, flatten, record_frames
from covey.logs.limits import MAX_LINE_BYTES, line_too_long
from covey.logs.long_form import as_wide
from covey.logs.names import find_column
from covey.logs.time_columns import TimeColumns

_PLACE = "a payload"
_CLAIM_SECONDS = 3600.0


class SensorFeed:
    """With a `dataset` of the same job, the rows are also stored for it to train on.

    Use a feed from one thread. Its dataset may be refreshed and read from another.
    """

    def __init__(self, data: Data, dataset: Dataset | None = None) -> None:
        self._data = data
        self._recorder = dataset.recorder if dataset else None
        self._selection = Selection("none")
        if self._recorder:
            self._selection = Selection(self._recorder.target, labels=self._recorder.source.labels)
        self._clock = Clock(TimeColumns("number", ()), dated=True, offset=0)
        self._resampler: Resampler | None = None
        self._cutter, self._tally, self._presence = Cutter(), Tally(), Presence(data.channels)
        self._messages = self._rows = 0
        self._topic, self._now = "", 0.0
        self._channels_in = functools.lru_cache(256)(self._find_channels)
        self._owners: dict[str, tuple[str, float]] = {}

    @property
    def notes(self) -> tuple[str, ...]:
        """Payloads that were dropped, counted by reason."""
        skips = self._tally.skips.values()
        return tuple(f"{skip.reason} ({skip.count:,}, such as {skip.example})" for skip in skips)

    def push(self, messages: Iterable[tuple[str, bytes]], now: float) -> list[WindowBatch]:
        """The windows that these (topic, payload) pairs complete. Bad ones go to `notes`.

        `now` is seconds since 1970. It times the payloads that carry no time of their own.
        """
        batches: list[WindowBatch] = []
        self._now = now
        records = (record for message in messages for record in self._records(*message))
        try:
            for frame in record_frames(records, self._tally, _PLACE):
                for rows in self._resample(frame, now):
                    batches += self._cutter.cut(rows, self._data, self._topic, self._clock)
                    if self._recorder:
                        self._recorder.add(rows, self._clock, now)
        except InputError as error:
            self._tally.add(error.cause.partition('"')[0], self._messages, error.one_line)
        return batches

    def absent(self, now: float) -> tuple[str, ...]:
        """The channels that have had no reading for too long."""
        return self._presence.absent(now)

    def _records(self, topic: str, payload: bytes) -> list[Record]:
        self._messages, self._topic = self._messages + 1, topic
        try:
            if len(payload) > MAX_LINE_BYTES:
                raise line_too_long(_PLACE)
            value = decode(payload, _PLACE)
            if value is None:
                raise InputError(f"{_PLACE} is not JSON")
            many = isinstance(value, list) and all(isinstance(item, dict) for item in value)
            items = [_named(item, topic) for item in (value if many else [value])]
            self._claim(self._channels_in(tuple(items[0]) if items else ()), topic)
            return [(self._messages, item) for item in items]
        except InputError as error:
            self._tally.add(error.cause, self._messages, payload[:80].decode(errors="replace"))
            return []

    def _find_channels(self, names: tuple[str, ...]) -> list[str]:
        data = self._data
        return [each for each in data.channels if find_column(each, names, data, _PLACE)]

    def _claim(self, channels: list[str], topic: str) -> None:
        """Two machines under one wildcard must not be woven into one stream."""
        for channel in channels:
            owner, heard = self._owners.get(channel, (topic, 0.0))
            if owner != topic and self._now - heard < _CLAIM_SECONDS:
                raise InputError(
                    f"its channels already come from {owner}; give each machine its own agent"
                )
        self._owners |= dict.fromkeys(channels, (topic, self._now))

    def _resample(self, frame: Frame, now: float) -> Iterator[np.ndarray]:
        frame.missing = self._data.missing
        readings = with_readings(self._selection.readings(frame, self._data, 0, _PLACE))
        if not len(readings):
            self._tally.add("none of the job's channels", self._messages, ", ".join(frame.columns))
            return
        frame = frame.select(readings["row"] - 1)
        if self._resampler is None:
            own = Clock.find(frame.head(200), self._data, _PLACE)
            self._clock = own or self._clock
            self._resampler = Resampler.start(self._data, timed=True, by_arrival=own is None)
        readings["time"] = now if self._resampler.by_arrival else self._clock.read(frame, _PLACE)
        if (untimed := ~np.isfinite(readings["time"])).any():
            self._tally.add("no readable time", self._messages, "-", int(untimed.sum()))
            readings = readings.compress(~untimed)
        readings["row"] = self._rows + 1 + np.arange(len(readings))
        self._rows += len(readings)
        reported = np.isfinite(readings["values"]).any(0)
        yield from self._resampler.push(readings, _PLACE)
        self._presence.hear(reported, self._resampler, True, now)


def _named(value: Any, topic: str) -> dict[str, Any]:
    """A payload's values by name. One that does not name its reading goes by its topic."""
    name = topic.replace("/", ".")
    if not isinstance(value, dict):
        return flatten({name: value}, _PLACE)
    return as_wide(flatten(value, _PLACE), name)
