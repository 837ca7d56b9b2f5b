"""SCAFFOLD (Karimireddy et al., arXiv:1910.06378, option II), at no cost in traffic.

A device needs only the gap between its own control variate and the fleet's. After a round, that
gap grows by the fleet's mean change less the device's own, and the mean change shows in how the
broadcast copy has moved. With plain averaging, every device in every round and no compression,
this is the paper's algorithm. Otherwise the mean is an estimate, so old evidence fades.
"""

import dataclasses
from collections.abc import Iterator

import msgspec
import numpy as np

from covey.algorithms.algorithm import Change
from covey.algorithms.fedavg import FedAvg, local_steps
from covey.algorithms.training import LocalTraining
from covey.codec import Vector, from_bytes, to_bytes
from covey.job import Job
from covey.job.traits import Conflict, Need, Trait

KEPT = 0.9


class _Last(msgspec.Struct, array_like=True):
    restart: int
    round: int
    rate: float
    weights: bytes
    gap: bytes
    """The correction that it used, less its own change."""


class Scaffold(FedAvg):
    """The aggregator's half is FedAvg's."""

    title = "SCAFFOLD"
    device_keys = "aggregate.rate", "aggregate.momentum"

    def needs(self, job: Job) -> Iterator[Need]:
        yield Need(
            Trait.EXACT_SUMS,
            "SCAFFOLD reads the fleet's mean update from the weights, which {stage} clips and "
            "blurs",
            "Remove train.method, or use optimiser.proximal against drift.",
        )

    def conflicts(self, job: Job) -> Iterator[Conflict]:
        yield (
            job.aggregate.optimiser != "momentum" or job.aggregate.rule != "mean",
            "SCAFFOLD reads the fleet's mean update from how the weights move, which another "
            "aggregate.rule or aggregate.optimiser hides",
            "Remove those keys, or use optimiser.proximal against drift.",
        )

    def local(self, training: LocalTraining) -> Change:
        round, used = training.round, _correction(training)
        change = local_steps(training, used)
        weights, gap = to_bytes(training.weights), to_bytes(used - change.delta)
        memory = msgspec.msgpack.encode(_Last(round.restart, round.round, round.rate, weights, gap))
        return dataclasses.replace(change, memory=memory)


def _correction(training: LocalTraining) -> Vector:
    """What to add to the weights over this round's steps."""
    now, server = training.round, training.job.aggregate
    last = msgspec.msgpack.decode(training.memory, type=_Last) if training.memory else None
    if last is None or last.restart != now.restart or last.round >= now.round:
        return np.zeros_like(training.weights)
    # Over time, momentum applies each mean change 1 / (1 - momentum) times.
    share = (1 - server.momentum) / (server.rate * (now.round - last.round))
    gap = from_bytes(last.gap) + share * (training.weights - from_bytes(last.weights))
    return (KEPT * now.rate / last.rate * gap).astype(np.float32)
