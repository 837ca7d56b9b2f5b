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
from aggregator.fleet.transfers import AnswerFetcher, ObjectCache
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
    seq: int = 0


_NOTHING = _Told(Pending())


@dataclass(eq=False)
class Dispatch:
    """Remembers what each device was last told of one job, and sends it only what is news."""

    job: HostedJob
    fetcher: AnswerFetcher
    _roster: Roster
    _transport: Transport
    _presence: Presence
    _clock: Clock
    _changed: Callable[[Device], None]
    _settled: Callable[[Device], None]
    """Called with a device that has nothing to do for this job."""
    _lacks_a_job: Callable[[Device], bool]
    """If so it may not hang up, as it would before the order for that job came."""

    def __post_init__(self) -> None:
        self.cache = ObjectCache(self._clock)
        self.behind: set[str] = set()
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
        turn = (
            max(self._presence.orders_out.opens_at, self._clock.now) if self._backlog else math.inf
        )
        return min(turn, self.job.wake_at, self.fetcher.wake_at)

    @property
    def delivered(self) -> bool:
        return not self.behind and not self._backlog

    def advance(self) -> None:
        """Review each device that is up for it. The whole fleet is taken a part at a time."""
        devices = self._roster.devices
        for address in self.job.reviews.take():
            self._review(devices[address])
        if self.job.reviews.take_everyone():
            self._backlog.add("all", devices)
        for _ in range(_REVIEWS_AT_ONCE):
            if not self._backlog or self._presence.orders_out.full:
                break
            self._review(devices[self._backlog.pop()], its_turn=True)

    def resume(self) -> None:
        """After an outage, an order is repeated only once a ping has shown that it was lost."""
        for device in self._roster.devices.values():
            # But new settings go at once: a ping would fetch an answer made under the old ones.
            pending = self._pending(device)
            told = Pending(None, pending.instruction, pending.release)
            self._told[device.address] = _Told(told, device.account(self.job.number).unsettled)
        self.job.reviews.add_everyone()

    def owe(self, device: Device) -> None:
        """It gets an order, even one that says nothing new."""
        self._owed.add(device.address)

    def on_idle(self, device: Device, seen: int) -> None:
        """If it has answered a ping that came after its last order, it never got that order."""
        lost = self._was_pinged(device) and seen >= self._presence.last_ping(device)
        if lost and device not in self.fetcher and self._told.pop(device.address, _NOTHING).pending:
            self._repeating.add(device.address)

    def _was_pinged(self, device: Device) -> bool:
        return self._presence.last_ping(device) > self._told.get(device.address, _NOTHING).seq

    def trained(self, device: Device) -> None:
        if given := self._told.get(device.address, _NOTHING).at:
            self._presence.trained_in(device, self._clock.now - given)

    def is_new_to(self, device: Device) -> bool:
        """Whether the device should have the job's settings, can afford them, and has none."""
        wanted = self.job.is_for(device.address) and not device.short_of_bytes(self.job.number)
        return wanted and self._pending(device).settings is not None

    def _pending(self, device: Device) -> Pending:
        return self.job.pending(
            device.address, self._told.get(device.address, _NOTHING).pending.instruction
        )

    def _review(self, device: Device, *, its_turn: bool = False) -> None:
        """Send the device an order, if there is news for it or it has asked for one.

        While many orders are out, news waits in the backlog, until `advance` says `its_turn`.
        """
        address = device.address
        self.behind.discard(address)
        if not device.boots or device.back_at is not None or not device.reachable(self._clock.now):
            return
        if not self.job.is_for(address):
            self._told.pop(address, None)
            self._settled(device)
            return
        pending = self._pending(device)
        rest = 0 if pending else self.job.rest(address)
        rest = 0 if rest and self._lacks_a_job(device) else rest
        news = self._is_news(device, pending, rest)
        crowded = self._backlog or self._presence.orders_out.full
        if news and pending and crowded and not its_turn and address not in self._owed:
            self._backlog.add(
                pending.instruction.id if pending.instruction else "release", [address]
            )
        elif news or address in self._owed:
            if its_turn and address not in self._repeating:
                self.job.on_delayed(
                    address, pending.beyond(self._told.get(address, _NOTHING).pending)
                )
            self._order(device, pending, rest, asked=not news)
        if pending:
            self.behind.add(address)
        else:
            self._settled(device)

    def _is_news(self, device: Device, pending: Pending, rest: int) -> bool:
        address = device.address
        told, serving = self._told.get(address, _NOTHING), self.job.serving(address)
        newer = pending.release and pending.release.number > serving
        at_work = newer and told.pending == Pending(pending.settings, pending.instruction)
        if at_work and pending.instruction and not self._was_pinged(device):
            return False  # An order now would repeat the step, and have the update sent twice.
        if pending.beyond(told.pending) or (rest and not told.resting):
            return True
        offered = told.pending.release
        if offered and not pending.release and offered.number != serving:
            return not self.job.refuses(
                address, offered.number
            )  # It must not install that after all.
        receipt = device.account(self.job.number).unsettled
        if receipt is None or receipt == told.receipt:
            return False
        # A receipt can ride with the next round's order, so it waits for its own poll to close.
        waits = receipt.verdict is Verdict.ACCEPTED and self.job.is_open(address, receipt.id)
        return bool(pending.instruction) or not waits

    def _order(self, device: Device, pending: Pending, rest: int, *, asked: bool) -> None:
        address, was_short = device.address, device.short_of_bytes(self.job.number)
        order = self.job.supply(address, pending, self.cache.offer)
        release = self._signed(order.release)
        order = replace(
            order,
            receipt=device.account(self.job.number).unsettled,
            release=release,
            rest=rest,
            job=self.job.number,
        )
        affordable = self._transport.can_afford(device, order)
        if was_short != device.short_of_bytes(self.job.number) or not affordable:
            self._changed(device)
        if not affordable:
            return
        self.job.on_ordered(address, pending)
        before = self._told.get(address, _NOTHING)
        given = before.at if pending.instruction == before.pending.instruction else self._clock.now
        self._owed.discard(address)
        self._repeating.discard(address)
        self._presence.send(device, order, _kind_of(order), asked=asked)
        self._told[address] = _Told(pending, order.receipt, rest > 0, given, device.sent)
        self._presence.expect_reply(device, self.job.asked_count)

    def _signed(self, release: Release | None) -> Release | None:
        """A seal is good for one hop only, so a release carries the aggregator's signature."""
        if release is None or release.signature or not release.number:
            return release
        return replace(release, signature=self._sign(release.signed))


def _kind_of(order: Order) -> str:
    if order.settings or order.revision or order.revisions or order.labels or order.contacts:
        return "setup"
    if isinstance(order.instruction, Train) or order.paths:
        return "weights"
    if isinstance(order.instruction, MaskingStep):
        return "masks"
    if isinstance(order.instruction, Query):
        return "query"
    return "release" if order.instruction or order.release else "control"
