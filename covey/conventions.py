"""How logs are written, where a job does not say: their sampling period and their units.

Before round 1 the devices report theirs. What most of them use becomes part of the job's data
settings, so every release knows it, and other logs are converted.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta

TOLERANCE = 1.08
"""Periods that differ by less than this factor are the same."""


class Conventions(msgspec.Struct, frozen=True, array_like=True):
    """The sampling period and the units of one log, or of most of several."""

    period: Annotated[float, Meta(ge=0, le=1e12)] = 0.0
    """Seconds between rows; 0 if times do not show it."""
    units: dict[str, Annotated[str, Meta(max_length=40)]] = {}
    """Of each channel and numeric target that states one."""
    mixed: bool = False
    """Whether some of the logs differ from this, so that their rows do not yet belong together."""


def agree(parts: Sequence[Conventions], weights: Sequence[float]) -> Conventions:
    """The median period and the commonest units. A log that states neither has no say."""
    votes: Counter[tuple[str, str]] = Counter()
    for part, weight in zip(parts, weights, strict=True):
        votes.update(dict.fromkeys(part.units.items(), weight))
    units = dict(sorted(votes, key=lambda vote: (votes[vote], vote)))
    timed = sorted((p.period, w) for p, w in zip(parts, weights, strict=True) if p.period and w)
    period, mixed = 0.0, len(votes) > len(units) or any(part.mixed for part in parts)
    if timed:
        # Of two that tie, the slower: a faster log can be thinned with nothing made up.
        totals = np.cumsum([weight for _, weight in timed])
        period = timed[int(np.searchsorted(totals, totals[-1] / 2, "right"))][0]
        mixed |= timed[0][0] * TOLERANCE < period or timed[-1][0] > period * TOLERANCE
    return Conventions(float(f"{period:.3g}"), dict(sorted(units.items())), mixed)
