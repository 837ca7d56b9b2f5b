"""A round's training on a device, by the job's method."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from covey.codec import Vector
from covey.data import Windows
from covey.plan import Trainer
from edge_agent.core.work import Fit, Fitted
from edge_agent.learning import scaffold
from edge_agent.learning.augmenting import augmented, balanced

_DEFAULT_STEPS = (10, 200)

Batch = tuple[np.ndarray, np.ndarray | None]


@dataclass(frozen=True)
class Lesson:
    """A round's task, with the windows to learn from."""

    work: Fit
    trainer: Trainer
    windows: Windows
    indices: np.ndarray
    targets: np.ndarray | None
    units: Callable[[np.ndarray], np.ndarray]
    random: np.random.Generator
    cancelled: Callable[[], bool]

    @property
    def batch_size(self) -> int:
        return min(self.work.job.optimiser.batch_size or len(self.indices), len(self.indices))

    @property
    def steps(self) -> int:
        train = self.work.job.train
        steps = train.steps or math.ceil((train.epochs or 1) * len(self.indices) / self.batch_size)
        if train.steps is None and train.epochs is None:
            return min(max(steps, _DEFAULT_STEPS[0]), _DEFAULT_STEPS[1])
        return steps

    def epoch(self) -> np.ndarray:
        if self.work.job.augment.balance and self.targets is not None:
            return balanced(self.indices, self.targets[self.indices], self.random)
        return self.random.permutation(self.indices)

    def batch(self, picks: np.ndarray) -> Batch:
        work = self.work
        windows = augmented(
            self.units(self.windows.take(picks)), work.job, work.kit.profile, self.random
        )
        return windows, None if self.targets is None else self.targets[picks]

    def batches(self, steps: int) -> Iterator[Batch]:
        """Full batches from one shuffle after another."""
        queue, size = self.indices[:0], self.batch_size
        for _ in itertools.takewhile(lambda _: not self.cancelled(), range(steps)):
            if len(queue) < size:
                queue = np.concatenate([queue, self.epoch()])
            yield self.batch(queue[:size])
            queue = queue[size:]

    def seed(self) -> int:
        return int(self.random.integers(2**32))


def fit(lesson: Lesson) -> Fitted:
    return _METHODS[lesson.work.job.train.method](lesson)


def _local(lesson: Lesson, correction: Vector | None = None) -> Fitted:
    work = lesson.work
    pull = np.float32(work.task.rate * work.job.optimiser.proximal)
    push = None if correction is None else correction / np.float32(lesson.steps)

    def nudge(weights: np.ndarray) -> np.ndarray:
        size = len(weights)
        drawn_back = min(pull, np.float32(1)) * (work.weights[:size] - weights) if pull else 0
        return np.asarray(drawn_back + (0 if push is None else push[:size]), np.float32)

    weights, loss = lesson.trainer.train(
        work.weights,
        lesson.batches(lesson.steps),
        work.task.rate,
        lesson.seed(),
        nudge if pull or push is not None else None,
    )
    return Fitted(work.task, weights - work.weights, len(lesson.indices), loss)


def _scaffold(lesson: Lesson) -> Fitted:
    work = lesson.work
    used = scaffold.correction(work.memory, work.task, work.weights, work.job.aggregate)
    fitted = _local(lesson, used)
    memory = scaffold.remember(work.task, work.weights, used, fitted.change)
    return Fitted(work.task, fitted.change, fitted.examples, fitted.loss, memory)


def _gradient(lesson: Lesson) -> Fitted:
    """One step on all the windows, summed over batches so that memory stays small."""
    work, order, size = lesson.work, lesson.epoch(), lesson.batch_size
    change, loss = np.zeros(len(work.weights)), 0.0
    for picks in np.array_split(order, math.ceil(len(order) / size)):
        if lesson.cancelled():
            break
        weights, own = lesson.trainer.train(
            work.weights, [lesson.batch(picks)], work.task.rate, lesson.seed()
        )
        change += (weights - work.weights) * (len(picks) / len(order))
        loss += own * len(picks) / len(order)
    return Fitted(work.task, change.astype(np.float32), len(order), loss)


_METHODS: dict[str, Callable[[Lesson], Fitted]] = {
    "local": _local,
    "scaffold": _scaffold,
    "gradient": _gradient,
}
