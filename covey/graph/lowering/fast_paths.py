"""Rewrites that put an operator on onnxruntime's fast path."""

import math

from covey.graph import ops
from covey.graph.tensor import BATCH, Node, Tensor, apply, constant, shared_perm

_LONG = 128
_LONGEST = 2048
_HEADS_FIRST, _HEADS_AS_COLUMNS = (0, 2, 1, 3), (0, 2, 3, 1)
"""From [batch, rows, heads, width]."""


def _own(size: int) -> int:
    """For one window."""
    return size if size % BATCH else size // BATCH


def widen(node: Node, a: Tensor, b: Tensor) -> Tensor | None:
    """Lengthen the rows of a broadcast, since starting one costs as much as 100 values do.

    A [batch, 128, 6] tensor less 6 means is better seen as [batch, 768] less the means repeated.
    """
    shape = node.outputs[0].shape
    small = b if a.shape == shape else a
    if shape not in (a.shape, b.shape) or small.size == 1 or len(shape) < 2:
        return None
    sizes = (1,) * (len(shape) - small.rank) + small.shape
    # The axes are: any before, one that `small` is repeated along, then a row that both have.
    axis = max((i for i, size in enumerate(sizes) if size != shape[i]), default=len(shape) - 1)
    row, length = math.prod(shape[axis + 1 :]), shape[axis]
    if not 1 < row < _LONG:
        return None
    copies = max(n for n in range(1, _LONGEST // row + 1) if _own(length) % n == 0)
    if copies < 4:
        return None
    repeated = ops.expand(ops.reshape(small, [*sizes[:axis], 1, row]), [copies, 1])
    wide = [*shape[:axis], length // copies, copies * row]
    inputs = [
        ops.reshape(repeated, [*sizes[:axis], 1, -1]) if x is small else ops.reshape(x, wide)
        for x in (a, b)
    ]
    return ops.reshape(apply(node.op, inputs, wide), shape)


def squeeze_transpose(node: Node, x: Tensor) -> Tensor | None:
    """Axes of size 1 would hide that only one axis moves."""
    real = [axis for axis, size in enumerate(x.shape) if size != 1]
    if len(real) == x.rank or ops.is_swap(node.outputs[0]):
        return None
    perm = [real.index(axis) for axis in node["perm"] if axis in real]
    y = ops.transpose(ops.reshape(x, [x.shape[axis] for axis in real]), perm)
    return ops.reshape(y, node.outputs[0].shape)


def _around(node: Node) -> tuple[int, int, int]:
    """The sizes before, along and after a reduction's axes; all after, if those lie apart."""
    shape = node.inputs[0].shape
    axes = [axis for axis in node["axes"] if shape[axis] != 1]
    along = math.prod(shape[axis] for axis in axes)
    if not axes or along != math.prod(shape[axes[0] : axes[-1] + 1]):
        return 1, 1, math.prod(shape)
    return math.prod(shape[: axes[0]]), along, math.prod(shape[axes[-1] + 1 :])


def sum_by_product(node: Node, x: Tensor) -> Tensor | None:
    """A product with a row of ones sums a large matrix at least twice as fast."""
    before, along, after = _around(node)
    if x.dtype != "float32" or along == 1 or (before == 1) == (after == 1):
        return None
    if _own(x.size) < (_LONG if x.size % BATCH == 0 else _LONGEST):
        return None
    share = 1 / ops.count(along) if node.op == "ReduceMean" else constant(1)
    matrix = ops.reshape(x, [along, after] if before == 1 else [before, along])
    y = ops.gemm(ops.expand(share, [1, along]), matrix, transB=int(after == 1))
    return ops.reshape(y, node.outputs[0].shape)


def reduce_halves(node: Node, x: Tensor) -> Tensor | None:
    """The extreme of long rows, as that of two stacks of them: only stacks are vectorised."""
    before, along, after = _around(node)
    if before > 1 or along < 2 or after < BATCH:
        return None
    sizes = [along - 1, 1] if along % 2 else 1
    even, *odd = ops.split(ops.reshape(x, [1, along, after]), 1, sizes)
    halves = ops.split(ops.reduce(node.op, ops.reshape(even, [2, -1, after]), [1]), 0, 2)
    y = ops.elementwise(node.op.removeprefix("Reduce"), *halves, *odd)
    return ops.reshape(y, node.outputs[0].shape)


def read_heads(node: Node, a: Tensor, b: Tensor) -> Tensor:
    """Attention's heads by one transposition of whole matrices, and not by moving short rows."""
    return _from_columns(a) @ _from_columns(b)


def _from_columns(x: Tensor) -> Tensor:
    if (perm := shared_perm([x])) not in (_HEADS_FIRST, _HEADS_AS_COLUMNS):
        return x
    source = x.node.inputs[0]
    batch, rows, heads, width = source.shape
    columns = ops.swap(ops.reshape(source, [batch, rows, heads * width]))
    columns = ops.reshape(columns, [batch, heads, width, rows])
    return columns if perm == _HEADS_AS_COLUMNS else ops.swap(columns)


def write_heads(node: Node, x: Tensor) -> Tensor | None:
    """The way back from `read_heads`. A product gives its own transpose at no cost."""
    if x.node.op != "MatMul" or node["perm"] != _HEADS_FIRST:
        return None
    (a, b), (batch, heads, rows, width) = x.node.inputs, x.shape
    columns = ops.reshape(ops.swap(b) @ ops.swap(a), [batch, heads * width, rows])
    return ops.reshape(ops.swap(columns), node.outputs[0].shape)
