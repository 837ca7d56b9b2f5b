"""Finds the devices that have swapped the names of some classes, from each class's mean features.

A class's centre is the median of the devices' means, so it takes three devices that have the class.
A device's class is *taken for* another of its own if it lies far nearer to that one's centre. An
unusual machine has its classes taken for others too, but all in one direction. Only wrong names
make a circle, such as a for b and b for a. How uneven the classes are plays no part.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from covey.logs.names import listed

LEAST_DEVICES = 3
_LEAST_EVIDENCE = 3.0
"""As a log likelihood ratio. With many features it is their number's root, as they are related."""


@dataclass(frozen=True)
class ClassMeans:
    """One device's windows, as features."""

    labels: np.ndarray
    """The numbers of the classes that it has enough windows of."""
    means: np.ndarray
    """A row for each of those."""
    spread: np.ndarray
    """Each feature's deviation within a class."""


def find_swaps(
    judged: Mapping[str, ClassMeans], fleet: Sequence[ClassMeans], classes: Sequence[str]
) -> dict[str, str]:
    """Why each of some devices is left out. `fleet` is all the devices, or a fair sample."""
    if not (fleet := [each for each in fleet if len(each.labels)]):
        return {}
    labels, means = np.hstack([x.labels for x in fleet]), np.vstack([x.means for x in fleet])
    shared = np.bincount(labels, minlength=len(classes)) >= LEAST_DEVICES
    if shared.sum() < 2:
        return {}
    centres = np.zeros((len(classes), means.shape[1]))
    for label in np.flatnonzero(shared):
        centres[label] = np.median(means[labels == label], 0)
    # A feature counts for less the more that it varies within a class, or between devices.
    between = np.abs(means - centres[labels])[shared[labels]].mean(0)
    scale = np.hypot(np.median([each.spread for each in fleet], 0), between)
    gain = np.divide(1, scale, out=np.zeros_like(scale), where=scale > 0)
    enough, found = max(_LEAST_EVIDENCE, np.count_nonzero(gain) ** 0.5), {}
    for name, device in judged.items():
        own = device.labels[known := shared[device.labels]]
        points, theirs = device.means[known] * gain, centres[own] * gain
        likelihoods = points @ theirs.T - (theirs**2).sum(1) / 2
        if len(circle := _in_circles(likelihoods - likelihoods.diagonal()[:, None] > enough)):
            found[name] = (
                f"its labels contradict the other devices': it has swapped "
                f"{listed([classes[at] for at in own[circle]])}, so it is left out. Correct them, "
                "or if they are right, set train.screen = false."
            )
    return found


def _in_circles(taken_for: np.ndarray) -> np.ndarray:
    """The nodes that are left, once none is left that lacks an edge in or an edge out."""
    left = np.arange(len(taken_for))
    while not (linked := taken_for.any(0) & taken_for.any(1)).all():
        left, taken_for = left[linked], taken_for[linked][:, linked]
    return left
