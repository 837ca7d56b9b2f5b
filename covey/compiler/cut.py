"""Cuts a model in two for split learning. `covey.plan.halves` describes the two plans.

The front has the chosen layer, all that it depends on, every layer that reads the window itself,
and whatever follows from those with no further weights. So a cut may cross several tensors, as it
must where a model has branches.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import msgspec
import onnx
from msgspec.structs import replace

from covey.algorithms.split import settings_of
from covey.compiler.memory import graph_memory, step_memory
from covey.errors import InputError, did_you_mean
from covey.graph import ops
from covey.graph.export import export_graph
from covey.graph.objective import Objective
from covey.graph.selection import Selection
from covey.graph.step import StepGraph, build_forward, build_step
from covey.graph.tensor import BATCH, Node, Tensor, inverse, placeholder, rewrite, walk, weights_of
from covey.graph.training_mode import for_inference, for_training
from covey.job import Job
from covey.job.train import Augment
from covey.plan import Plan
from covey.plan.halves import CUT, Cut

_WEIGHT_COPIES = 6
"""Of the weights that an agent holds: stored, received, decoded, in a file and loaded."""
_MESSAGE_COPIES = 4


def _layer_of(weight: Tensor) -> str:
    name: str = weight.node["name"]
    return name.rpartition(".")[0] or name


def _batch_first(x: Tensor) -> list[int]:
    return sorted(range(x.rank), key=lambda axis: x.shape[axis] != BATCH)


def _can_cross(x: Tensor) -> bool:
    return x.dtype == "f4" and x.shape.count(BATCH) == 1


@dataclass(frozen=True)
class _Place:
    """One way to cut the model."""

    name: str
    crossing: list[Tensor]
    front: Selection
    back: Selection

    @property
    def width(self) -> int:
        return sum(x.size // BATCH for x in self.crossing)

    @cached_property
    def activations(self) -> Tensor:
        rows = [ops.reshape(ops.transpose(x, _batch_first(x)), [BATCH, -1]) for x in self.crossing]
        return ops.concat(rows, 1)

    @cached_property
    def gradient(self) -> Tensor:
        return placeholder("targets", [BATCH, self.width])

    @property
    def front_loss(self) -> Tensor:
        """Its gradient at the cut is the one that is given."""
        return ops.reshape(ops.reduce("ReduceSum", self.activations * self.gradient, [0, 1]), [])

    def behind(self, given: Tensor, y: Tensor) -> Tensor:
        """`y`, computed from activations that are `given`."""
        parts, found = ops.split(given, 1, [x.size // BATCH for x in self.crossing]), {}
        for x, part in zip(self.crossing, parts, strict=True):
            order = _batch_first(x)
            shaped = ops.reshape(part, [x.shape[axis] for axis in order])
            found[x] = ops.transpose(shaped, inverse(order))

        def swap(node: Node, _: list[Tensor]) -> list[Tensor] | None:
            crosses = found.keys() & node.outputs
            return [found.get(x, x) for x in node.outputs] if crosses else None

        return rewrite([y], swap)[0]

    def train_mb(self, job: Job) -> float:
        batch, front = job.optimiser.batch_size, self.front
        needed = graph_memory([self.activations], batch)
        needed += step_memory(job, self.front_loss, front, batch) if front.trained else 0
        needed += _WEIGHT_COPIES * 4 * sum(x.size for x in (*front.trained, *front.frozen))
        needed += _MESSAGE_COPIES * 4 * self.width * batch * settings_of(job).pipeline
        return round(needed / 1e6, 1)


class _Model:
    def __init__(self, objective: Objective, chosen: Selection) -> None:
        self._chosen = chosen
        self.output = next(iter(objective.outputs.values()))
        self._nodes = walk([objective.loss, self.output])
        self.given = objective.inputs[: objective.released_inputs]
        self._read = self._reached(self.given)
        self._aimed = self._reached(objective.inputs[objective.released_inputs :])
        self._learned = self._reached(weights_of([objective.loss]))
        self._own = {
            node: weights_of(x for x in node.inputs if x not in self._read)
            for node in self._nodes
            if self._read.intersection(node.outputs)
        }
        """Each node that depends on the window, with the weights that it applies."""
        self.layers: dict[str, list[Node]] = {}
        for node, weights in self._own.items():
            if weights:
                self.layers.setdefault(_layer_of(weights[0]), []).append(node)
        features = self._learned & self._read
        self._first = [
            node
            for nodes in self.layers.values()
            if features.isdisjoint(nodes[0].inputs)
            for node in nodes
        ]
        """Of the layers that read the window itself."""

    def _reached(self, sources: Sequence[Tensor]) -> set[Tensor]:
        reached = set(sources)
        for node in self._nodes:
            if node.op != "Shape" and reached.intersection(node.inputs):
                reached.update(node.outputs)
        return reached

    def nodes_named(self, name: str) -> list[Node]:
        return self.layers.get(name) or [
            node
            for node, weights in self._own.items()
            if name in (node.scope, *(x.node["name"] for x in weights))
        ]

    def place(self, name: str) -> _Place | str:
        """Or why it can't be cut there."""
        held = {*weights_of(node.outputs[0] for node in (*self.nodes_named(name), *self._first))}
        front = self._front(held)
        behind = [node for node in self._own if node not in front]
        used = dict.fromkeys(x for node in behind for x in node.inputs)
        crossing = [x for x in used if x.node in front]
        halves = [self._among(held, inside) for inside in (True, False)]
        if not halves[1].trained or self.output.node in front:
            return "nothing would be left for the aggregator to train"
        if any(held.intersection(self._own[node]) for node in behind):
            return "layers on both sides would share a tensor"
        if not all(map(_can_cross, crossing)):
            return "what would cross is not a row of numbers for each window"
        rows = self.given[0].shape[1]
        if any(x not in self._learned and x.size // BATCH >= rows for x in crossing):
            return "the readings themselves would cross"
        return _Place(name, crossing, *halves)

    def _front(self, held: set[Tensor]) -> set[Node]:
        front: set[Node] = set()
        for node, weights in self._own.items():
            fed = all(x.node in front for x in node.inputs if x in self._read)
            if fed and held.issuperset(weights) and not self._aimed.intersection(node.outputs):
                front.add(node)
        crossing: set[Tensor] = set()
        for node in reversed(self._own):
            # Dropout is better done behind the cut, as is a reshape that mixes windows.
            sent = crossing.intersection(node.outputs)
            unfit = sent and (node.op == "Dropout" or not all(map(_can_cross, sent)))
            if unfit and node.inputs and not self._own[node]:
                front.discard(node)
            crossing.update(() if node in front else node.inputs)
        return front

    def _among(self, held: set[Tensor], inside: bool) -> Selection:
        parts = self._chosen.trained, self._chosen.statistics, self._chosen.frozen
        trained, statistics, frozen = ([x for x in xs if (x in held) == inside] for xs in parts)
        return Selection(trained, statistics, frozen, [], [])

    def places(self) -> Iterator[_Place]:
        return (each for each in map(self.place, self.layers) if isinstance(each, _Place))


def _choose(job: Job, model: _Model) -> _Place:
    at, budget, places = job.split.at, job.split.device_mb, list(model.places())
    names = [each.name for each in places]
    if not names:
        raise InputError(
            "the model has no place to be split: it needs two layers with weights, one after the "
            "other, and nothing that carries the readings past the first",
            'Choose another model.architecture, or set train.method = "local".',
        )
    if at:
        place = model.place(at) if model.nodes_named(at) else "it has no such layer, tensor or node"
        if isinstance(place, str):
            raise InputError(
                f'the model can\'t be split at "{at}" (split.at): {place}',
                f"It can be at: {', '.join(names):.400}.{did_you_mean(at, names)}",
            )
        return place
    least = math.inf
    for place in sorted(places, key=lambda each: each.width):
        if (needed := place.train_mb(job)) <= budget:
            return place
        least = min(least, needed)
    raise InputError(
        f"no front of the model fits split.device_mb = {budget:g}: the smallest takes {least:g} MB",
        "Raise that, or lower optimiser.batch_size or split.pipeline.",
    )


def _graph(name: str, inputs: Sequence[Tensor], graph: StepGraph) -> bytes:
    exported = export_graph(name, [*inputs, *graph.inputs], graph.outputs, labelled=False)
    return exported.SerializeToString()


def cut_plan(job: Job, objective: Objective, chosen: Selection, plan: Plan) -> tuple[Plan, Plan]:
    """The front and the whole, from the model's ordinary plan."""
    model = _Model(objective, chosen)
    place, targets = _choose(job, model), objective.inputs[objective.released_inputs]
    front, back = place.front, place.back
    if not front.trained and job.augment != Augment():
        raise InputError(
            "the model's front is frozen, so its activations are sent once, and can't be varied",
            "Remove [augment], or train the front.",
        )
    size = 4 * sum(x.size for x in weights_of([objective.loss]))
    cut = Cut(
        place.name,
        place.width,
        tuple(x.node["name"] for x in (*front.trained, *front.statistics)),
        targets.shape[1:],
        model.output.shape[1:],
        place.train_mb(job),
        round((graph_memory([model.output], 1) + _WEIGHT_COPIES * size) / 1e6, 1),
    )
    metadata = plan.metadata | {CUT: msgspec.json.encode(cut).decode()}
    plan = replace(plan, metadata=metadata, front_end=False)
    given = placeholder("windows", [BATCH, place.width])
    loss, [y] = (
        place.behind(given, objective.loss),
        for_inference([place.behind(given, model.output)]),
    )
    step = build_step(loss, back.trained, back.statistics, job.optimiser, given)
    whole = replace(
        plan,
        step=_graph("step", [given, targets], step),
        forward=_graph("forward", [given], build_forward(y, back.trained, back.statistics)),
    )
    return _front_plan(job, model.given, place, plan), whole


def _front_plan(job: Job, given: list[Tensor], place: _Place, plan: Plan) -> Plan:
    trained, statistics, step = place.front.trained, place.front.statistics, b""
    y, noise = for_inference([place.activations])[0], list[Tensor]()
    release = export_graph("front", given, {"result": y}).SerializeToString()
    if trained:
        graph = build_step(place.front_loss, trained, statistics, job.optimiser)
        step = _graph("step", [*given, place.gradient], graph)
        training = for_training(place.activations, statistics)
        y, noise = training.loss, training.noise
    names = {x.node["name"] for x in (*trained, *statistics, *place.front.frozen)}
    frozen = [x for x in onnx.GraphProto.FromString(plan.frozen).initializer if x.name in names]
    return replace(
        plan,
        tensors=tuple(x for x in plan.tensors if x.name in names),
        step=step,
        release=release,
        forward=_graph("forward", [*given, *noise], build_forward(y, trained, statistics)),
        frozen=onnx.GraphProto(initializer=frozen).SerializeToString(),
    )
