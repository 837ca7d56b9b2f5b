"""Operators that are whole layers. Most stay as they are, with the batch in their batch axis."""

from typing import Any

import numpy as np
from onnx import helper

from covey.graph import ops
from covey.graph.convolution import Axis
from covey.graph.export import ABSENT
from covey.graph.importer.lifting import NoGradient, SourceNode, converter, is_batched
from covey.graph.importer.probe import run_node
from covey.graph.lowering.recurrent import ACTIVATIONS
from covey.graph.tensor import BATCH, Node, Tensor, apply, constant


def _only_first_output(source: SourceNode) -> None:
    if any(y is not None for y in source.results[1:]):
        raise NoGradient("it has more than one output")


def _shared_after_first(source: SourceNode) -> list[Tensor]:
    return [source.shared(i) for i in range(1, len(source.inputs)) if source.has(i)]


@converter(
    "Conv", "ConvTranspose", "MaxPool", "AveragePool", "BatchNormalization", "InstanceNormalization"
)
def _channels_first(source: SourceNode) -> Tensor:
    _only_first_output(source)
    x = ops.reshape(source.apart(0), [-1, *source.shape()[1:]])
    given = dict(source.attributes)
    if source.op == "AveragePool" and set(given.get("dilations", [1])) == {1}:
        given.pop("dilations", None)
    elif source.op == "AveragePool":
        given["_opset"] = 19
    shape = [x.shape[0], *source.result_shape()[1:]]
    if source.op != "ConvTranspose" and given.get("auto_pad", "").startswith("SAME"):
        x, given = _without_negative_padding(source, x, given)
    return apply(source.op, [x, *_shared_after_first(source)], shape, **given)


def _without_negative_padding(
    source: SourceNode, x: Tensor, given: dict[str, Any]
) -> tuple[Tensor, dict[str, Any]]:
    """With a stride above the kernel, "same" windows can cover less than the input.

    onnxruntime then skips some of its start, where ONNX's reference skips none. Devices run the
    former, so its crop is written out, and the release means the same on every runtime.
    """
    taps = source.shape(1)[2:] if source.op == "Conv" else given["kernel_shape"]
    strides, dilations = (given.get(key, [1] * len(taps)) for key in ("strides", "dilations"))
    axes, lengths = list(map(Axis, taps, strides, dilations)), x.shape[2:]
    sizes = zip(axes, source.result_shape()[2:], lengths, strict=True)
    totals = [(positions - 1) * axis.stride + axis.reach - n for axis, positions, n in sizes]
    if min(totals) >= 0:
        return x, given
    before = [
        _negative_padding(source, axis, length)
        if total < 0
        else (total + (given["auto_pad"] == "SAME_LOWER")) // 2
        for axis, length, total in zip(axes, lengths, totals, strict=True)
    ]
    after = [total - first for total, first in zip(totals, before, strict=True)]
    crops = {axis: (min(first, 0), 0) for axis, first in enumerate(before, start=2)}
    kept = {key: value for key, value in given.items() if key not in ("auto_pad", "ceil_mode")}
    return ops.pad(x, crops), kept | {"pads": [max(width, 0) for width in (*before, *after)]}


def _negative_padding(source: SourceNode, axis: Axis, length: int) -> int:
    """What goes before an axis. It is measured: each operator rounds it its own way."""
    feed = {"x": np.arange(length, dtype=np.float32).reshape(1, 1, -1)}
    if source.op == "Conv":
        feed["mean"] = np.full((1, 1, axis.taps), 1 / axis.taps, np.float32)
    node = helper.make_node(
        "Conv" if source.op == "Conv" else "AveragePool",
        list(feed),
        ["y"],
        auto_pad=source.attributes["auto_pad"],
        kernel_shape=[axis.taps],
        strides=[axis.stride],
    )
    return round((axis.taps - 1) / 2 - float(run_node(node, source.opset, feed).flat[0]))


@converter("LayerNormalization")
def _layer_norm(source: SourceNode) -> Tensor:
    _only_first_output(source)
    axis = source.axis(source.attributes.get("axis", -1))
    x = source.view(0, [axis])
    given = source.attributes | {"axis": axis}
    return apply(source.op, [x, *_shared_after_first(source)], x.shape, **given)


@converter("Dropout")
def _dropout(source: SourceNode) -> list[Tensor]:
    x, ratio = source.view(), source.fixed(1, 0.5)
    mask = ops.expand(constant(True, bool), source.shape())
    drops = is_batched(x) and 0 < ratio < 1
    return [apply("Dropout", [x], x.shape, ratio=ratio) if drops else x, mask]


@converter("LSTM", "GRU", "RNN")
def _recurrent(source: SourceNode) -> list[Tensor]:
    given, (steps, sequences, _) = source.attributes, source.shape()
    if source.has(4) and set(source.fixed(4)) != {steps}:
        raise NoGradient("its sequences end early")
    if source.has(7) or given.get("input_forget"):
        raise NoGradient("it has peepholes or coupled gates")
    if unknown := set(given.get("activations", ())) - ACTIVATIONS.keys():
        raise NoGradient(f"it uses the activation {min(unknown)}")

    def batch_second(index: int) -> Tensor:
        first, _, last = source.shape(index)
        return ops.reshape(ops.move_axis(source.apart(index), 0, 1), [first, -1, last])

    def state(index: int) -> Tensor:
        start = source.inputs[index].node if source.has(index) else None
        zero = start is None or (start.op == "Constant" and not start["value"].any())
        return ABSENT if zero else batch_second(index)

    states = [state(index) for index in ((5, 6) if source.op == "LSTM" else (5,))]
    inputs = [batch_second(0), *map(source.shared, (1, 2, 3)), ABSENT, *states]
    directions, _, hidden = source.shape(2)
    last = (directions, BATCH * sequences, hidden)
    results = [(shape, np.float32) for shape in [(steps, *last), *[last] * len(states)]]
    return [
        ops.move_axis(ops.reshape(y, [*y.shape[:-2], BATCH, sequences, hidden]), -3, 0)
        for y in Node(source.op, inputs, given, results).outputs
    ]


@converter("Scaler")
def _scaler(source: SourceNode) -> Tensor:
    return (source.view() - source.attributes["offset"]) * source.attributes["scale"]
