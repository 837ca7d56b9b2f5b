"""Gateways in virtual time. They share the world's one broker, each with its own topics."""

import dataclasses
import random

from aggregator.brokers.choice import BrokerLocation
from covey.events import Connected, Disconnected, Received
from edge_agent.session.identity import Identity
from edge_agent.session.trust import Trusted
from edge_gateway.core import FromUplink, Gateway, ToUplink
from simulations.virtual import AggregatorHost, Host


class _Uplink(Host):
    def __init__(self, gateway):
        super().__init__(gateway.world)
        self.gateway = gateway

    def feed(self, event):
        self.gateway.feed(FromUplink(event))


class GatewayHost(AggregatorHost):
    def __init__(self, above, name, tags=None, worker=False):
        super().__init__(above.world, None)
        self.secret = self.world.secret(f"site {name}")
        token = above.token(gateway=True, worker=worker)
        self.identity = Identity(name, self.world.secret(name), token, tags or {})
        self.uplink, self.cut = _Uplink(self), False
        self.notices = []
        self.on_notice = lambda notice: self.notices.append(notice.text)
        self._chance = random.Random(name)
        _own_topics_only(above)
        _own_topics_only(self)
        self.start()

    def start(self):
        self.core = Gateway(self.identity, self.secret, self.store, self._chance, self.now)
        self.core.offer(BrokerLocation("virtual"))
        self.uplink.subscribe(None)
        self.subscribe("aggregator")
        self.feed(Connected())

    def apply(self, effect):
        if isinstance(effect, Trusted):
            self.identity = dataclasses.replace(self.identity, trust=effect.trust)
        elif not isinstance(effect, ToUplink):
            super().apply(effect)
        elif self.uplink.subscribed:
            super().apply(effect.message)

    def cut_uplink(self, cut):
        self.cut = cut
        self.settle()

    def settle(self):
        agent = self.core.uplink
        topic = agent.session.inbox if agent.session.schedule.awake and not self.cut else None
        if topic == self.uplink.subscribed:
            super().settle()
        else:
            self.uplink.subscribe(topic)
            self.uplink.feed(Connected() if topic else Disconnected())


def _own_topics_only(host):
    def feed(event):
        fleet = event.topic.split("/")[1] if isinstance(event, Received) else None
        if fleet in (None, host.core.fleet.state.id):
            type(host).feed(host, event)

    host.feed = feed
