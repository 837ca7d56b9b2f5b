"""How sure the gate can be that a candidate is no worse than the live release.

Both models are scored on the same windows, so the evidence is the mean of the paired differences.
Its error has two parts. Windows are a sample of each device's readings, and each device gives the
variance of its own sum. Devices are a sample of the fleet, unless all of them scored, and two or
three say too little of how devices differ: their spread is pooled with a prior.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from covey.profile import credible
from covey.wire.answers import DeviceScore

_ERRORS = 2.5
"""Standard errors, for a one-sided bound at about 99%."""
_PRIOR_DEVICES = 2
_ACCURACY_SLACK, _ACCURACY_PRIOR = 0.03, 0.04
_LOSS_SLACK = 0.05
_LOSS_PRIOR, _BRIER_PRIOR = 0.1, 0.4
"""With the slack, as shares of the live release's loss."""


@dataclass(frozen=True)
class Lead:
    """How far the candidate is ahead, and the least that the fleet's true figure can be."""

    mean: float
    least: float


@dataclass(frozen=True)
class Evidence:
    """What the devices' scores show."""

    devices: int
    fleet: int
    """How many have windows to score on."""
    windows: int
    loss: Lead | None = None
    """As a share of the live release's. None if there is no live release to compare with."""
    accuracy: Lead | None = None
    agrees: bool = False
    """The two give the same answer for every window."""

    @property
    def is_no_worse(self) -> bool:
        """Whether a loss of 3 points of accuracy, or 5% more of another loss, is ruled out."""
        if self.loss is None:
            return True
        if self.accuracy is None:
            return self.loss.least > -_LOSS_SLACK
        sharper = self.loss.least > 0 and self.accuracy.mean >= 0
        return self.accuracy.least > -_ACCURACY_SLACK or sharper

    def __str__(self) -> str:
        base = f"{self.windows:,} windows on {self.devices:,} of {self.fleet:,} devices"
        if lead := self.accuracy:
            mean, least = 100 * lead.mean, 100 * lead.least
            return f"accuracy {mean:+.1f} points, and at worst {least:+.1f}, from {base}"
        if lead := self.loss:
            return f"loss {-lead.mean:+.1%}, and at worst {-lead.least:+.1%}, from {base}"
        return base


def weigh(scored: Sequence[DeviceScore], devices: int, fleet: int) -> Evidence:
    """`devices` is how many gave these scores, and `fleet` how many could have."""
    scores = [each.scores for each in scored]
    counts = np.array([sum(each.windows) for each in scores], float)
    fleet, windows = max(fleet, devices), round(counts.sum())
    pairs = [(each.candidate, each.rival) for each in scores if each.rival]
    if len(pairs) < len(scores) or not windows:
        return Evidence(devices, fleet, windows)
    weights = credible(counts.tolist(), [each.device_count for each in scored]) / counts
    total, spreads = weights @ counts, np.array([each.spread for each in scores])

    def lead(sums: list[float], variances: np.ndarray, prior: float, unseen: float) -> Lead:
        mean = float(weights @ sums / total)
        apart = ((np.array(sums) / counts - mean) ** 2).sum() + _PRIOR_DEVICES * prior**2
        between = apart / (len(sums) - 1 + _PRIOR_DEVICES) * (1 / devices - 1 / fleet)
        within = (weights**2 @ variances + unseen) / total**2
        return Lead(mean, mean - _ERRORS * math.sqrt(within + between))

    classifies = bool(pairs[0][0].hits)
    unit = max(float(weights @ [old.loss for _, old in pairs] / total), 1e-12)
    gains = [(old.loss - new.loss) / unit for new, old in pairs]
    loss = lead(gains, spreads[:, 0] / unit**2, _BRIER_PRIOR if classifies else _LOSS_PRIOR, 0)
    if not classifies:
        return Evidence(devices, fleet, windows, loss, agrees=not any(gains))
    hits = [float(sum(new.hits) - sum(old.hits)) for new, old in pairs]
    # Where the two never differ, the next window still might.
    accuracy = lead(hits, spreads[:, 1], _ACCURACY_PRIOR, 1)
    agrees = not spreads[:, 1].any() and all(new.said == old.said for new, old in pairs)
    return Evidence(devices, fleet, windows, loss, accuracy, agrees and not any(hits))
