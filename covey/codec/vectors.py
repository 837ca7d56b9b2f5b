"""Changes to a model's flat weights, coded by role, and the weights' identity."""

import hashlib
import itertools
import math
from collections.abc import Iterable
from typing import cast

import numpy as np

from covey.codec import sparse
from covey.codec.kernels import MAX_TAPS, Kernels, to_coefficients, to_weights
from covey.codec.sparse import Quantised, Style, Vector
from covey.errors import GarbageError
from covey.memo import NO_MEMO, Memo
from covey.plan import Plan
from covey.wire.fields import WEIGHTS_ID_BYTES

LARGEST_CHANGE = 1e4  # Inputs and targets are normalised, so sound weights are near 1.
_STYLES = {"levels": Style(spacing=1.5), "ternary": Style(spacing=math.inf)}
# A change that is never overshot keeps a running variance between two positive values.
_STATISTICS = Style(spacing=1.0, centred=False)
_STATISTICS_SHARE = 0.25


def bytes_behind(vector: np.ndarray) -> bytes | None:
    """The bytes that a float32 vector is a whole view of. It can never change."""
    base = vector.base
    whole = isinstance(base, bytes) and vector.ndim == 1 and vector.nbytes == len(base)
    return cast(bytes, base) if whole and vector.dtype == "<f4" else None


def to_bytes(weights: Vector) -> bytes:
    return bytes_behind(weights) or weights.astype("<f4", copy=False).tobytes()


def from_bytes(content: bytes) -> Vector:
    return np.frombuffer(content, "<f4").astype(np.float32, copy=False)


def weights_id(weights: Vector) -> bytes:
    """Names the weights on the wire, and proves that a device holds them bit for bit."""
    return hashlib.sha256(to_bytes(weights)).digest()[:WEIGHTS_ID_BYTES]


class Codec:
    """A payload of 4 bytes for each weight is plain float32; any other is shorter, and sparse.

    Running statistics have a scale of their own, so they get their own part of a sparse payload.
    """

    def __init__(
        self,
        size: int,
        statistics: np.ndarray | None = None,
        kernels: tuple[Kernels, ...] = (),
        memo: Memo = NO_MEMO,
    ) -> None:
        self.size, self.memo = size, memo
        self.statistics = np.zeros(0, np.int64) if statistics is None else statistics
        """The positions of running statistics in the flat weights."""
        self.kernels = kernels

    @classmethod
    def for_plan(cls, plan: Plan, memo: Memo = NO_MEMO) -> "Codec":
        sizes = [tensor.size for tensor in plan.tensors]
        roles = [tensor.role == "statistic" for tensor in plan.tensors]
        kernels = tuple(
            Kernels(stop - tensor.size, stop, tensor.shape[-1])
            for tensor, stop in zip(plan.tensors, itertools.accumulate(sizes), strict=True)
            if tensor.role == "trained"
            and len(tensor.shape) > 2
            and 1 < tensor.shape[-1] <= MAX_TAPS
        )
        return cls(plan.size, np.flatnonzero(np.repeat(roles, sizes)), kernels, memo)

    @property
    def lossless_bytes(self) -> int:
        return 4 * self.size

    @property
    def exact_bytes(self) -> int:
        """Of float64, in which an intake worker's mean can be added to others with no trace."""
        return 8 * self.size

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

    def plain(self, payload: bytes) -> np.ndarray:
        """What a payload that is not sparse holds."""
        if len(payload) not in (self.lossless_bytes, self.exact_bytes):
            raise GarbageError("a payload is larger than the model")
        change = np.frombuffer(payload, "<f4" if len(payload) == self.lossless_bytes else "<f8")
        if not (np.abs(change) <= np.finfo(np.float32).max).all():
            raise GarbageError("a payload holds numbers that are not finite")
        return change

    def decode(self, payload: bytes) -> Vector:
        if len(payload) >= self.lossless_bytes:
            return self.plain(payload).astype(np.float32)
        head, rest = self.parts(payload)
        change = to_weights(rest, self.size, self.kernels)
        if head:
            change[self.statistics] = to_weights(head, len(self.statistics), ())
        return change

    def parts(self, payload: bytes) -> tuple[Quantised | None, Quantised]:
        """Of a sparse payload: the running statistics, if the model has any, and the rest."""
        if not (count := len(self.statistics)):
            return None, self.memo(sparse.decode, payload, self.size)
        end = 4 + int.from_bytes(payload[:4])
        if end > len(payload):
            raise GarbageError("a payload is cut short")
        return self.memo(sparse.decode, payload[4:end], count), self.memo(
            sparse.decode, payload[end:], self.size
        )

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
        weights = codec.memo(_stepped, codec, weights, step)
    return weights


def _stepped(codec: Codec, weights: Vector, step: bytes) -> Vector:
    return weights + codec.decode(step)
