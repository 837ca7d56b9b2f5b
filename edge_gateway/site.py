"""The gateway's core, made of the other two.

Upwards it is an ordinary agent's core. The work that an agent would give to its worker goes to the
`Relay`, which has the site's devices do it. Downwards it is a coordinator that opens no round and
makes no release of its own. Both keep their records in one store, so what leaves the site's poll
enters the agent's outbox in the same commit.
"""

import random
from dataclasses import dataclass

from msgspec.structs import replace

from aggregator.coordinator import Coordinator, Effect, Event
from covey.events import Connected, Disconnected, LinkEvent, Notice, Publish, Save, Tick
from covey.job import Job
from covey.job.data import Data
from covey.job.model import Model
from covey.state.records import Records, Store
from edge_agent.core import agent
from edge_agent.core.voice import Identity
from edge_agent.core.work import Leave
from edge_gateway.mirror import Mirror
from edge_gateway.relay import DEADLINE_SHARE, Relay

NO_JOB = Job(
    name="a gateway that has no job yet", data=Data(channels=("",)), model=Model(task="anomaly")
)
_SURVEY_SECONDS = 2.0
_PREFIX = "uplink/"


@dataclass(frozen=True, slots=True)
class FromUplink(Tick):
    event: LinkEvent | Leave


@dataclass(frozen=True, slots=True)
class ToUplink(Publish):
    pass


class _Corner:
    """The agent's part of the site's records."""

    def __init__(self, records: Records) -> None:
        self._records = records

    def get(self, key: str) -> bytes | None:
        return self._records.get_bytes(_PREFIX + key)

    def names(self, prefix: str) -> list[str]:
        return [key.removeprefix(_PREFIX) for key in self._records.names(_PREFIX + prefix)]

    def apply(self, save: Save) -> None:
        for key, value in save.writes.items():
            if value is None:
                self._records.delete(_PREFIX + key)
            else:
                self._records.put_bytes(_PREFIX + key, value)


class Site(Coordinator):
    def __init__(
        self, identity: Identity, secret: bytes, store: Store, chance: random.Random, now: float
    ) -> None:
        super().__init__(Records(store).get("job", Job) or NO_JOB, secret, store, now)
        context, facts, token = self.context, self.context.facts, identity.token
        facts.authority = token.authority or token.key
        # Tasks keep the numbers that they come with, so the site's own must lie far from those.
        facts.tasks = max(
            facts.tasks, (1 << 45) + (int.from_bytes(context.signer.public[:3]) << 20)
        )
        self.training.held = True
        self._corner = _Corner(context.records)
        self.uplink = agent.Agent(identity, self._corner, chance, now, _SURVEY_SECONDS)
        self._mirror = Mirror(context, self.uplink.holdings, self.rollout)
        self._relay = Relay(context, self.training, self.rollout)
        self._broker_up, self._brief = False, b""

    @property
    def wake_at(self) -> float:
        relay = self._relay.wake_at if self._connected else self.uplink.wake_at
        return min(super().wake_at, self.uplink.wake_at, relay)

    def handle(self, event: Event, now: float) -> list[Effect]:
        self.context.now = now
        if isinstance(event, FromUplink):
            self._tell_uplink(event.event)
        elif now >= self.uplink.wake_at:
            self._tell_uplink(Tick())
        if isinstance(event, Connected | Disconnected):
            self._broker_up = isinstance(event, Connected)
        if self.context.job == NO_JOB:  # Devices may enrol, but there is nothing to tell them.
            return super().handle(Tick() if isinstance(event, Connected) else event, now)
        if self._broker_up and not self._connected and not isinstance(event, Connected):
            self._on_connected()
        return super().handle(event, now)

    def _tell_uplink(self, event: agent.Event) -> None:
        context, events = self.context, [event]
        while events:
            effects = self.uplink.handle(events.pop(0), context.now)
            self._follow_uplink()
            for effect in effects:
                if isinstance(effect, Save):
                    self._corner.apply(effect)
                elif isinstance(effect, Publish):
                    context.effects.append(ToUplink(effect.topic, effect.payload))
                elif isinstance(effect, Notice):
                    context.notice(f"uplink: {effect.text}", warning=effect.warning)
                else:
                    events += self._relay.take(effect)
            self._mirror.catch_up()
        contact = self.uplink.contact
        lost = "the aggregator is out of reach; the site goes on with the release that it has"
        self.training.progress.waiting = "" if contact.acknowledged or not contact.awake else lost

    def _follow_uplink(self) -> None:
        holdings = self.uplink.holdings
        if holdings.job and holdings.setup != self._brief:
            self._brief, train = holdings.setup, holdings.job.train
            deadline = max(1.0, DEADLINE_SHARE * train.deadline)
            # The limits of the uplink are not those of the site's own network.
            train = replace(train, deadline=deadline, rounds=0)
            self._edit(replace(holdings.job, train=train, link=NO_JOB.link))

    def _advance(self) -> None:
        self._enrolment.advance()
        self._lines.advance()
        while True:
            outcomes = self._relay.advance()
            for outcome in outcomes:
                self._tell_uplink(outcome)
            self._analytics.advance()
            self._dispatch.advance()
            if not outcomes and not self.context.to_review:
                break
