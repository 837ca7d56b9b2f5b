"""One MQTT connection, driven by a `Reactor`: MQTT 3.1.1, QoS 1, clean sessions.

Each connection is a new paho client, so nothing stale is resent. A message published while the
link is down is dropped: the protocol says everything again. A thread does the dialling, as a name,
a proxy or a handshake may each take a minute.
"""

import contextlib
import errno
import math
import random
import selectors
import threading
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from paho.mqtt import client as mqtt

from covey.backoff import backoff
from covey.errors import CoveyError
from covey.events import (
    Connected,
    Disconnected,
    Failure,
    KeysShown,
    LinkEvent,
    LinkFailed,
    LinkLimits,
    Publish,
    Received,
)
from covey.reactor import Reactor
from covey.wire import client as clients
from covey.wire import cost
from covey.wire.chunks import CHUNK_BYTES
from covey.wire.client import IN_FLIGHT, NOT_MQTT, BatchingClient, Trouble
from covey.wire.endpoint import Endpoint, chains_in, key_pin
from covey.wire.fragments import Fragments, LimitProbe
from covey.wire.keepalive import Keepalive

REPLY_SECONDS = 60.0
_SLOWEST_BYTES_A_SECOND = 250
_ECHO_SECONDS = 2.0
_STABLE_SECONDS = 10.0
_MAX_QUEUED = 50_000
_MAX_QUEUED_CHUNKS = 4000
_READS_A_TURN = 500
_LARGE_PACKET = 1024
_NO_NETWORK = (errno.ENETUNREACH, errno.ENETDOWN)


@dataclass(frozen=True)
class Dial:
    """Where to connect, what to subscribe to, and the longest wait between pings."""

    endpoint: Endpoint
    filters: tuple[str, ...]
    keepalive: int
    echo: str = ""
    """A topic of the filters, on which to find the broker's packet limit. Devices are told it."""


@dataclass
class _Connection:
    """One try at a connection, from the dial on."""

    dial: Dial
    client: BatchingClient
    dialling: "Future[None] | None"
    dialled_at: float
    heard_at: float
    socket: Any = None
    asked_at: float = math.inf
    """When it first sent what needs an answer, since it last heard anything."""
    unacknowledged: int = 0
    largest: int = 0
    """Of the packets sent since none was unacknowledged."""
    logged_in: bool = False
    trouble: Trouble | None = None

    def gap(self, now: float) -> float:
        """How long the flow has been idle, or was before the question that awaits its answer."""
        return min(self.asked_at, now) - self.heard_at


