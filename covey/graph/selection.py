"""Decides which of a model's tensors are trained, and finds what stands in their gradient's way."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from covey.errors import InputError
from covey.graph.autodiff import path
from covey.graph.importer.obstacles import Obstacle
from covey.graph.parameters import MAX_WEIGHTS
from covey.graph.tensor import Tensor, walk, weights_of
from covey.plan.patterns import matching


@dataclass(frozen=True)
class Selection:
    """A model's weights, sorted by what training does with them."""

    trained: list[Tensor]
    statistics: list[Tensor]
    frozen: list[Tensor]
    obstacles: list[Obstacle]
    """Nodes with no gradient that lie between a trained tensor and the loss."""
    blocked: list[Tensor]
    """The trained tensors below them."""

    def require_trainable(self, model: str) -> None:
        if self.obstacles:
            names = ", ".join(x.node["name"] for x in self.blocked)
            raise InputError(
                f"{model} can't be trained through {self.obstacles[0]}",
                f"Replace it, or add the tensors below it to model.freeze: {names:.300}",
            )
        if not self.trained:
            raise InputError(
                f"{model} has nothing left to train" if self.frozen else f"{model} has no weights",
                "Check model.freeze. `covey check` lists a model's tensors.",
            )


def select(loss: Tensor, freeze: Sequence[str]) -> Selection:
    weights = weights_of([loss])
    names = [x.node["name"] for x in weights]
    _check_weights(names, sum(x.size for x in weights))
    frozen = matching(names, freeze, "model.freeze")
    free = [x for x in weights if x.node["name"] not in frozen]
    nodes, reached = path([loss], [x for x in free if x.node["role"] == "trained"])
    trained = [x for x in free if x in reached]
    # A layer's statistics move only while the layer is trained, and then as a pair.
    statistics = {
        x: None
        for node in walk([loss])
        if node.op == "BatchNormalization"
        and node.outputs[0] in reached
        and all(x in free and x.node["role"] == "statistic" for x in node.inputs[3:])
        for x in node.inputs[3:]
    }
    statistics |= {
        x: None for x in free if x.node["role"] == "statistic" and "part" in x.node.attributes
    }
    stuck = [node for node in reversed(nodes) if "_obstacle" in node.attributes]
    below = set(weights_of(x for node in stuck for x in node.inputs))
    return Selection(
        trained=trained,
        statistics=list(statistics),
        frozen=[x for x in weights if x not in reached and x not in statistics],
        obstacles=[node["_obstacle"] for node in stuck],
        blocked=[x for x in trained if x in below],
    )


def _check_weights(names: Sequence[str], size: int) -> None:
    if size > MAX_WEIGHTS:
        raise InputError(
            f"the model has {size:,} weights, over the limit of {MAX_WEIGHTS:,}",
            "Choose a smaller one.",
        )
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(
                f'the model has {count} tensors named "{name}"', "Give each layer its own name."
            )
