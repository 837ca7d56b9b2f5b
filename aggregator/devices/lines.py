"""Whether each device is still there.

A device that is slow to answer is pinged, which costs far less than repeating its order. Its reply
shows whether it is busy or the order was lost. With no reply at all it is marked silent, and
nothing waits for it until it speaks again.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from aggregator.context import Context
from aggregator.devices.roster import Device
from aggregator.devices.throttle import Throttle
from covey.wire.chunks import WINDOW, chunk_count, size_of
from covey.wire.fields import Ref
from covey.wire.messages import Order

_LEAST_WAIT = 5.0
_QUEUE_SECONDS = 0.005
_PINGS_IN_PATIENCE = 4
_PINGS_AT_MOST = 10
_CLONE_PING = 120.0
_BURST = 30.0
_CREDIT_AN_ORDER = 3
_ORDERS_OUT, _ORDER_SECONDS = 400, 0.5
_PINGS_OUT, _PING_SECONDS = 100, 0.25


@dataclass(slots=True)
class Line:
    """The state of one conversation that need not outlive the process."""

    pace: float = 8.0
    """Seconds that the device took over its last round."""
    wait: float = _LEAST_WAIT
    ping_at: float = math.inf
    queued_at: float = math.inf
    pings: int = 0
    """Since it last spoke."""
    pinged: bool = False
    """Since its last order."""
    chunks: int = 0
    """How many it may still ask for."""
    last_want: int = 0
    stale_after: float = 0.0
    credit: float = _BURST
    credited_at: float = 0.0

    def allows_report(self, now: float) -> bool:
        """The rate limit: one unasked report a second, in bursts of up to 30."""
        refill = min(max(0.0, now - self.credited_at), max(0.0, _BURST - self.credit))
        self.credit, self.credited_at = self.credit + refill, now
        allowed = self.credit >= 1
        self.credit -= allowed
        return allowed


class Lines:
    def __init__(self, context: Context, changed: Callable[[Device], None]) -> None:
        self._context, self._changed = context, changed
        self._lines: dict[str, Line] = defaultdict(Line)
        self._timers: list[tuple[float, str]] = []
        self.orders_out = Throttle(_ORDERS_OUT, _ORDER_SECONDS)
        self._pings_out = Throttle(_PINGS_OUT, _PING_SECONDS)

    def __getitem__(self, device: Device) -> Line:
        return self._lines[device.address]

    @property
    def wake_at(self) -> float:
        return max(self._timers[0][0], self._pings_out.opens_at) if self._timers else math.inf

    def tick(self) -> None:
        """Places lapse only now. A shell ticks at most once for each batch that it reads,
        so an aggregator that is falling behind asks for no more than it hears.
        """
        self.orders_out.expire(self._context.now)
        self._pings_out.expire(self._context.now)

    def reported(self, device: Device) -> None:
        self.orders_out.release(device.address)
        self._pings_out.release(device.address)

    def _ping_in(self, device: Device, seconds: float) -> None:
        line = self[device]
        line.ping_at = self._context.now + seconds
        if line.ping_at < line.queued_at:  # A later time is found when the earlier one comes up.
            line.queued_at = line.ping_at
            heapq.heappush(self._timers, (line.ping_at, device.address))

    def roll_call(self) -> None:
        """The aggregator's own link is back, so anything may have been missed."""
        context = self._context
        for device in context.roster.devices.values():
            self[device].pings = 0
            if device.back_at is not None and device.back_at < math.inf:
                # The aggregator's clock may have been set back since the device hung up.
                device.back_at = min(device.back_at, context.now + 2 * context.job.link.heartbeat)
                context.roster.changed(device)
            away = 0.0 if device.back_at in (None, math.inf) else self._absence(device)
            self._ping_in(device, away)

    def _absence(self, device: Device) -> float:
        return (device.back_at or 0) - self._context.now + self._context.patience

    def heard(self, device: Device) -> None:
        self[device].pings = 0
        if device.back_at is not None:
            self._ping_in(device, self._absence(device))
        else:
            self._ping_in(device, _CLONE_PING if device.cloned_until else self[device].wait)

    def ordered(self, device: Device) -> None:
        context, line = self._context, self[device]
        # Its reply may queue behind those of all the others, and a ping would only add to them.
        expected = max(_LEAST_WAIT, 2 * line.pace) + _QUEUE_SECONDS * len(context.polls_of)
        line.wait = min(expected, context.job.train.deadline / 2)
        line.pinged = False
        if not line.pings:
            self._ping_in(device, line.wait)

    def relax(self, device: Device) -> None:
        """Nothing is expected of it but its heartbeat."""
        context, line = self._context, self[device]
        if not line.pings and line.ping_at > context.now:
            beat = 1.25 * context.job.link.heartbeat
            self._ping_in(device, min(beat, device.last_contact + beat - context.now))

    def send(
        self, device: Device, order: Order, kind: str = "control", *, asked: bool = False
    ) -> None:
        """An order earns the device some reports, unless it `asked` for the order."""
        device.sent = order.seq
        line = self[device]
        line.credit = min(line.credit + (0 if asked else _CREDIT_AN_ORDER), 2 * _BURST)
        offered = sum(size_of(blob) for blob in order.blobs if isinstance(blob, Ref))
        line.chunks = max(line.chunks, 2 * chunk_count(offered) + 4 * WINDOW * bool(offered))
        if order.task or order.release or order.brief:
            places = 1 + min(chunk_count(offered), WINDOW)
            self.orders_out.take(device.address, self._context.now, places)
        self._context.send(device.address, order, kind)

    def ping(self, device: Device, dismissal: str = "") -> None:
        boot = device.boots[-1] if device.boots else b""
        order = Order(device.sent + 1, boot, device.heard, ask=not dismissal, dismissal=dismissal)
        self.send(device, order, asked=bool(dismissal))

    def advance(self) -> None:
        context = self._context
        while self._timers and self._timers[0][0] <= context.now and not self._pings_out.full:
            at, address = heapq.heappop(self._timers)
            device, line = context.roster.devices[address], self._lines[address]
            if at == line.queued_at:
                line.queued_at = math.inf
                if line.ping_at > context.now:
                    self._ping_in(device, line.ping_at - context.now)
                elif not device.revoked:
                    self._overdue(device, line)

    def _overdue(self, device: Device, line: Line) -> None:
        context = self._context
        if device.cloned_until and not 0 < device.cloned_until - context.now <= 86400:
            device.cloned_until = 0.0
            self._changed(device)
        stopped = device.back_at == math.inf
        if line.pings >= _PINGS_IN_PATIENCE and not device.silent and not stopped:
            device.silent, device.back_at = True, None
            context.notice(f"{device.name} has gone silent", warning=True)
            self._changed(device)
        if line.pings < _PINGS_AT_MOST:
            self.ping(device)
            self._pings_out.take(device.address, context.now)
            line.pings, line.pinged = line.pings + 1, True
            line.wait = min(2 * line.wait, context.job.train.deadline / 2)
            slowed = 2 ** max(0, line.pings - _PINGS_IN_PATIENCE)
            self._ping_in(device, context.patience / _PINGS_IN_PATIENCE * slowed)
