"""Tests of whether two runs of rows, float32 [rows, channels], are the same readings in other form.

Smooth or constant signals can agree by design. Noise agrees only with itself.
"""

import numpy as np

_LEAST_TURNS = 16
_ROUNDING = 0.05  # Of a channel's usual step.


def turns(values: np.ndarray) -> np.ndarray:
    """How often each channel turns from rising to falling, or back."""
    signs = (np.sign(steps[steps != 0]) for steps in np.diff(values.astype(np.float64), axis=0).T)
    return np.array([np.count_nonzero(np.diff(each)) for each in signs])


def is_noisy(values: np.ndarray) -> bool:
    return bool(turns(values).max() >= _LEAST_TURNS)


def is_rounded(one: np.ndarray, other: np.ndarray) -> bool:
    """Whether they differ by no more than an export with fewer decimals would."""
    one = one.astype(np.float64)
    errors, steps = np.square(one - other).sum(0), np.square(np.diff(one, axis=0)).sum(0)
    still = np.isclose(one, other, rtol=1e-3, atol=1e-3).all(0) & (steps == 0)
    return bool((still | (errors <= _ROUNDING**2 * steps)).all()) and is_noisy(one)


def has_fewer_digits(one: np.ndarray, other: np.ndarray) -> bool:
    """Whether one is just the other, rounded. Two runs that follow one script closely are not."""
    for a, b in zip(one.T.astype(np.float64), other.T.astype(np.float64), strict=True):
        if not np.allclose(a, b, rtol=1e-5, atol=0):
            steps = 10 ** np.floor(-np.log10(1.9 * np.abs(a - b).max()))
            if not any(np.allclose(x * steps, np.rint(x * steps), 1e-6, 1e-3) for x in (a, b)):
                return False
    return True


def share_noise(one: np.ndarray, other: np.ndarray) -> bool:
    """Whether some channel has the same noise in both, in whatever unit."""
    rough = turns(one) >= max(_LEAST_TURNS, len(one) / 2)
    a, b = (np.diff(each[:, rough].astype(np.float64), axis=0) for each in (one, other))
    return bool(((a * b).sum(0) ** 2 > 0.99 * (a * a).sum(0) * (b * b).sum(0)).any())
