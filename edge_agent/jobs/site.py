"""A device's rounds with the others at its site, while its uplink is down.

    in touch → silence → an unanswered hello → on its own: beacons, rounds → an order → in touch

On its own, a device sends a beacon at each beat while a round is due. Whoever is behind copies the
furthest state. The lowest address then names an *attempt* and its members, who train and
all-reduce. An attempt ends when a member has not shown it for three beats, and the next is among
those who are left. A lost piece is asked for at the next beat.
Only a finished round is stored.
"""

import contextlib
import math
import random
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from covey.algorithms.algorithm import Change
from covey.algorithms.peer import AllReduce, Shard
from covey.codec import LARGEST_CHANGE, Vector, from_bytes, to_bytes, weights_id
from covey.errors import GarbageError
from covey.events import Notice, Received, ToSite
from covey.job import Job
from covey.plan import learning_rate
from covey.wire.instructions import Train
from covey.wire.peers import (
    BEACON,
    MOST_PEERS,
    PIECE_BYTES,
    Beacon,
    Missing,
    PieceKind,
    SitePiece,
    SiteState,
)
from covey.wire.topics import Lane
from edge_agent.jobs.directory import Directory
from edge_agent.jobs.site_progress import SiteProgress

BEAT_SECONDS = 5.0
_GONE_SECONDS = 3 * BEAT_SECONDS
_MOST_ASKED = 256
_MOST_EARLY = 1024


@dataclass
class _Attempt:
    id: bytes
    members: tuple[str, ...]
    exchange: AllReduce
    give_up_at: float
    shown: dict[str, float]
    """When each other member last showed that it is in it."""
    trained: bool = False


@dataclass
class _Copying:
    source: str
    state: SiteState
    pieces: dict[int, bytes] = field(default_factory=dict)


def _rank(state: SiteState) -> tuple[object, ...]:
    """Progress is never given up for none, unless training has been reset since."""
    return state.restart, state.rounds > 0, state.after, state.rounds, state.id, state.outage


def _is_sound(vector: Vector) -> bool:
    start, weights, velocity = np.split(vector, 3)
    with np.errstate(over="ignore", invalid="ignore"):
        return bool((np.abs([weights - start, velocity]) < LARGEST_CHANGE).all())


def _is_among(state: SiteState, settled: Iterable[tuple[bytes, int]]) -> bool:
    return any(state.outage == outage and 0 < state.rounds <= rounds for outage, rounds in settled)


