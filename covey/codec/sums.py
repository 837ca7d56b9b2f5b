"""Measures and adds up payloads as they were coded, at a cost that follows their bytes.

The kernels' transform is linear and keeps lengths, so it is undone once, for the whole sum. Each
term is rounded to a fixed grid, so a sum under two million is exact, and the same in any order.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from covey.codec.kernels import from_coefficients
from covey.codec.sparse import Quantised
from covey.codec.vectors import Codec

Values = NDArray[np.float64]
_GRID = 2.0**32
_NONE = np.zeros(0, np.int64), np.zeros(0)


@dataclass(frozen=True, slots=True)
class Terms:
    """What a payload holds, apart from its zeros."""

    positions: NDArray[np.int64] | None
    """None if `values` is every weight's change; otherwise they are coefficients."""
    values: Values
    statistics: tuple[NDArray[np.int64], Values] = _NONE
    """Positions among the running statistics, and their changes."""
    is_mean: bool = False
    """An intake worker's, whose own terms were rounded already."""

    @property
    def length(self) -> float:
        measured = self.statistics[1]
        return math.sqrt(self.values.dot(self.values) + measured.dot(measured))


def _values(sent: Quantised) -> Values:
    return np.multiply(sent.multiples, sent.unit, dtype=np.float64)


def terms_of(codec: Codec, payload: bytes) -> Terms:
    """Raises `GarbageError` just when `codec.decode` does."""
    if len(payload) >= codec.lossless_bytes:
        values = codec.plain(payload).astype(np.float64)
        measured, values[codec.statistics] = values[codec.statistics], 0
        return Terms(
            None, values, (np.arange(len(measured)), measured), len(payload) == codec.exact_bytes
        )
    head, rest = codec.parts(payload)
    statistics = (head.positions, _values(head)) if head else _NONE
    return Terms(rest.positions, _values(rest), statistics)


class Sum:
    """A weighted sum of payloads."""

    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self._plain, self._coded = np.zeros(codec.size), np.zeros(codec.size)
        self._statistics = np.zeros(len(codec.statistics))

    def add(self, terms: Terms, factor: float) -> None:
        values, measured = terms.values * (factor * _GRID), terms.statistics[1]
        values = values if terms.is_mean else np.rint(values)
        if terms.positions is None:
            self._plain += values
        else:
            np.add.at(self._coded, terms.positions, values)
        if len(measured):
            self._statistics[terms.statistics[0]] += np.rint(measured * (factor * _GRID))

    def total(self) -> Values:
        total = self._plain + from_coefficients(self._coded, self._codec.kernels)
        total[self._codec.statistics] = self._statistics
        return total / _GRID
