"""When to give a device an order: when it says hello, or when what it should do has changed."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from aggregator.context import Context
from aggregator.devices.lines import Lines
from aggregator.devices.orders import Lack, Orders, billed_for, kind_of
from aggregator.devices.roster import Device
from aggregator.devices.throttle import Backlog
from aggregator.releases.rollout import Rollout
from aggregator.rounds.training import Training
from covey.wire.messages import NO_RELEASE, Receipt, Verdict, split_ids
from covey.wire.tasks import Task, Train

_LEAST_REST = 10
_REVIEWS_AT_ONCE = 1000


@dataclass(frozen=True, slots=True)
class _Told:
    lack: Lack
    receipt: Receipt | None = None
    resting: bool = False
    at: float = 0.0
    """When it was first given this task."""


_NOTHING = _Told(Lack())


def _urgency(task: Task) -> tuple[bool, int]:
    """Rounds come last, as there is always another."""
    return isinstance(task, Train), task.task


class Dispatch:
    def __init__(
        self,
        context: Context,
        training: Training,
        rollout: Rollout,
        lines: Lines,
        changed: Callable[[Device], None],
    ) -> None:
        self._context, self._training, self._rollout = context, training, rollout
        self._lines, self._changed = lines, changed
        self.orders = Orders(context)
        self.lacking: set[str] = set()
        """Reachable devices that have yet to do as they were told."""
        self._told: dict[str, _Told] = {}
        self._owed: set[str] = set()
        self._repeating: set[str] = set()
        self._backlog = Backlog()

    @property
    def wake_at(self) -> float:
        opens_at = self._lines.orders_out.opens_at
        return max(opens_at, self._context.now) if self._backlog else math.inf

    @property
    def settled(self) -> bool:
        return not self.lacking and not self._backlog

    def advance(self) -> None:
        """Review each device that is up for it. The whole fleet is taken a part at a time."""
        context, devices = self._context, self._context.roster.devices
        addresses, context.to_review = context.to_review, {}
        for address in addresses:
            self.review(devices[address])
        if context.review_all:
            context.review_all = False
            self._backlog.add("all", devices)
        for _ in range(_REVIEWS_AT_ONCE):
            if not self._backlog or self._lines.orders_out.full:
                break
            self.review(devices[self._backlog.pop()], its_turn=True)

    def resume(self) -> None:
        """After an outage, an order is repeated only once a ping has shown that it was lost."""
        for device in self._context.roster.devices.values():
            self._told[device.address] = _Told(self._lack(device), device.unsettled)
        self._context.review()

    def owe(self, device: Device) -> None:
        """It gets an order, even one that says nothing new."""
        self._owed.add(device.address)

    def repeat(self, device: Device) -> None:
        """It has plainly not got its last order."""
        if self._told.pop(device.address, _NOTHING).lack:
            self._repeating.add(device.address)

    def answered(self, device: Device) -> None:
        if given := self._told.get(device.address, _NOTHING).at:
            self._lines[device].pace = self._context.now - given

    def review(self, device: Device, *, its_turn: bool = False) -> None:
        context, address = self._context, device.address
        self.lacking.discard(address)
        if not device.boots or device.back_at is not None or not device.reachable(context.now):
            return
        lack = self._lack(device)
        needed = lack or any(poll.goes_on for poll in context.polls_of.get(address, ()))
        rest = 0 if needed else self._rest()
        news = self._is_news(device, lack, rest)
        crowded = self._backlog or self._lines.orders_out.full
        if news and lack and crowded and not its_turn and address not in self._owed:
            self._backlog.add(lack.task.task if lack.task else "release", [address])
        elif news or address in self._owed:
            if its_turn:
                self._give_time(device, lack)
            self._order(device, lack, rest, asked=not news)
        if lack:
            self.lacking.add(address)
        else:
            self._lines.relax(device)

    def _give_time(self, device: Device, lack: Lack) -> None:
        """Its order had to wait, and a deadline runs from when the last device was first told."""
        told = self._told.get(device.address, _NOTHING).lack
        if lack.task and device.address not in self._repeating and lack.task != told.task:
            self._context.polls[lack.task.task].restart_clock()
        if lack.release and device.address not in self._repeating and lack.release != told.release:
            self._rollout.give_time(device)

    def _lack(self, device: Device) -> Lack:
        task = None
        if polls := self._context.polls_of.get(device.address):
            tasks = [poll.task_for(device) for poll in polls if poll.asks(device)]
            begun = self._told.get(device.address, _NOTHING).lack.task
            task = begun if begun in tasks else min(tasks, key=_urgency, default=None)
        release = self._rollout.release_for(device) or NO_RELEASE
        held = not release.number or release.weights in split_ids(device.weights)
        serving = device.release == release.number and device.weights.startswith(release.weights)
        # Out of budget, it still gets a rollback, for which it kept a reserve and the weights.
        affordable = not device.short_of_bytes or (held and release.number < device.release)
        return Lack(
            None if self.orders.is_briefed(device.setup) else self.orders.brief_id,
            task,
            release if affordable and not serving and not device.refuses(release.number) else None,
        )

    def _rest(self) -> int:
        """Seconds for which a device with nothing to do may hang up."""
        context, training, rollout = self._context, self._training, self._rollout
        if not context.job.link.disconnect or context.kit is None:
            return 0
        until = context.now + context.job.link.heartbeat
        if training.held or (context.job.upload.bytes and rollout.current):
            return 0
        if not training.finished:
            candidate_next = training.poll and rollout.is_due(training.progress.round + 1)
            until = min(until, context.now if candidate_next else training.progress.opens_at)
        if rollout.current and rollout.pipeline.phase != "held":
            until = min(until, rollout.pipeline.until if rollout.pipeline.phase == "soak" else 0)
        return int(until - context.now) if until - context.now >= _LEAST_REST else 0

    def _is_news(self, device: Device, lack: Lack, rest: int) -> bool:
        told = self._told.get(device.address, _NOTHING)
        at_work = lack.task and told.lack == Lack(lack.brief, lack.task)
        newer = lack.release and lack.release.number > device.release
        if at_work and newer and not self._lines[device].pinged:
            return False  # An order now would repeat the step, and have the update sent twice.
        if lack.goes_beyond(told.lack) or (rest and not told.resting):
            return True
        offered = told.lack.release
        if offered and not lack.release and offered.number != device.release:
            return not device.refuses(offered.number)  # It must not install that after all.
        receipt = device.unsettled
        if receipt is None or receipt == told.receipt:
            return False
        # A receipt can ride with the next round's order, so it waits for its own task to close.
        polls = self._context.polls_of.get(device.address, ())
        waits = any(poll.task.task == receipt.task for poll in polls)
        return bool(lack.task) or receipt.verdict is not Verdict.ACCEPTED or not waits

    def _order(self, device: Device, lack: Lack, rest: int, *, asked: bool) -> None:
        context, current = self._context, self._rollout.current
        order = self.orders.write(device, lack, current.weights if current else b"", rest)
        if device.usage.spare is not None and (lack.task or order.paths):
            device.needs_bytes = billed_for(order)
            if device.short_of_bytes:
                self._changed(device)
                return
            device.needs_bytes = 0
        self.orders.expect(device, lack)
        before = self._told.get(device.address, _NOTHING)
        given = before.at if lack.task == before.lack.task else context.now
        self._told[device.address] = _Told(lack, order.receipt, rest > 0, given)
        self._owed.discard(device.address)
        self._repeating.discard(device.address)
        self._lines.send(device, order, kind_of(order), asked=asked)
        self._lines.ordered(device)
