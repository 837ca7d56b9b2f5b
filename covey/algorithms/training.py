"""What an algorithm's device half trains with: the plan, the weights, and batches of windows.

A batch may be augmented: varied as another mounting, another sensor or another day would vary it.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from covey.algorithms.class_means import PackedMeans, pack_means
from covey.codec import Codec, Vector
from covey.job import Job
from covey.plan import Trainer
from covey.profile import Profile
from covey.tasks.task import Examples
from covey.wire.instructions import Train

_DEFAULT_STEPS = (10, 200)
Minibatch = tuple[np.ndarray, np.ndarray | None]
"""Windows and their targets, as `Trainer.train` takes them."""


@dataclass(frozen=True)
class NeighbourModel:
    """What a neighbour sent at the end of a superstep."""

    weight: float
    """Of the edge."""
    base: bytes
    """The id of the fleet's weights in that superstep."""
    payload: bytes


@dataclass(frozen=True)
class LocalTraining:
    """A round on a device."""

    round: Train
    job: Job
    profile: Profile
    weights: Vector
    trainer: Trainer
    codec: Codec
    examples: Examples
    random: np.random.Generator
    memory: bytes = b""
    """What the algorithm left with the device's last update."""
    units: Callable[[np.ndarray], np.ndarray] = np.asarray
    """From the device's windows to what the fleet's model is given."""
    cancelled: Callable[[], bool] = bool
    reply: bytes = b""
    """The aggregator's, to the device's last `Interim`."""
    heard: Sequence[NeighbourModel] = ()

    @property
    def count(self) -> int:
        return len(self.examples.indices)

    @property
    def batch_size(self) -> int:
        return min(self.job.optimiser.batch_size or self.count, self.count)

    @property
    def steps(self) -> int:
        return steps_for(self.job, self.count, self.batch_size)

    @property
    def class_means(self) -> PackedMeans:
        return pack_means(self.job, self.profile, self.examples, self.codec.memo)

    def epoch(self) -> np.ndarray:
        indices, targets = self.examples.indices, self.examples.targets
        if self.job.augment.balance and targets is not None:
            return balanced(indices, targets[indices], self.random)
        return self.random.permutation(indices)

    def batch(self, picks: np.ndarray) -> Minibatch:
        windows, targets = self.units(self.examples.windows.take(picks)), self.examples.targets
        varied = augmented(windows, self.job, self.profile, self.random)
        return varied, None if targets is None else targets[picks]

    def picks(self, steps: int) -> Iterator[np.ndarray]:
        """Full batches of examples, from one shuffle after another."""
        waiting, size = self.examples.indices[:0], self.batch_size
        for _ in itertools.takewhile(lambda _: not self.cancelled(), range(steps)):
            if len(waiting) < size:
                waiting = np.concatenate([waiting, self.epoch()])
            yield waiting[:size]
            waiting = waiting[size:]

    def batches(self, steps: int) -> Iterator[Minibatch]:
        return map(self.batch, self.picks(steps))

    def seed(self) -> int:
        return int(self.random.integers(2**32))


def steps_for(job: Job, examples: int, batch_size: int) -> int:
    """In one round."""
    train = job.train
    steps = train.steps or math.ceil((train.epochs or 1) * examples / batch_size)
    if train.steps is None and train.epochs is None:
        return min(max(steps, _DEFAULT_STEPS[0]), _DEFAULT_STEPS[1])
    return steps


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
