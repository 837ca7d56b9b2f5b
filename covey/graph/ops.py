"""Constructors for the primitive operators. Each works out its shape and drops needless work.

The main saving is that a Transpose sinks below any operator that can do without it, until it meets
its inverse. That is how a channels-first model comes to train channels-last.

Those that a tensor's own arithmetic needs are defined in `tensor`, and used through this module.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from covey.graph.tensor import (
    BATCH,
    REBUILDERS,
    Node,
    Shape,
    Tensor,
    apply,
    batch_size,
    constant,
    describe,
    elementwise,
    expand,
    reshape,
    shared_perm,
    transpose,
)

REDUCTIONS = {"ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin"}


def _with(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def cast(x: Tensor, dtype: DTypeLike = np.float32) -> Tensor:
    return x if x.dtype == dtype else elementwise("Cast", x, to=np.dtype(dtype))


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    perm = list(range(x.rank))
    perm.insert(destination % x.rank, perm.pop(source))
    return transpose(x, perm)


def swap(x: Tensor) -> Tensor:
    """Each matrix of a stack, transposed. onnxruntime folds that into a MatMul that reads it."""
    return move_axis(x, -1, -2)


def is_swap(x: Tensor) -> bool:
    return shared_perm([x]) == (*range(x.rank - 2), x.rank - 1, x.rank - 2)


def zeros(shape: Sequence[int]) -> Tensor:
    return expand(constant(0), shape)


def count(size: int) -> Tensor:
    """A product of dimensions, as a float."""
    if size % BATCH:
        return constant(size)
    windows = reshape(cast(batch_size()), [])
    return windows if size == BATCH else windows * (size // BATCH)


def reduce(op: str, x: Tensor, axes: Sequence[int], keep: bool = True) -> Tensor:
    axes = sorted({axis % x.rank for axis in axes})
    if not keep:
        rest = [size for axis, size in enumerate(x.shape) if axis not in axes]
        return reshape(reduce(op, x, axes), rest)
    if all(x.shape[axis] == 1 for axis in axes):
        return x
    if perm := shared_perm([x]):
        return transpose(reduce(op, x.node.inputs[0], [perm[axis] for axis in axes]), perm)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return apply(op, [x], shape, axes=tuple(axes))


def total(x: Tensor) -> Tensor:
    return reduce("ReduceSum", x, range(x.rank), keep=False)


def take(x: Tensor, axis: int, start: int, stop: int, step: int = 1) -> Tensor:
    """The positions `range(start, stop, step)` along an axis."""
    axis %= x.rank
    positions = range(start, stop, step)
    if positions == range(x.shape[axis]):
        return x
    if perm := shared_perm([x]):
        return transpose(take(x.node.inputs[0], perm[axis], start, stop, step), perm)
    return apply("Slice", [x], _with(x.shape, axis, len(positions)), axis=axis, positions=positions)


def flip(x: Tensor, axis: int) -> Tensor:
    return take(x, axis, x.shape[axis] - 1, -1, -1)


def pad(x: Tensor, widths: dict[int, tuple[int, int]], fill: float = 0.0) -> Tensor:
    """Add (before, after) positions along some axes. A negative width crops."""
    for axis, (before, after) in widths.items():
        x = take(x, axis, max(-before, 0), x.shape[axis] + min(after, 0))
    widths = {a % x.rank: (max(b, 0), max(e, 0)) for a, (b, e) in widths.items() if max(b, e) > 0}
    if not widths:
        return x
    if perm := shared_perm([x]):
        return transpose(pad(x.node.inputs[0], {perm[a]: w for a, w in widths.items()}, fill), perm)
    shape = [size + sum(widths.get(axis, ())) for axis, size in enumerate(x.shape)]
    return apply("Pad", [x], shape, widths=widths, fill=fill)


def spread(x: Tensor, axis: int, step: int) -> Tensor:
    """Follow each position along an axis with `step - 1` zeros."""
    single = reshape(x, (*x.shape[: axis + 1], 1, *x.shape[axis + 1 :]))
    return reshape(pad(single, {axis + 1: (0, step - 1)}), _with(x.shape, axis, -1))


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    axis %= parts[0].rank
    if len({_with(x.shape, axis, 0) for x in parts}) > 1:
        raise ValueError(f"can't join {' and '.join(describe(x.shape) for x in parts)}")
    if len(parts) == 1:
        return parts[0]
    if perm := shared_perm(parts):
        return transpose(concat([x.node.inputs[0] for x in parts], perm[axis]), perm)
    size = sum(x.shape[axis] for x in parts)
    return apply("Concat", parts, _with(parts[0].shape, axis, size), axis=axis)


def split(x: Tensor, axis: int, sizes: int | Sequence[int]) -> Sequence[Tensor]:
    """Cut into parts of the given sizes, or into so many equal parts."""
    axis %= x.rank
    sizes = [x.shape[axis] // sizes] * sizes if isinstance(sizes, int) else sizes
    if len(sizes) == 1:
        return [x]
    results = [(_with(x.shape, axis, size), x.dtype) for size in sizes]
    return Node("Split", [x], {"axis": axis, "split": tuple(sizes)}, results).outputs


def gather(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return apply("Gather", [x, indices], shape, axis=axis)


def arange(length: int, step: int = 1) -> Tensor:
    """0, step, 2 × step… It takes no room in a plan; onnxruntime folds it on loading."""
    ends = [constant(n, np.int64) for n in (0, length * step, step)]
    return apply("Range", ends, [length])


def gemm(
    a: Tensor, b: Tensor, bias: Tensor | None = None, transA: int = 0, transB: int = 0
) -> Tensor:
    """A product of matrices, either of them transposed at no cost."""
    if a.node.op == "Transpose":
        return gemm(a.node.inputs[0], b, bias, 1 - transA, transB)
    if b.node.op == "Transpose":
        return gemm(a, b.node.inputs[0], bias, transA, 1 - transB)
    if a.shape[1 - transA] != b.shape[transB]:
        raise ValueError(f"can't multiply {describe(a.shape)} by {describe(b.shape)}")
    flags = {name: 1 for name, flag in [("transA", transA), ("transB", transB)] if flag}
    inputs = [a, b] if bias is None else [a, b, bias]
    return apply("Gemm", inputs, (a.shape[transA], b.shape[1 - transB]), **flags)


def softmax(x: Tensor, axis: int = -1, op: str = "Softmax") -> Tensor:
    return apply(op, [x], x.shape, axis=axis % x.rank)


def _slice_again(node: Node, x: Tensor, *_: Tensor) -> Tensor:
    span = node["positions"]
    return take(x, node["axis"], span.start, span.stop, span.step)


REBUILDERS.update(
    dict.fromkeys(REDUCTIONS, lambda node, x, *_: reduce(node.op, x, node["axes"])),
    Slice=_slice_again,
    Pad=lambda node, x, *_: pad(x, node["widths"], node["fill"]),
    Concat=lambda node, *parts: concat(parts, node["axis"]),
)
