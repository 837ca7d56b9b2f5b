"""FedAvg whose rounds go on at a site while its uplink is down, by all-reduce among its devices.

The weights are cut into shards, and each member owns some. In the *reduce-scatter*, every member
sends each shard of its change to the owner, who takes the mean. In the *all-gather*, the owner
sends that to every member. So each sends about two changes' worth, however many they are
(Patarasuk and Yuan, 2009). `edge_agent/jobs/site.py` forms the group.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from covey.algorithms.algorithm import RoundAnswers, ServerState, Step
from covey.algorithms.fedavg import FedAvg
from covey.codec import LARGEST_CHANGE, Vector, from_bytes, sparse, to_bytes
from covey.errors import GarbageError
from covey.job import Job
from covey.job.aggregate import Aggregate
from covey.job.traits import Conflict, Need, Trait
from covey.tasks import task_of
from covey.wire.peers import PIECE_BYTES, PieceKind

_SHARD = PIECE_BYTES // 4
# A change that is never overshot keeps a running variance between two positive values.
_STYLE = sparse.Style(spacing=1.0, centred=False)


class Peer(FedAvg):
    """Both halves are FedAvg's, but for a round that has a site's progress."""

    title, section, talks = "peer all-reduce", "peer", True
    chosen_by = 'aggregate.mode = "peer" and no train.method'
    gives = FedAvg.gives | Trait.PEERS
    device_keys = (
        "optimiser.name",
        "optimiser.rate",
        "optimiser.schedule",
        "train.interval",
        "compression.ratio",
        "aggregate.momentum",
        "peer.after",
        "peer.rounds",
        "peer.serve",
    )
    implied = {"aggregate.mode": "peer"}

    def is_asked_for(self, table: Mapping[str, Any]) -> bool:
        given = table.get("aggregate")
        return isinstance(given, Mapping) and given.get("mode") == self.section

    def has_own_model(self, job: Job) -> bool:
        return job.peer.serve

    def needs(self, job: Job) -> Iterator[Need]:
        reason = "a site's devices see each other's updates, which {stage} can't hide"
        yield Need(Trait.EACH_ANSWER, reason, "Remove [privacy], or aggregate.mode.")
        if job.peer.serve:
            reason = 'the site\'s model must win on known answers, and the task "{task}" has none'
            yield Need(Trait.CLASSES | Trait.VALUES, reason, "Remove peer.serve.")

    def conflicts(self, job: Job) -> Iterator[Conflict]:
        usual = Aggregate(mode="peer")
        yield (
            replace(job.aggregate, cap=usual.cap, momentum=usual.momentum) != usual,
            "a site has only the mean and momentum, and no other rule, rate, optimiser or mode",
            'Leave only mode = "peer", and any cap or momentum, in [aggregate].',
        )
        for is_set, key, why in (
            (job.cohorts.tag, "[cohorts]", "a site's progress is of the fleet's model"),
            (
                job.link.disconnect,
                "link.disconnect",
                "a device must notice that its uplink is down",
            ),
        ):
            yield is_set, f"peer mode can't go with {key}: {why}", "Remove one of the two."
        yield (
            job.peer.serve
            and (job.personal.layers or task_of(job).has_band or not job.data.held_out),
            "peer.serve needs held-out windows, and a release that devices serve as it is",
            "Remove it, or remove [personal] and any quantiles, and hold some data out.",
        )

    def apply(self, state: ServerState, answers: RoundAnswers) -> Step:
        if not state.has_site_progress:
            return super().apply(state, answers)
        # Momentum would apply it again in each of the rounds that follow.
        plain = replace(state.job, aggregate=replace(state.job.aggregate, momentum=0.0))
        step = super().apply(dataclasses.replace(state, job=plain), answers)
        memory = {**step.memory, "velocity": np.zeros_like(state.weights)}
        return dataclasses.replace(step, memory=memory)


def precise_bytes(job: Job, size: int) -> int:
    """For a change that is sent once, with no residual: four bits a weight, unless lossless."""
    return 4 * size if job.compression.ratio == 1 else min(4 * size, 32 + size // 2)


def _encode(job: Job, values: Vector) -> bytes:
    budget = precise_bytes(job, len(values))
    return to_bytes(values) if budget == values.nbytes else sparse.encode(values, budget, _STYLE)


def _decode(payload: bytes, size: int) -> Vector:
    """Raises `GarbageError` unless it is a sound change."""
    if len(payload) == 4 * size:
        values = from_bytes(payload)
    else:
        values, found = np.zeros(size, np.float32), sparse.decode(payload, size)
        values[found.positions] = found.multiples * found.unit
    if not (np.abs(values) < LARGEST_CHANGE).all():
        raise GarbageError("a change is far too large to be sound")
    return values


class Shard(NamedTuple):
    """One member's change to some weights, or their mean."""

    part: PieceKind
    number: int
    payload: bytes
    examples: int = 0


