"""One vector in a given number of bytes: sparse, quantised and entropy-coded.

A value under the threshold is left out. The rest become levels 0, 1, 2… of one spacing. The
encoder searches for the threshold that fills the bytes. The payload is:

    float32 unit, uint8 first            a level's magnitude is (first + 64 × level) × unit
    how many are sent, how many of those are above level 0
    Rice: the gaps between the positions sent
    a sign bit for each
    Rice: the gaps between those above level 0, counted among the ones sent
    Rice: their levels, less 1

An empty payload is all zeros.
"""

import math
import struct
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from covey.codec import rice
from covey.errors import GarbageError

Vector = NDArray[np.float32]

# Decoded values stay far from the subnormal numbers, which some CPUs flush to zero, and from
# overflow. What lies outside is left in the residual.
_SMALLEST = 2.0**-80
_LARGEST = 2.0**100
LARGEST_INPUT = 2.0**95

_HEADER = struct.Struct("<fB")
_UNITS_IN_LEVEL = 64
_MAX_LEVEL = 1 << 20
_SAMPLE = 1 << 16
_SAMPLE_MARGIN = 0.98
_SEARCH_STEPS = 12


@dataclass(frozen=True, slots=True)
class Quantised:
    """What a payload holds: the value at each position is its multiple of the unit."""

    positions: rice.Integers
    multiples: rice.Integers
    unit: float


@dataclass(frozen=True, slots=True)
class Style:
    """How a sparse payload quantises the values that it keeps."""

    spacing: float
    """The spacing of levels, in thresholds. Infinity sends signs alone."""
    centred: bool = True
    """Decode to the middle of a level. If false, to its floor, so no value is ever overshot."""


def _levels(sizes: Vector, threshold: float, style: Style) -> tuple[rice.Integers, rice.Integers]:
    positions = (sizes >= np.float32(threshold)).nonzero()[0]
    above = sizes[positions]
    above -= np.float32(threshold)
    above *= np.float32(1 / (threshold * style.spacing))
    return positions, above.astype(np.int64)


def _bits(positions: rice.Integers, levels: rice.Integers) -> int:
    raised = (levels > 0).nonzero()[0]
    lists = rice.gaps(positions), rice.gaps(raised), levels[raised] - 1
    return len(positions) + sum(map(rice.cost, lists))


