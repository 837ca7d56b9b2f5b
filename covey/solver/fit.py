"""Ridge regression from Gram matrices, with its penalty chosen on devices that are left out."""

from collections.abc import Sequence

import numpy as np

from covey.solver.gram import deviations, moments

PENALTIES = 10.0 ** np.arange(-8, 3.1, 0.5)
"""Values of `optimiser.l2` to choose from."""


class RidgeFit:
    """One eigendecomposition serves every penalty. The intercept is not penalised."""

    def __init__(self, gram: np.ndarray, targets: int, scaled: bool) -> None:
        """If `scaled`, the penalty is on the weights of standardised features."""
        self.count, (mean, covariance) = float(gram[0, 0]), moments(gram)
        self.target_mean, self.mean, whole = mean[:targets], mean[targets:], covariance[targets:]
        spread = deviations(self.mean, whole[:, targets:])
        self.spread = np.where(spread > 0, spread, 1)
        gain = ((spread > 0) / (self.spread if scaled else 1))[:, None]
        values, basis = np.linalg.eigh(whole[:, targets:] * gain * gain.T)
        self._values, self._basis = values.clip(0)[:, None], basis * gain
        self._projected = self._basis.T @ whole[:, :targets]

    def coefficients(self, l2: float) -> np.ndarray:
        """The intercept, then a row for each feature, in the feature's own units."""
        slopes = self._basis @ (self._projected / (self._values + l2 / 2))
        return np.vstack([self.target_mean - self.mean @ slopes, slopes])

    def optimism(self, l2: float) -> float:
        """How many times its error on new windows is that on its own: Golub, Heath and Wahba."""
        freedom = 1 + float((self._values / (self._values + l2 / 2)).sum())
        return max(1 - freedom / self.count, 1e-9) ** -2


def squared_error(gram: np.ndarray, coefficients: np.ndarray) -> float:
    targets = coefficients.shape[1]
    residual = np.vstack([coefficients[:1], -np.eye(targets), coefficients[1:]])
    return max(0.0, float(((gram @ residual) * residual).sum()))


class CrossValidation:
    """A fit to some folds of devices, and one without each."""

    def __init__(self, folds: Sequence[np.ndarray], targets: int, scaled: bool) -> None:
        self.folds, self.total = folds, sum(folds[1:], folds[0])
        self.whole = RidgeFit(self.total, targets, scaled)
        others = (self.total - fold for fold in folds if len(folds) > 1)
        self.without = [RidgeFit(each, targets, scaled) for each in others]

    def best_penalty(self) -> float:
        """With one device, or one masked sum, it is by generalised cross-validation."""

        def error(l2: float) -> float:
            if not self.without:
                own = squared_error(self.total, self.whole.coefficients(l2))
                return own * self.whole.optimism(l2)
            pairs = zip(self.folds, self.without, strict=True)
            return sum(squared_error(fold, fit.coefficients(l2)) for fold, fit in pairs)

        return float(min(PENALTIES, key=error))


def fold_count(devices: int, side: int) -> int:
    """Fewer for large matrices, as each takes an eigendecomposition."""
    return min(devices, 10 if side <= 512 else 4)
