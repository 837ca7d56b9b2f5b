"""The agent's core: a session and its jobs. Events in, effects out, and no I/O."""

import math
import random
from dataclasses import dataclass
from functools import partial

from covey.events import Connected, LinkEvent, Publish, Received, Save, Tick
from covey.memo import NO_MEMO, Memo
from covey.state.records import Records, Store
from covey.wire.envelope import ED25519, Ed25519, Signer
from covey.wire.peers import sender_of
from covey.wire.topics import Lane, site_topic
from edge_agent.jobs.held import HeldJobs, JobEffect
from edge_agent.jobs.run import DeviceJobRun
from edge_agent.jobs.work import ForJob, JobEvent
from edge_agent.session.identity import Identity
from edge_agent.session.session import Forgotten, Session
from edge_agent.session.trust import DeviceTrust, Trusted


@dataclass(frozen=True, slots=True)
class Leave:
    """An event: the agent is about to stop."""


Event = LinkEvent | Tick | Leave | JobEvent | ForJob
Effect = Save | Trusted | Publish | Forgotten | JobEffect


class Agent:
    """`scheme` and `memo` are for the simulator, which has cheaper ones to hand in."""

    def __init__(
        self,
        identity: Identity,
        store: Store,
        chance: random.Random,
        now: float,
        survey_every: float = math.inf,
        *,
        scheme: Ed25519 = ED25519,
        memo: Memo = NO_MEMO,
    ) -> None:
        self._records, signer = Records(store), Signer(identity.secret, scheme)
        self.trust = trust = DeviceTrust(identity.trusted, scheme)
        make = partial(DeviceJobRun, identity, trust, signer, survey_every, memo, chance)
        self.jobs = HeldJobs(self._records, make)
        self.session = Session(identity, trust, signer, self.jobs, self._records, chance, now)

    @property
    def run(self) -> DeviceJobRun:
        """Its first job."""
        return next(iter(self.jobs.runs.values()))

    @property
    def site_topics(self) -> tuple[str, ...]:
        """What it subscribes to at its site's broker. With none, it does not connect to that."""
        if not self.jobs.has_peers:
            return ()
        return site_topic(self.trust.token.fleet), self.session.enrolment.topic(Lane.SITE)

    @property
    def wake_at(self) -> float:
        return min(self.session.wake_at, self.jobs.wake_at)

    def handle(self, event: Event, now: float) -> list[Effect]:
        """After each event, the device moves towards what its latest orders want."""
        session, jobs = self.session, self.jobs
        if isinstance(event, Connected):
            jobs.on_connected()
        if isinstance(event, LinkEvent):
            session.take(event, now)
            if isinstance(event, Received) and sender_of(event.payload):
                jobs.take(event, now)
        elif isinstance(event, Leave):
            session.hang_up(0, now)
        elif not isinstance(event, Tick):
            jobs.take(event, now)
        session.fetch(now)
        jobs.advance(now, session.is_fetching)
        if jobs.take_wish_to_call() and session.schedule.acknowledged:
            session.schedule.call_now(now)
        work = session.pass_on(jobs.drain(), now)
        session.speak(now)
        # A job's model goes before its records, or a power cut could leave it serving for ever.
        saves: list[Effect] = [*jobs.drain_dropped(), *self._records.drain(), *self.trust.drain()]
        return [*saves, *session.drain(), *work]
