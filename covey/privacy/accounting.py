"""From noise to epsilon and back, by dp-accounting's privacy loss distributions.

Two fleets are neighbours if one device's answers count in one and are zeros in the other. A noise
multiplier is the noise's deviation over the longest that an answer may be. A release that is not
sampled has a precision of 1 / multiplier², and precisions add up.
"""

import functools
import math
from typing import Any

_STEPS_IN_EPSILON = 2000  # Losses are rounded up to this grid, so it only ever overstates.


@functools.lru_cache(maxsize=16)
def whole_precision(epsilon: float, delta: float) -> float:
    """Of one release that spends the whole budget."""
    from dp_accounting import get_sigma_gaussian  # It takes seconds to import.

    return float(get_sigma_gaussian(epsilon, delta) ** -2)


@functools.lru_cache(maxsize=4)
def _losses(multiplier: float, sampling: float, budget: float) -> Any:
    from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism

    grid = budget / _STEPS_IN_EPSILON
    return from_gaussian_mechanism(
        multiplier, sampling_prob=sampling, value_discretization_interval=grid
    )


def epsilon_of(
    precision: float, rounds: int, multiplier: float, sampling: float, delta: float, budget: float
) -> float:
    """Of some plain releases, and rounds that each choose a device with a chance of `sampling`."""
    from dp_accounting import get_epsilon_gaussian

    if sampling == 1 or not rounds:
        precision += rounds and rounds / multiplier**2
        return float(get_epsilon_gaussian(precision**-0.5, delta)) if precision else 0.0
    losses = _losses(multiplier, sampling, budget).self_compose(rounds)
    if precision:
        losses = losses.compose(_losses(precision**-0.5, 1.0, budget))
    return float(losses.get_epsilon_for_delta(delta))


def multiplier_for(
    precision: float, rounds: int, sampling: float, delta: float, budget: float
) -> float:
    """About the least with which the rounds and those other releases stay within the budget."""
    high = 1.0001 * math.sqrt(rounds / (whole_precision(budget, delta) - precision))
    if sampling == 1:
        return high
    low, high = max(0.2, high * sampling / 2), max(0.2, 1.01 * high)
    while high > 1.002 * low:
        middle = math.sqrt(low * high)
        within = epsilon_of(precision, rounds, middle, sampling, delta, budget) <= budget
        low, high = (low, middle) if within else (middle, high)
    return high
