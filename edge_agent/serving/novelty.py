"""Whether a window is unlike any that this device trained its release on.

A classifier gives a fault that it has never seen some class, often with great confidence. So each
window's outline is also compared with those of a sample of the training windows: it is unfamiliar
if the nearest is much farther than such windows are from each other.
"""

from functools import partial

import msgspec
import numpy as np

from covey.classes import class_numbers
from covey.data import Windows
from covey.data.view import thinned
from covey.predictor import outputs_for
from covey.profile import Profile
from covey.sensors import outline

_MOST_EXAMPLES, _MOST_VALUES = 400, 1 << 15
_LEAST_EXAMPLES = 20
_SLICES = 16  # All the distances at once would add megabytes to an agent's peak.
_USUAL, _FARTHER = 0.98, 2.0


class Familiar(msgspec.Struct, frozen=True):
    """Outlines of training windows, as float32, and how far from them all is unfamiliar."""

    outlines: bytes
    scale: tuple[float, ...]
    radius: float

    def misses(self, profile: Profile, windows: np.ndarray) -> np.ndarray:
        known = np.frombuffer(self.outlines, np.float32).reshape(-1, len(self.scale))
        return _distances(outline(profile, windows) / self.scale, known).min(1) > self.radius


def _distances(points: np.ndarray, known: np.ndarray) -> np.ndarray:
    squares = (points**2).sum(1)[:, None] + (known**2).sum(1) - 2 * points @ known.T
    return np.sqrt(np.maximum(squares, 0))


def familiar_in(windows: Windows, profile: Profile) -> Familiar | None:
    """Each of the model's classes has an equal part of the sample. None if there are too few."""
    groups = [np.arange(len(windows))]
    if profile.classes:
        numbers = class_numbers(windows.classes, profile.classes)
        groups = [np.flatnonzero(windows.targets == at) for at, n in enumerate(numbers) if n >= 0]
    most = min(_MOST_EXAMPLES, _MOST_VALUES // len(profile.mean))
    chosen = [thinned(each, max(1, most // len(groups))) for each in groups]
    if sum(map(len, chosen)) < _LEAST_EXAMPLES:
        return None
    at = np.sort(np.concatenate(chosen))
    outlines = outputs_for(partial(outline, profile), windows, at)
    scale = np.maximum(outlines.std(0), 0.02)
    known = (outlines / scale).astype(np.float32)
    starts, nearest = windows.starts[at], np.empty(len(at), np.float32)
    for some in np.array_split(np.arange(len(at)), _SLICES):
        apart = np.abs(starts[some, None] - starts) >= windows.window  # The others share rows.
        nearest[some] = _distances(known[some], known).min(1, initial=np.inf, where=apart)
    if not len(nearest := nearest[np.isfinite(nearest)]):
        return None
    radius = max(1.0, _FARTHER * float(np.quantile(nearest, _USUAL)))
    return Familiar(known.tobytes(), tuple(scale.tolist()), radius)
