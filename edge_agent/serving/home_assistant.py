"""Shows predictions and events in Home Assistant, by its MQTT discovery.

Each job, or each group of one, is a sensor with the newest prediction. One that raises events also
has an event entity, and a binary sensor that is on while an event is open.
"""

import re
import zlib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
from paho.mqtt import client as mqtt

from covey.reactor import Reactor
from covey.version import VERSION
from edge_agent.serving.places import Topic
from edge_agent.serving.served_job import ServedJob
from edge_agent.serving.sinks import MAX_WAITING, TopicSink

_REPEAT_SECONDS = 60.0
"""Home Assistant records every state, so one that has not changed is sent this seldom."""
_SETTLING_SECONDS = 3.0
"""Events wait so long after an announcement. One that comes before its entity is made is missed,
and Home Assistant ignores a retained one."""
_STALE_SECONDS, _STALE_WINDOWS = 600, 10
_COMPONENTS = "sensor", "event", "binary_sensor"
_Stream = tuple[str, str | None]
"""A job's name, and a group."""


def _slug(*names: str | None) -> str:
    """Only what a discovery topic may hold. Names that differ never share one."""
    text = "\0".join(filter(None, names))
    return f"{re.sub(r'[^a-zA-Z0-9]+', '_', text)[:40]}_{zlib.crc32(text.encode()):08x}"


def _message(topic: str, content: object, *, retain: bool = False) -> bytes:
    payload = content if isinstance(content, bytes) else msgspec.json.encode(content)
    return msgspec.msgpack.encode((topic, payload, retain))


def _state_of(fields: Mapping[str, Any]) -> object:
    """For a forecast, its first step."""
    named = (each for key, each in fields.items() if key.startswith("prediction"))
    state = next(named, fields.get("score"))
    return state[0] if isinstance(state, list) else state


class HomeAssistant(TopicSink):
    """`prefix` is the discovery prefix, on Home Assistant's broker."""

    def __init__(self, prefix: Topic, reactor: Reactor, device: str) -> None:
        self._prefix, self._device, self._id = prefix.name, device, _slug(device)
        self.topics = f"covey/{self._id}/", f"{prefix.name}/"
        """How all that it publishes starts."""
        super().__init__(Topic(prefix.endpoint, f"{self.topics[0]}#"), reactor)
        self._announced: dict[_Stream, object] = {}
        self._shown: dict[_Stream, tuple[object, float]] = {}
        self._events: deque[bytes] = deque(maxlen=MAX_WAITING)
        self._settled_at = 0.0

    def show(self, jobs: Sequence[tuple[ServedJob, list[bytes]]], now: float) -> None:
        """Call it often, with each job's new predictions."""
        messages = [x for served, made in jobs for x in self._messages(served, made, now)]
        for stream in [x for x in self._announced if all(x[0] != job.name for job, _ in jobs)]:
            del self._announced[stream]
            messages += (_message(self._config(x, stream), b"", retain=True) for x in _COMPONENTS)
        if self._up and now >= self._settled_at:
            messages += self._events
            self._events.clear()
        self.send(messages, now)

    def _messages(self, served: ServedJob, made: list[bytes], now: float) -> Iterator[bytes]:
        newest = {each.get("group"): each for each in map(msgspec.json.decode, made)}
        for group, fields in newest.items() if self._up else ():
            stream, state = (served.name, group), _state_of(fields)
            yield from self._announce(served, stream, state, now)
            alarm = "ON" if served.events and served.events.is_open(group) else "OFF"
            last, at = self._shown.get(stream, (None, 0.0))
            if last != (state, alarm) or now >= at + _REPEAT_SECONDS:
                self._shown[stream] = (state, alarm), now
                shown = fields | {"state": state, "alarm": alarm}
                # Retained, or it would be missed while Home Assistant makes the entity.
                yield _message(self._base(stream), shown, retain=True)
        for event in map(msgspec.json.decode, served.messages):
            topic = f"{self._base((served.name, event.get('group')))}/event"
            self._events.append(_message(topic, event | {"event_type": event["state"]}))

    def _announce(
        self, served: ServedJob, stream: _Stream, state: object, now: float
    ) -> Iterator[bytes]:
        """Again after each connection, as the broker may have lost what it retained."""
        job, base, title = served.model.job, self._base(stream), " ".join(filter(None, stream))
        alarms = bool(served.model.predictor.threshold or (served.settings or job.events).classes)
        if self._announced.get(stream) == (self._up, alarms):
            return
        self._announced[stream] = self._up, alarms
        self._shown.pop(stream, None)
        self._settled_at = now + _SETTLING_SECONDS
        stale = round(max(_STALE_SECONDS, _STALE_WINDOWS * job.data.step_seconds))
        unit = job.data.units.get(job.data.target or "") if isinstance(state, float) else None
        entities: dict[str, dict[str, object]] = {
            "sensor": {
                "name": title,
                "value_template": "{{ value_json.state }}",
                "json_attributes_topic": base,
                "expire_after": stale,
                **({"state_class": "measurement"} if isinstance(state, float) else {}),
                **({"unit_of_measurement": unit} if unit else {}),
            },
            "event": {
                "name": f"{title} event",
                "state_topic": f"{base}/event",
                "event_types": ["start", "end"],
            },
            "binary_sensor": {
                "name": f"{title} alarm",
                "device_class": "problem",
                "value_template": "{{ value_json.alarm }}",
                "expire_after": stale,
            },
        }
        device = {"identifiers": [f"covey_{self._id}"], "name": self._device, "model": "Covey"}
        for component, own in entities.items():
            config = {
                "unique_id": f"covey_{self._id}_{_slug(*stream)}_{component}",
                "state_topic": base,
                "device": device,
                "origin": {"name": "Covey", "sw_version": VERSION},
            }
            content = config | own if alarms or component == "sensor" else b""
            yield _message(self._config(component, stream), content, retain=True)

    def _base(self, stream: _Stream) -> str:
        return self.topics[0] + _slug(*stream)

    def _config(self, component: str, stream: _Stream) -> str:
        return f"{self._prefix}/{component}/covey_{self._id}/{_slug(*stream)}/config"

    def _publish(self, client: mqtt.Client, payload: bytes) -> mqtt.MQTTMessageInfo:
        topic, content, retain = msgspec.msgpack.decode(payload)
        return client.publish(topic, content, 1, retain)