class AllReduce:
    """One member's part in one round. Every member that finishes has the same bits."""

    def __init__(self, job: Job, size: int, members: Sequence[str], me: str) -> None:
        self._job, self._members, self._me = job, members, me
        count = len(members) * -(-size // (len(members) * _SHARD))
        ends = (size * each // count for each in range(count + 1))
        self._places = [slice(*pair) for pair in itertools.pairwise(ends)]
        self._changes: dict[int, dict[str, tuple[Vector, int]]] = {
            number: {} for number in range(count) if self._owner(number) == me
        }
        self._means: dict[int, Vector] = {}

    def _owner(self, number: int) -> str:
        return self._members[number % len(self._members)]

    @property
    def is_done(self) -> bool:
        return len(self._means) == len(self._places)

    def mean(self) -> Vector:
        """Of the members' changes, weighted by their examples."""
        return np.concatenate([mean for _, mean in sorted(self._means.items())])

    def scatter(self, change: Vector, examples: int) -> Iterator[tuple[str, Shard]]:
        """What to send, and to whom."""
        for number, place in enumerate(self._places):
            shard = Shard(PieceKind.SCATTER, number, _encode(self._job, change[place]), examples)
            yield from self._send(self._owner(number), shard)

    def _send(self, to: str, shard: Shard) -> Iterator[tuple[str, Shard]]:
        yield from self.take(to, shard) if to == self._me else [(to, shard)]

    def take(self, sender: str, shard: Shard) -> Iterator[tuple[str, Shard]]:
        """Raises `GarbageError` if it is unsound. One that is not awaited is ignored."""
        part, number, payload, examples = shard
        if not self._awaits(sender, part, number):
            return
        place = self._places[number]
        values = _decode(payload, place.stop - place.start)
        if part is PieceKind.GATHER:
            self._means[number] = values
            return
        self._changes[number][sender] = values, max(examples, 1)
        if len(self._changes[number]) == len(self._members):
            changes, counts = zip(*map(self._changes.pop(number).get, self._members), strict=True)
            mean = np.average(changes, 0, np.array(counts, float)).astype(np.float32)
            gathered = Shard(PieceKind.GATHER, number, _encode(self._job, mean))
            for member in self._members:
                yield from self._send(member, gathered)

    def _awaits(self, sender: str, part: PieceKind, number: int) -> bool:
        if part is PieceKind.GATHER:
            unknown = number < len(self._places) and number not in self._means
            return unknown and sender == self._owner(number)
        owed = number in self._changes and sender not in self._changes[number]
        return owed and part is PieceKind.SCATTER and sender in self._members

    def missing(self, sender: str) -> list[tuple[PieceKind, int]]:
        shards = itertools.product((PieceKind.SCATTER, PieceKind.GATHER), range(len(self._places)))
        return [each for each in shards if self._awaits(sender, *each)]
