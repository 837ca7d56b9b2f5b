"""A fleet in virtual time: the production cores and worker, on a simulated network and disk."""

import dataclasses
import functools
import hashlib
import heapq
import itertools
import math
import random
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from aggregator import core as aggregator
from aggregator.build import try_to_build
from aggregator.core import Aggregator
from aggregator.jobs.revising import Compile
from aggregator.tokens import token_for
from covey.data import Dataset
from covey.events import (
    Connected,
    Disconnected,
    FromSite,
    Notice,
    Overhead,
    Publish,
    Received,
    Save,
    Tick,
    ToSite,
)
from covey.job import Job
from covey.memo import NO_MEMO, Memo
from covey.state.records import MemoryStore, Records, Store
from covey.wire import cost, topics
from covey.wire.envelope import ED25519, Ed25519
from covey.wire.messages import Ticket
from covey.wire.token import Token
from edge_agent import core as agent
from edge_agent.core import Agent
from edge_agent.jobs.runtime import Runtime
from edge_agent.jobs.work import Dropped, ForJob, Work
from edge_agent.jobs.worker import Worker
from edge_agent.session.identity import Identity
from edge_agent.session.session import Forgotten
from edge_agent.session.trust import Trusted

START = 1_800_000_000.0
LATENCY = 0.05
SITE_LATENCY = 0.005
WORK_SECONDS = 0.5
UPWARD = frozenset({topics.Lane.JOIN.value, topics.Lane.UP.value})
_ROUNDING = 1e-6  # So that an alarm never rings a hair before the core's time.


def _ignore(notice: Notice) -> None:
    pass


@functools.cache
def _connection(topic_length: int) -> Overhead:
    return cost.connection(["c" * cost.CLIENT_ID_LENGTH], ("t" * topic_length,))


class World:
    """The clock and the broker. Subclasses of it and of the hosts add faults."""

    def __init__(self, seed: int, scheme: Ed25519 = ED25519, memo: Memo = NO_MEMO) -> None:
        self.seed, self.scheme, self.memo = seed, scheme, memo
        self.now = START
        self.subscribers: dict[str, list[Host]] = {}
        self._agenda: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()

    def secret(self, name: str) -> bytes:
        return hashlib.sha256(f"{self.seed} {name}".encode()).digest()

    def after(self, seconds: float, action: Callable[[], None]) -> None:
        self.at(self.now + seconds, action)

    def at(self, time: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._agenda, (max(time, self.now), next(self._order), action))

    def delays(self, message: Publish) -> list[float]:
        """The delay of each copy of the message that arrives."""
        return [LATENCY]

    def publish(self, message: Publish) -> None:
        for delay in self.delays(message):
            self.after(delay, partial(self._deliver, Received(message.topic, message.payload)))

    def _deliver(self, message: Received) -> None:
        upward = topics.parse(message.topic)[1] in UPWARD
        for host in list(self.subscribers.get("aggregator" if upward else message.topic, ())):
            host.feed(message)

    def publish_at(self, site: str, message: Publish) -> None:
        """On a site's own broker."""
        event = FromSite(Received(message.topic, message.payload))
        for host in self.subscribers.get(f"{site} {message.topic}", ()):
            for delay in self.site_delays(message):
                self.after(delay, partial(host.feed, event))

    def site_delays(self, message: Publish) -> list[float]:
        """As `delays`, for each device that subscribes."""
        return [SITE_LATENCY]

    def run(self, until: Callable[[], bool], seconds: float = math.inf) -> bool:
        """Go on until the condition holds; false if the time ran out first."""
        end = self.now + seconds
        while not until():
            if not self._agenda or self._agenda[0][0] > end:
                self.now = end if end < math.inf else self.now
                return False
            self.now, _, action = heapq.heappop(self._agenda)
            action()
        return True


class Host:
    """What a real shell does for a core: apply its effects, and wake it when it asks."""

    core: Aggregator | Agent

    def __init__(self, world: World, store: Store | None = None) -> None:
        self.world = world
        self.store = store or MemoryStore()
        self.on_notice: Callable[[Notice], None] = _ignore
        self.subscribed: str | None = None
        self.clock_error = 0.0
        self._alarm = math.inf

    @property
    def now(self) -> float:
        return self.world.now + self.clock_error

    def feed(self, event: aggregator.Event | agent.Event) -> None:
        for effect in self.core.handle(event, self.now):  # type: ignore[arg-type]
            self.apply(effect)
        self.settle()

    def apply(self, effect: aggregator.Effect | agent.Effect) -> None:
        match effect:
            case Save():
                self.store.apply(effect)
            case Publish() if self.subscribed:
                self.world.publish(effect)
            case Notice():
                self.on_notice(effect)

    def settle(self) -> None:
        if (wake_at := self.core.wake_at - self.clock_error + _ROUNDING) < self._alarm:
            self._alarm = wake_at
            self.world.at(wake_at, partial(self._ring, wake_at))

    def _ring(self, alarm: float) -> None:
        if alarm == self._alarm:
            self._alarm = math.inf
            self.feed(Tick())

    def subscribe(self, name: str | None) -> None:
        if self.subscribed:
            hosts = self.world.subscribers[self.subscribed]
            hosts.remove(self)
            if not hosts:
                del self.world.subscribers[self.subscribed]
        self.subscribed = name
        if name:
            self.world.subscribers.setdefault(name, []).append(self)


