"""Whether each device is still there, and where its conversation stands.

A device that is slow to answer is pinged, which costs far less than repeating its order. Its reply
shows whether it is busy or the order was lost. With no reply at all it is marked silent, and
nothing waits for it until it speaks again.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from aggregator.fleet.hosted import Timing
from aggregator.fleet.roster import REVOKED, Device, Roster
from aggregator.fleet.throttle import Throttle
from aggregator.fleet.transport import Transport
from covey.events import Clock
from covey.operator_log import OperatorLog
from covey.wire.chunks import WINDOW, chunk_count, size_of
from covey.wire.fields import Ref
from covey.wire.messages import Order, Report, Want

_LEAST_WAIT = 5.0
_QUEUE_SECONDS = 0.005
_PINGS_IN_PATIENCE = 4
_PINGS_AT_MOST = 10
_TRIAL_PINGS = 6  # A connection's first pings are closer together.
_CLONE_PING, _WORKER_PING = 120.0, 30.0
_BURST = 30.0
_CREDIT_AN_ORDER = 3
_ORDERS_OUT, _ORDER_SECONDS = 400, 0.5
_PINGS_OUT, _PING_SECONDS = 100, 0.25
_STALE_REPLY_SECONDS = 10.0
_CLONE_SECONDS = 300.0
_BOOTS_KEPT = 4
_FOR_GOOD = 2**32 - 1


@dataclass(slots=True)
class _Conversation:
    """The part of one device's presence that need not outlive the process."""

    pace: float = 8.0
    """Seconds that the device took over its last round."""
    wait: float = _LEAST_WAIT
    ping_at: float = math.inf
    queued_at: float = math.inf
    pings: int = 0
    """Since it last spoke."""
    last_ping: int = 0
    """Its `seq`."""
    chunks: int = 0
    """How many it may still ask for."""
    last_want: int = 0
    stale_after: float = 0.0
    credit: float = _BURST
    credited_at: float = 0.0


