"""How a model's outputs are scored for the gate: for each task, a loss and a trivial baseline.

Losses are in normalised units and bounded, so one absurd window can't outvote a fleet.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from covey.job.data import Data
from covey.profile import Profile

MAX_LOSS = 100.0

Array = np.ndarray


@dataclass(frozen=True)
class Scoring:
    loss: Callable[[Array, Array, Profile], Array]
    """(outputs, targets, profile) → one loss for each window."""
    baseline: Callable[[Array, Data, Profile], Array]
    """(windows, data, profile) → the outputs of a model that has learned nothing."""
    baseline_name: str
    lead: float
    """How far under the baseline's loss a first release must be, as a share of it."""

    def total(self, outputs: Array, targets: Array, profile: Profile) -> float:
        with np.errstate(over="ignore", invalid="ignore"):
            losses = self.loss(outputs.astype(np.float64), targets, profile)
        return float(np.nan_to_num(losses, nan=MAX_LOSS).clip(0, MAX_LOSS).sum())


def _brier(probabilities: Array, labels: Array, profile: Profile) -> Array:
    return (probabilities**2).sum(1) - 2 * probabilities[np.arange(len(labels)), labels] + 1


def _squared_error(outputs: Array, targets: Array, profile: Profile) -> Array:
    return (((outputs - targets) / np.array(profile.target_scale)) ** 2).mean(1)


def _class_shares(windows: Array, data: Data, profile: Profile) -> Array:
    counts = np.array(profile.class_counts, np.float64)
    return np.tile(counts / counts.sum(), (len(windows), 1))


def _fleet_mean(windows: Array, data: Data, profile: Profile) -> Array:
    return np.tile(profile.target_mean, (len(windows), 1))


def last_values(windows: Array, data: Data) -> Array:
    return windows[:, -1, [data.channels.index(data.target)] if data.target else slice(None)].copy()


def _no_change(windows: Array, data: Data, profile: Profile) -> Array:
    return last_values(windows, data) if data.can_persist else _fleet_mean(windows, data, profile)


def _flat_reconstruction(windows: Array, data: Data, profile: Profile) -> Array:
    return (((windows - np.array(profile.mean)) / np.array(profile.scale)) ** 2).mean((1, 2))


def _score(scores: Array, targets: Array, profile: Profile) -> Array:
    return scores.reshape(-1)


def _inertia(nearness: Array, targets: Array, profile: Profile) -> Array:
    return -nearness.max(1)


def _one_cluster(windows: Array, data: Data, profile: Profile) -> Array:
    return -_flat_reconstruction(windows, data, profile)[:, None]


SCORING = {
    "classify": Scoring(_brier, _class_shares, "guessing by class frequency", 0.1),
    "regress": Scoring(_squared_error, _fleet_mean, "the fleet's mean", 0.1),
    "forecast": Scoring(_squared_error, _no_change, "repeating the last value", 0.0),
    "anomaly": Scoring(_score, _flat_reconstruction, "each channel's mean", 0.0),
    "cluster": Scoring(_inertia, _one_cluster, "one centre at each channel's mean", 0.0),
    "pretrain": Scoring(_score, _flat_reconstruction, "each channel's mean", 0.0),
}


def f1_by_class(windows: Sequence[float], hits: Sequence[float], said: Sequence[float]) -> Array:
    """NaN for a class that was neither present nor predicted."""
    with np.errstate(invalid="ignore"):
        return 2 * np.array(hits, float) / (np.array(windows) + np.array(said))


def fleet_labels(labels: Array, own: Sequence[str], fleet: Sequence[str]) -> Array:
    """A device's class numbers as the fleet's; -1 for a class that the model does not have."""
    numbers = {name: number for number, name in enumerate(fleet)}
    return np.array([numbers.get(name, -1) for name in own], np.int64)[labels]
