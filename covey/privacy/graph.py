"""Who masks with whom: the neighbour graph of Bell et al. (CCS 2020).

Devices stand on a ring in random order, and each is joined to those within half its degree on
either side (a Harary graph). Degree and threshold are the least that keep two chances under 2⁻⁴⁰:

- exposure: a device has a threshold of corrupt neighbours, or corrupt and dropped devices fill half
  a degree of places in a row, which could cut the honest ones in two;
- loss: a device has fewer than a threshold of neighbours left.

Each is a hypergeometric tail, summed over the devices.
"""

import functools
import itertools
import math
from collections.abc import Set
from dataclasses import dataclass

from covey.wire.fields import MAX_DEGREE

FAILURE = 2.0**-40


@dataclass(frozen=True, slots=True)
class Graph:
    """A ring of so many devices, each joined to so many of the nearest."""

    size: int
    degree: int
    threshold: int
    """How many neighbours' shares recover a secret."""

    def neighbours(self, place: int) -> list[int]:
        """In the order of `slot`."""
        behind = self.degree // 2
        steps = (*range(1, self.degree - behind + 1), *range(-behind, 0))
        return [(place + step) % self.size for step in steps]

    def slot(self, place: int, neighbour: int) -> int:
        """Where one of a place's neighbours is in its list."""
        ahead = (neighbour - place) % self.size
        near = ahead <= self.degree - self.degree // 2
        return ahead - 1 if near else self.degree - (self.size - ahead)

    def connects(self, places: Set[int]) -> bool:
        """A ring falls apart only where two gaps are too wide to bridge."""
        ring = sorted(places)
        gaps = (b - a for a, b in itertools.pairwise([*ring, ring[0] + self.size]))
        return self.degree == self.size - 1 or sum(gap > self.degree // 2 for gap in gaps) < 2


def _tails(others: int, bad: int, drawn: int) -> list[float]:
    """For each count, the chance that so many or more of those drawn are bad."""
    ways = [math.comb(bad, k) * math.comb(others - bad, drawn - k) for k in range(drawn + 1)]
    total = sum(ways)
    return [*reversed([each / total for each in itertools.accumulate(reversed(ways))]), 0.0]


@functools.lru_cache(maxsize=256)
def graph_for(size: int, corrupt: float, dropouts: float) -> Graph | None:
    """None if a device would need too many neighbours."""
    spies, lost = math.ceil(corrupt * size), math.ceil(dropouts * size - 1e-9)
    for degree in range(2, min(size - 2, MAX_DEGREE) + 1, 2):
        cut = math.prod(max(0, spies + lost - k) / (size - k) for k in range(degree // 2))
        if size * cut >= FAILURE:
            continue
        spied, missed = _tails(size - 1, spies, degree), _tails(size - 1, lost, degree)
        for threshold in range(degree, 0, -1):
            exposure, loss = spied[threshold] + cut, missed[degree - threshold + 1]
            if size * max(exposure, loss) < FAILURE:
                return Graph(size, degree, threshold)
    # With all joined to all, nothing is left to chance. Where both can't hold, secrecy wins.
    threshold = min(size - 1, max(spies + 1, size - 1 - lost))
    return Graph(size, size - 1, threshold) if size - 1 <= MAX_DEGREE else None
