"""A world in which each device has a link of its own, with its delay, rate and losses."""

import random

from covey.events import Publish
from covey.memo import NO_MEMO, Memo
from covey.wire import cost, topics
from covey.wire.envelope import ED25519, Ed25519
from simulations.fleet.scenario import LinkProfile
from simulations.virtual import LATENCY, UPWARD, World


class _Channel:
    __slots__ = "free_at", "link"

    def __init__(self, link: LinkProfile) -> None:
        self.link = link
        self.free_at = [0.0, 0.0]
        """When the downlink and the uplink will have sent all that is queued."""


class Network(World):
    """A `World` that delays and drops each message as its device's link would."""

    def __init__(self, seed: int, scheme: Ed25519 = ED25519, memo: Memo = NO_MEMO) -> None:
        super().__init__(seed, scheme, memo)
        # This text is part of the seed: with another, every seeded scenario would run differently.
        self.chance = random.Random(f"{seed} weather")
        self._channels: dict[str, _Channel] = {}

    def attach(self, address: str, link: LinkProfile) -> None:
        if link != LinkProfile():
            self._channels[address] = _Channel(link)

    def delays(self, message: Publish) -> list[float]:
        if not self._channels:
            return [LATENCY]
        address, lane = topics.parse(message.topic)
        if (channel := self._channels.get(address)) is None:
            return [LATENCY]
        link, upward = channel.link, lane in UPWARD
        bits = 8 * cost.billed_publish(message.topic, len(message.payload))
        sending = bits / (1000 * (link.up_kbps if upward else link.down_kbps))
        channel.free_at[upward] = max(channel.free_at[upward], self.now) + sending
        if link.loss and self.chance.random() < link.loss:
            return []
        return [channel.free_at[upward] - self.now + link.latency]
