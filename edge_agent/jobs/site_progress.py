"""What a device has stored of its site's rounds, and when it takes its uplink to be down."""

import math

import msgspec
import numpy as np
from msgspec.structs import replace

from covey.codec import Vector, from_bytes, to_bytes, weights_id
from covey.job import Job
from covey.state.records import Records
from covey.wire.answers import SiteUpdate
from covey.wire.instructions import Train
from covey.wire.peers import SETTLED_KEPT, SiteState
from edge_agent.jobs.models import ModelStore

_ANSWER_SECONDS = 30.0
_EMPTY = from_bytes(b"")


class _Stored(msgspec.Struct):
    last: Train | None = None
    """The aggregator's newest round that the device was told of."""
    state: SiteState = SiteState()
    settled: tuple[tuple[bytes, int], ...] = ()
    due_at: float = 0.0
    loss: float = 0.0
    """The device's own, in the site's last round."""


class SiteProgress:
    """It lasts until the aggregator has settled all of it."""

    def __init__(self, records: Records, models: ModelStore) -> None:
        self._records, self._models = records, models
        self._stored = records.get("site", _Stored) or _Stored()
        self.state, self.revision = self._stored.state, b""
        self.vector = (
            from_bytes(records.need_bytes("site weights")) if self.state.rounds else _EMPTY
        )
        """The weights that the site started from, those that it has reached, and its velocity."""

    @property
    def weights(self) -> Vector:
        return np.split(self.vector, 3)[1]

    @property
    def change(self) -> Vector:
        return self.weights - np.split(self.vector, 3)[0]

    @property
    def revision_id(self) -> bytes:
        return self._models.revisions[self.revision].id

    @property
    def loss(self) -> float:
        return self._stored.loss

    def on_trained(self, loss: float) -> None:
        self._stored.loss = loss

    @property
    def base(self) -> bytes:
        """The weights that it would start from, which the device must keep."""
        return self._stored.last.weights if self._stored.last else b""

    def on_round(self, round: Train) -> None:
        """Training that an operator has reset must not come back by way of a site."""
        self._stored.last = round
        if self.state.restart != round.restart:
            self.clear()
        self._records.put("site", self._stored)

    def begin(self, fallback: tuple[bytes, bytes]) -> bool:
        """From the last round's weights, or else that revision's. False if it holds neither."""
        models, last = self._models, self._stored.last
        starts = [(last.revision, last.weights)] if last else []
        for revision, weights in (*starts, fallback):
            if (
                models.has([revision], [weights])
                and models.revisions[revision].graph == models.revisions.graph
            ):
                self.revision = revision
                if not self.state.rounds:
                    start = models.weights(weights)
                    self.vector = np.concatenate([start, start, np.zeros_like(start)])
                    after, restart = (last.round, last.restart) if last else (0, 0)
                    self.state = SiteState(0, after, weights_id(self.vector), b"", restart)
                return True
        return False

    def due_at(self, job: Job, now: float) -> float:
        """Of its next round. The clock may have been set back since the last."""
        self._stored.due_at = min(self._stored.due_at, now + job.train.interval)
        return self._stored.due_at if self.state.rounds < job.peer.rounds else math.inf

    def hurry(self, now: float) -> None:
        self._stored.due_at = min(self._stored.due_at, now)

    def step(self, mean: Vector, attempt: bytes, job: Job, now: float) -> None:
        """As the aggregator's, with Nesterov's momentum for all but running statistics."""
        (start, weights, velocity), state = np.split(self.vector, 3), self.state
        momentum = np.float32(job.aggregate.momentum)
        velocity = self._models.revisions.codec.owed(momentum * velocity + mean)
        vector = np.concatenate([start, weights + mean + momentum * velocity, velocity])
        self._stored.due_at = now + job.train.interval
        outage, rounds = state.outage or attempt, state.rounds + 1
        self.adopt(replace(state, rounds=rounds, id=weights_id(vector), outage=outage), vector)

    def adopt(self, state: SiteState, vector: Vector) -> None:
        self.state, self.vector = state, vector
        if state.rounds:
            self._stored.state = state
            self._records.put("site", self._stored)
            self._records.put_bytes("site weights", to_bytes(vector))

    def is_all_in(self, update: object) -> bool:
        sent = isinstance(update, SiteUpdate) and (update.outage, update.rounds)
        return sent == (self.state.outage, self.state.rounds)

    @property
    def settled(self) -> tuple[tuple[bytes, int], ...]:
        return self._stored.settled

    def settle(self) -> None:
        """A device that has slept through this outage must not bring it into the next."""
        known = *self.settled, (self.state.outage, self.state.rounds)
        self._stored.settled = known[-SETTLED_KEPT:]
        self.clear()

    def clear(self) -> None:
        self.state, self.vector = SiteState(), _EMPTY
        self._stored = _Stored(self._stored.last, settled=self.settled)
        self._records.put("site", self._stored)
        self._records.delete("site weights")


class Uplink:
    """Silence may only mean that there is nothing to do, so after some a device says hello.

    Each hello that is answered doubles the next wait, up to a heartbeat.
    """

    def __init__(self) -> None:
        self._heard_at: float | None = None
        self._doublings, self._asked_at = 0, math.inf

    def on_order(self, *, has_work: bool) -> None:
        self._doublings = 0 if has_work else min(30, self._doublings + (self._asked_at < math.inf))
        self._heard_at, self._asked_at = None, math.inf

    def next_at(self, job: Job) -> float:
        """When it will ask, or give up waiting for the answer."""
        if self._asked_at < math.inf:
            return self._asked_at + min(job.peer.after, _ANSWER_SECONDS)
        wait = min(job.peer.after * 2**self._doublings, max(job.peer.after, job.link.heartbeat))
        return (self._heard_at or 0) + wait

    def should_ask(self, job: Job, now: float) -> bool:
        self._heard_at = self._heard_at or now
        if asks := self._asked_at == math.inf and now >= self.next_at(job):
            self._asked_at = now
        return asks

    def is_down(self, job: Job, now: float) -> bool:
        return self._asked_at < math.inf and now >= self.next_at(job)
