"""Losses. Each gives one number for a batch."""

from collections.abc import Callable

import numpy as np

from covey.graph import ops
from covey.graph.ops import elementwise as op
from covey.graph.tensor import BATCH, Tensor, constant


def _mean(x: Tensor) -> Tensor:
    return ops.reduce("ReduceMean", x, range(x.rank), keep=False)


def _one_hot(labels: Tensor, classes: int) -> Tensor:
    return ops.cast(op("Equal", ops.reshape(labels, [-1, 1]), ops.arange(classes)))


def class_loss(name: str, logits: Tensor, labels: Tensor, weights: np.ndarray) -> Tensor:
    """The mean over windows of each one's loss times its class's weight.

    It is not divided by the batch's total weight, which would cancel the weights on a device that
    sees one class.
    """
    truth, width = _one_hot(labels, len(weights)), logits.shape[1]
    if name == "cross_entropy":
        terms, scale = ops.softmax(logits, op="LogSoftmax") * truth, -1.0
    else:  # Each class against the rest. With one logit, the second class against the first.
        truth = ops.take(truth, 1, len(weights) - width, len(weights))
        terms, scale = op("Softplus", logits) - logits * truth, 1 / width
    if (weights != 1).any():
        terms = terms * ops.gather(constant(weights[:, None]), labels, 0)
    return ops.total(terms) * (scale / ops.count(BATCH))


def _huber(error: Tensor) -> Tensor:
    bounded = op("Clip", error, -1, 1)
    return bounded * (error - bounded * 0.5)


_ERRORS: dict[str, Callable[[Tensor], Tensor]] = {
    "mse": lambda error: error * error,
    "mae": lambda error: op("Abs", error),
    "huber": _huber,
}


def error_loss(name: str, error: Tensor) -> Tensor:
    """The mean penalty of errors that are measured in standard deviations."""
    return _mean(_ERRORS[name](error))
