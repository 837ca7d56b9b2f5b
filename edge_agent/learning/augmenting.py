"""Varies training windows as another mounting, another sensor or another day would."""

import numpy as np

from covey.job import Job
from covey.profile import Profile


def augmented(
    windows: np.ndarray, job: Job, profile: Profile, random: np.random.Generator
) -> np.ndarray:
    """It may write over `windows`."""
    settings, (count, _, channels) = job.augment, windows.shape
    if settings.rotation:
        turn = np.tile(np.eye(channels, dtype=np.float32), (count, 1, 1))
        turns = _rotations(count, np.radians(settings.rotation), random)
        for triad in settings.triads(job.data.channels):  # One housing holds them all.
            turn[:, np.c_[triad], triad] = turns
        windows = windows @ turn
    if settings.scaling:
        mean = np.array(profile.mean, np.float32)
        stretch = 1 + settings.scaling * (2 * random.random((count, 1, channels), np.float32) - 1)
        windows = (windows - mean) * stretch + mean
    if settings.jitter:
        size = settings.jitter * np.array(profile.scale, np.float32)
        windows += size * random.standard_normal(windows.shape, np.float32)
    return windows


def _rotations(count: int, most: float, random: np.random.Generator) -> np.ndarray:
    """Each about a random axis, by Rodrigues' formula."""
    axes = random.standard_normal((count, 3))
    axes /= np.linalg.norm(axes, axis=1, keepdims=True)
    cross = np.cross(axes[:, None], np.eye(3))
    angles = random.uniform(-most, most, (count, 1, 1))
    return np.eye(3) + np.sin(angles) * cross + (1 - np.cos(angles)) * cross @ cross


def balanced(indices: np.ndarray, labels: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """As many windows as before, with each class as likely as any other."""
    chances = 1 / np.bincount(labels)[labels]
    return random.choice(indices, len(indices), p=chances / chances.sum())