@dataclass(eq=False)
class Presence:
    """Numbers and sends orders, pings devices that are overdue, and limits what each may send."""

    _roster: Roster
    _transport: Transport
    _clock: Clock
    _log: OperatorLog
    _timing: Callable[[], Timing]
    _changed: Callable[[Device], None]

    def __post_init__(self) -> None:
        self._conversations: dict[str, _Conversation] = defaultdict(_Conversation)
        self._timers: list[tuple[float, str]] = []
        self._went_back = False
        self.orders_out = Throttle(_ORDERS_OUT, _ORDER_SECONDS)
        self._pings_out = Throttle(_PINGS_OUT, _PING_SECONDS)

    @property
    def wake_at(self) -> float:
        return max(self._timers[0][0], self._pings_out.opens_at) if self._timers else math.inf

    def last_ping(self, device: Device) -> int:
        """The `seq` of the last one that asked after it, as it was overdue."""
        return self._conversations[device.address].last_ping

    def keepalives_since(self, device: Device) -> float:
        """The most MQTT pings that it can have sent since it last spoke."""
        interval = device.keepalive or self._timing().link.keepalive
        return max(0.0, self._clock.now - device.last_contact) / interval + _TRIAL_PINGS

    # What a device sends.

    def replied(self, device: Device) -> None:
        self.orders_out.release(device.address)
        self._pings_out.release(device.address)

    def allows_report(self, device: Device) -> bool:
        """The rate limit: one unasked report a second, in bursts of up to 30."""
        talk, now = self._conversations[device.address], self._clock.now
        refill = min(max(0.0, now - talk.credited_at), max(0.0, _BURST - talk.credit))
        talk.credit, talk.credited_at = talk.credit + refill, now
        allowed = talk.credit >= 1
        talk.credit -= allowed
        return allowed

    def is_new(self, device: Device, want: Want) -> bool:
        return want.seq > self._conversations[device.address].last_want

    def allows_chunks(self, device: Device, want: Want) -> bool:
        """Whether its orders have offered it as much as it has asked for."""
        talk = self._conversations[device.address]
        talk.last_want, talk.chunks = want.seq, talk.chunks - len(want.chunks)
        return talk.chunks >= 0

    def on_stale_hello(self, device: Device, boot: bytes) -> None:
        """It may be a device that lost its state, and must learn where its count stood."""
        talk = self._conversations[device.address]
        if self._clock.now >= talk.stale_after:
            talk.stale_after = self._clock.now + _STALE_REPLY_SECONDS
            if device.revoked:
                device.boots = [boot]
            self.ping(device)

    def on_report(self, device: Device, report: Report) -> None:
        now = self._clock.now
        self._follow_boot(device, report.boot)
        if report.seen > device.sent and not self._went_back:
            self._went_back = True
            text = f"{device.name} has had orders that these records lack, so they are a copy"
            self._log.notice(f"{text} or have lost their newest part", warning=True)
        device.heard, device.sent = report.seq, max(device.sent, report.seen)
        device.last_contact, device.silent = now, False
        device.back_at = None if report.away is None else now + (report.away or math.inf)

    def _follow_boot(self, device: Device, boot: bytes) -> None:
        """An agent that restarted never speaks as its old self again. A clone's twin does."""
        if device.boots[-1:] == [boot]:
            return
        if boot in device.boots:
            if not device.cloned_until:
                self._log.notice(f"two devices share the key of {device.name}", warning=True)
            device.cloned_until = self._clock.now + _CLONE_SECONDS
        device.boots = [*(each for each in device.boots if each != boot), boot][-_BOOTS_KEPT:]
        self._conversations[device.address].last_want = device.heard

    def heard(self, device: Device) -> None:
        talk = self._conversations[device.address]
        device.last_contact, talk.pings = self._clock.now, 0
        if device.back_at is not None:
            self._ping_in(device, self._absence(device))
        else:
            self._ping_in(device, _CLONE_PING if device.cloned_until else talk.wait)

    def trained_in(self, device: Device, seconds: float) -> None:
        self._conversations[device.address].pace = seconds

    # What it is sent.

    def next_seq(self, device: Device) -> int:
        device.sent += 1
        return device.sent

    def send(
        self, device: Device, order: Order, kind: str = "control", *, asked: bool = False
    ) -> None:
        """An order earns the device some reports, unless it `asked` for the order."""
        boot, talk = device.boots[-1] if device.boots else b"", self._conversations[device.address]
        order = replace(order, seq=self.next_seq(device), boot=boot, heard=device.heard)
        talk.credit = min(talk.credit + (0 if asked else _CREDIT_AN_ORDER), 2 * _BURST)
        offered = sum(size_of(blob) for blob in order.blobs if isinstance(blob, Ref))
        talk.chunks = max(talk.chunks, 2 * chunk_count(offered) + 4 * WINDOW * bool(offered))
        if order.instruction or order.release or order.settings:
            places = 1 + min(chunk_count(offered), WINDOW)
            self.orders_out.take(device.address, self._clock.now, places)
        self._transport.send(device.address, order, kind, order.job)

    def ping(self, device: Device, dismissal: str = "") -> None:
        # A revoked device hangs up. A clone stays, as its replies show whether its twin is there.
        rest = _FOR_GOOD if device.revoked else 0
        dismissal = dismissal or REVOKED * device.revoked
        order = Order(
            0, b"", 0, ask=not dismissal, rest=rest, dismissal=dismissal, erase=device.erasing
        )
        self.send(device, order, asked=bool(dismissal))

    def expect_reply(self, device: Device, asked_count: int) -> None:
        """Its reply may queue behind those of all who were asked, and a ping would add to them."""
        talk = self._conversations[device.address]
        expected = max(_LEAST_WAIT, 2 * talk.pace) + _QUEUE_SECONDS * asked_count
        talk.wait = min(expected, self._timing().deadline / 2)
        if not talk.pings:
            self._ping_in(device, talk.wait)

    def expect_heartbeat(self, device: Device) -> None:
        talk, now = self._conversations[device.address], self._clock.now
        if not talk.pings and talk.ping_at > now:
            beat = 1.25 * self._timing().link.heartbeat
            beat = min(beat, _WORKER_PING) if device.worker else beat
            self._ping_in(device, min(beat, device.last_contact + beat - now))

    # Time.

    def tick(self) -> None:
        """Throttled places lapse only now.

        A shell ticks at most once for each batch that it reads, so an aggregator that is falling
        behind asks for no more than it hears.
        """
        self.orders_out.expire(self._clock.now)
        self._pings_out.expire(self._clock.now)

    def ping_all(self) -> None:
        """The aggregator's own link is back, so anything may have been missed."""
        latest = self._clock.now + 2 * self._timing().link.heartbeat
        for device in self._roster.devices.values():
            self._conversations[device.address].pings = 0
            if device.back_at is not None and device.back_at < math.inf:
                # The aggregator's clock may have been set back since the device hung up.
                device.back_at = min(device.back_at, latest)
                self._roster.changed(device)
            away = 0.0 if device.back_at in (None, math.inf) else self._absence(device)
            self._ping_in(device, away)

    def advance(self) -> None:
        now = self._clock.now
        while self._timers and self._timers[0][0] <= now and not self._pings_out.full:
            at, address = heapq.heappop(self._timers)
            device, talk = self._roster.devices[address], self._conversations[address]
            if at == talk.queued_at:
                talk.queued_at = math.inf
                if talk.ping_at > now:
                    self._ping_in(device, talk.ping_at - now)
                elif not device.revoked or device.erasing:
                    self._overdue(device, talk)

    def _absence(self, device: Device) -> float:
        return (device.back_at or 0) - self._clock.now + self._timing().patience

    def _ping_in(self, device: Device, seconds: float) -> None:
        talk = self._conversations[device.address]
        talk.ping_at = self._clock.now + seconds
        if talk.ping_at < talk.queued_at:  # A later time is found when the earlier one comes up.
            talk.queued_at = talk.ping_at
            heapq.heappush(self._timers, (talk.ping_at, device.address))

    def _overdue(self, device: Device, talk: _Conversation) -> None:
        now, timing = self._clock.now, self._timing()
        if device.cloned_until and not 0 < device.cloned_until - now <= 86400:
            device.cloned_until = 0.0
            self._changed(device)
        stopped = device.back_at == math.inf
        if talk.pings >= _PINGS_IN_PATIENCE and not device.silent and not stopped:
            device.silent, device.back_at = True, None
            self._log.notice(f"{device.name} has gone silent", warning=True)
            self._changed(device)
        if talk.pings < _PINGS_AT_MOST:
            self.ping(device)
            self._pings_out.take(device.address, now)
            talk.pings, talk.last_ping = talk.pings + 1, device.sent
            talk.wait = min(2 * talk.wait, timing.deadline / 2)
            slowed = 2 ** max(0, talk.pings - _PINGS_IN_PATIENCE)
            self._ping_in(device, timing.patience / _PINGS_IN_PATIENCE * slowed)
