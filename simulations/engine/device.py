"""A device under a scenario's conditions. While it is idle, its state may lie on disk."""

import math
import pickle
import random
from collections import OrderedDict
from functools import partial

from aggregator import core as aggregator
from covey.events import Overhead, Publish, Received, Tick
from covey.wire import cost
from edge_agent import core as agent
from edge_agent.core import Agent
from edge_agent.jobs.work import Fit, Work
from edge_agent.session.identity import Identity
from simulations.engine.bench import Bench, Post, View
from simulations.engine.network import Network
from simulations.engine.packing import Packer
from simulations.engine.vault import Vault, VaultStore
from simulations.engine.workshop import Ticket, Workshop
from simulations.fleet.distortions import spoiled
from simulations.fleet.scenario import Conditions
from simulations.virtual import START, WORK_SECONDS, AgentHost

AWAKE_DEVICES = 16_384
DAY = 86400.0
_DROPOUT_SECONDS = 600.0


class Site:
    """What all the devices of a run have in common. It puts the longest idle to sleep."""

    def __init__(self, world: Network, bench: Bench, workshop: Workshop, vault: Vault) -> None:
        self.world, self.bench, self.workshop, self.vault = world, bench, workshop, vault
        self.packer = Packer(bench.runtime.memo, bench, bench.runtime, vault)
        self.awake: OrderedDict[Device, None] = OrderedDict()

    def touch(self, device: "Device") -> None:
        if device in self.awake:
            self.awake.move_to_end(device)
            return
        device.wake()
        self.awake[device] = None
        while len(self.awake) > AWAKE_DEVICES:
            self.awake.popitem(last=False)[0].sleep()


class Device(AgentHost):
    world: Network

    def __init__(self, site: Site, name: str, index: int, conditions: Conditions) -> None:
        """`index` is that of its data."""
        super().__init__(site.world, VaultStore(site.vault))
        self.name, self.index, self.conditions, self._site = name, index, conditions, site
        self.post = Post(name, self.view(honest=False))
        self.lent: Ticket | None = None
        self.billed = 0
        self.gone = False
        self._asleep: int | None = None
        self._outages = 0
        self._seconds = _drawn(conditions.work_seconds, self.world.chance)

    @property
    def days(self) -> float:
        return (self.world.now - START) / DAY

    def view(self, *, honest: bool) -> View:
        flips = self.conditions.fault == "flip_labels" and not honest
        view = View(self._site.bench, self.index, self.conditions.drift, flips)
        view.days = self.days
        return view

    def start(self, identity: Identity) -> None:
        chance = random.Random(f"{self.world.seed} {self.name}")
        scheme, memo = self.world.scheme, self.world.memo
        self.core = Agent(identity, self.store, chance, self.now, scheme=scheme, memo=memo)
        self.world.attach(self.core.session.address, self.conditions.link)
        if self.conditions.hours_per_day < 24:
            dawn = self.world.now - self.world.chance.uniform(0, DAY)
            self._outages += dawn + 3600 * self.conditions.hours_per_day <= self.world.now
            self._begin_day(dawn)
        self.feed(Tick())

    def feed(self, event: aggregator.Event | agent.Event) -> None:
        if self.gone:
            return
        self._site.touch(self)
        if isinstance(event, Received):
            self.billed += cost.billed_publish(event.topic, len(event.payload))
        elif isinstance(event, Overhead):
            self.billed += event.billed
        super().feed(event)

    def apply(self, effect: aggregator.Effect | agent.Effect) -> None:
        if isinstance(effect, Work):
            self._begin(effect)
            return
        if isinstance(effect, Publish) and self.subscribed:
            self.billed += cost.billed_publish(effect.topic, len(effect.payload))
        super().apply(effect)

    def _begin(self, work: Work) -> None:
        ticket, training = self._site.workshop.issue(self, work, self.days), isinstance(work, Fit)
        seconds = self._seconds if training else min(self._seconds, WORK_SECONDS)
        self.world.after(seconds, partial(self._finish, ticket))
        dropout = self.conditions.dropout
        if training and dropout and self.world.chance.random() < dropout:
            self.world.after(0, partial(self._outage, 1))
            self.world.after(_DROPOUT_SECONDS, partial(self._outage, -1))

    def _finish(self, ticket: Ticket) -> None:
        self.feed(spoiled(self._site.workshop.collect(ticket), self.conditions.fault))

    def wanted_topic(self) -> str | None:
        return None if self._outages else super().wanted_topic()

    def _outage(self, change: int) -> None:
        self._outages += change
        self.feed(Tick())

    def _begin_day(self, dawn: float) -> None:
        """Its link is up from its own dawn, for its hours."""
        if not self.gone:
            if (dusk := dawn + 3600 * self.conditions.hours_per_day) > self.world.now:
                self.world.at(dusk, partial(self._outage, 1))
            self.world.at(dawn + DAY, partial(self._outage, -1))
            self.world.at(dawn + DAY, partial(self._begin_day, dawn + DAY))

    def leave(self) -> None:
        """For good, and with no goodbye."""
        self._site.touch(self)
        if self.lent:
            self._site.workshop.collect(self.lent)
        self.subscribe(None)
        self.post.swap(None)
        assert isinstance(self.store, VaultStore)
        self.store.wipe()
        self.gone = True
        del self._site.awake[self], self.core, self.post, self.store

    def sleep(self) -> None:
        if self.lent:
            self._site.workshop.collect(self.lent)
        try:
            packed = self._site.packer.pack((self.core, self.post, self.store), leaving=False)
        except (pickle.PicklingError, TypeError):
            return  # It holds what can't be pickled, such as a key in OpenSSL, so it stays.
        self._asleep = self._site.vault.bury(packed)
        del self.core, self.post, self.store

    def wake(self) -> None:
        if self._asleep is not None:
            vault = self._site.vault
            self.core, self.post, self.store = self._site.packer.unpack(vault.fetch(self._asleep))
            vault.drop(self._asleep)
            self._asleep = None


def _drawn(ends: tuple[float, float], chance: random.Random) -> float:
    """A range is spread evenly over its logarithm, as hardware generations are."""
    return ends[0] if ends[0] == ends[1] else math.exp(chance.uniform(*map(math.log, ends)))
