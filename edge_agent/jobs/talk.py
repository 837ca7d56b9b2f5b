"""What a device's job says to other devices, and the model of its own that comes of that."""

import math
import random

from covey.algorithms import algorithm_of
from covey.algorithms.gossip import own_model
from covey.algorithms.peer import precise_bytes
from covey.codec import Vector, from_bytes
from covey.events import Connected, Disconnected, LinkEvent, Notice, Publish, Received, ToSite
from covey.faults import Code, Fault
from covey.job import Job
from covey.state.records import Records
from covey.wire.instructions import Train
from covey.wire.messages import Order, Release, Verdict
from edge_agent.jobs.directory import Directory
from edge_agent.jobs.models import ModelStore
from edge_agent.jobs.neighbours import NeighbourTalk
from edge_agent.jobs.outbox import Outbox
from edge_agent.jobs.site import SiteRounds
from edge_agent.jobs.site_progress import SiteProgress, Uplink
from edge_agent.jobs.work import Fit, ModelVersion

TalkEffect = Publish | ToSite | Notice


class Talk:
    """In a job with neither a graph nor peers, it does nothing."""

    def __init__(
        self,
        directory: Directory,
        models: ModelStore,
        outbox: Outbox,
        records: Records,
        chance: random.Random,
        *,
        shares: bool,
    ) -> None:
        self.directory, self._models, self._outbox, self._chance = directory, models, outbox, chance
        self.neighbours = NeighbourTalk(directory, records, shares=shares)
        self.progress, self._uplink = SiteProgress(records, models), Uplink()
        self.site: SiteRounds | None = None
        """While its uplink is down."""
        self.wake_at, self.wants_hello, self._at_site = math.inf, False, False
        self._effects: list[TalkEffect] = []

    @property
    def has_peers(self) -> bool:
        return self._models.has_peers

    @property
    def notices(self) -> tuple[Fault, ...]:
        return (Fault(Code.NO_SITE_BROKER),) if not self._at_site and self.has_peers else ()

    @property
    def has_progress(self) -> bool:
        """Of its site's, that it has not sent."""
        return bool(self.progress.state.rounds) and not self.progress.is_all_in(self._outbox.answer)

    def own_weights(self) -> Vector | None:
        job = self._models.job
        if not (job and algorithm_of(job).has_own_model(job)):
            return None
        if self.has_peers:
            return self.progress.weights if self.progress.state.rounds else None
        own = own_model(self._outbox.memory())
        return from_bytes(own.weights) if own else None

    def on_order(self, order: Order) -> None:
        """Before the outbox takes its receipt."""
        if self.site:
            self._leave_site("its uplink is back")
        self._uplink.on_order(has_work=order.instruction is not None)
        answer, receipt = self._outbox.answer, order.receipt
        verdict = receipt.verdict if answer and receipt and receipt.id == answer.id else None
        if verdict in (Verdict.ACCEPTED, Verdict.REJECTED) and self.progress.is_all_in(answer):
            self.progress.settle()
            how = "took" if verdict is Verdict.ACCEPTED else "has had, or refuses,"
            self._effects.append(Notice(f"the aggregator {how} what the site learned by itself"))

    def _leave_site(self, why: str) -> None:
        self._effects += [*(self.site.effects if self.site else ()), Notice(why)]
        self.site = None

    def on_contacts(self, content: bytes) -> None:
        self.directory.take(content)
        self.neighbours.on_contacts()

    def on_site_link(self, event: LinkEvent, now: float) -> None:
        if isinstance(event, Connected | Disconnected):
            self._at_site = isinstance(event, Connected)
        elif isinstance(event, Received) and self.site:
            self.site.hear(event, now)

    def answers(self, round: Train, job: Job, examples: int) -> bool:
        """True if the site's progress is its answer. That waits for a round with room for it."""
        if not self.has_peers:
            return False
        self.progress.on_round(round)
        state, codec = self.progress.state, self._models.revisions.codec
        if not state.rounds or round.update_bytes < precise_bytes(job, codec.size):
            return False
        payload = codec.encode(self.progress.change, round.update_bytes)
        self._outbox.put_site_update(round, payload, examples, self.progress.loss, state)
        return True

    def advance(self, job: Job | None, live: Release, now: float, *, fit: bool) -> None:
        if not (job and job.graph.readings):
            self.neighbours.forget_readings()
        if self.site and self.site.is_outdated:
            self._leave_site("what it has of its site's progress is from an earlier outage")
            self.progress.settle()
        if not (job and self.has_peers and self.directory.contacts.certificate):
            self.site, self.wake_at = None, math.inf
            return
        self.wants_hello |= self._uplink.should_ask(job, now)
        down = self._uplink.is_down(job, now)
        if down and not self.site and self.progress.begin((live.revision, live.weights)):
            self.site = SiteRounds(job, self.directory, self.progress, self._chance)
            self._effects.append(Notice("its uplink is down, so it trains on with its site", True))
        if self.site:
            self.site.advance(now, fit=fit)
        self.wake_at = (
            self.site.wake_at if self.site else math.inf if down else self._uplink.next_at(job)
        )

    def site_work(self, job: Job) -> Fit | None:
        if not (self.site and (round := self.site.to_train())):
            return None
        revision = self._models.revisions[self.progress.revision]
        return Fit(round, job, ModelVersion(revision, self.progress.weights))

    def drain(self) -> list[TalkEffect]:
        if not (self._effects or self.neighbours.effects or self.site):
            return []
        effects = [
            *self._effects,
            *self.neighbours.effects,
            *(self.site.effects if self.site else ()),
        ]
        self._effects, self.neighbours.effects = [], []
        if self.site:
            self.site.effects = []
        return effects
