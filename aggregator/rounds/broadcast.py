"""Moves the broadcast copy: the server's optimiser, then a compressed step with error feedback.

The aggregator's exact weights are the broadcast copy plus the residual.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from aggregator.context import Context
from covey.codec import Codec, Vector, apply_steps, from_bytes, to_bytes
from covey.job import Job
from covey.job.aggregate import Aggregate

_SECOND_BETA = 0.99
_ADAPTIVITY = 1e-3


class Motion(NamedTuple):
    velocity: Vector
    """A decayed sum of the merged updates."""
    squares: Vector
    """What adam and yogi know of their size."""
    residual: Vector


def _nesterov(settings: Aggregate, mean: Vector, motion: Motion) -> tuple[np.ndarray, np.ndarray]:
    """Unlike the heavy ball, it does not ring when devices train to convergence."""
    return mean + settings.momentum * motion.velocity, motion.squares


def _adam(settings: Aggregate, mean: Vector, motion: Motion) -> tuple[np.ndarray, np.ndarray]:
    """FedAdam and FedYogi are as in Reddi et al. (arXiv:2003.00295)."""
    return _adapted(settings, motion, _SECOND_BETA * motion.squares + (1 - _SECOND_BETA) * mean**2)


def _yogi(settings: Aggregate, mean: Vector, motion: Motion) -> tuple[np.ndarray, np.ndarray]:
    shift = (1 - _SECOND_BETA) * mean**2 * np.sign(motion.squares - mean**2)
    return _adapted(settings, motion, motion.squares - shift)


def _adapted(
    settings: Aggregate, motion: Motion, squares: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    return (1 - settings.momentum) * motion.velocity / (np.sqrt(squares) + _ADAPTIVITY), squares


_OPTIMISERS: dict[str, Callable[[Aggregate, Vector, Motion], tuple[np.ndarray, np.ndarray]]] = {
    "momentum": _nesterov,
    "adam": _adam,
    "yogi": _yogi,
}


def next_step(
    job: Job, codec: Codec, mean: Vector, motion: Motion, step_bytes: int
) -> tuple[bytes, Motion]:
    """The step for a round's merged update."""
    settings = job.aggregate
    velocity = (settings.momentum * motion.velocity + mean).astype(np.float32, copy=False)
    optimiser = _OPTIMISERS[settings.optimiser]
    direction, squares = optimiser(settings, mean, motion._replace(velocity=velocity))
    change = (settings.rate * direction).astype(np.float32, copy=False)
    # Running statistics are measurements: they are averaged, with no momentum.
    change[codec.statistics] = mean[codec.statistics]
    # Devices go on asking for a change until it is broadcast. Momentum already remembers that, so
    # a residual that also remembered all of it would overshoot.
    carried = ((1 - settings.momentum / 2) * motion.residual).astype(np.float32, copy=False)
    step, residual = codec.encode_with_feedback(change, carried, step_bytes, job.compression.values)
    return step, Motion(velocity, squares.astype(np.float32, copy=False), residual)


def restart(context: Context, prefix: str) -> None:
    for name in Motion._fields:
        context.records.delete(prefix + name)


def move(context: Context, head: bytes, mean: Vector, step_bytes: int, prefix: str = "") -> bytes:
    """Applies a round's merged update, and returns the new broadcast copy's id."""
    codec, history, records = context.codec, context.history, context.records
    stored = (records.get_bytes(prefix + name) for name in Motion._fields)
    before = Motion(*(from_bytes(each) if each else np.zeros_like(mean) for each in stored))
    step, motion = next_step(context.job, codec, mean, before, step_bytes)
    for name, old, new in zip(Motion._fields, before, motion, strict=True):
        if new is not old:
            records.put_bytes(prefix + name, to_bytes(new))
    return history.extend(head, step, apply_steps(codec, history.weights(head), [step]))