def _threshold(sizes: Vector, bits: float, style: Style, least: float) -> float:
    """A threshold at which `sizes` takes just under `bits`, by regula falsi on its logarithm."""
    scale = 1.0
    if len(sizes) > 2 * _SAMPLE:  # Whole runs, so that the gaps are like the real ones.
        runs = sizes[: len(sizes) // 256 * 256].reshape(-1, 256)
        sample = runs[:: len(sizes) // _SAMPLE].ravel()
        scale, sizes = _SAMPLE_MARGIN * len(sample) / len(sizes), sample
    bits *= scale
    top = float(sizes.max())
    if top <= least:
        return least
    # Sent values cost from 2 bits to about 40 each, which brackets how many can be sent.
    ranks = [max(0, len(sizes) - 1 - int(bits / each)) for each in (2, 40)]
    largest = np.partition(sizes, ranks[0])[ranks[0] :]
    low = math.log(max(least, float(largest[0]) if ranks[0] else 0))
    high = math.log(top * 1.001)
    guess = math.log(max(least, float(np.sort(largest)[ranks[1] - ranks[0]])))
    # No threshold that is tried reaches the other values, so the search need not look at them.
    places = (sizes >= np.float32(0.999 * math.exp(low))).nonzero()[0]
    sizes, low_excess, high_excess = sizes[places], None, None
    for _ in range(_SEARCH_STEPS):
        sent, levels = _levels(sizes, math.exp(guess), style)
        excess = math.log((_bits(places[sent], levels) + 1) / (bits + 1))
        if excess > 0:
            low, low_excess = guess, excess
        else:
            high, high_excess = guess, excess
            if excess > -0.01:
                break
        share = 0.5
        if low_excess is not None and high_excess is not None:
            share = min(0.95, max(0.05, (low_excess + 0.004) / (low_excess - high_excess)))
        guess = low + share * (high - low)
    return math.exp(high)


def _pack(
    vector: Vector, positions: rice.Integers, levels: rice.Integers, spacing: float, style: Style
) -> bytes:
    values, raised = vector[positions], (levels > 0).nonzero()[0]
    sizes = np.abs(values)
    if len(raised):
        unit = float(np.float32(spacing / _UNITS_IN_LEVEL))
        if style.centred:
            first = round(sizes.mean(dtype=float) / unit - _UNITS_IN_LEVEL * levels.mean())
        else:
            first = int((sizes.astype(float) / unit - _UNITS_IN_LEVEL * levels).min())
    else:
        unit, first = float(sizes.mean(dtype=float) if style.centred else sizes.min()), 1
    width = len(vector).bit_length()
    runs = [
        rice.write_number(len(positions), width),
        rice.write_number(len(raised), width),
        *rice.write(rice.gaps(positions)),
        (values < 0).view(np.uint8),
        *rice.write(rice.gaps(raised)),
        *rice.write(levels[raised] - 1),
    ]
    return _HEADER.pack(unit, first) + rice.pack(runs)


def encode(vector: Vector, budget: int, style: Style) -> bytes:
    """At most `budget` bytes. No value may be much larger than `LARGEST_INPUT`."""
    bits = 8 * (budget - _HEADER.size) - 2 * len(vector).bit_length()
    sizes = np.abs(vector)
    top, least = float(sizes.max(initial=0)), _SMALLEST * _UNITS_IN_LEVEL
    if bits <= 0 or top < least:
        return b""
    threshold = _threshold(sizes, bits, style, max(least, top / _MAX_LEVEL))
    threshold = min(threshold, top)  # If the largest values tie, as many are sent as fit.
    if style.spacing == math.inf:
        # With one magnitude for all, a value under half of it is better left out.
        while (half := float(sizes[sizes >= threshold].mean(dtype=float)) / 2) > 1.01 * threshold:
            threshold = half
    positions, levels = _levels(sizes, threshold, style)
    while len(positions):
        payload = _pack(vector, positions, levels, threshold * style.spacing, style)
        if len(payload) <= budget:
            return payload
        # The threshold came from a sample, or many values tie: drop the smallest.
        count = int(len(positions) * min(0.995, (budget / len(payload)) ** 1.3))
        kept = np.sort(np.argpartition(-sizes[positions], count)[:count])
        positions, levels = positions[kept], levels[kept]
    return b""


def decode(payload: bytes, size: int) -> Quantised:
    if not payload:
        return Quantised(np.zeros(0, np.int64), np.zeros(0, np.int64), 1.0)
    if len(payload) < _HEADER.size:
        raise GarbageError("a payload is cut short")
    unit, first = _HEADER.unpack_from(payload)
    reader = rice.Reader(memoryview(payload)[_HEADER.size :])
    count, raised_count = reader.number(size.bit_length()), reader.number(size.bit_length())
    if not raised_count <= count <= size:
        raise GarbageError("a payload claims more values than the model has")
    positions = reader.positions(count, size)
    signs = 1 - 2 * reader.bits(count).view(np.int8)
    raised = reader.positions(raised_count, count)
    multiples = np.full(count, first, np.int64)
    multiples[raised] = (reader.numbers(raised_count, _MAX_LEVEL) + 1) * _UNITS_IN_LEVEL + first
    reader.finish()
    if not _SMALLEST <= unit <= _LARGEST / int(multiples.max(initial=1)):
        raise GarbageError("a payload's scale is out of range")
    multiples *= signs
    positions.flags.writeable = multiples.flags.writeable = False
    return Quantised(positions, multiples, unit)
