"""What every kind of query provides."""

import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from covey.codec import Vector
from covey.data import Dataset
from covey.job import Job
from covey.wire.envelope import GarbageError
from covey.wire.setup import Kit
from covey.wire.tasks import Query

_LARGEST = 1e100  # So that no sum or product of sums overflows.


@dataclass(frozen=True)
class Asked:
    """A query on a device."""

    query: Query
    job: Job
    kit: Kit
    weights: Vector | None
    dataset: Dataset
    memory: bytes = b""
    """What this kind left with its last accepted answer."""


class Kind(Protocol):
    def answer(self, asked: Asked) -> tuple[bytes, bytes]:
        """The payload, and what to remember once it is accepted."""

    def read(self, payload: bytes, query: Query, job: Job, kit: Kit) -> np.ndarray:
        """Raises `GarbageError` unless the payload is sound."""


@dataclass(frozen=True)
class Sums:
    """A kind whose answers are numbers that add up across devices. The first is a count."""

    size: Callable[[Query, Job, Kit], int]
    measure: Callable[[Asked], np.ndarray]

    def room(self, query: Query, job: Job, kit: Kit) -> int:
        return 81 * self.size(query, job, kit) // 10 + 64

    def answer(self, asked: Asked) -> tuple[bytes, bytes]:
        return self.pack(self.measure(asked)), b""

    def pack(self, numbers: np.ndarray) -> bytes:
        """With like bytes side by side, which compress."""
        cells = np.ascontiguousarray(numbers, "<f8").view(np.uint8).reshape(-1, 8)
        return zlib.compress(cells.T.tobytes())

    def read(self, payload: bytes, query: Query, job: Job, kit: Kit) -> np.ndarray:
        size = 8 * self.size(query, job, kit)
        try:
            plain = zlib.decompressobj().decompress(payload, size + 1)
        except zlib.error:
            plain = b""
        if len(plain) != size:
            raise GarbageError("its sums are misshapen")
        numbers = np.frombuffer(plain, np.uint8).reshape(8, -1).T.copy().view("<f8")[:, 0]
        if not (np.abs(numbers) < _LARGEST).all() or numbers[0] < 1:
            raise GarbageError("its sums are out of range")
        return numbers


@dataclass(frozen=True)
class Solved:
    weights: Vector
    loss: float
    remark: str = ""


Solver = Callable[[Iterable[np.ndarray], Job, Kit, Vector], Solved]
"""From each device's sums and the weights so far. It raises `CoveyError` if there is no answer."""
