"""A connection to a broker of readings or predictions, kept up by a thread of its own.

Looking up a name, connecting and shaking hands can each take seconds, which scoring must not wait
for. What happens on the connection reaches the serving thread as events, in order.
"""

import contextlib
import queue
import random
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from paho.mqtt import client as mqtt
from paho.mqtt.enums import MQTTProtocolVersion

from covey.backoff import backoff
from covey.wire.client import (
    DIAL_ERRORS,
    IN_FLIGHT,
    REFUSED_ID,
    Client,
    dial_trouble,
    has_bad_dates,
    refusal,
)
from covey.wire.keepalive import Keepalive
from edge_agent.serving.places import Topic

_KEEPALIVE = 30
_HANDSHAKE_SECONDS = 10.0
_STABLE_SECONDS = 10.0
_MAX_EVENTS = 5000


@dataclass(frozen=True, slots=True)
class Up:
    """The broker has let the client in. Messages may be published through it until `Down`."""

    client: mqtt.Client
    room: int
    """How many may wait for a receipt."""


@dataclass(frozen=True, slots=True)
class Down:
    """The connection has ended, and no more receipts will come."""


@dataclass(frozen=True, slots=True)
class Message:
    """A message on the topic."""

    topic: str
    payload: bytes
    retained: bool
    """The broker had kept it from before the subscription, for who knows how long."""


@dataclass(frozen=True, slots=True)
class Acknowledgement:
    """The broker's answer to a published message."""

    id: int
    refusal: str
    """Only MQTT 5 can give one. In 3.1.1 a denied message is acknowledged too [MQTT-3.3.5-2]."""


Event = Up | Down | Message | Acknowledgement


class Connection:
    """Dials again, with back-off, whenever it fails. `wake` is called when there are events.

    Each attempt tries the `protocols` in turn. With MQTT 3.1.1 it subscribes to the topic.
    """

    def __init__(
        self, topic: Topic, protocols: tuple[MQTTProtocolVersion, ...], wake: Callable[[], None]
    ) -> None:
        self.fault = ""
        """Why it is down, once more than one attempt has failed."""
        self._keepalive = Keepalive(_KEEPALIVE)
        self._topic, self._protocols, self._wake = topic, protocols, wake
        self._events: queue.Queue[Event] = queue.Queue(_MAX_EVENTS)
        self._woken = self._up = False
        self._refusal, self._check_dates = "", True
        self._closing = threading.Event()
        self._client: mqtt.Client | None = None
        self._thread = threading.Thread(target=self._run, name="broker", daemon=True)
        self._thread.start()

    def poll(self) -> list[Event]:
        """What has happened since the last call."""
        self._woken = False
        return [self._events.get() for _ in range(self._events.qsize())]

    def close(self) -> None:
        self._closing.set()
        if self._up and self._client:
            self._client.disconnect()
            self._thread.join(1)

    def _put(self, event: Event) -> None:
        self._events.put(event)  # While the queue is full, the broker keeps the rest.
        if not self._woken:
            self._woken = True
            self._wake()

    def _run(self) -> None:
        failures, chance = 0, random.Random()
        while not self._closing.is_set():
            began = time.monotonic()
            for protocol in self._protocols:
                cause, may_be_older = self._converse(protocol)
                if not may_be_older:
                    break
            if self._up:
                failures *= time.monotonic() - began < _STABLE_SECONDS
                self._up = False
                self._put(Down())
            if failures:
                self.fault = f"can't reach the broker at {self._topic.endpoint.url}: {cause}"
                self._wake()
            self._closing.wait(backoff(failures // 2, 0.5, 10.0, chance))
            failures += 1

    def _converse(self, protocol: MQTTProtocolVersion) -> tuple[str, bool]:
        """One connection, to its end. Returns why it ended, and if the protocol may be why."""
        endpoint, self._refusal = self._topic.endpoint, ""
        try:
            client = self._client = self._new_client(protocol)
            client.dial(self._keepalive.offered)
        except DIAL_ERRORS as error:
            self._check_dates &= not has_bad_dates(error)
            cause, fix, _ = dial_trouble(error, endpoint)
            return f"{cause}. {fix}".removesuffix("."), False
        give_up, cause = time.monotonic() + _HANDSHAKE_SECONDS, "it closed the connection"
        try:
            while not (client.loop() or self._refusal):
                if not self._up and (time.monotonic() > give_up or self._closing.is_set()):
                    return "it does not answer as an MQTT broker", False
        except Exception:  # paho meets what is not MQTT with errors of many kinds.
            cause = "it does not answer as an MQTT broker"
        finally:
            if opened := client.socket():
                opened.close()
        if not (self._up or self._refusal) and cause == "it closed the connection":
            cause = ". ".join(client.closed_at_once()[:2]).removesuffix(".")
        older = "protocol" in self._refusal or not (self._up or self._refusal)
        return self._refusal or cause, older

    def _new_client(self, protocol: MQTTProtocolVersion) -> Client:
        client = Client(self._topic.endpoint, protocol, check_dates=self._check_dates)
        client.on_connect = lambda _, __, ___, code, terms: self._on_connect(client, code, terms)
        client.on_subscribe = lambda _, __, ___, codes, ____: self._on_subscribe(client, codes)
        client.on_message = lambda _, __, message: self._on_message(message)
        client.on_publish = lambda _, __, id, code, ___: self._put(
            Acknowledgement(id, str(code) if code.is_failure else "")
        )
        return client

    def _on_connect(self, client: mqtt.Client, code: Any, terms: Any) -> None:
        if code.is_failure:
            self._refusal = refusal(code, self._topic.endpoint).cause
            if self._refusal == REFUSED_ID:
                self._keepalive.on_refused()
        elif client.protocol == mqtt.MQTTv5:
            self._on_ready(client, min(getattr(terms, "ReceiveMaximum", IN_FLIGHT), IN_FLIGHT))
        else:
            client.subscribe(self._topic.name, 1)

    def _on_subscribe(self, client: mqtt.Client, codes: list[Any]) -> None:
        # A publisher that fell back on 3.1.1 subscribes only to check on the broker.
        if codes[0].is_failure and mqtt.MQTTv5 not in self._protocols:
            self._refusal = "it refused the subscription"
        else:
            self._on_ready(client, IN_FLIGHT)

    def _on_ready(self, client: mqtt.Client, room: int) -> None:
        self._up, self.fault = True, ""
        self._put(Up(client, room))

    def _on_message(self, message: mqtt.MQTTMessage) -> None:
        with contextlib.suppress(UnicodeDecodeError):
            self._put(Message(message.topic, bytes(message.payload), bool(message.retain)))


def subscribe(topic: Topic, wake: Callable[[], None]) -> Connection:
    return Connection(topic, (mqtt.MQTTv311,), wake)


def connect_to_publish(topic: Topic, wake: Callable[[], None]) -> Connection:
    return Connection(topic, (mqtt.MQTTv5, mqtt.MQTTv311), wake)
