"""Operators that move values about."""

import itertools
import math

import numpy as np
from onnx import helper

from covey.graph import ops
from covey.graph.importer.lifting import NoGradient, SourceNode, converter, is_batched
from covey.graph.importer.probe import run_node
from covey.graph.tensor import BATCH, Tensor, constant

_MAX_RESIZED = 4096
"""Resize is measured with a square matrix as wide as the axis."""


@converter("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")
def _same_order(source: SourceNode) -> Tensor:
    return source.inputs[0]


@converter("Transpose")
def _transpose(source: SourceNode) -> Tensor:
    rank = len(source.shape())
    perm = list(source.attributes.get("perm", reversed(range(rank))))
    x = source.view(0, [] if perm[:1] == [0] else [-rank])
    return ops.transpose(x, perm if x.rank == rank else [0, *(axis + 1 for axis in perm)])


@converter("Expand")
def _expand(source: SourceNode) -> Tensor:
    shape = source.result_shape()
    [x] = source.views([0], [] if shape[:1] == (1,) else [-len(shape)], len(shape))
    return ops.expand(x, shape)


@converter("Concat")
def _concat(source: SourceNode) -> Tensor:
    axis = source.axis(source.attributes["axis"])
    parts = source.views([i for i, x in enumerate(source.inputs) if x.size], [axis])
    if batched := next(filter(is_batched, parts), None):
        parts = [ops.expand(x, [BATCH] + [1] * (batched.rank - 1)) for x in parts]
    return ops.concat(parts, axis)


@converter("Split")
def _split(source: SourceNode) -> list[Tensor]:
    axis = source.axis(source.attributes.get("axis", 0))
    sizes = [source.result_shape(i)[axis] for i in range(len(source.results))]
    return list(ops.split(source.view(0, [axis]), axis, sizes))


@converter("Slice")
def _slice(source: SourceNode) -> Tensor:
    starts, stops = source.fixed(1), source.fixed(2)
    axes = [source.axis(axis) for axis in source.fixed(3, range(len(starts)))]
    x = source.view(0, axes)
    for axis, start, step in zip(axes, starts, source.fixed(4, [1] * len(stops)), strict=True):
        length, count = x.shape[axis], source.result_shape()[axis]
        first = min(max(start + length if start < 0 else start, 0), length - (step < 0))
        x = ops.take(x, axis, first, first + count * step, step)
    return x


@converter("Gather")
def _gather(source: SourceNode) -> Tensor:
    axis = source.axis(source.attributes.get("axis", 0))
    indices, length = source.inputs[1], source.shape()[axis]
    if indices.node.op == "Constant" and indices.size == 1:
        position = indices.node["value"].item() % length
        return ops.take(source.view(0, [axis]), axis, position, position + 1)
    if not is_batched(indices):
        x = source.view(0, [axis])
        return ops.gather(x, source.view(1), axis % x.rank)
    table = source.shared(0)
    return ops.move_axis(
        ops.gather(table, source.apart(1), axis % table.rank), axis % table.rank, 0
    )


@converter("Pad")
def _pad(source: SourceNode) -> Tensor:
    pads, mode = source.fixed(1), source.attributes.get("mode", "constant")
    axes = source.fixed(3, range(len(source.shape())))
    widths = {
        source.axis(axis): (before, after)
        for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False)
        if before or after
    }
    x = source.view(0, list(widths))
    if mode == "constant":
        return ops.pad(x, widths, np.ravel(source.fixed(2, 0.0))[0].item())
    for axis, (before, after) in widths.items():
        x = ops.pad(x, {axis: (min(before, 0), min(after, 0))})
        places = np.pad(np.arange(x.shape[axis]), (max(before, 0), max(after, 0)), mode)
        x = ops.gather(x, constant(places, np.int64), axis % x.rank)
    return x


@converter("Trilu")
def _triangle(source: SourceNode) -> Tensor:
    keep = np.triu if source.attributes.get("upper", 1) else np.tril
    mask = keep(np.ones(source.shape()[-2:]), np.ravel(source.fixed(1, 0))[0])
    return ops.elementwise("Where", constant(mask, bool), source.view(0, [-2]), 0)


@converter("Tile", "GatherND", "GatherElements", "DepthToSpace", "SpaceToDepth", "ReverseSequence")
def _rearrange(source: SourceNode) -> Tensor:
    """Let the operator itself move numbered positions about, then gather from where they went."""
    shape, names = source.shape(), [f"input{i}" for i in range(len(source.inputs))]
    feed = {names[0]: np.arange(math.prod(shape), dtype=np.float64).reshape(shape)}
    for i in range(1, len(names)):
        feed[names[i]] = np.asarray(source.fixed(i), source.inputs[i].dtype)
    node = helper.make_node(source.op, names, ["moved"], **source.attributes)
    places = run_node(node, source.opset, feed).astype(np.int64).ravel()
    # Whole rows usually move together, and gathering rows is quicker.
    row = math.gcd(math.prod(shape), places.size)
    starts = np.flatnonzero(np.diff(places, prepend=-2) != 1)
    row = math.gcd(row, *starts.tolist(), *places[starts].tolist())
    rows = ops.reshape(source.inputs[0], [-1, math.prod(shape) // row, row])
    return ops.gather(rows, constant(places[::row] // row, np.int64), 1)


@converter("Resize")
def _resize(source: SourceNode) -> Tensor:
    """Every mode is linear along each axis, so resizing an identity matrix shows what it does."""
    given = dict(source.attributes)
    if given.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise NoGradient("it crops")
    if given.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise NoGradient("it keeps the aspect ratio")
    axes = [source.axis(axis) for axis in given.pop("axes", range(len(source.shape())))]
    scales = dict(zip(axes, source.fixed(2) or itertools.repeat(None), strict=False))
    changed = [
        a
        for a in axes
        if source.shape()[a] != source.result_shape()[a] or scales[a] not in (1, None)
    ]
    x = source.view(0, changed)
    for axis in changed:
        length = x.shape[axis]
        if length > _MAX_RESIZED:
            raise NoGradient(f"it resizes an axis longer than {_MAX_RESIZED}")
        if scales[axis] is None:
            inputs, target = ["x", "", "", "to"], np.array([source.result_shape()[axis], length])
        else:
            inputs, target = ["x", "", "to"], np.array([scales[axis], 1], np.float32)
        node = helper.make_node("Resize", inputs, ["y"], **given)
        matrix = run_node(node, source.opset, {"x": np.eye(length, dtype=np.float32), "to": target})
        x = _mix(x, axis % x.rank, matrix)
    return x


def _mix(x: Tensor, axis: int, matrix: np.ndarray) -> Tensor:
    """Multiply along an axis by a matrix that has few entries in each row."""
    taps = np.count_nonzero(matrix, axis=1).max()
    places = np.argsort(matrix == 0, axis=1, kind="stable")[:, :taps]
    shares = np.take_along_axis(matrix, places, axis=1)
    y = ops.gather(x, constant(places, np.int64), axis)
    if (shares != 1).any():
        y = y * shares.reshape(*shares.shape, *[1] * (x.rank - axis - 1))
    return ops.reduce("ReduceSum", y, [axis + 1], keep=False)
