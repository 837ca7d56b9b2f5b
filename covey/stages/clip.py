"""Clipping: no update is longer than the round's bound, which is what noise is calibrated to."""

import dataclasses
from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from covey.algorithms.algorithm import Change
from covey.job import Job
from covey.job.traits import Need, Trait
from covey.privacy.ledger import read_ledger
from covey.privacy.projection import UpdateSum
from covey.stages.stage import Answered, DeviceHalf, EncodedUpdate, ServerHalf, Stage
from covey.wire.answers import Update
from covey.wire.instructions import Query, Train


def length_of(change: np.ndarray) -> float:
    return float(np.linalg.norm(change.astype(np.float64)))


class ClipDevice(DeviceHalf):
    """Shortens a change until what is sent is within the bound."""

    def encode(self, round: Train, change: Change, job: Job) -> EncodedUpdate:
        """What clipping cuts off is not owed, or the residual would grow in every round."""
        if not round.bound:
            return super().encode(round, change, job)
        shrink = min(1.0, round.bound / max(length_of(change.delta), 1e-30))
        while True:
            clipped = dataclasses.replace(change, delta=(change.delta * shrink).astype(np.float32))
            encoded = super().encode(round, clipped, job)
            # Quantising may lengthen it, and the bound is on what is sent.
            if (sent := length_of(clipped.delta - encoded.residual)) <= round.bound:
                return dataclasses.replace(encoded, clipped=shrink < 1)
            shrink *= 0.99 * round.bound / sent


class ClipServer(ServerHalf):
    """Tells devices the bound, and holds them to it."""

    def prepare(self, round: Train) -> Train:
        return replace(super().prepare(round), bound=read_ledger(self._setup.records).bound)

    def add_up(self, poll: Answered) -> UpdateSum:
        """Devices clip, but the guarantee to the rest must not hang on a faulty one's doing so."""
        round, codec = poll.exchange.subject, self._setup.revisions.codec
        assert isinstance(round, Train) and round.bound is not None
        total, count, loss, clipped = np.zeros(codec.size), 0, 0.0, 0
        for _, update in poll.answers():
            assert isinstance(update, Update) and isinstance(update.payload, bytes)
            change = codec.decode(update.payload).astype(np.float64)
            total += change * (round.bound / max(length_of(change), round.bound))
            count, loss, clipped = count + 1, loss + update.loss, clipped + update.clipped
        return UpdateSum(total, count, loss, 0.0, clipped)

    def sums(self, poll: Answered) -> Iterator[np.ndarray]:
        query = poll.exchange.subject
        for each in super().sums(poll):
            bounded = isinstance(query, Query) and query.share
            yield np.r_[1, each[1:] / max(1, length_of(each[1:]))] if bounded else each


class Clip(Stage):
    """On under differential privacy."""

    key, server = "privacy.epsilon", ClipServer
    hides = Trait.EXACT_SUMS

    def is_on(self, job: Job) -> bool:
        return job.privacy.epsilon is not None

    def needs(self, job: Job) -> Iterator[Need]:
        yield Need(
            Trait.BOUNDED,
            "{algorithm} is solved from sums that no bound limits, so privacy.epsilon can't "
            "cover them",
            "Use another task or train.method, or privacy.secure_aggregation alone.",
        )
