"""Builds one step of training from a loss: lower it, differentiate it, add the optimiser."""

from collections.abc import Sequence
from dataclasses import dataclass

import covey.graph.gradients  # noqa: F401 - fills the table.
from covey.graph import ops
from covey.graph.autodiff import differentiate
from covey.graph.lowering import expand, lower
from covey.graph.optimisers import optimise
from covey.graph.tensor import Tensor, placeholder, rewrite, scope
from covey.graph.training_mode import for_training
from covey.job.model import Optimiser


@dataclass(frozen=True)
class StepGraph:
    """One step of training, as a graph."""

    inputs: list[Tensor]
    """Beyond the batch: the rate, the weights, the optimiser's state and any noise."""
    outputs: dict[str, Tensor]


def build_step(
    loss: Tensor, trained: Sequence[Tensor], statistics: Sequence[Tensor], settings: Optimiser
) -> StepGraph:
    training = for_training(loss, statistics)
    loss, *moved = lower([training.loss, *training.statistics], trained)
    weights, rate = placeholder("weights", [sum(x.size for x in trained)]), placeholder("rate", [])
    gradients = differentiate({loss: rate}, trained)
    with scope("optimiser"):
        updates = optimise(settings, weights, _pack(gradients), rate)
    with scope("unpack"):
        parts = _unpack(weights, trained)
        if statistics:
            flat = placeholder("statistics", [sum(x.size for x in statistics)])
            parts |= _unpack(flat, statistics)
            updates[flat] = _pack(moved)

    results = expand([loss, *updates.values()])
    results = rewrite(results, lambda node, inputs: parts.get(node.outputs[0]))
    names = ["loss", *(f"next_{x.node['name']}" for x in updates)]
    return StepGraph([rate, *updates, *training.noise], dict(zip(names, results, strict=True)))


def _pack(tensors: Sequence[Tensor]) -> Tensor:
    return ops.concat([ops.reshape(x, [-1]) for x in tensors], 0)


def _unpack(flat: Tensor, tensors: Sequence[Tensor]) -> dict[Tensor, Tensor]:
    parts = ops.split(flat, 0, [x.size for x in tensors])
    return {x: ops.reshape(part, x.shape) for x, part in zip(tensors, parts, strict=True)}