class SiteRounds:
    """All that it knows of its peers is dropped when the uplink is back."""

    def __init__(
        self, job: Job, directory: Directory, progress: SiteProgress, chance: random.Random
    ) -> None:
        self._job, self._directory, self._progress, self._chance = job, directory, progress, chance
        self._me, self._now = directory.address, 0.0
        self._peers: dict[str, tuple[float, Beacon]] = {}
        self._attempt: _Attempt | None = None
        self._ended = b""
        self._copying: _Copying | None = None
        self._early: dict[tuple[str, SitePiece], None] = {}
        """Pieces of an attempt that it has yet to start."""
        self._sent: dict[bytes, dict[tuple[str, PieceKind, int], SitePiece]] = {}
        """By attempt: this one and the last."""
        self._change: tuple[SiteState, Change] | None = None
        self._due_since = self._beat_at = math.inf
        self._replied_at = self._rest_until = -math.inf
        self.wake_at, self.is_outdated = 0.0, False
        """The latter once a peer shows that this device's progress has been settled, or reset."""
        self.effects: list[ToSite | Notice] = []

    # Hearing.

    def hear(self, event: Received, now: float) -> None:
        with contextlib.suppress(GarbageError):
            if event.payload[:1] == BEACON:
                self._on_beacon(*self._directory.admit(event), now)
                return
            sender, message = self._directory.open(Lane.SITE, event)
            if isinstance(message, Missing):
                self._send_again(sender, message)
            elif isinstance(message, SitePiece):
                self._on_piece(sender, message)

    def _on_beacon(self, sender: str, beacon: Beacon, now: float) -> None:
        state = self._progress.state
        if beacon.revision != self._progress.revision_id:
            return
        was_reset = state.rounds > 0 and state.restart < beacon.state.restart
        self.is_outdated |= was_reset or _is_among(state, beacon.settled)
        outdated = _is_among(beacon.state, self._progress.settled)
        if not outdated:
            self._peers[sender] = now, beacon
        if (attempt := self._attempt) and beacon.attempt == attempt.id and sender in attempt.shown:
            attempt.shown[sender] = now
        if beacon.due and not outdated and _rank(beacon.state) >= _rank(state):
            self._progress.hurry(now)
        idle = self._due_since == math.inf and now >= self._replied_at + BEAT_SECONDS
        if idle and (outdated or _rank(beacon.state) < _rank(state)):
            self._replied_at = now
            self._announce()

    def _on_piece(self, sender: str, piece: SitePiece) -> None:
        attempt, copying = self._attempt, self._copying
        if copying and (sender, piece.of) == (copying.source, copying.state.id):
            if piece.index in self._lacking():
                copying.pieces[piece.index] = piece.payload
        elif attempt and piece.of == attempt.id:
            shard = Shard(piece.part, piece.index, piece.payload, piece.examples)
            self._send_shards(attempt.id, attempt.exchange.take(sender, shard))
        elif piece.of not in self._sent and len(self._early) < _MOST_EARLY:
            self._early[sender, piece] = None

    def _send_again(self, to: str, asked: Missing) -> None:
        sent, content = self._sent.get(asked.of, {}), to_bytes(self._progress.vector)
        for part, index in dict.fromkeys(asked.pieces):
            if part is PieceKind.STATE and asked.of == self._progress.state.id:
                payload = content[index * PIECE_BYTES : (index + 1) * PIECE_BYTES]
                self._send(to, SitePiece(asked.job, asked.of, part, index, payload))
            elif piece := sent.get((to, part, index)):
                self._send(to, piece)

    # Speaking.

    def _send(self, to: str, message: SitePiece | Missing) -> None:
        with contextlib.suppress(GarbageError):  # It has yet to hear that one's beacon.
            self.effects.append(ToSite(self._directory.seal(to, Lane.SITE, message)))

    def _send_shards(self, attempt: bytes, shards: Iterable[tuple[str, Shard]]) -> None:
        for to, shard in shards:
            piece = SitePiece(self._directory.job, attempt, *shard)
            self._sent[attempt][to, shard.part, shard.number] = piece
            self._send(to, piece)

    def _ask(self, to: str, of: bytes, pieces: list[tuple[PieceKind, int]]) -> None:
        if pieces:
            self._send(to, Missing(self._directory.job, of, tuple(pieces[:_MOST_ASKED])))

    def _announce(self) -> None:
        attempt, progress, directory = self._attempt, self._progress, self._directory
        assert directory.contacts.certificate is not None
        beacon = Beacon(
            directory.job,
            directory.contacts.certificate,
            progress.revision_id,
            progress.state,
            self._due_since < math.inf,
            attempt.id if attempt else b"",
            attempt.members if attempt and attempt.members[0] == self._me else (),
            progress.settled,
        )
        self.effects.append(ToSite(directory.announce(beacon)))

    # Acting.

    def advance(self, now: float, *, fit: bool) -> None:
        """Unless it is `fit` to train, it is silent, and the others go on without it."""
        self._now, progress = now, self._progress
        self._peers = {k: x for k, x in self._peers.items() if now - x[0] < _GONE_SECONDS}
        self._finish_attempt()
        due_at = max(progress.due_at(self._job, now), self._rest_until) if fit else math.inf
        if now < due_at:
            self._attempt, self._due_since, self.wake_at = None, math.inf, due_at
            return
        if self._due_since == math.inf:
            self._due_since = self._beat_at = now
        beats = now >= self._beat_at
        self._catch_up(again=beats)
        self._join_attempt()
        if beats:
            self._beat_at = now + BEAT_SECONDS
            self._announce()
            self._ask_for_shards()
        self.wake_at = now if self._attempt and self._attempt.exchange.is_done else self._beat_at

    def _ask_for_shards(self) -> None:
        if (attempt := self._attempt) and attempt.trained:
            for member in attempt.shown:
                self._ask(member, attempt.id, attempt.exchange.missing(member))

    def _finish_attempt(self) -> None:
        if (attempt := self._attempt) is None:
            return
        if attempt.exchange.is_done:
            self._progress.step(attempt.exchange.mean(), attempt.id, self._job, self._now)
            text = f"round {self._progress.state.rounds}, among {len(attempt.members)} device(s)"
            self.effects.append(Notice(f"the site has finished its {text}"))
        elif self._now < min(
            [attempt.give_up_at, *(x + _GONE_SECONDS for x in attempt.shown.values())]
        ):
            return
        else:
            self.effects.append(Notice("a device left the site's round, which starts again", True))
        self._attempt, self._ended = None, attempt.id

    def _lacking(self) -> list[int]:
        count = -(-self._progress.vector.nbytes // PIECE_BYTES)
        return [x for x in range(count) if self._copying and x not in self._copying.pieces]

    def _catch_up(self, *, again: bool) -> None:
        states = ((_rank(beacon.state), sender) for sender, (_, beacon) in self._peers.items())
        rank, source = max(states, default=(_rank(SiteState()), ""))
        if self._attempt or rank <= _rank(self._progress.state):
            self._copying = None
            return
        state = self._peers[source][1].state
        if not self._copying or (self._copying.source, self._copying.state) != (source, state):
            self._copying, again = _Copying(source, state), True
        if lacking := self._lacking():
            self._ask(source, state.id, [(PieceKind.STATE, index) for index in lacking] * again)
            return
        content = b"".join(piece for _, piece in sorted(self._copying.pieces.items()))
        sound = len(content) == self._progress.vector.nbytes
        if sound and weights_id(vector := from_bytes(content)) == state.id and _is_sound(vector):
            self._progress.adopt(state, vector)
            self._copying = None
        else:
            self._copying.pieces.clear()

    def _join_attempt(self) -> None:
        members = tuple(sorted([self._me, *self._peers]))
        # A larger site works in groups, each of which copies the furthest one's state.
        at = members.index(self._me) // MOST_PEERS * MOST_PEERS
        leader, *_ = members = members[at : at + MOST_PEERS]
        if self._copying or self._progress.due_at(self._job, self._now) > self._now:
            return
        if leader != self._me:
            plan = self._peers[leader][1]
            known = self._ended, self._attempt and self._attempt.id
            fits = plan.state == self._progress.state and self._me in plan.members
            if fits and plan.attempt not in known:
                self._begin(plan.attempt, plan.members)
        elif not self._attempt and self._now >= self._due_since + 2 * BEAT_SECONDS:
            self._begin(self._chance.randbytes(8), members)
            self._announce()

    def _begin(self, id: bytes, members: tuple[str, ...]) -> None:
        exchange = AllReduce(self._job, len(self._progress.weights), members, self._me)
        shown = {each: self._now for each in members if each != self._me}
        self._attempt = _Attempt(id, members, exchange, self._now + self._job.train.deadline, shown)
        self._sent = dict([*self._sent.items()][-1:]) | {id: {}}
        early, self._early = self._early, {}
        for sender, piece in (each for each in early if each[1].of == id):
            with contextlib.suppress(GarbageError):
                self._on_piece(sender, piece)
        self._scatter()

    # Training.

    def to_train(self) -> Train | None:
        """The seeds of its first round are those of the round that the aggregator left open."""
        if self._attempt is None or self._attempt.trained:
            return None
        state, job = self._progress.state, self._job
        rate = learning_rate(job.optimiser, state.rounds + 1, job.peer.rounds)
        return Train(0, state.after + state.rounds, state.id, rate, 0)

    def on_trained(self, round: Train, change: Change | None, now: float) -> None:
        """With no change, as after a fault, it stays away for a deadline."""
        if change is None or not (np.abs(change.delta) < LARGEST_CHANGE).all():
            self._rest_until = now + self._job.train.deadline
        elif round.weights == self._progress.state.id:
            self._change = self._progress.state, change
            self._progress.on_trained(change.loss)
            self._scatter()

    def _scatter(self) -> None:
        attempt, (state, change) = self._attempt, self._change or (None, None)
        if attempt and change and state == self._progress.state and not attempt.trained:
            attempt.trained = True
            self._send_shards(attempt.id, attempt.exchange.scatter(change.delta, change.examples))
