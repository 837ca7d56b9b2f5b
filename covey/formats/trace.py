"""One run of a model on a single window, which gives every tensor's shape and every constant."""

import math
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from covey.compiler.proposal import load_whole
from covey.errors import InputError

_LEAST_OPSET = 13
_MOVES = {
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split"),
    *("Expand", "Gather", "Pad", "Concat", "QuantizeLinear", "DequantizeLinear"),
}
RECURRENT = "RNN", "GRU", "LSTM"


class Footprint(msgspec.Struct, frozen=True):
    """What a model needs for one window. A multiply and add is one operation."""

    flash_bytes: int
    ram_bytes: int
    operations: int


def attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    found = [helper.get_attribute_value(each) for each in node.attribute if each.name == name]
    return found[0] if found else default


class Trace:
    """`values` has each tensor by name. Those that no input changes are `constants`."""

    def __init__(self, content: bytes, name: str) -> None:
        self.name, self.model = name, _load(content, name)
        graph = self.model.graph
        self.values = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
        self.stored = set(self.values)
        self.inputs = [each.name for each in graph.input if each.name not in self.stored]
        self.outputs = [each.name for each in graph.output]
        self.answers = [x for x in self.outputs if x in (self.outputs[0], "quantiles")]
        """The outputs that a prediction is made of."""
        self.makers = {output: node for node in graph.node for output in node.output if output}
        self._run()
        self.constants = set(self.stored)
        for node in graph.node:
            fixed = self.constants.issuperset(filter(None, node.input))
            if node.op_type == "Shape" or (fixed and not any(x.g.node for x in node.attribute)):
                self.constants.update(node.output)

    def _run(self) -> None:
        probe, options = onnx.ModelProto(), onnxruntime.SessionOptions()
        probe.CopyFrom(self.model)
        inner = [name for name in self.makers if name not in self.outputs]
        probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        feed = {x.name: self._blank(x) for x in probe.graph.input if x.name in self.inputs}
        try:
            session = onnxruntime.InferenceSession(
                probe.SerializeToString(), options, providers=["CPUExecutionProvider"]
            )
            results = session.run([*self.makers], feed)
        except Exception as error:  # onnxruntime's errors share no other base.
            raise InputError(
                f"onnxruntime can't run {self.name}: {' '.join(str(error).split())[-200:]}",
                "Give it a whole ONNX file, as `covey export` writes.",
            ) from None
        self.values |= feed | dict(zip(self.makers, map(np.asarray, results), strict=True))

    def _blank(self, declared: onnx.ValueInfoProto) -> np.ndarray:
        kind = declared.type.tensor_type
        sizes = [each.dim_value for each in kind.shape.dim]
        if not (kind.elem_type and sizes and min(sizes[1:], default=1) > 0):
            raise InputError(
                f"{self.name} takes an input of no fixed size",
                "Export it with only the batch left open.",
            )
        return np.zeros(
            [sizes[0] or 1, *sizes[1:]], helper.tensor_dtype_to_np_dtype(kind.elem_type)
        )

    def varying(self) -> Iterator[onnx.NodeProto]:
        """The nodes that run for each window, in order."""
        return (x for x in self.model.graph.node if not self.constants.issuperset(x.output))

    def footprint(self) -> Footprint:
        """On a runtime that frees each tensor after its last use, and keeps the file in flash."""
        nodes = [*self.varying()]
        last_use = {name: at for at, node in enumerate(nodes) for name in node.input}
        last_use |= dict.fromkeys(self.outputs, len(nodes))
        live, peak = set(self.inputs), 0
        for at, node in enumerate(nodes):
            live.update(filter(None, node.output))
            peak = max(peak, sum(self.values[name].nbytes for name in live))
            live = {name for name in live if last_use.get(name, 0) > at}
        return Footprint(self.model.ByteSize(), peak, sum(map(self._operations, nodes)))

    def _operations(self, node: onnx.NodeProto) -> int:
        inputs = [self.values[name] for name in node.input if name]
        result = self.values[next(filter(None, node.output))]
        if node.op_type in _MOVES:
            return 0
        if node.op_type == "Conv":
            return result.size * math.prod(inputs[1].shape[1:])
        if node.op_type in ("MatMul", "Gemm"):
            return result.size * inputs[0].shape[attribute(node, "transA", 0) - 1]
        if node.op_type in RECURRENT:
            return len(inputs[0]) * (inputs[1].size + inputs[2].size)
        return max(result.size, inputs[0].size)


def _load(content: bytes, name: str) -> onnx.ModelProto:
    model = load_whole(content, name)
    if any(x.version < _LEAST_OPSET for x in model.opset_import if x.domain in ("", "ai.onnx")):
        raise InputError(
            f"{name} has an opset older than {_LEAST_OPSET}", "Export it with a newer one."
        )
    return model