class Link:
    """An MQTT connection that dials again, with back-off, whenever it fails."""

    def __init__(self, reactor: Reactor) -> None:
        self.connected = False
        self.fault: CoveyError | None = None
        """Why the link is down."""
        self.failures = 0
        self.publish_rate: float | None = None
        self.check_dates = True
        self.limits = LinkLimits()
        self._reactor, self._chance = reactor, random.Random()
        self._dial: Dial | None = None
        self._current: _Connection | None = None
        self._keepalives: dict[tuple[str, int], Keepalive] = {}
        self._fragments, self._probe = Fragments(), LimitProbe("")
        self._events: list[LinkEvent] = []
        self._queue: deque[Publish] = deque(maxlen=_MAX_QUEUED)
        self._retry_at = self._send_at = 0.0

    @property
    def wake_at(self) -> float:
        current = self._current
        if self._events or (current and current.dialling and current.dialling.done()):
            return 0.0
        if current is None:
            return self._retry_at if self._dial else math.inf
        if current.socket is not None and current.client.has_unread:
            return 0.0
        if self._queue and current.unacknowledged < IN_FLIGHT:
            return self._send_at
        return self._reactor.now() + 0.5  # paho pings only when polled.

    @property
    def queued(self) -> int:
        """Messages that wait for their turn to be sent."""
        return len(self._queue)

    def want(self, dial: Dial | None) -> None:
        """Be connected in this way, or not at all."""
        if dial != self._dial:
            self.close()
            self._dial, self._retry_at = dial, 0.0
            self._probe = LimitProbe(dial.echo if dial else "")

    def publish(self, message: Publish) -> None:
        # When it is crowded, chunks give way to small messages: they are asked for again.
        large = len(message.payload) >= CHUNK_BYTES
        if self.connected and not (large and len(self._queue) >= _MAX_QUEUED_CHUNKS):
            self._queue += self._fragments.split(message)

    def poll(self) -> list[LinkEvent]:
        """Connect, ping and send as due, and return what has happened since the last call."""
        if self._current is None and self._dial and self._reactor.now() >= self._retry_at:
            self._connect(self._dial)
        if self._current and self._current.dialling and self._current.dialling.done():
            self._on_dialled(self._current, self._current.dialling.exception())
        if self._current and self._current.socket is not None and self._current.client.has_unread:
            self._read()
        if self._current and not self._current.dialling:
            self._keep_alive(self._current)
            self._send(self._current)
        if self._current:
            self._watch_time(self._current)
        events, self._events = self._events, []
        return events

    def close(self, seconds: float = 2.0) -> bool:
        """Send what is queued, if that is quick, and hang up. Returns whether all of it went."""
        owed, give_up = self._owes, self._reactor.now() + seconds
        while self._current and self.connected and self._owes and self._reactor.now() < give_up:
            self._send(self._current)
            self._reactor.wait(min(give_up, self._reactor.now() + 0.05))
        sent = not owed or (self.connected and not self._owes)
        if self._current and not self._current.dialling:
            self._current.client.disconnect()
            self._current.client.loop_write()
        self._drop()
        return sent

    @property
    def _owes(self) -> bool:
        return bool(self._queue or (self._current and self._current.unacknowledged))

    def _keepalive(self, dial: Dial) -> Keepalive:
        key = dial.endpoint.url, dial.keepalive
        return self._keepalives.get(key) or self._keepalives.setdefault(key, Keepalive(key[1]))

    # Connecting.

    def _connect(self, dial: Dial) -> None:
        client = BatchingClient(dial.endpoint, mqtt.MQTTv311, check_dates=self.check_dates)
        dialling, offered = Future[None](), self._keepalive(dial).offered
        dialling.add_done_callback(lambda _: self._reactor.wake())

        def run() -> None:
            try:
                client.dial(offered)
                dialling.set_result(None)
            except Exception as error:
                dialling.set_exception(error)

        now = self._reactor.now()
        self._current = _Connection(dial, client, dialling, now, now)
        threading.Thread(target=run, name="dial", daemon=True).start()

    def _on_dialled(self, current: _Connection, error: BaseException | None) -> None:
        client, dial, endpoint = current.client, current.dial, current.dial.endpoint
        current.dialling, current.heard_at = None, self._reactor.now()
        if error := error or self._wrong_pin(client.socket(), endpoint):
            self._on_dial_error(error, endpoint)
            return
        client.on_socket_close = lambda *_: self._forget_socket(current)
        client.on_connect = lambda _, __, ___, code, ____: self._on_connect(current, code)
        client.on_subscribe = lambda _, __, ___, codes, ____: self._on_subscribe(current, codes)
        client.on_message = lambda _, __, message: self._on_message(current, message)
        client.on_publish = lambda *_: self._on_acknowledged(current)
        current.socket = client.socket()
        self._reactor.selector.register(current.socket, selectors.EVENT_READ, self._read)
        strings = [text for text in (client.name, endpoint.username, endpoint.password) if text]
        self._events.append(cost.connection(strings, dial.filters))

    def _wrong_pin(self, opened: Any, endpoint: Endpoint) -> CoveyError | None:
        tls = getattr(opened, "_socket", opened)  # A WebSocket's wrapper hides it.
        if endpoint.pin and key_pin(shown := tls.getpeercert(binary_form=True)) != endpoint.pin:
            self._events += map(KeysShown, chains_in(shown))
            return CoveyError(
                "its TLS key is not the one in the join token",
                "Get a new token with `covey token`.",
            )
        return None

    def _on_dial_error(self, error: BaseException, endpoint: Endpoint) -> None:
        if not isinstance(error, clients.DIAL_ERRORS):
            raise error
        trouble = clients.dial_trouble(error, endpoint)
        if trouble.how is not Failure.UNREACHED:
            self._events.append(cost.FAILED_HANDSHAKE)
        elif getattr(error, "errno", None) not in _NO_NETWORK:
            self._events.append(cost.FAILED_ATTEMPT)
        if self.check_dates and clients.has_bad_dates(error):
            # The chain and the name are checked all the same.
            self.check_dates, trouble = False, trouble._replace(how=Failure.UNREACHED)
        self._fail(trouble)

    def _on_connect(self, current: _Connection, code: Any) -> None:
        current.logged_in = not code.is_failure
        if code.is_failure:
            current.trouble = clients.refusal(code, current.dial.endpoint)
        elif current.dial.filters:
            current.client.subscribe([(name, 1) for name in current.dial.filters])
        else:
            self._on_subscribe(current, [])

    def _on_subscribe(self, current: _Connection, codes: list[Any]) -> None:
        if any(code.is_failure for code in codes):
            current.trouble = clients.denial("the subscription")
        elif current.dial.echo:
            self._queue += self._probe.send()
        else:
            self._on_ready(current.dial)

    def _on_echo(self, current: _Connection, payload: bytes) -> None:
        large, tiny = self._probe.packets
        if payload == large.payload:
            self._on_ready(current.dial)
        elif payload == tiny.payload and self._probe.lower():
            self._queue += self._probe.send()
        elif payload == tiny.payload:
            fix = "Raise its max_packet_size and message_size_limit."
            current.trouble = Trouble("it passes no packet of 512 bytes", fix)

    def _on_ready(self, dial: Dial) -> None:
        if dial.echo:  # The next connection measures afresh.
            self._fragments.limit, self._probe = self._probe.limit, LimitProbe(dial.echo)
        self.connected, self.fault = True, None
        self._tell_limits(dial)
        self._events.append(Connected())

    def _tell_limits(self, dial: Dial) -> None:
        limits = LinkLimits(self._keepalive(dial).limit, self._fragments.limit)
        if limits != self.limits:
            self.limits = limits
            self._events.append(limits)

    # Talking.

    def _on_message(self, current: _Connection, message: mqtt.MQTTMessage) -> None:
        if self._probe.packets:
            self._on_echo(current, bytes(message.payload))
            return
        with contextlib.suppress(UnicodeDecodeError):
            if whole := self._fragments.join(Received(message.topic, bytes(message.payload))):
                if self._fragments.shown != self._fragments.limit and not current.dial.echo:
                    self._fragments.limit = self._fragments.shown
                    self._tell_limits(current.dial)
                self._events.append(whole)

    def _on_acknowledged(self, current: _Connection) -> None:
        current.unacknowledged -= 1
        current.largest *= bool(current.unacknowledged)

    def _read(self) -> None:
        """paho reads about one packet a call."""
        if (current := self._current) is None:
            return
        while current.socket is not None:
            before = len(self._events), current.unacknowledged
            try:
                is_mqtt = current.client.loop_read() != mqtt.MQTT_ERR_PROTOCOL
            except (ValueError, IndexError, mqtt.MalformedPacket):
                is_mqtt = False
            if not is_mqtt:
                self._fail(current.trouble or NOT_MQTT)
                return
            drained = (len(self._events), current.unacknowledged) == before
            if len(self._events) >= _READS_A_TURN or (drained and not current.client.has_unread):
                break
        if current.socket is not None and current.client.was_heard():
            now = self._reactor.now()
            if (gap := current.gap(now)) > 1:
                self._keepalive(current.dial).on_heard(gap)
                self._tell_limits(current.dial)
            current.heard_at, current.asked_at = now, now if current.unacknowledged else math.inf
        # Acknowledged at once, the broker sends the next batch while this one is worked on.
        self._send(current)

    def _keep_alive(self, current: _Connection) -> None:
        client, now = current.client, self._reactor.now()
        was_idle = not client.want_write()
        client.loop_misc()
        if was_idle and self.connected and current.socket is not None:
            due = now >= current.heard_at + self._keepalive(current.dial).interval(now)
            if due and current.asked_at == math.inf and not client.want_write():
                client.ping()
            if client.want_write():
                current.asked_at = min(current.asked_at, now)
                self._events.append(cost.PING)

    def _send(self, current: _Connection) -> None:
        client, now = current.client, self._reactor.now()
        while self._queue and current.unacknowledged < IN_FLIGHT and now >= self._send_at:
            message = self._queue.popleft()
            client.publish(message.topic, message.payload, qos=1)
            current.unacknowledged += 1
            current.largest = max(current.largest, len(message.payload))
            current.asked_at = min(current.asked_at, now)
            if self.publish_rate:
                self._send_at = now + 1 / self.publish_rate
        if current.socket is not None and client.want_write():
            client.loop_write()
        if current.trouble or current.socket is None:
            self._on_ended(current)
        else:
            writing = selectors.EVENT_WRITE if client.want_write() else 0
            events = selectors.EVENT_READ | writing
            self._reactor.selector.modify(current.socket, events, self._read)

    # Ending.

    def _watch_time(self, current: _Connection) -> None:
        now = self._reactor.now()
        if self._probe.packets and not self._owes and now > current.heard_at + _ECHO_SECONDS:
            self._on_ready(current.dial)  # The broker does not let it hear itself.
        elif current.dialling and now > current.dialled_at + 2 * clients.HANDSHAKE_SECONDS:
            self._events.append(cost.FAILED_HANDSHAKE)
            self._fail(Trouble("the handshake stalled", "Check the link, and any proxy."))
        elif not (self.connected or current.dialling) and now > current.heard_at + REPLY_SECONDS:
            self._fail(NOT_MQTT)
        elif now > current.asked_at + REPLY_SECONDS + current.largest / _SLOWEST_BYTES_A_SECOND:
            self._fail(Trouble("it has stopped answering", "Check the link."))

    def _on_ended(self, current: _Connection) -> None:
        trouble = current.trouble
        # Under MQTT 3.1.1, that is also how Mosquitto refuses a keepalive over its limit.
        by_id = trouble is not None and trouble.cause == clients.REFUSED_ID
        if (by_id and self._keepalive(current.dial).on_refused()) or (
            not trouble and self._probe.packets and self._probe.lower()
        ):
            self._drop()
        elif trouble or not current.logged_in:
            self._fail(trouble or current.client.closed_at_once())
        else:
            fix = "Check its log. Its max_packet_size may be under the size of a message."
            fix = fix if current.largest > _LARGE_PACKET else "Check its log."
            self._fail(Trouble("it closed the connection", fix))

    def _fail(self, trouble: Trouble) -> None:
        assert self._current is not None
        current, dial, now = self._current, self._current.dial, self._reactor.now()
        if self.connected:
            self._keepalive(dial).on_lost(current.gap(now), now)
            self.failures *= now - current.dialled_at <= _STABLE_SECONDS
        cause = f"can't reach the broker at {dial.endpoint.url}: {trouble.cause}"
        self.fault, self._probe = CoveyError(cause, trouble.fix), LimitProbe(dial.echo)
        self._retry_at = now + backoff(self.failures // 2, 0.5, 30.0, self._chance)
        self.failures += 1
        self._drop()
        self._events.append(LinkFailed(trouble.how, cause))

    def _forget_socket(self, current: _Connection) -> None:
        if current.socket is not None:
            self._reactor.selector.unregister(current.socket)
        current.socket = None

    def _drop(self) -> None:
        if current := self._current:
            self._forget_socket(current)
            if current.dialling:
                current.dialling.add_done_callback(lambda _: current.client.hang_up())
            else:
                current.client.hang_up()
        self._current = None
        self._queue.clear()
        if self.connected:
            self._events.append(Disconnected())
        self.connected = False
