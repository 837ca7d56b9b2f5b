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
    loss: Tensor,
    trained: Sequence[Tensor],
    statistics: Sequence[Tensor],
    settings: Optimiser,
    cut: Tensor | None = None,
) -> StepGraph:
    """With a `cut`, which is one of its inputs, the step also gives the `gradient` there."""
    training, sources = for_training(loss, statistics), [*trained, *filter(None, [cut])]
    # Adam divides a gradient by its own size, which would make a step of a rounding error.
    keep_zeros = settings.name != "sgd"
    loss, *moved = lower([training.loss, *training.statistics], sources, keep_zeros)
    rate, (flats, parts) = placeholder("rate", []), _flat(trained, statistics)
    gradients = differentiate({loss: rate}, sources)
    with scope("optimiser"):
        updates = optimise(settings, flats[0], _pack(gradients[: len(trained)]), rate)
    with scope("unpack"):
        updates |= {flats[1]: _pack(moved)} if statistics else {}
    outputs = {"loss": loss} | {f"next_{x.node['name']}": y for x, y in updates.items()}
    outputs |= {"gradient": gradients[-1] / rate} if cut else {}
    return StepGraph([rate, *updates, *training.noise], _reading(parts, outputs))


def build_forward(y: Tensor, trained: Sequence[Tensor], statistics: Sequence[Tensor]) -> StepGraph:
    """A graph that takes the flat weights as a step does, and gives `y` as its `result`."""
    flats, parts = _flat(trained, statistics)
    return StepGraph(flats, _reading(parts, {"result": y}))


def _flat(
    trained: Sequence[Tensor], statistics: Sequence[Tensor]
) -> tuple[list[Tensor], dict[Tensor, Tensor]]:
    """The flat inputs, and each tensor as a part of one."""
    flats, parts = list[Tensor](), dict[Tensor, Tensor]()
    with scope("unpack"):
        for name, tensors in (("weights", trained), ("statistics", statistics)):
            if tensors:
                flats.append(placeholder(name, [sum(x.size for x in tensors)]))
                parts |= _unpack(flats[-1], tensors)
    return flats, parts


def _reading(parts: dict[Tensor, Tensor], outputs: dict[str, Tensor]) -> dict[str, Tensor]:
    results = rewrite(expand([*outputs.values()]), lambda node, _: parts.get(node.outputs[0]))
    return dict(zip(outputs, results, strict=True))


def _pack(tensors: Sequence[Tensor]) -> Tensor:
    return ops.concat([ops.reshape(x, [-1]) for x in tensors], 0)


def _unpack(flat: Tensor, tensors: Sequence[Tensor]) -> dict[Tensor, Tensor]:
    parts = ops.split(flat, 0, [x.size for x in tensors])
    return {x: ops.reshape(part, x.shape) for x, part in zip(tensors, parts, strict=True)}
