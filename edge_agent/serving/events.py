"""Turns a job's predictions into events, each with a message as it starts and as it ends."""

import datetime as dt
import math
import re
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from covey.alarms import Debouncer, debounce_of
from covey.classes import class_key
from covey.job import Job
from covey.job.data import Data
from covey.live_score import PastEvent
from covey.predictor import Predictor
from covey.tasks import task_of
from covey.wire.answers import MOST_EVENTS

ANOMALY = "anomaly"
Fields = Mapping[str, Any]
_PLACE = "time", "source", "group", "job", "release"
_QUIET_SECONDS, _QUIET_WINDOWS = 600, 10


class Event(msgspec.Struct):
    """One that is open, or that may be about to start."""

    first: dict[str, Any]
    """The place of its first window, with the job and the release."""
    id: str = ""
    raised_at: float = 0.0
    debouncer: Debouncer = msgspec.field(default_factory=Debouncer)
    last_time: str | float | None = None
    peak: float = 0.0
    peak_time: str | float | None = None
    weights: dict[str, float] = {}
    """Each channel's part of its windows' scores."""
    seen_at: float = 0.0
    label: int | None = None
    channels: tuple[str, ...] = ()

    def add(self, fields: Fields, value: float) -> None:
        self.last_time, value = fields["time"], min(value, 1e38) if value == value else 1e38
        if value > self.peak:
            self.peak, self.peak_time = value, self.last_time
        for channel, share in fields.get("shares", {}).items():
            self.weights[channel] = self.weights.get(channel, 0) + share * value

    @property
    def shares(self) -> dict[str, float]:
        total, ranked = (
            sum(self.weights.values()),
            sorted(self.weights.items(), key=lambda x: -x[1]),
        )
        return {name: share for name, part in ranked if (share := round(part / total, 2))}


OpenEvents = dict[str, dict[str, Event]]
"""By stream of windows, and then by kind."""


class EventWatch:
    """One job's. It does no I/O."""

    def __init__(self, device: str, open: OpenEvents, from_files: bool = False) -> None:
        self._device, self._open, self._from_files = device, open, from_files
        self.past: tuple[PastEvent, ...] = ()
        """The last few. Replaced whole, so that another thread may read it."""

    def watch(self, fields: Fields, model: Predictor, job: Job, now: float) -> Iterator[bytes]:
        """The messages that one prediction gives."""
        events = self._open.setdefault(stream := self._stream_of(fields, job.data), {})
        debounce = debounce_of(job.data, job.events, task_of(job).least_debounce)
        signs = _signs(fields, model, job)
        for kind in dict.fromkeys([*signs, *events]):
            value, over, clear = signs.get(kind, (0.0, False, True))
            if over and kind not in events:
                label = model.classes.index(kind) if kind in model.classes else None
                place = {key: fields[key] for key in _PLACE if key in fields}
                events[kind] = Event(place, label=label, channels=job.data.channels)
            if not (event := events.get(kind)):
                continue
            event.seen_at = now
            if not clear:
                event.add(fields, value)
            if event.debouncer.step(over, clear, debounce):
                yield self._message(stream, kind, event, now)
            if not (event.debouncer.raised or event.debouncer.run):
                del events[kind]
        quiet = max(_QUIET_SECONDS, _QUIET_WINDOWS * job.data.step_seconds)
        yield from self.end(now, unseen_since=now - quiet)

    def end(self, now: float, unseen_since: float = math.inf) -> Iterator[bytes]:
        """Ends the events of streams that have stopped, as a finished batch or an old log has."""
        for stream, events in [*self._open.items()]:
            if all(each.seen_at < unseen_since for each in events.values()):
                for kind, event in self._open.pop(stream).items():
                    if event.debouncer.raised:
                        event.debouncer.raised = False
                        yield self._message(stream, kind, event, now)

    def is_open(self, group: str | None) -> bool:
        every = (event for events in self._open.values() for event in events.values())
        return any(each.debouncer.raised and each.first.get("group") == group for each in every)

    def _stream_of(self, fields: Fields, data: Data) -> str:
        """Each log is a machine's own. Clips follow on from those that are named alike."""
        source = fields["source"] if self._from_files and not data.size else ""
        return repr((fields.get("group"), re.sub(r"\d+", "", source) if data.rate else source))

    def _message(self, stream: str, kind: str, event: Event, now: float) -> bytes:
        first, starts = event.first, event.debouncer.raised
        if starts:  # One that is found again after a restart has the same id, if it has a date.
            name = repr((self._device, first["job"], kind, stream, first["time"]))
            dated = isinstance(first["time"], str)
            event.id = (uuid.uuid5(uuid.NAMESPACE_OID, name) if dated else uuid.uuid4()).hex
            event.raised_at = now
        channel = next((event.channels.index(x) for x in event.shares if x in event.channels), None)
        own = PastEvent(event.id, event.raised_at, None if starts else now, event.label, channel)
        self.past = (*(each for each in self.past if each.id != event.id), own)[-MOST_EVENTS:]
        state = "start" if starts else "end"
        return msgspec.json.encode(
            {
                "id": f"{event.id}-{state}",
                "event": event.id,
                "state": state,
                "kind": kind,
                "device": self._device,
                **{key: first[key] for key in _PLACE[1:] if key in first},
                "start": first["time"],
                "end": None if starts else event.last_time,
                "peak": event.peak,
                "peak_time": event.peak_time,
                "shares": event.shares,
                "raised": dt.datetime.fromtimestamp(event.raised_at, dt.UTC).isoformat(),
            }
        )


def _signs(fields: Fields, model: Predictor, job: Job) -> dict[str, tuple[float, bool, bool]]:
    """For each kind of event that a window speaks of: its value, if that is over, and if clear."""
    if model.threshold is not None:
        clear = fields["prediction"] == "off" or fields["score"] <= model.clear
        return {ANOMALY: (fields["score"], fields["anomaly"], clear)}
    name, least = fields.get("prediction"), job.events.probability
    if "probability" in fields and class_key(str(name)) in map(class_key, job.events.classes):
        return {str(name): (p := fields["probability"], p >= least, p < least / 2)}
    return {}
