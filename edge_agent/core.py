"""The agent's core: a session and its job. Events in, effects out, and no I/O."""

import math
import random
from dataclasses import dataclass

from covey.events import Connected, LinkEvent, Notice, Publish, Save, Tick
from covey.memo import NO_MEMO, Memo
from covey.state.records import Records, Store
from covey.wire.envelope import ED25519, Ed25519, Signer
from edge_agent.jobs.models import FollowedPath
from edge_agent.jobs.run import DeviceJobRun
from edge_agent.jobs.work import JobEvent, Work
from edge_agent.session.identity import Identity
from edge_agent.session.session import Session


@dataclass(frozen=True, slots=True)
class Leave:
    """An event: the agent is about to stop."""


Event = LinkEvent | Tick | Leave | JobEvent
Effect = Save | Publish | Notice | Work | FollowedPath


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
        self.run = DeviceJobRun(identity, signer, self._records, survey_every, memo)
        self.session = Session(identity, signer, self.run, self._records, chance, now)

    @property
    def wake_at(self) -> float:
        return min(self.session.wake_at, self.run.wake_at)

    def handle(self, event: Event, now: float) -> list[Effect]:
        """After each event, the device moves towards what its latest order wants."""
        session, run = self.session, self.run
        if isinstance(event, Connected):
            run.on_connected()
        if isinstance(event, LinkEvent):
            session.take(event, now)
        elif isinstance(event, Leave):
            session.hang_up(0, now)
        elif not isinstance(event, Tick):
            run.take(event, now)
        session.fetch(now)
        run.advance(now, fetching=session.fetching)
        session.speak(now)
        return [*self._records.drain(), *session.drain(), *run.drain()]
