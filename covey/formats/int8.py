"""Quantises the layers that have stored weights, in ONNX's QDQ form.

Weights get a scale for each output channel, and a layer's input one scale for the whole tensor.
Front ends, biases and the outputs stay float32.
"""

from collections.abc import Iterator, Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from covey.errors import InputError
from covey.formats.trace import RECURRENT, Trace, attribute

_LEAST_WEIGHTS = 128  # For fewer, the nodes and the scales cost more than is saved.
_REARRANGES = "Transpose", "Reshape", "Identity", "Squeeze", "Unsqueeze"


def _weights_of(trace: Trace, node: onnx.NodeProto) -> Iterator[tuple[int, int]]:
    """Each input that is worth quantising, with the axis of its output channels."""
    axes = {
        "Conv": {1: 0},
        "MatMul": {1: -1},
        "Gemm": {1: 1 - attribute(node, "transB", 0)},
        **dict.fromkeys(RECURRENT, {1: 1, 2: 1}),  # noqa: RUF024
    }
    for place, axis in axes.get(node.op_type, {}).items():
        name = node.input[place]
        while name in trace.makers and trace.makers[name].op_type in _REARRANGES:
            name = trace.makers[name].input[0]
        value = trace.values[node.input[place]]
        fits = value.dtype == np.float32 and value.ndim > 1 and value.size >= _LEAST_WEIGHTS
        if fits and name in trace.stored:
            yield place, axis % value.ndim


def activations(trace: Trace) -> list[str]:
    """The tensors whose ranges it takes. Raises `InputError` if nothing can be quantised."""
    layers = [node for node in trace.varying() if any(_weights_of(trace, node))]
    if not layers:
        raise InputError(
            f"{trace.name} has no layer of {_LEAST_WEIGHTS} float32 weights or more",
            "It is as small as int8 would make it. Use it as it is.",
        )
    return [*dict.fromkeys(node.input[0] for node in layers if node.op_type not in RECURRENT)]


def quantise(trace: Trace, ranges: Mapping[str, tuple[float, float]]) -> bytes:
    """An activation with no range stays float32."""
    model, nodes = onnx.ModelProto(), list[onnx.NodeProto]()
    model.CopyFrom(trace.model)
    graph, made = model.graph, dict[object, str]()

    def store(value: np.ndarray) -> str:
        graph.initializer.append(numpy_helper.from_array(value, f"%q{len(graph.initializer)}"))
        return graph.initializer[-1].name

    def add(op: str, *inputs: str, **attributes: int) -> str:
        nodes.append(helper.make_node(op, inputs, [f"%d{len(nodes)}"], **attributes))  # type: ignore[arg-type]
        return nodes[-1].output[0]

    for original in trace.model.graph.node:
        node = onnx.NodeProto.FromString(original.SerializeToString())
        node.ClearField("name")
        for place, axis in (weights := [*_weights_of(trace, original)]):
            if (key := (node.input[place], axis)) not in made:
                whole, scale = _symmetric(trace.values[node.input[place]], axis)
                zero = np.zeros(scale.shape, np.int8)
                made[key] = add("DequantizeLinear", *map(store, (whole, scale, zero)), axis=axis)
            node.input[place] = made[key]
        if weights and (x := node.input[0]) in ranges:
            if x not in made:
                grid = [*map(store, _affine(*ranges[x]))]
                made[x] = add("DequantizeLinear", add("QuantizeLinear", x, *grid), *grid)
            node.input[0] = made[x]
        nodes.append(node)
    _keep_what_is_used(graph, nodes, trace)
    return model.SerializeToString()


def _symmetric(weights: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    others = tuple(each for each in range(weights.ndim) if each != axis)
    scale = np.maximum(np.abs(weights).max(others, keepdims=True) / 127, np.float32(1e-20))
    return np.rint(weights / scale).astype(np.int8), scale.ravel()


def _affine(low: float, high: float) -> tuple[np.ndarray, np.ndarray]:
    """The scale and the zero point. Zero is exact, as padding needs."""
    low, high = min(low, 0.0), max(high, 0.0)
    scale = max((high - low) / 255, 1e-20)
    return np.array(scale, np.float32), np.array(round(-low / scale) - 128, np.int8)


def _read_by(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for inner in (each for setting in node.attribute for each in setting.g.node):
        yield from _read_by(inner)


def _keep_what_is_used(graph: onnx.GraphProto, nodes: list[onnx.NodeProto], trace: Trace) -> None:
    needed, kept = {*trace.outputs, *trace.inputs}, []
    for node in reversed(nodes):
        if needed.intersection(node.output):
            needed.update(_read_by(node))
            kept.append(node)
    del graph.node[:], graph.value_info[:]
    graph.node.extend(reversed(kept))
    for listing in (graph.initializer, graph.input):
        for at in reversed(range(len(listing))):
            if listing[at].name not in needed:
                del listing[at]
