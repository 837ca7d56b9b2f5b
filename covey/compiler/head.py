"""Finds a model's last linear layer, and puts one that ridge regression can solve in its place."""

from collections.abc import Iterator
from functools import partial

from covey.algorithms import algorithm_of
from covey.errors import InputError
from covey.graph import ops
from covey.graph.objective import Network
from covey.graph.tensor import BATCH, Tensor, scope, walk, weight, weights_of
from covey.job import Job
from covey.job.traits import Trait
from covey.plan import Head
from covey.solver.gram import MOST_FEATURES

_FRONT_END_NODES = 30
_SQUASHES = {"Softmax", "LogSoftmax", "Sigmoid"}
_LINEAR = {"Reshape", "Add", "Sub", "Mul", "Div", "Log", "Concat", *_SQUASHES}


def _varies(x: Tensor) -> bool:
    return x.size % BATCH == 0 and any(node.op == "Input" for node in walk([x]))


def _last_layers(y: Tensor) -> Iterator[Tensor]:
    """The products of features and weights that reach `y` through nothing but arithmetic."""
    node = y.node
    varying = list(filter(_varies, node.inputs))
    if node.op in ("MatMul", "Gemm") and varying == [node.inputs[0]]:
        if weights_of(node.inputs[1:2]) and varying[0].size == BATCH * varying[0].shape[-1]:
            yield y
    elif node.op in _LINEAR and (len(varying) == 1 or node.op in ("Add", "Concat")):
        for x in varying:
            yield from _last_layers(x)


def _starts_at_zero(layer: Tensor) -> bool:
    given = [x.node.attributes for x in weights_of(layer.node.inputs[1:])]
    return all(each.get("spread") == each.get("centre") == 0 for each in given)


def _name_of(layer: Tensor) -> str:
    return str(weights_of(layer.node.inputs[1:2])[0].node["name"]).removesuffix(".weight")


def with_solved_head(network: Network) -> Network:
    """A model whose result is not the job's outputs is a trunk, and gets a head on top."""

    def solved(x: Tensor, outputs: int) -> Tensor:
        y = network(x, outputs)
        layers = list(dict.fromkeys(_last_layers(y)))
        features, name, beside = ops.reshape(y, [BATCH, -1]), "head", []
        squashed = any(node.op in _SQUASHES for node in walk([y])[-3:])
        if layers and (squashed or y.size == BATCH * outputs):
            first = next((each for each in layers if _name_of(each) == "head"), layers[0])
            beside = [each for each in layers if each is not first and _starts_at_zero(each)]
            inputs = [each.node.inputs[0] for each in layers if each not in beside]
            features = ops.concat([ops.reshape(each, [BATCH, -1]) for each in inputs], 1)
            name = _name_of(first)
        if (count := features.shape[1]) > MOST_FEATURES:
            raise InputError(
                f"ridge regression takes up to {MOST_FEATURES:,} features, not {count:,}, as its "
                "sums grow with the square",
                "Use fewer channels, a shorter data.window or a smaller model, or set "
                'train.method = "local".',
            )
        if any(each.node["name"].startswith(f"{name}.") for each in weights_of([features])):
            name = "solved"
        with scope(name):
            zero = partial(weight, centre=0.0, spread=0.0)
            # Readings are normalised already, and a penalty on them has a meaning of its own.
            scaled = features.node.op != "Reshape" or features.node.inputs[0] is not x
            matrix = zero(f"{name}.weight", [count, outputs], part="weight", scaled=scaled)
            y = features @ matrix + zero(f"{name}.bias", [outputs], part="bias")
        return sum(beside, y)

    return solved


def _parts(loss: Tensor) -> dict[str, Tensor]:
    parts = {x.node["part"]: x for x in weights_of([loss]) if "part" in x.node.attributes}
    if parts and "weight" not in parts:
        raise InputError(
            "the model has a standardise layer, which only ridge regression's sums can set",
            'Set train.method = "ridge", or train.warm_start = true.',
        )
    return parts


def frozen_patterns(job: Job, loss: Tensor) -> list[str]:
    """`model.freeze`, but what is solved is never frozen, and with no steps all else is."""
    parts = _parts(loss)
    others = job.model.freeze if Trait.UPDATES in algorithm_of(job).gives or not parts else ["*"]
    return [*others, *(f"!{x.node['name']}" for x in parts.values())]


def find_head(loss: Tensor) -> tuple[Head, Tensor] | None:
    """The solved layer and its features, before they are standardised."""
    if not (parts := _parts(loss)):
        return None
    readers = {x: node for node in walk([loss]) for x in node.inputs}
    features, names = (
        readers[parts["weight"]].inputs[0],
        {k: x.node["name"] for k, x in parts.items()},
    )
    if "shift" in parts:
        only_one = sum("part" in x.node.attributes for x in weights_of([loss])) == len(parts)
        if not only_one or readers[parts["shift"]] is not features.node:
            raise InputError(
                "the model's last layer does not read the result of its one standardise layer",
                "Put other layers beside the head, as the zoo's models/features.py does.",
            )
        features = features.node.inputs[0].node.inputs[0]
    return Head(scaled=parts["weight"].node["scaled"], **names), features


def find_front_end(loss: Tensor) -> Tensor | None:
    """The vector that takes most work to make from a window with no weights, if that is much."""
    learned: set[Tensor] = set()
    fixed: list[Tensor] = []
    for node in walk([loss]):
        if node.op in ("Weight", "Dropout") or learned.intersection(node.inputs):
            learned.update(node.outputs)
            fixed += [x for x in node.inputs if x not in learned and x.shape[:-1] == (BATCH,)]
    inputs = {x: [n.attributes.get("name") for n in walk([x]) if n.op == "Input"] for x in fixed}
    sizes = {x: len(walk([x])) for x in fixed if {*inputs[x]} == {"windows"} and x.dtype == "f4"}
    most = max(sizes, key=sizes.__getitem__, default=None)
    return most if most and sizes[most] >= _FRONT_END_NODES else None
