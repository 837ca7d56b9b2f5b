"""Turns ridge regression's class scores into logits, from Gram matrices alone.

A Gram matrix gives the mean and covariance of the scores in each class. Linear discriminant
analysis on those frees a class that lies between two others, which plain ridge regression never
predicts. A temperature then makes the probabilities true. Both are fitted half on the devices' own
scores, and half on the scores that they get from a model that left them out.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from covey.solver.fit import CrossValidation
from covey.solver.gram import root_of

_SAMPLES = 2048
_SHARPNESSES = 2.0 ** np.arange(-14, 0.1, 0.25)
_NEAR_ENOUGH = 1e-3  # Of the log loss. Classes that never overlap would be sharpened for ever.
_NEVER = -30.0
_STEEPEST = 32.0


@dataclass(frozen=True)
class ClassScores:
    """The scores of some windows, as a normal distribution for each class."""

    counts: np.ndarray
    means: np.ndarray
    covariance: np.ndarray

    @classmethod
    def of(cls, gram: np.ndarray, coefficients: np.ndarray, optimism: float = 1.0) -> "ClassScores":
        classes = coefficients.shape[1]
        scoring = np.vstack([coefficients[:1], np.zeros((classes, classes)), coefficients[1:]])
        products, counts = gram @ scoring, gram[0, 1 : classes + 1].clip(0)
        means = products[1 : classes + 1] / np.where(counts > 0, counts, np.inf)[:, None]
        within = (scoring.T @ products - (means.T * counts) @ means) / gram[0, 0]
        return cls(counts, means, optimism * within)


def calibrated(tried: CrossValidation, l2: float) -> np.ndarray:
    """The coefficients of the logits."""
    coefficients = tried.whole.coefficients(l2)
    optimism = 1.0 if tried.without else min(tried.whole.optimism(l2), 100)
    groups = [ClassScores.of(tried.total, coefficients, optimism)]
    for fold, fit in zip(tried.folds, tried.without, strict=False):
        own = ClassScores.of(fold, fit.coefficients(l2))
        # A class that the others hardly have says nothing of how a new device would fare.
        known = own.counts < 0.9 * groups[0].counts
        groups.append(ClassScores(own.counts * known, own.means, own.covariance))
    slopes, intercepts = _discriminant(groups)
    priors = _log_shares(groups[0].counts)
    sharpness = _sharpness(groups, slopes, intercepts, priors)
    logits = sharpness * coefficients @ slopes
    logits[0] += sharpness * intercepts + priors
    return np.asarray(logits - logits.mean(1, keepdims=True))


def tempered(gram: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
    """With a temperature alone, for a matrix that is too noisy to show more."""
    slopes, zeros = _STEEPEST * np.eye(coefficients.shape[1]), np.zeros(coefficients.shape[1])
    sharpness = _sharpness([ClassScores.of(gram, coefficients)], slopes, zeros, zeros)
    return np.asarray(sharpness * coefficients @ slopes)


def _log_shares(counts: np.ndarray) -> np.ndarray:
    return np.log(counts / counts.sum(), out=np.full(len(counts), _NEVER), where=counts > 0)


def _discriminant(groups: Sequence[ClassScores]) -> tuple[np.ndarray, np.ndarray]:
    counts = np.sum([each.counts for each in groups], 0)
    means = np.sum([each.means * each.counts[:, None] for each in groups], 0)
    means /= counts.clip(1e-30)[:, None]
    scatter = np.zeros_like(means)
    for each in groups:
        apart = each.means - means
        scatter += each.covariance * each.counts.sum() + (apart.T * each.counts) @ apart
    centre = counts @ means / counts.sum()
    apart, root = (means - centre) * (counts > 0)[:, None], root_of(scatter / counts.sum())
    floor = 1e-3 * (root**2).sum() / len(root) + 1e-8 * (apart**2).sum() + 1e-30
    slopes = np.linalg.solve(root.T @ root + floor * np.eye(len(root)), apart.T)
    return slopes, -((centre + apart / 2) * slopes.T).sum(1)


def _sharpness(
    groups: Sequence[ClassScores], slopes: np.ndarray, intercepts: np.ndarray, priors: np.ndarray
) -> float:
    """One over the temperature, by the log loss of scores that are drawn for each class."""
    classes = len(slopes)
    noise = np.random.default_rng(0).standard_normal((max(1, _SAMPLES // classes), 1, classes))
    losses = np.zeros(len(_SHARPNESSES))
    for each in groups:
        present = np.flatnonzero(each.counts)
        # Through the symmetric root, so that eigenvectors' signs leave no mark.
        values, basis = np.linalg.eigh(each.covariance)
        drawn = each.means[present] + noise @ ((basis * np.sqrt(values.clip(0))) @ basis.T)
        evidence = drawn @ slopes + intercepts
        for at, sharpness in enumerate(_SHARPNESSES):
            logits = sharpness * evidence + priors
            logits -= logits.max(2, keepdims=True)
            own = logits[:, np.arange(len(present)), present]
            losses[at] += (np.log(np.exp(logits).sum(2)) - own).mean(0) @ each.counts[present]
    losses /= sum(each.counts.sum() for each in groups)
    return float(_SHARPNESSES[np.argmax(losses <= losses.min() + _NEAR_ENOUGH)])
