"""When to give a device an order: when it says hello, or when what it should do has changed."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from aggregator.fleet.hosted import HostedJob, Pending
from aggregator.fleet.presence import Presence
from aggregator.fleet.roster import Device, Roster
from aggregator.fleet.throttle import Backlog
from aggregator.fleet.transfers import ObjectCache
from aggregator.fleet.transport import Transport
from covey.events import Clock
from covey.wire.instructions import MaskingStep, Query, Train
from covey.wire.messages import Order, Receipt, Release, Verdict

_REVIEWS_AT_ONCE = 1000


@dataclass(frozen=True, slots=True)
class _Told:
    pending: Pending
    receipt: Receipt | None = None
    resting: bool = False
    at: float = 0.0
    """When it was first given this instruction."""


_NOTHING = _Told(Pending())


@dataclass(eq=False)
class Dispatch:
    """Remembers what each device was last told, and sends it only what is news."""

    _roster: Roster
    _transport: Transport
    _presence: Presence
    _cache: ObjectCache
    _clock: Clock
    _changed: Callable[[Device], None]

    def __post_init__(self) -> None:
        self._behind: set[str] = set()
        """Reachable devices that have yet to do as they were told."""
        self._told: dict[str, _Told] = {}
        """The last order of each."""
        self._owed: set[str] = set()
        """Those that wait for an order, even one with no news."""
        self._repeating: set[str] = set()
        """Those whose last order was lost, so that the next gains them no more time."""
        self._backlog = Backlog()
        self._sign = functools.lru_cache(maxsize=64)(self._transport.signer.sign)

    @property
    def wake_at(self) -> float:
        return (
            max(self._presence.orders_out.opens_at, self._clock.now) if self._backlog else math.inf
        )

    @property
    def delivered(self) -> bool:
        return not self._behind and not self._backlog

    def advance(self, job: HostedJob) -> None:
        """Review each device that is up for it. The whole fleet is taken a part at a time."""
        devices = self._roster.devices
        for address in job.reviews.take():
            self._review(devices[address], job)
        if job.reviews.take_everyone():
            self._backlog.add("all", devices)
        for _ in range(_REVIEWS_AT_ONCE):
            if not self._backlog or self._presence.orders_out.full:
                break
            self._review(devices[self._backlog.pop()], job, its_turn=True)

    def resume(self, job: HostedJob) -> None:
        """After an outage, an order is repeated only once a ping has shown that it was lost."""
        for device in self._roster.devices.values():
            # But new settings go at once: a ping would fetch an answer made under the old ones.
            pending = self._pending(device, job)
            told = Pending(None, pending.instruction, pending.release)
            self._told[device.address] = _Told(told, device.unsettled)
        job.reviews.add_everyone()

    def owe(self, device: Device) -> None:
        """It gets an order, even one that says nothing new."""
        self._owed.add(device.address)

    def repeat(self, device: Device) -> None:
        """It has plainly not got its last order."""
        if self._told.pop(device.address, _NOTHING).pending:
            self._repeating.add(device.address)

    def trained(self, device: Device) -> None:
        if given := self._told.get(device.address, _NOTHING).at:
            self._presence.trained_in(device, self._clock.now - given)

    def _pending(self, device: Device, job: HostedJob) -> Pending:
        return job.pending(
            device.address, self._told.get(device.address, _NOTHING).pending.instruction
        )

    def _review(self, device: Device, job: HostedJob, *, its_turn: bool = False) -> None:
        """Send the device an order, if there is news for it or it has asked for one.

        While many orders are out, news waits in the backlog, until `advance` says `its_turn`.
        """
        address = device.address
        self._behind.discard(address)
        if not device.boots or device.back_at is not None or not device.reachable(self._clock.now):
            return
        pending = self._pending(device, job)
        rest = 0 if pending else job.rest(address)
        news = self._is_news(device, job, pending, rest)
        crowded = self._backlog or self._presence.orders_out.full
        if news and pending and crowded and not its_turn and address not in self._owed:
            self._backlog.add(
                pending.instruction.id if pending.instruction else "release", [address]
            )
        elif news or address in self._owed:
            if its_turn and address not in self._repeating:
                job.on_delayed(address, pending.beyond(self._told.get(address, _NOTHING).pending))
            self._order(device, job, pending, rest, asked=not news)
        if pending:
            self._behind.add(address)
        else:
            self._presence.expect_heartbeat(device)

    def _is_news(self, device: Device, job: HostedJob, pending: Pending, rest: int) -> bool:
        address = device.address
        told, serving = self._told.get(address, _NOTHING), job.serving(address)
        newer = pending.release and pending.release.number > serving
        at_work = newer and told.pending == Pending(pending.settings, pending.instruction)
        if at_work and pending.instruction and not self._presence.was_pinged(device):
            return False  # An order now would repeat the step, and have the update sent twice.
        if pending.beyond(told.pending) or (rest and not told.resting):
            return True
        offered = told.pending.release
        if offered and not pending.release and offered.number != serving:
            return not job.refuses(address, offered.number)  # It must not install that after all.
        receipt = device.unsettled
        if receipt is None or receipt == told.receipt:
            return False
        # A receipt can ride with the next round's order, so it waits for its own poll to close.
        waits = receipt.verdict is Verdict.ACCEPTED and job.is_open(address, receipt.id)
        return bool(pending.instruction) or not waits

    def _order(
        self, device: Device, job: HostedJob, pending: Pending, rest: int, *, asked: bool
    ) -> None:
        address, was_short = device.address, device.short_of_bytes
        order = job.supply(address, pending, self._cache.offer)
        release = self._signed(order.release)
        order = replace(order, receipt=device.unsettled, release=release, rest=rest)
        affordable = self._transport.can_afford(device, order)
        if was_short != device.short_of_bytes or not affordable:
            self._changed(device)
        if not affordable:
            return
        job.on_ordered(address, pending)
        before = self._told.get(address, _NOTHING)
        given = before.at if pending.instruction == before.pending.instruction else self._clock.now
        self._told[address] = _Told(pending, order.receipt, rest > 0, given)
        self._owed.discard(address)
        self._repeating.discard(address)
        self._presence.send(device, order, _kind_of(order), asked=asked)
        self._presence.expect_reply(device, job.asked_count)

    def _signed(self, release: Release | None) -> Release | None:
        """A seal is good for one hop only, so a release carries the aggregator's signature."""
        if release is None or release.signature or not release.number:
            return release
        return replace(release, signature=self._sign(release.signed))


def _kind_of(order: Order) -> str:
    if order.settings or order.revision:
        return "setup"
    if isinstance(order.instruction, Train) or order.paths:
        return "weights"
    if isinstance(order.instruction, MaskingStep):
        return "masks"
    if isinstance(order.instruction, Query):
        return "query"
    return "release" if order.instruction or order.release else "control"
