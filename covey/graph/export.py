"""Writes a graph as ONNX. Nodes that compute the same thing are written once."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from covey.graph import ops
from covey.graph.tensor import BATCH, Node, Tensor, walk

OPSET = 18
_OLDEST_RUNTIME = {18: "1.19", 19: "1.19", 20: "1.19", 21: "1.20", 22: "1.22", 23: "1.23"}
"""By opset. Covey's own floor is 1.19, the first to work with NumPy 2."""

ABSENT = Node("Absent", (), {}, [((), np.float32)]).outputs[0]
"""Stands for an optional input that is left out."""

_Operands = tuple[list[np.ndarray], dict[str, Any]]


@dataclass(frozen=True, eq=False)
class Body:
    """The graph inside a Scan."""

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    captured: Sequence[Tensor]
    """Placeholders for the Scan's last inputs, which ONNX passes by name from the outer graph."""


def _integers(*lists: Sequence[int]) -> list[np.ndarray]:
    return [np.array(values, np.int64) for values in lists]


def _slice(node: Node) -> _Operands:
    span = node["positions"]
    stop = span.stop if span.stop >= 0 else -(2**31)  # To ONNX, -1 is the last position.
    return _integers([span.start], [stop], [node["axis"]], [span.step]), {}


def _pad(node: Node) -> _Operands:
    x = node.inputs[0]
    pads = [node["widths"].get(axis, (0, 0))[end] for end in (0, 1) for axis in range(x.rank)]
    return _integers(pads) + ([np.array(node["fill"], x.dtype)] if node["fill"] else []), {}


def _reshape(node: Node) -> _Operands:
    return _integers([size if size % BATCH else -1 for size in node["shape"]]), {}


# What this graph keeps as attributes and ONNX takes as inputs.
_OPERANDS: dict[str, Callable[[Node], _Operands]] = {
    "Reshape": _reshape,
    "Slice": _slice,
    "Pad": _pad,
    "Split": lambda node: (_integers(node["split"]), {"axis": node["axis"]}),
    "Cast": lambda node: ([], {"to": helper.np_dtype_to_tensor_dtype(node["to"])}),
    **dict.fromkeys(ops.REDUCTIONS, lambda node: (_integers(node["axes"]), {})),
}


def export_header(roots: Sequence[Tensor]) -> tuple[onnx.ModelProto, str]:
    """A model with no graph, at the oldest opsets that will do, and the onnxruntime they need."""
    opsets = {"": OPSET}
    for node in walk(roots):
        if "_opset" in node.attributes:
            domain, version = node.attributes.get("_domain", ""), node["_opset"]
            op = node["_obstacle"].operator if "_obstacle" in node.attributes else node.op
            if onnx.defs.has(op, version, domain):
                version = onnx.defs.get_schema(op, version, domain).since_version
            opsets[domain] = max(opsets.get(domain, 1), version)
    imports = [helper.make_opsetid(domain, version) for domain, version in sorted(opsets.items())]
    ir_version = helper.find_min_ir_version_for(imports, ignore_unknown=True)
    header = onnx.ModelProto(ir_version=ir_version, opset_import=imports, producer_name="covey")
    known = opsets.keys() <= {"", "ai.onnx.ml"} and opsets.get("ai.onnx.ml", 1) <= 4
    ours = ".".join(onnxruntime.__version__.split(".")[:2])  # It has run the model.
    return header, _OLDEST_RUNTIME.get(opsets[""], ours) if known else ours


def export_graph(
    name: str, inputs: Sequence[Tensor], outputs: Mapping[str, Tensor], labelled: bool = True
) -> onnx.GraphProto:
    """The graph, without its weights: nodes refer to those by name, and the caller adds them.

    If `labelled`, each node is named after its layer. That is for people, and costs traffic.
    """
    return _Writer(labelled).write(name, inputs, outputs)


