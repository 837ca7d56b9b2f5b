"""A solved head under differential privacy: five noisy sums, each of answers of length 1 at most.

Noise is as large in every direction, and features are not. So three cheap sums close in on each
feature's mean and spread. A fourth finds the directions in which they vary most, which would use up
an answer's length, and the last is taken with those shrunk. After CoinPress (arXiv:2006.06618).
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from covey.solver.calibration import tempered
from covey.solver.fit import RidgeFit
from covey.solver.gram import from_triangle, moments, to_triangle

SHARES = 0.03, 0.03, 0.03, 0.16, 0.75
"""Of the budget, for each sum."""
_MOMENT_SUMS = 3
_FIRST_SPREAD = 3.0
_REACH = 4.0
_ONE, _TARGETS = 0.2, 0.2
"""How long those parts of a window's vector are, where its features are about 1."""
_DIRECTIONS, _MOST_FRAME_VALUES = 12, 4096
_GRID = 2.0**-14  # An answer is rounded towards 0 on it, and then compresses.

Batch = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Some windows' targets, features and weights."""


@dataclass(frozen=True)
class FeatureFrame:
    """What the sums so far have shown of the features, and so the units of the next."""

    done: int
    gain: float
    centre: np.ndarray
    spread: np.ndarray
    directions: np.ndarray
    """Rows D. Standardised features are multiplied by I - DᵀD."""

    @classmethod
    def read(cls, packed: np.ndarray | None, features: int) -> "FeatureFrame":
        if packed is None:
            start = np.zeros(features), np.full(features, _FIRST_SPREAD), np.zeros((0, features))
            return cls(0, features**-0.5, *start)
        rows = packed[2:].astype(np.float64).reshape(-1, features)
        return cls(int(packed[0]), float(packed[1]), rows[0], rows[1], rows[2:])

    def pack(self) -> np.ndarray:
        parts = self.done, self.gain, self.centre, self.spread, self.directions.ravel()
        return np.hstack(parts).astype(np.float32)

    def size(self, targets: int) -> int:
        side = 1 + targets + len(self.centre)
        return 1 + 2 * len(self.centre) if self.done < _MOMENT_SUMS else side * (side + 1) // 2

    def _shrunk(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray(self.gain * (rows - rows @ self.directions.T @ self.directions))

    def answer(self, batches: Iterable[Batch], targets: int) -> np.ndarray:
        """The device's half."""
        total, weight = np.zeros(self.size(targets)), 1e-30
        for y, x, weights in batches:
            z, ones = ((x - self.centre) / self.spread).clip(-_REACH, _REACH), np.full(len(x), _ONE)
            if self.done < _MOMENT_SUMS:
                total += weights @ np.c_[ones, self.gain * 0.8 * np.c_[z, np.abs(z)]]
            else:
                rows = np.c_[ones, _TARGETS * y.clip(-_REACH, _REACH), self._shrunk(z)]
                total += to_triangle((rows.T * weights) @ rows)
            weight += weights.sum()
        length = float(np.linalg.norm(total))
        least = weight if self.done < _MOMENT_SUMS else 1e-30
        return np.asarray(np.trunc(total / max(length, least) / _GRID) * _GRID)

    def after(self, total: np.ndarray, noise: float, targets: int) -> "FeatureFrame":
        """The aggregator's half, for each sum but the last. `noise` is its deviation."""
        if self.done < _MOMENT_SUMS:
            shift, size = np.split(total[1:] * _ONE / max(total[0], noise) / self.gain / 0.8, 2)
            # A normal distribution's deviation is 1.25 times its mean distance.
            stretch = (1.25 * np.sqrt((size**2 - shift**2).clip(0))).clip(0.15, 3)
            centre = self.centre + shift.clip(-_REACH, _REACH) * self.spread
            return replace(self, done=self.done + 1, centre=centre, spread=self.spread * stretch)
        gram, blur = self._gram(total, noise, targets)
        values, basis = np.linalg.eigh(moments(gram)[1][targets:, targets:])
        count = min(_DIRECTIONS, _MOST_FRAME_VALUES // len(values), len(values))
        kept = (blur / values[-count:].clip(blur)) ** 0.5
        left = max(values.sum() - values[-count:] @ (1 - kept**2), 0.05)
        directions = (basis[:, -count:] * np.sqrt(1 - kept)).T
        return replace(self, done=self.done + 1, gain=self.gain / left**0.5, directions=directions)

    def _gram(self, total: np.ndarray, noise: float, targets: int) -> tuple[np.ndarray, float]:
        """Of one window, and the most that noise moves an eigenvalue of it."""
        units = np.r_[_ONE, np.full(targets, _TARGETS), np.ones(len(self.centre))]
        gram = from_triangle(total) / units / units[:, None]
        gram[0, 0] = weight = max(gram[0, 0], noise / _ONE**2)
        return gram / weight, 2 * noise * len(self.centre) ** 0.5 / weight

    def solve(
        self, total: np.ndarray, noise: float, targets: int, classes: bool, l2: float
    ) -> np.ndarray:
        """The coefficients, from the last sum. With no `l2`, the noise sets the penalty."""
        gram, blur = self._gram(total, noise, targets)
        mean, covariance = moments(gram)
        values, basis = np.linalg.eigh(covariance[targets:, targets:])
        cleared = (basis * (values.clip(0) + blur / 2)) @ basis.T
        gram[targets + 1 :, targets + 1 :] = cleared + np.outer(mean[targets:], mean[targets:])
        if classes:
            gram[0, 1 : targets + 1] = gram[1 : targets + 1, 0] = mean[:targets].clip(1e-3)
        found = RidgeFit(gram, targets, False).coefficients(l2 * self.gain**2 or 2 * blur)
        found = tempered(gram, found) if classes else found
        slopes = self._shrunk(found[1:].T).T / self.spread[:, None]
        return np.vstack([found[0] - self.centre @ slopes, slopes])
