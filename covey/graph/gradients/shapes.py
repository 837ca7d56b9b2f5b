"""Gradients of operators that only move values about."""

import math

import numpy as np

from covey.graph import ops
from covey.graph.autodiff import Gradients, gradient
from covey.graph.tensor import Node, Tensor, apply, inverse

_SHORT = 256
"""Up to this many rows, a one-hot matrix product sums a Gather's gradient faster than a scatter."""


@gradient("Reshape")
def _reshape(node: Node, upstream: Tensor) -> Gradients:
    return (ops.reshape(upstream, node.inputs[0].shape),)


@gradient("Transpose")
def _transpose(node: Node, upstream: Tensor) -> Gradients:
    return (ops.transpose(upstream, inverse(node["perm"])),)


@gradient("Expand")
def _expand(node: Node, upstream: Tensor) -> Gradients:
    return (upstream,)


@gradient("Concat")
def _concat(node: Node, upstream: Tensor) -> Gradients:
    return ops.split(upstream, node["axis"], [x.shape[node["axis"]] for x in node.inputs])


@gradient("Split")
def _split(node: Node, *upstream: Tensor) -> Gradients:
    return (ops.concat(upstream, node["axis"]),)


@gradient("Pad")
def _pad(node: Node, upstream: Tensor) -> Gradients:
    return (ops.pad(upstream, {axis: (-b, -e) for axis, (b, e) in node["widths"].items()}),)


@gradient("Slice")
def _slice(node: Node, upstream: Tensor) -> Gradients:
    axis, positions = node["axis"], node["positions"]
    if positions.step < 0:
        upstream, positions = ops.flip(upstream, axis), positions[::-1]
    spread = ops.spread(upstream, axis, positions.step)
    after = node.inputs[0].shape[axis] - positions.start - spread.shape[axis]
    return (ops.pad(spread, {axis: (positions.start, after)}),)


@gradient("Gather")
def _gather(node: Node, upstream: Tensor) -> Gradients:
    (x, indices), axis = node.inputs, node["axis"]
    before, after = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    length = x.shape[axis]
    rows = ops.move_axis(ops.reshape(upstream, [before, indices.size, after]), 1, 0)
    rows = ops.reshape(rows, [indices.size, -1])
    places = ops.elementwise("Mod", ops.reshape(ops.cast(indices, np.int64), [-1, 1]), length)
    if length <= _SHORT:
        summed = ops.gemm(
            ops.cast(ops.elementwise("Equal", places, ops.arange(length))), rows, transA=1
        )
    else:
        table = ops.zeros([length, before * after])
        inputs = [table, ops.expand(places, rows.shape), rows]
        summed = apply("ScatterElements", inputs, table.shape, reduction="add")
    summed = ops.reshape(summed, [length, before, after])
    return (ops.reshape(ops.move_axis(summed, 0, 1), x.shape),)


@gradient("CumSum")
def _cumulative_sum(node: Node, upstream: Tensor) -> Gradients:
    backwards = node.attributes | {"reverse": 1 - node.attributes.get("reverse", 0)}
    return (apply("CumSum", [upstream, node.inputs[1]], upstream.shape, **backwards),)
