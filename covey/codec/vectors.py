"""Changes to a model's flat weights, coded by role, and the weights' identity."""

import hashlib
import itertools
import math
from collections.abc import Iterable

import numpy as np

from covey.codec import sparse
from covey.codec.kernels import MAX_TAPS, Kernels, to_coefficients, to_weights
from covey.codec.sparse import Quantised, Style, Vector
from covey.plan import Plan
from covey.reuse import bytes_behind, reusable
from covey.wire.envelope import GarbageError
from covey.wire.fields import WEIGHTS_ID_BYTES

_STYLES = {"levels": Style(spacing=1.5), "ternary": Style(spacing=math.inf)}
# A change that is never overshot keeps a running variance between two positive values.
_STATISTICS = Style(spacing=1.0, centred=False)
_STATISTICS_SHARE = 0.25


def to_bytes(weights: Vector) -> bytes:
    return bytes_behind(weights) or weights.astype("<f4", copy=False).tobytes()


def from_bytes(content: bytes) -> Vector:
    return np.frombuffer(content, "<f4").astype(np.float32, copy=False)


@reusable
def weights_id(weights: Vector) -> bytes:
    """Names the weights on the wire, and proves that a device holds them bit for bit."""
    return hashlib.sha256(to_bytes(weights)).digest()[:WEIGHTS_ID_BYTES]


class Codec:
    """A payload of 4 bytes for each weight is plain float32; any other is shorter, and sparse.

    Running statistics have a scale of their own, so they get their own part of a sparse payload.
    """

    def __init__(
        self, size: int, statistics: np.ndarray | None = None, kernels: tuple[Kernels, ...] = ()
    ) -> None:
        self.size = size
        self.statistics = np.zeros(0, np.int64) if statistics is None else statistics
        """The positions of running statistics in the flat weights."""
        self.kernels = kernels

    @classmethod
    @reusable
    def for_plan(cls, plan: Plan) -> "Codec":
        sizes = [tensor.size for tensor in plan.tensors]
        roles = [tensor.role == "statistic" for tensor in plan.tensors]
        kernels = tuple(
            Kernels(stop - tensor.size, stop, tensor.shape[-1])
            for tensor, stop in zip(plan.tensors, itertools.accumulate(sizes), strict=True)
            if tensor.role == "trained"
            and len(tensor.shape) > 2
            and 1 < tensor.shape[-1] <= MAX_TAPS
        )
        return cls(plan.size, np.flatnonzero(np.repeat(roles, sizes)), kernels)

    @property
    def lossless_bytes(self) -> int:
        return 4 * self.size

    def encode(self, change: Vector, budget: int, values: str = "levels") -> bytes:
        """At most `budget` bytes. The change must be finite."""
        if budget >= self.lossless_bytes:
            return to_bytes(change)
        change, head = change.clip(-sparse.LARGEST_INPUT, sparse.LARGEST_INPUT), b""
        if len(self.statistics):
            share = min(int(budget * _STATISTICS_SHARE), len(self.statistics) + 16)
            head = sparse.encode(change[self.statistics], share, _STATISTICS)
            head, change[self.statistics] = len(head).to_bytes(4) + head, 0
        to_coefficients(change, self.kernels)
        return head + sparse.encode(change, budget - len(head), _STYLES[values])

    def decode(self, payload: bytes) -> Vector:
        if len(payload) > self.lossless_bytes:
            raise GarbageError("a payload is larger than the model")
        if len(payload) == self.lossless_bytes:
            change = from_bytes(payload).copy()
            if not np.isfinite(change).all():
                raise GarbageError("a payload holds numbers that are not finite")
            return change
        head, rest = self.parts(payload)
        change = to_weights(rest, self.size, self.kernels)
        if head:
            change[self.statistics] = to_weights(head, len(self.statistics), ())
        return change

    def parts(self, payload: bytes) -> tuple[Quantised | None, Quantised]:
        """Of a sparse payload: the running statistics, if the model has any, and the rest."""
        if not (count := len(self.statistics)):
            return None, sparse.decode(payload, self.size)
        end = 4 + int.from_bytes(payload[:4])
        if end > len(payload):
            raise GarbageError("a payload is cut short")
        return sparse.decode(payload[4:end], count), sparse.decode(payload[end:], self.size)

    def encode_with_feedback(
        self, change: Vector, residual: Vector | None, budget: int, values: str = "levels"
    ) -> tuple[bytes, Vector]:
        """The payload for a change plus its residual, and what was left out."""
        total = change if residual is None else change + residual
        payload = self.encode(total, budget, values)
        return payload, self.owed(total - self.decode(payload))

    def owed(self, unsent: Vector) -> Vector:
        """Statistics are measured afresh in each round, so none of them is ever owed."""
        unsent[self.statistics] = 0
        return unsent


def apply_steps(codec: Codec, weights: Vector, steps: Iterable[bytes]) -> Vector:
    """The one way that the broadcast copy moves, on the aggregator and on every device."""
    for step in steps:
        weights = _stepped(codec, weights, step)
    return weights


@reusable
def _stepped(codec: Codec, weights: Vector, step: bytes) -> Vector:
    return weights + codec.decode(step)
