"""An update as small whole numbers that add up across devices.

Each round has its own rotation: random signs, then a Hartley transform. That spreads any update
evenly, so one step size suits every coordinate. All devices send the same part of the result, and
keep the rest as their residual.
"""

import math
from dataclasses import dataclass

import numpy as np

from covey.codec import Codec, Vector
from covey.plan.seeding import splitmix64
from covey.privacy.masks import MaskedVector, Shape
from covey.wire.instructions import Train

HEADER_WORDS = 4
_LEAST_LEVELS = 3
_MOST_BITS = 32
_BLOCK = 1 << 16
_SHORTEST = 1e-12


@dataclass(frozen=True, slots=True)
class UpdateSum:
    """What a group's updates add up to."""

    change: np.ndarray
    """Each device's, times its weight."""
    weight: float
    loss: float
    """Weighted too."""
    log_length: float
    clipped: float

    @property
    def mean_loss(self) -> float | None:
        return self.loss / self.weight if self.weight > 0 else None


def shape_for(instruction: Train, codec: Codec, group: int) -> Shape:
    """Running statistics have scales of their own, so they go whole, among the words."""
    words = HEADER_WORDS + len(codec.statistics)
    room = 8 * max(instruction.update_bytes - 8 * words, _MOST_BITS // 8)
    bits = min(_MOST_BITS, max((2 * _LEAST_LEVELS * group).bit_length(), room // codec.size))
    return Shape(words, min(codec.size, room // bits), bits)


def _hartley(vector: np.ndarray) -> np.ndarray:
    """Orthonormal, and its own inverse. Blocks interleave, so each has a part of every tensor."""
    result, blocks = np.empty(len(vector)), -(-len(vector) // _BLOCK)
    for first in range(blocks):
        waves = np.fft.fft(vector[first::blocks], norm="ortho")
        result[first::blocks] = waves.real - waves.imag
    return result


class Projection:
    """One round's rotation and step size, which devices and the aggregator work out alike."""

    def __init__(self, instruction: Train, codec: Codec) -> None:
        assert instruction.mask is not None
        self._instruction, self._codec, self._group = instruction, codec, instruction.mask.group
        self.shape = shape = shape_for(instruction, codec, self._group)
        words = splitmix64(instruction.round, 0, -(-codec.size // 64)).astype("<u8")
        self._signs = 1 - 2 * np.unpackbits(words.view(np.uint8), count=codec.size).view(np.int8)
        self._levels = shape.levels(self._group)
        # With few levels a usual value is one step. With more, they go to both range and detail.
        usual = instruction.mask.length / math.sqrt(
            shape.values if instruction.bound else codec.size
        )
        self._step = usual / (self._levels**0.6 / 1.9)

    def _back(self, values: np.ndarray) -> np.ndarray:
        rotated = np.zeros(self._codec.size)
        rotated[: len(values)] = values * self._step
        return self._codec.owed(_hartley(rotated) * self._signs)

    def _rounded(self, steps: np.ndarray) -> np.ndarray:
        return np.rint(steps).clip(-self._levels, self._levels)

    def encode(
        self, total: Vector, examples: int, loss: float
    ) -> tuple[MaskedVector, Vector, Vector]:
        """The vector to mask, the change that it stands for, and what it leaves out."""
        codec, bound = self._codec, self._instruction.bound
        trained = codec.owed(total.astype(np.float64))
        steps = _hartley(trained * self._signs)[: self.shape.values] / self._step
        length, shrink = max(float(np.linalg.norm(trained)), _SHORTEST), 1.0
        if bound:
            weight, most = 1.0, bound / self._step * (1 - 1e-6)
            shrink = min(1.0, most / max(float(np.linalg.norm(steps)), _SHORTEST))
            # Rounding may lengthen it, and the bound is on what is sent.
            while (sent := np.linalg.norm(values := self._rounded(steps * shrink))) > most:
                shrink *= 0.999 * most / float(sent)
        else:
            # A device that would overflow counts for less, so that the mean stays a mean.
            spread = length / math.sqrt(codec.size) / self._step
            weight = min(float(examples), self._levels / 2 / spread)
            values = self._rounded(steps * weight)
        header = [weight, weight * loss, math.log(length * examples), shrink < 1]
        numbers = np.r_[header, weight * total[codec.statistics].astype(np.float64)]
        change = self._back(values) / weight
        left = (trained * shrink - change).astype(np.float32)
        return (
            MaskedVector.of(self.shape, self._group, numbers, values),
            change.astype(np.float32),
            left,
        )

    def decode(self, tallies: MaskedVector) -> UpdateSum:
        change, numbers = self._back(tallies.values), tallies.numbers
        change[self._codec.statistics] = numbers[HEADER_WORDS:]
        return UpdateSum(change, *numbers[:HEADER_WORDS].tolist())