class _Writer:
    def __init__(
        self, labelled: bool, prefix: str = "", captured: Mapping[Tensor, str] | None = None
    ) -> None:
        self._labelled = labelled
        self._prefix = prefix
        self._captured = captured or {}
        self._graph = onnx.GraphProto()
        self._names: dict[Tensor, str] = {ABSENT: ""}
        self._written: dict[object, list[str]] = {}
        self._labels: Counter[str] = Counter()
        self._values = 0

    def write(
        self, name: str, inputs: Sequence[Tensor], outputs: Mapping[str, Tensor]
    ) -> onnx.GraphProto:
        graph = self._graph
        graph.name = name
        for node in walk(outputs.values()):
            if node.op in ("Input", "Weight"):
                self._names[node.outputs[0]] = self._captured.get(node.outputs[0], node["name"])
            elif node.op == "Constant":
                self._names[node.outputs[0]] = self._constant(node["value"])
            elif node.op != "Absent":
                self._names.update(zip(node.outputs, self._node(node), strict=True))
        graph.input.extend(_declare(x.node["name"], x) for x in inputs)
        for output, y in outputs.items():
            graph.node.append(helper.make_node("Identity", [self._names[y]], [output]))
            graph.output.append(_declare(output, y))
        self._name_outputs_in_place(len(outputs))
        return graph

    def _name_outputs_in_place(self, outputs: int) -> None:
        """onnxruntime would copy each output through its Identity."""
        nodes = self._graph.node
        made = {name for node in nodes[:-outputs] for name in node.output}
        renamed: dict[str, str] = {}
        for node in list(nodes[-outputs:]):
            if node.input[0] in made and node.input[0] not in renamed:
                renamed[node.input[0]] = node.output[0]
                nodes.remove(node)
        for node in nodes:
            node.input[:] = [renamed.get(name, name) for name in node.input]
            node.output[:] = [renamed.get(name, name) for name in node.output]

    def _fresh(self) -> str:
        self._values += 1
        return f"{self._prefix}%{self._values}"

    def _constant(self, value: np.ndarray) -> str:
        key = (value.dtype.str, value.shape, value.tobytes())
        if key not in self._written:
            self._written[key] = [self._fresh()]
            self._graph.initializer.append(numpy_helper.from_array(value, self._written[key][0]))
        return self._written[key][0]

    def _node(self, node: Node) -> list[str]:
        ours = node.op in _OPERANDS and "_obstacle" not in node.attributes
        extra, attributes = _OPERANDS[node.op](node) if ours else ([], node.attributes)
        inputs = [self._names[x] for x in node.inputs] + [self._constant(x) for x in extra]
        if isinstance(body := attributes.get("body"), Body):
            inputs, outer = inputs[: len(body.inputs)], inputs[len(body.inputs) :]
            attributes = attributes | {"body": self._body(body, outer)}
        domain = None if node.op == "Scan" else attributes.get("_domain") or None
        proto = helper.make_node(node.op, inputs, [], domain=domain)
        for name, value in sorted(attributes.items()):
            if not name.startswith("_"):  # The compiler's own notes.
                proto.attribute.append(helper.make_attribute(name, value))
        key = (proto.SerializeToString(), len(node.outputs))
        if key not in self._written:
            self._written[key] = [self._fresh() for _ in node.outputs]
            if self._labelled:
                proto.name = self._label(node)
            proto.output.extend(self._written[key])
            self._graph.node.append(proto)
        return self._written[key]

    def _label(self, node: Node) -> str:
        label = f"{node.scope}/{node.op}" if node.scope else node.op
        self._labels[label] += 1
        return label if self._labels[label] == 1 else f"{label}#{self._labels[label]}"

    def _body(self, body: Body, outer: Sequence[str]) -> onnx.GraphProto:
        prefix = self._fresh()
        outputs = {f"{prefix}.{index}": y for index, y in enumerate(body.outputs)}
        writer = _Writer(self._labelled, prefix, dict(zip(body.captured, outer, strict=True)))
        return writer.write("cell", body.inputs, outputs)


def _declare(name: str, x: Tensor) -> onnx.ValueInfoProto:
    shape = ["batch" if size == BATCH else size if size % BATCH else None for size in x.shape]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), shape)
