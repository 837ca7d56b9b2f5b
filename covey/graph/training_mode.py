"""The two layers that act differently in training: dropout and batch normalisation."""

from collections.abc import Sequence
from dataclasses import dataclass

from covey.errors import InputError
from covey.graph import ops
from covey.graph.lowering.normalisation import epsilon_of, per_channel
from covey.graph.ops import elementwise as op
from covey.graph.standardise import standardise
from covey.graph.tensor import BATCH, Node, Tensor, placeholder, rewrite, walk


@dataclass(frozen=True)
class TrainingGraph:
    """A loss with dropout and batch normalisation switched to training."""

    loss: Tensor
    statistics: list[Tensor]
    """The next value of each running statistic."""
    noise: list[Tensor]
    """Inputs that take uniform random numbers: ONNX's generators can't be seeded for each call."""


def for_training(loss: Tensor, statistics: Sequence[Tensor]) -> TrainingGraph:
    noise: list[Tensor] = []
    running = {x: x for x in statistics}

    def switch(node: Node, inputs: list[Tensor]) -> Tensor | None:
        if node.op == "Dropout":
            x, ratio = inputs[0], node["ratio"]
            noise.append(placeholder(f"noise{len(noise) + 1}", [BATCH, x.size // BATCH]))
            kept = ops.cast(op("GreaterOrEqual", noise[-1], ratio)) * (1 / (1 - ratio))
            return x * ops.reshape(kept, x.shape)
        if node.op == "BatchNormalization" and all(x in running for x in inputs[3:]):
            return _measure_batch(node, inputs, running)
        return None

    [loss] = rewrite([loss], switch)
    return TrainingGraph(loss, list(running.values()), noise)


def require_spread(loss: Tensor, statistics: Sequence[Tensor], batch_size: int) -> None:
    """Refuse a batch normalisation over one value: it gives zero, so nothing below it learns."""
    for node in walk([loss]) if batch_size == 1 else ():
        if node.op == "BatchNormalization" and set(node.inputs[3:]) <= set(statistics):
            x, mean = node.inputs[0], node.inputs[3]
            if x.size == BATCH * x.shape[1]:
                raise InputError(
                    f'batch normalisation can\'t measure "{mean.node["name"]}" from one window '
                    "(optimiser.batch_size)",
                    "Use a batch size of 2 or more, or add that layer to model.freeze.",
                )


def _measure_batch(node: Node, inputs: list[Tensor], running: dict[Tensor, Tensor]) -> Tensor:
    x, scale, bias, *statistics = inputs
    y, reciprocal, mean = standardise(x, [0, *range(2, x.rank)], epsilon_of(node))
    count = ops.count(x.size // x.shape[1])
    biased = op("Relu", 1 / (reciprocal * reciprocal) - epsilon_of(node))
    variance = biased * (count / op("Max", count - 1, 1))  # Unbiased, as PyTorch keeps it.
    # One value has no variance, so a batch of one leaves the statistics alone.
    share = op("Min", count - 1, 1) * (1 - node.attributes.get("momentum", 0.9))
    for old, measured in zip(statistics, (mean, variance), strict=True):
        running[old] += (ops.reshape(measured, old.shape) - running[old]) * share
    return y * per_channel(scale, x) + per_channel(bias, x)


def for_inference(outputs: Sequence[Tensor]) -> list[Tensor]:
    return rewrite(outputs, lambda node, inputs: inputs[0] if node.op == "Dropout" else None)
