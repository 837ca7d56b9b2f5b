"""Lifts a graph that handles one example to one that handles a batch.

Whatever batch the file was exported for, it is read as a function of one example, so its shapes are
all known. A tensor that depends on the window then holds each example's values one after another.
Its own shape is free, which makes every reshape in the file cost nothing; a converter asks for the
view of it that it needs, and counts axes from the end, where the batch doesn't move them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import onnx

from covey.graph import ops
from covey.graph.export import ABSENT, Body
from covey.graph.importer.obstacles import Obstacle, ProbeError, refusal
from covey.graph.importer.probe import Probe, all_inputs, value_inputs
from covey.graph.importer.reading import attributes_of, opset_of
from covey.graph.importer.roles import Roles, Weight, layer_of
from covey.graph.tensor import BATCH, Node, Shape, Tensor, constant, placeholder, scope, weight


class NoGradient(Exception):
    """A converter can't express this use of its operator. The text says why."""


def is_batched(x: Tensor) -> bool:
    return x.size > 0 and x.size % BATCH == 0


@dataclass(frozen=True)
class SourceNode:
    """A node of the file, as a converter sees it."""

    proto: onnx.NodeProto
    opset: int
    attributes: dict[str, Any]
    inputs: list[Tensor]
    examples: list[np.ndarray | None]
    """Each input's value for one example; `None` if it is left out."""
    results: list[np.ndarray | None]

    @property
    def op(self) -> str:
        return self.proto.op_type

    def has(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] is not ABSENT

    def shape(self, index: int = 0) -> Shape:
        return np.shape(self.examples[index])  # type: ignore[arg-type]

    def result_shape(self, index: int = 0) -> Shape:
        return np.shape(self.results[index])  # type: ignore[arg-type]

    def fixed(self, index: int, default: Any = None) -> Any:
        """An input that must be a constant, as a number or lists of them."""
        if not self.has(index):
            return default
        if self.inputs[index].node.op != "Constant":
            raise NoGradient(f"its input {index + 1} is not a constant")
        return self.inputs[index].node["value"].tolist()

    def axis(self, axis: int) -> int:
        """An axis of the first input, counted from the end."""
        return axis % len(self.shape()) - len(self.shape())

    def views(
        self, indices: Sequence[int], axes: Sequence[int] = (), rank: int = 0
    ) -> list[Tensor]:
        """Inputs that broadcast against each other, for work along some axes from the end.

        The batch takes the place of a leading axis of size 1 if it can, and else goes before it.
        """
        rank = max(rank, *(len(self.shape(i)) for i in indices))
        shapes = [(1,) * (rank - len(self.shape(i))) + self.shape(i) for i in indices]
        spare = int(rank > 0 and -rank not in axes and all(shape[0] == 1 for shape in shapes))
        return [
            ops.reshape(
                self.inputs[i],
                (BATCH, *shape[spare:]) if is_batched(self.inputs[i]) else self.shape(i),
            )
            for i, shape in zip(indices, shapes, strict=True)
        ]

    def view(self, index: int = 0, axes: Sequence[int] = ()) -> Tensor:
        return self.views([index], axes)[0]

    def apart(self, index: int) -> Tensor:
        """An input as [batch, *its shape], repeated if it is the same for every example."""
        x, shape = self.inputs[index], (BATCH, *self.shape(index))
        return (
            ops.reshape(x, shape) if is_batched(x) else ops.expand(ops.reshape(x, shape[1:]), shape)
        )

    def shared(self, index: int) -> Tensor:
        """An input that must be the same for every example."""
        if not self.has(index):
            return ABSENT
        if is_batched(self.inputs[index]):
            raise NoGradient(f"its input {index + 1} depends on the window")
        return self.view(index)


Converter = TypeVar("Converter", bound=Callable[[SourceNode], Tensor | Sequence[Tensor]])
CONVERTERS: dict[str, Callable[[SourceNode], Tensor | Sequence[Tensor]]] = {}


def converter(*names: str) -> Callable[[Converter], Converter]:
    def register(row: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(names, row))
        return row

    return register


def lift(probe: Probe, windows: Tensor) -> Tensor:
    """The model's output for a batch of inputs."""
    roles = Roles(probe)
    examples = probe.values | roles.stored
    tensors = {probe.input: windows}
    weights: dict[Weight, Tensor] = {}

    def operand(node: onnx.NodeProto, index: int) -> Tensor:
        name = node.input[index]
        if not name or name in tensors:
            return tensors.get(name, ABSENT)
        if name in roles.stored and (found := roles.weight(node, index)):
            if found not in weights:
                weights[found] = weight(
                    found.name, found.value.shape, found.role, value=found.value
                )
            return weights[found]
        return constant(examples[name], examples[name].dtype)

    for node in probe.model.graph.node:
        reads = value_inputs(node)
        if not reads or node.output[0] in roles.stored:
            continue
        if not all(isinstance(examples[name], np.ndarray) for name in all_inputs(node)):
            raise refusal(node, "it works on sequences or maps")
        inputs = [operand(node, index) for index in range(len(node.input))]
        if tensors.keys().isdisjoint(reads) and all(x.node.op != "Weight" for x in inputs):
            continue  # A constant: the probe has its value.
        given, results = (
            [examples.get(name) for name in names] for names in (node.input, node.output)
        )
        source = SourceNode(
            node, opset_of(probe.model, node.domain), attributes_of(node), inputs, given, results
        )
        with scope(layer_of(node) or node.name):
            tensors.update(zip(node.output, _convert(source), strict=False))
        tensors.pop("", None)
    if probe.output not in tensors or not is_batched(tensors[probe.output]):
        raise ProbeError("its output doesn't depend on its input")
    return tensors[probe.output]


def _convert(source: SourceNode) -> Sequence[Tensor]:
    try:
        if source.op not in CONVERTERS or source.proto.domain not in ("", "ai.onnx.ml"):
            raise NoGradient("it has no gradient rule")
        result = CONVERTERS[source.op](source)
    except NoGradient as reason:
        return _as_it_is(source, str(reason))
    return [result] if isinstance(result, Tensor) else result


def _as_it_is(source: SourceNode, reason: str) -> Sequence[Tensor]:
    """Run the node once for each example. That suits any operator, but passes no gradient."""
    proto = source.proto
    if any(attribute.HasField("g") for attribute in proto.attribute):
        raise refusal(proto, "it holds a graph of its own")
    notes = {
        "_obstacle": Obstacle.at(proto, reason),
        "_domain": proto.domain,
        "_opset": source.opset,
    }
    results = [((), np.float32) if y is None else (y.shape, y.dtype) for y in source.results]
    batched = [i for i, x in enumerate(source.inputs) if is_batched(x)]
    if not batched:
        inputs = [source.shared(i) for i in range(len(source.inputs))]
        return Node(source.op, inputs, source.attributes | notes, results).outputs
    others = [i for i in range(len(source.inputs)) if source.has(i) and i not in batched]
    inner = [
        placeholder(f"%input{i}", source.shape(i), x.dtype) if source.has(i) else ABSENT
        for i, x in enumerate(source.inputs)
    ]
    node = Node(source.op, inner, source.attributes | notes, results)
    body = Body([inner[i] for i in batched], node.outputs, [inner[i] for i in others])
    inputs = [*map(source.apart, batched), *map(source.shared, others)]
    attributes = notes | {"body": body, "num_scan_inputs": len(batched)}
    return Node(
        "Scan", inputs, attributes, [((BATCH, *shape), dtype) for shape, dtype in results]
    ).outputs