class AggregatorHost(Host):
    """Runs the aggregator's core, and compiles its model in place."""

    core: Aggregator

    def __init__(self, world: World, job: Job | None) -> None:
        super().__init__(world)
        self.job, self.secret = job, world.secret("aggregator")
        self._chance = random.Random(world.secret("entropy"))

    def start(self) -> None:
        self.core = Aggregator(
            self.job,
            self.secret,
            self.store,
            self.now,
            entropy=self._chance.randbytes,  # So that a seed gives one model.
            scheme=self.world.scheme,
            memo=self.world.memo,
        )
        self.subscribe("aggregator")
        self.feed(Connected())

    @property
    def records(self) -> Records:
        return Records(self.store)

    def token(
        self,
        serial: bytes = b"fleet",
        expires: int = 0,
        uses: int = 0,
        gateway: bool = False,
        worker: bool = False,
    ) -> Token:
        ticket, fleet = Ticket(serial, expires, uses, gateway or worker, worker), self.core.fleet
        return replace(
            token_for(fleet.state, fleet.keys, fleet.signer, self.secret, ticket), broker="virtual"
        )

    def apply(self, effect: aggregator.Effect | agent.Effect) -> None:
        if isinstance(effect, Compile):
            self.world.after(0, partial(self.feed, try_to_build(effect, len(self.core.runs))))
        else:
            super().apply(effect)


class AgentHost(Host):
    """Runs an agent's core, and connects and hangs up as its schedule says."""

    core: Agent
    site = ""
    """Those of one site share a local broker."""
    at_site: tuple[str, ...] = ()

    def apply(self, effect: aggregator.Effect | agent.Effect) -> None:
        if isinstance(effect, ToSite):
            self.world.publish_at(self.site, effect.message)
        else:
            super().apply(effect)

    def subscribe_at_site(self, topics: tuple[str, ...]) -> None:
        for name in self.at_site:
            self.world.subscribers[f"{self.site} {name}"].remove(self)
        self.at_site = topics
        for name in topics:
            self.world.subscribers.setdefault(f"{self.site} {name}", []).append(self)

    def wanted_topic(self) -> str | None:
        return self.core.session.inbox if self.core.session.schedule.awake else None

    def settle(self) -> None:
        if (topics := self.core.site_topics) != self.at_site:
            self.subscribe_at_site(topics)
            self.feed(FromSite(Connected() if topics else Disconnected()))
        topic = self.wanted_topic()
        if topic == self.subscribed:
            super().settle()
            return
        self.subscribe(topic)
        if topic:
            self.feed(_connection(len(topic)))
        self.feed(Connected() if topic else Disconnected())


class DeviceHost(AgentHost):
    """The plainest device, for tests and benchmarks: all in memory, and its work done in place."""

    def __init__(
        self,
        world: World,
        identity: Identity,
        open_data: Callable[[Job], Dataset],
        runtime: Runtime,
    ) -> None:
        super().__init__(world)
        self.identity = identity
        self._open_data, self._runtime = open_data, runtime
        self.workers: dict[int, Worker] = {}
        self.models: dict[int, bytes | None] = {}
        """The file that it serves for each job."""
        self.forgotten = False
        self.work_seconds, self.survey_every = WORK_SECONDS, math.inf
        self._chance = random.Random(f"{world.seed} {identity.name}")

    @property
    def model(self) -> bytes | None:
        return self.models.get(0)

    @property
    def worker(self) -> Worker:
        return self.worker_for(0)

    def worker_for(self, job: int) -> Worker:
        if job not in self.workers:
            swap, installed = partial(self.swap, job), partial(self.models.get, job)
            name = self.identity.name
            self.workers[job] = Worker(name, self._open_data, self._runtime, swap, installed)
        return self.workers[job]

    def start(self) -> None:
        self.core = Agent(
            self.identity,
            self.store,
            self._chance,
            self.now,
            self.survey_every,
            memo=self.world.memo,
        )
        self.subscribe(None)
        self.subscribe_at_site(())
        self.feed(Tick())

    def swap(self, job: int, model: bytes | None) -> None:
        self.models[job] = model

    def apply(self, effect: aggregator.Effect | agent.Effect) -> None:
        if isinstance(effect, Work):
            self.world.after(self.work_seconds, partial(self.finish, self.core, effect))
        elif isinstance(effect, Dropped):
            self.models.pop(effect.owner, None)
            self.workers.pop(effect.owner, None)
        elif isinstance(effect, Trusted):
            self.identity = dataclasses.replace(self.identity, trust=effect.trust)
        elif isinstance(effect, Forgotten):
            self.forgotten = True
            self.models.clear()
        else:
            super().apply(effect)

    def finish(self, owner: Agent, work: Work) -> None:
        if owner is self.core and not self.forgotten:
            self.feed(ForJob(work.owner, self.worker_for(work.owner).run(work)))
