"""Keeps the aggregator from asking more of a large fleet at once than it can hear back.

A broker drops what overflows a subscriber's queue, which in a stock Mosquitto is 1,000 messages.
So orders, pings and chunks each have a share of that, and the devices that don't fit wait.
"""

import math
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable


class Throttle:
    """Places for messages that call for a reply. One is freed by the reply, or after a while."""

    def __init__(self, places: int, seconds: float) -> None:
        self._free, self._seconds = places, seconds
        self._taken: OrderedDict[str, tuple[float, int]] = OrderedDict()

    @property
    def full(self) -> bool:
        return self._free <= 0

    @property
    def opens_at(self) -> float:
        return next(iter(self._taken.values()))[0] if self._free <= 0 else -math.inf

    def take(self, address: str, now: float, places: int = 1) -> None:
        self.release(address)
        self._taken[address] = now + self._seconds, places
        self._free -= places

    def release(self, address: str) -> None:
        if taken := self._taken.pop(address, None):
            self._free += taken[1]

    def expire(self, now: float) -> None:
        while self._taken and (first := next(iter(self._taken.items())))[1][0] <= now:
            self.release(first[0])


class Backlog:
    """Devices that wait for an order. Purposes take turns, so a release never holds up a round."""

    def __init__(self) -> None:
        self._queues: dict[Hashable, OrderedDict[str, None]] = {}
        self._turns: deque[Hashable] = deque()

    def __bool__(self) -> bool:
        return bool(self._turns)

    def add(self, purpose: Hashable, addresses: Iterable[str]) -> None:
        queue = self._queues.get(purpose, OrderedDict())
        queue.update(dict.fromkeys(addresses))
        if queue and purpose not in self._queues:
            self._queues[purpose] = queue
            self._turns.append(purpose)

    def pop(self) -> str:
        purpose = self._turns.popleft()
        address, _ = self._queues[purpose].popitem(last=False)
        if self._queues[purpose]:
            self._turns.append(purpose)
        else:
            del self._queues[purpose]
        return address
