"""SCAFFOLD (Karimireddy et al., arXiv:1910.06378, option II), at no cost in traffic.

A device needs only the gap between its own control variate and the fleet's. After a round, that
gap grows by the fleet's mean change less the device's own, and the mean change shows in how the
broadcast copy has moved. With plain averaging, every device in every round and no compression,
this is the paper's algorithm. Otherwise the mean is an estimate, so old evidence fades.
"""

import msgspec
import numpy as np

from covey.codec import Vector, from_bytes, to_bytes
from covey.job.aggregate import Aggregate
from covey.wire.tasks import Train

KEPT = 0.9


class _Last(msgspec.Struct, array_like=True):
    era: int
    round: int
    rate: float
    weights: bytes
    gap: bytes
    """The correction that it used, less its own change."""


def correction(memory: bytes, task: Train, weights: Vector, server: Aggregate) -> Vector:
    """What to add to the weights over this round's steps."""
    last = msgspec.msgpack.decode(memory, type=_Last) if memory else None
    if last is None or last.era != task.era or last.round >= task.round:
        return np.zeros_like(weights)
    # Over time, momentum applies each mean change 1 / (1 - momentum) times.
    share = (1 - server.momentum) / (server.rate * (task.round - last.round))
    gap = from_bytes(last.gap) + share * (weights - from_bytes(last.weights))
    return (KEPT * task.rate / last.rate * gap).astype(np.float32)


def remember(task: Train, weights: Vector, used: Vector, change: Vector) -> bytes:
    last = _Last(task.era, task.round, task.rate, to_bytes(weights), to_bytes(used - change))
    return msgspec.msgpack.encode(last)
