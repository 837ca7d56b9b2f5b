"""Runs a model once, on one example, so that onnxruntime tells us every shape and constant."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
import onnx.inliner
import onnxruntime
from onnx import helper

from covey.graph.importer.control_flow import MAX_STEPS, Flattener
from covey.graph.importer.obstacles import ProbeError, refusal
from covey.graph.importer.reading import MAX_NODES, nested_graphs, one_line, stored_tensors

MAX_VALUES = 250_000_000
"""In all the tensors that one window gives rise to."""

# Operators that the standard defines in terms of simpler ones, and that train as those.
_DEFINED = """Attention Gelu GroupNormalization MeanVarianceNormalization ReduceL1 ReduceL2
    ReduceLogSum ReduceSumSquare RMSNormalization RotaryEmbedding Shrink Swish
    ThresholdedRelu""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Probe:
    """A model, with the value of every tensor in one run of it."""

    model: onnx.ModelProto
    """Cut down to what its one output needs."""
    input: str
    output: str
    values: dict[str, np.ndarray]
    """Of the input and of each node's outputs."""


def run(model: onnx.ModelProto | bytes, feed: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    raw = model if isinstance(model, bytes) else model.SerializeToString()
    try:
        session = onnxruntime.InferenceSession(raw, options, providers=["CPUExecutionProvider"])
        return session.run(None, dict(feed))
    except Exception as error:  # onnxruntime's errors share no other base.
        raise ProbeError(one_line(error)) from None


def run_node(node: onnx.NodeProto, opset: int, feed: Mapping[str, np.ndarray]) -> np.ndarray:
    inputs = [_declare(name, value) for name, value in feed.items()]
    graph = helper.make_graph([node], "node", inputs, [onnx.ValueInfoProto(name=node.output[0])])
    opsets = [helper.make_opsetid("", opset)]
    return run(helper.make_model(graph, opset_imports=opsets, ir_version=10), feed)[0]


def value_inputs(node: onnx.NodeProto) -> Sequence[str]:
    """The inputs whose values matter, not just their shape or type."""
    if node.op_type in ("Shape", "Size"):
        return []
    return node.input[:1] if node.op_type == "CastLike" else all_inputs(node)


def all_inputs(node: onnx.NodeProto) -> list[str]:
    """With what the node's own graphs read from outside."""
    names = [name for name in node.input if name]
    for body in (a.g for a in node.attribute if a.HasField("g")):
        own = {x.name for x in [*body.input, *body.initializer]}
        own.update(name for inner in body.node for name in inner.output)
        names += [name for inner in body.node for name in all_inputs(inner) if name not in own]
    return names


def probe(source: onnx.ModelProto, input: str, example: np.ndarray, output: str) -> Probe:
    model = onnx.ModelProto()
    model.CopyFrom(source)
    graph = model.graph
    for field in ("input", "output"):
        graph.ClearField(field)
    graph.input.append(_declare(input, example))
    graph.output.add(name=output)
    _prune(graph)
    _check_values(model)
    _flatten_control_flow(model, input, example)
    model = _inline_definitions(model, {input: example})
    _flatten_control_flow(model, input, example)
    return Probe(model, input, output, {input: example, **_run_all(model, {input: example})})


def _declare(name: str, value: np.ndarray) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape
    )


def _prune(graph: onnx.GraphProto) -> None:
    needed = {graph.output[0].name}
    for index in reversed(range(len(graph.node))):
        if needed.intersection(graph.node[index].output):
            needed.update(all_inputs(graph.node[index]))
        else:
            del graph.node[index]
    graph.ClearField("value_info")  # Shapes noted at export may be for another batch.


def _inline_definitions(model: onnx.ModelProto, feed: Mapping[str, np.ndarray]) -> onnx.ModelProto:
    present = {node.op_type for node in model.graph.node}.intersection(_DEFINED)
    if not present:
        return model
    # A definition depends on its inputs' types, which ONNX can't always infer.
    values = stored_tensors(model.graph) | _run_all(model, feed)
    model.graph.value_info.extend(
        _declare(k, v) for k, v in values.items() if isinstance(v, np.ndarray)
    )
    try:
        names = [("", name) for name in sorted(present)]
        model = onnx.inliner.inline_selected_functions(model, names, inline_schema_functions=True)
    except Exception as error:  # Its C++ half raises many kinds.
        raise ProbeError(one_line(error)) from None
    _prune(model.graph)
    return model


def _flatten_control_flow(model: onnx.ModelProto, input: str, example: np.ndarray) -> None:
    graph, flattener = model.graph, Flattener(model.graph)
    while choices := [node for node in graph.node if node.op_type in ("If", "Loop")]:
        for node in choices:
            bodies = [body for a in node.attribute for body in nested_graphs(a.g)]
            if any(inner.op_type == "Loop" for body in bodies for inner in body.node):
                raise refusal(node, "it has a Loop inside it")
        flattener.count_steps()
        values, nodes = stored_tensors(graph) | _run_all(model, {input: example}), len(graph.node)
        for loop in (node for node in graph.node if node.op_type == "Loop"):
            steps = len(values[loop.output[-1]])
            nodes += steps * len(loop.attribute[0].g.node)
            if not 0 < steps <= MAX_STEPS or nodes > MAX_NODES:
                raise refusal(
                    loop, f"it must take 1 to {MAX_STEPS} steps and {MAX_NODES:,} nodes at most"
                )
        flattener.flatten(values)
        for name in sorted(data_dependent(graph, input).intersection(flattener.conditions)):
            raise refusal(flattener.conditions[name], "its course depends on the window's values")
        _prune(graph)


def data_dependent(graph: onnx.GraphProto, input: str) -> set[str]:
    """The tensors that depend on the window's values."""
    names = {input}
    for node in graph.node:
        if names.intersection(value_inputs(node)):
            names.update(node.output)
    return names


def _check_values(model: onnx.ModelProto) -> None:
    try:
        graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    except Exception as error:
        raise ProbeError(one_line(error)) from None
    shapes = (info.type.tensor_type.shape.dim for info in [*graph.value_info, *graph.output])
    if sum(math.prod(d.dim_value or 1 for d in shape) for shape in shapes) > MAX_VALUES:
        raise ProbeError(f"one window would take over {MAX_VALUES:,} values")


def _run_all(model: onnx.ModelProto, feed: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    graph = model.graph
    names = [name for node in graph.node for name in node.output if name]
    output = graph.output.pop()
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    try:
        return dict(zip(names, run(model, feed), strict=True))
    finally:
        graph.ClearField("output")
        graph.output.add(name=output.name)
