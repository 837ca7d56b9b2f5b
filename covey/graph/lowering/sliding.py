"""Convolutions and pools, turned channels last."""

import dataclasses
import functools

import numpy as np

from covey.graph import ops
from covey.graph.convolution import Axis, convolve, convolve_transposed
from covey.graph.lowering.table import lowering
from covey.graph.tensor import Node, Tensor, constant, inverse, shared_perm
from covey.graph.winograd import convolve_short, saves_work


def _axes(node: Node, taps: tuple[int, ...], wide: Tensor, narrow: Tensor) -> list[Axis]:
    """The node's geometry, as it slides over `wide` to give `narrow`, with explicit padding."""
    n, given = len(taps), node.attributes
    strides, dilations = given.get("strides", [1] * n), given.get("dilations", [1] * n)
    pads, mode = given.get("pads", [0] * 2 * n), given.get("auto_pad", "NOTSET")
    axes = []
    for i in range(n):
        axis = Axis(taps[i], strides[i], dilations[i], pads[i], pads[n + i])
        if mode.startswith("SAME") or "output_shape" in given:
            covered = (narrow.shape[2 + i] - 1) * axis.stride + axis.reach
            extra = max(covered + given.get("output_padding", [0] * n)[i] - wide.shape[2 + i], 0)
            before = extra // 2 if mode == "SAME_UPPER" else extra - extra // 2
            axis = dataclasses.replace(axis, before=before, after=extra - before)
        axes.append(axis)
    return axes


def _last(x: Tensor) -> Tensor:
    return ops.move_axis(x, 1, -1)


def _first(x: Tensor) -> Tensor:
    return ops.move_axis(x, -1, 1)


@lowering("Conv")
def _conv(node: Node, x: Tensor, kernel: Tensor, bias: Tensor | None = None) -> Tensor:
    axes = _axes(node, kernel.shape[2:], x, node.outputs[0])
    return _first(convolve(_last(x), _last(kernel), bias, axes, node.attributes.get("group", 1)))


def short_conv(node: Node, x: Tensor, kernel: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """By minimal filtering, where that saves work."""
    axes = _axes(node, kernel.shape[2:], x, node.outputs[0])
    simple = len(axes) == node.attributes.get("group", 1) == 1
    if not (simple and saves_work(axes[0], x.shape[2], x.shape[1], kernel.shape[0])):
        return None
    return _first(convolve_short(_last(x), _last(kernel), bias, axes[0]))


@lowering("ConvTranspose")
def _conv_transpose(node: Node, x: Tensor, kernel: Tensor, *bias: Tensor) -> Tensor:
    result, groups = node.outputs[0], node.attributes.get("group", 1)
    axes = _axes(node, kernel.shape[2:], result, x)
    y = convolve_transposed(_last(x), _last(kernel), axes, groups, result.shape[2:])
    return _first(sum(bias, y))


def _taps(x: Tensor, index: int, axis: Axis, positions: int, fill: float) -> list[Tensor]:
    """For each tap along one axis, what it sees at every position."""
    covered = (positions - 1) * axis.stride + axis.reach
    x = ops.pad(x, {index: (axis.before, covered - axis.before - x.shape[index])}, fill)
    if axis.taps == axis.stride == axis.reach:
        before, after = x.shape[:index], x.shape[index + 1 :]
        parts = ops.split(ops.reshape(x, [*before, positions, -1, *after]), index + 1, axis.taps)
        return [ops.reshape(part, [*before, positions, *after]) for part in parts]
    starts = range(0, axis.reach, axis.dilation)
    return [ops.take(x, index, s, s + covered - axis.reach + 1, axis.stride) for s in starts]


def _before_relu(x: Tensor) -> Tensor | None:
    """Relu commutes with a maximum, and has less to do after it."""
    if x.node.op == "Transpose" and (inner := _before_relu(x.node.inputs[0])):
        return ops.transpose(inner, x.node["perm"])
    return x.node.inputs[0] if x.node.op == "Relu" else None


@lowering("Reshape")
def _add_unit_axes(node: Node, x: Tensor, *_: Tensor) -> Tensor | None:
    """Exporters pool a sequence as an image of one row. The Transpose sinks below that too."""
    perm, shape = shared_perm([x]), node["shape"]
    real = [axis for axis, size in enumerate(shape) if size != 1]
    if not perm or tuple(shape[axis] for axis in real) != x.shape:
        return None
    source, added = x.node.inputs[0], [axis for axis in range(len(shape)) if axis not in real]
    held = [*added, *(real[axis] for axis in inverse(perm))]
    return ops.transpose(ops.reshape(source, [shape[axis] for axis in held]), inverse(held))


@lowering("ReduceMax")
def _maximum(node: Node, x: Tensor) -> Tensor | None:
    inner = _before_relu(x)
    return inner and ops.elementwise("Relu", ops.reduce("ReduceMax", inner, node["axes"]))


@lowering("MaxPool")
def _max_pool(node: Node, x: Tensor) -> Tensor:
    if inner := _before_relu(x):
        return ops.elementwise("Relu", _max_pool(node, inner))
    result = node.outputs[0]
    axes = _axes(node, tuple(node["kernel_shape"]), x, result)
    perm = shared_perm([x]) or (0, x.rank - 1, *range(1, x.rank - 1))
    y = ops.transpose(x, inverse(perm))
    for index, axis in reversed(list(enumerate(axes, start=2))):
        taps = _taps(y, perm[index], axis, result.shape[index], float(np.finfo(np.float32).min))
        y = functools.reduce(functools.partial(ops.elementwise, "Max"), taps)
    return ops.transpose(y, perm)


@lowering("AveragePool")
def _average_pool(node: Node, x: Tensor) -> Tensor:
    result, y = node.outputs[0], _last(x)
    for index, axis in enumerate(_axes(node, tuple(node["kernel_shape"]), x, result), start=1):
        length, positions = y.shape[index], result.shape[index + 1]
        if axis == Axis(axis.taps, axis.taps) and positions * axis.taps <= length:
            blocks = [*y.shape[:index], positions, axis.taps, *y.shape[index + 1 :]]
            y = ops.reshape(ops.take(y, index, 0, positions * axis.taps), blocks)
            y = ops.reduce("ReduceMean", y, [index + 1], keep=False)
            continue
        seen = np.arange(positions)[:, None] * axis.stride + np.arange(0, axis.reach, axis.dilation)
        if node.attributes.get("count_include_pad", 0):
            counted = seen < axis.before + length + axis.after
        else:
            counted = (seen >= axis.before) & (seen < axis.before + length)
        share = (1 / counted.sum(axis=1)).reshape([-1] + [1] * (y.rank - index - 1))
        first, *rest = _taps(y, index, axis, positions, 0.0)
        y = sum(rest, first) * constant(share)
    return _first(y)
