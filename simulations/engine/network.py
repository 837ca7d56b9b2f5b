"""A world in which each device has a link of its own, with its delay, rate and losses."""

import random

from covey.events import Publish
from covey.memo import NO_MEMO, Memo
from covey.wire import cost, topics
from covey.wire.envelope import ED25519, Ed25519
from simulations.fleet.scenario import Link
from simulations.virtual import LATENCY, World


class _Line:
    __slots__ = "free_at", "link"

    def __init__(self, link: Link) -> None:
        self.link = link
        self.free_at = [0.0, 0.0]
        """When the downlink and the uplink will have sent all that is queued."""


class Network(World):
    def __init__(self, seed: int, scheme: Ed25519 = ED25519, memo: Memo = NO_MEMO) -> None:
        super().__init__(seed, scheme, memo)
        self.chance = random.Random(f"{seed} weather")
        self._lines: dict[str, _Line] = {}

    def attach(self, address: str, link: Link) -> None:
        if link != Link():
            self._lines[address] = _Line(link)

    def delays(self, message: Publish) -> list[float]:
        if not self._lines:
            return [LATENCY]
        address, lane = topics.parse(message.topic)
        if (line := self._lines.get(address)) is None:
            return [LATENCY]
        link, upward = line.link, lane in (topics.Lane.JOIN, topics.Lane.UP)
        bits = 8 * cost.billed_publish(message.topic, len(message.payload))
        sending = bits / (1000 * (link.up_kbps if upward else link.down_kbps))
        line.free_at[upward] = max(line.free_at[upward], self.now) + sending
        if link.loss and self.chance.random() < link.loss:
            return []
        return [line.free_at[upward] - self.now + link.latency]
