"""Gram matrices: all that a linear head needs to know of some windows, and their compression.

With z = [1, targets, features] for each window, the matrix is Σ zzᵀ. A class is a one-hot target.
The matrices of devices add up, so any group of them can be fitted or scored from one sum.

A compressed matrix has the part without features exactly. Of the rest it has each feature's mean
and spread, how the features follow the targets (for classes, the class means), and a factor of
what is left, largest directions first. The weights' codec fits those last two into the bytes.
"""

import functools
import zlib

import numpy as np

from covey.codec import sparse
from covey.errors import GarbageError

MOST_FEATURES = 2048
_STYLE = sparse.Style(spacing=1.8)
_LEAST_SPREAD = 1e-3  # Of a feature's whole spread, for one that the targets all but fix.
_LEAST_FACTOR_BYTES = 64


@functools.lru_cache(maxsize=4)
def _upper(side: int) -> np.ndarray:
    return np.triu(np.ones((side, side), bool))


@functools.lru_cache(maxsize=4)
def _places_in_triangle(side: int) -> np.ndarray:
    places = np.zeros((side, side), np.intp)
    places[_upper(side)] = places.T[_upper(side)] = np.arange(side * (side + 1) // 2)
    return places


def to_triangle(gram: np.ndarray) -> np.ndarray:
    return np.asarray(gram[_upper(len(gram))])


def from_triangle(numbers: np.ndarray) -> np.ndarray:
    side = int((2 * len(numbers)) ** 0.5)
    if len(numbers) != side * (side + 1) // 2:
        raise ValueError(f"{len(numbers)} numbers are no triangle")
    return np.asarray(numbers, np.float64).take(_places_in_triangle(side))


def moments(gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the covariance of the targets and features."""
    mean = gram[0, 1:] / gram[0, 0]
    return mean, gram[1:, 1:] / gram[0, 0] - np.outer(mean, mean)


def is_possible(gram: np.ndarray, classes: int) -> bool:
    """Whether some windows could add up to it, by the tests that are cheap."""
    if gram[0, 0] < 1e-9 or gram.diagonal().min() < -1e-6 * gram[0, 0]:
        return False
    lengths, shares = np.sqrt(gram.diagonal().clip(0) + 1e-6 * gram[0, 0]), gram[0] / gram[0, 0]
    shares = shares[1 : classes + 1]
    counted = not classes or (shares.min() > -1e-3 and abs(shares.sum() - 1) < 1e-3)
    return bool(counted and (np.abs(gram) <= 1.01 * np.outer(lengths, lengths)).all())


def deviations(mean: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """0 where all that varies is float32's rounding."""
    spread = np.sqrt(covariance.diagonal().clip(0))
    return np.where(spread > 1e-6 * np.abs(mean) + 1e-20, spread, 0)


def root_of(covariance: np.ndarray) -> np.ndarray:
    """A matrix R with RᵀR = covariance. Its longest rows come first."""
    values, basis = np.linalg.eigh(covariance)
    values = np.where(values > 1e-12 * values.max(), values, 0)
    return np.asarray((basis * np.sqrt(values)).T[::-1])


def _target_root(corner: np.ndarray) -> np.ndarray:
    """The symmetric root, which unlike the eigenvectors is the same on every CPU."""
    values, basis = np.linalg.eigh(moments(corner)[1])
    return np.asarray((basis * np.sqrt(values * (values > 1e-9 * values.max()))) @ basis.T)


def least_bytes(targets: int, features: int) -> int:
    return 64 + 24 * targets + 6 * features + _LEAST_FACTOR_BYTES


def compress(gram: np.ndarray, targets: int, budget: int) -> bytes:
    """At most `budget` bytes, if that leaves room for the part that is sent exactly."""
    corner, (mean, covariance) = gram[: targets + 1, : targets + 1], moments(gram)
    mean, whole = mean[targets:], covariance[targets:, targets:]
    follows = np.linalg.pinv(_target_root(corner), 1e-6) @ covariance[:targets, targets:]
    rest, varies = whole - follows.T @ follows, deviations(mean, whole)
    spread = np.sqrt(rest.diagonal().clip(0)).clip(_LEAST_SPREAD * varies, varies)
    # Its upper 16 bits, which round it down.
    short = (spread.astype("<f4").view("<u4") >> 16).astype("<u2")
    scale = np.divide(1, _spread_of(short), out=np.zeros(len(mean)), where=short > 0)
    factor = np.vstack([follows * scale, root_of(rest * scale * scale[:, None])])
    exact = zlib.compress(to_triangle(corner).astype("<f8").tobytes())
    head = len(exact).to_bytes(4) + exact + mean.astype("<f4").tobytes() + short.tobytes()
    return head + sparse.encode(factor.ravel().astype(np.float32), budget - len(head), _STYLE)


def _spread_of(short: np.ndarray) -> np.ndarray:
    return np.asarray((short.astype("<u4") << 16).view("<f4"), np.float64)


def expand(payload: bytes, targets: int, features: int) -> np.ndarray:
    """Raises `GarbageError` unless the payload has the right shape. Its numbers may be any."""
    at, size = 4 + int.from_bytes(payload[:4]), 4 * (targets + 1) * (targets + 2)
    try:
        exact = zlib.decompressobj().decompress(payload[4:at], size)
        corner = from_triangle(np.frombuffer(exact, "<f8", size // 8))
        mean = np.frombuffer(payload, "<f4", features, at).astype(np.float64)
        spread = _spread_of(np.frombuffer(payload, "<u2", features, at + 4 * features))
        root = _target_root(corner)
    except (zlib.error, ValueError):
        raise GarbageError("its sums are misshapen") from None
    sent = sparse.decode(payload[at + 6 * features :], (targets + features) * features)
    factor = np.zeros((max(targets, sent.positions.max(initial=0) // features + 1), features))
    factor.ravel()[sent.positions] = sent.multiples * sent.unit
    lost = (1 - (factor[targets:] ** 2).sum(0)).clip(0)  # What was left out is taken as noise.
    factor *= spread
    cross, whole = root @ factor[:targets], factor.T @ factor + np.diag(lost * spread**2)
    ones = np.r_[1, moments(corner)[0], mean]
    gram = np.outer(ones, ones)
    gram[1:, 1:] += np.block([[np.zeros((targets, targets)), cross], [cross.T, whole]])
    gram *= corner[0, 0]
    gram[: targets + 1, : targets + 1] = corner
    return gram
