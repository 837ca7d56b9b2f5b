"""Elementwise operators, reductions and products."""

import functools
import math

import numpy as np

from covey.graph import ops
from covey.graph.autodiff import FLAT, RULES
from covey.graph.importer.lifting import NoGradient, SourceNode, converter, is_batched
from covey.graph.ops import elementwise as op
from covey.graph.tensor import BATCH, ELEMENTWISE, Tensor, apply, constant


@converter(*ELEMENTWISE - {"Cast", "Clip", "Max", "Min"})
def _elementwise(source: SourceNode) -> Tensor:
    inputs = source.views(range(len(source.inputs)))
    y = op(source.op, *inputs, **source.attributes)
    if y.dtype.kind == "f" and source.op not in RULES and source.op not in FLAT:
        raise NoGradient("it has no gradient rule")
    squares = (
        source.op == "Pow" and source.shape(1) == () and inputs[1].node.attributes.get("value") == 2
    )
    return inputs[0] * inputs[0] if squares else y


@converter("Max", "Min", "Sum", "Mean")
def _variadic(source: SourceNode) -> Tensor:
    inputs = source.views(range(len(source.inputs)))
    y = functools.reduce(
        functools.partial(op, source.op if source.op in ("Max", "Min") else "Add"), inputs
    )
    return y / len(inputs) if source.op == "Mean" else y


@converter("Clip")
def _clip(source: SourceNode) -> Tensor:
    x = source.view()
    limits = np.finfo(np.float32) if x.dtype.kind == "f" else np.iinfo(x.dtype.name)
    low, high = (
        source.shared(index) if source.has(index) else limit
        for index, limit in [(1, limits.min), (2, limits.max)]
    )
    return op("Clip", x, low, high)


@converter("Cast", "CastLike")
def _cast(source: SourceNode) -> Tensor:
    dtype = np.asarray(source.results[0]).dtype
    if dtype.kind not in "biuf":
        raise NoGradient("it doesn't give numbers")
    if dtype.kind == "f" and dtype != np.float32:
        raise NoGradient(f"it computes in {dtype}, and only float32 is trained")
    if source.inputs[0].dtype.kind == dtype.kind == "f" and source.inputs[0].dtype != dtype:
        raise NoGradient("only float32 is trained")
    return ops.cast(source.inputs[0], dtype)


@converter(*ops.REDUCTIONS, "ReduceLogSumExp")
def _reduce(source: SourceNode) -> Tensor:
    everything = [] if source.attributes.get("noop_with_empty_axes") else range(len(source.shape()))
    axes = [source.axis(axis) for axis in source.fixed(1) or everything]
    x = source.view(0, axes)
    if source.op in ops.REDUCTIONS:
        return ops.reduce(source.op, x, axes)
    top = op("Floor", ops.reduce("ReduceMax", x, axes))  # Any shift will do; Floor has no gradient.
    return op("Log", ops.reduce("ReduceSum", op("Exp", x - top), axes)) + top


@converter("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(source: SourceNode) -> Tensor:
    kind = "ReduceMax" if source.op == "GlobalMaxPool" else "ReduceMean"
    return ops.reduce(kind, source.view(), range(2 - len(source.shape()), 0))


@converter("Softmax", "LogSoftmax")
def _softmax(source: SourceNode) -> Tensor:
    axis = source.axis(source.attributes.get("axis", -1))
    return ops.softmax(source.view(0, [axis]), axis, source.op)


@converter("CumSum")
def _cumulative_sum(source: SourceNode) -> Tensor:
    axis = source.axis(int(np.ravel(source.fixed(1))[0]))
    x = source.view(0, [axis])
    return apply("CumSum", [x, constant(axis, np.int64)], x.shape, **source.attributes)


def _unit_length(x: Tensor, axis: int, p: int) -> Tensor:
    total = ops.reduce("ReduceSum", op("Abs", x) if p == 1 else x * x, [axis])
    total += ops.cast(op("Equal", total, 0))  # A floor would give a zero vector a vast gradient.
    return x / (total if p == 1 else op("Sqrt", total))


@converter("LpNormalization")
def _lp_normalisation(source: SourceNode) -> Tensor:
    axis = source.axis(source.attributes.get("axis", -1))
    return _unit_length(source.view(0, [axis]), axis, source.attributes.get("p", 2))


@converter("MatMul")
def _matmul(source: SourceNode) -> Tensor:
    left, right = source.shape(0), source.shape(1)
    a, b = source.inputs
    if not is_batched(b) and len(right) <= 2:
        rows = source.view() if len(left) > 1 else ops.reshape(a, [-1, *left])
        return rows @ ops.reshape(b, [right[0], -1])
    if len(left) == 1 or len(right) == 1:
        left, right = (1, *left)[-max(len(left), 2) :], (*right, 1)[: max(len(right), 2)]
        return _aligned(a, left, len(right)) @ _aligned(b, right, len(left))
    a, b = source.views([0, 1], [-1, -2])
    return a @ b


def _aligned(x: Tensor, shape: tuple[int, ...], rank: int) -> Tensor:
    padding = (1,) * (rank - len(shape))
    return ops.reshape(x, (BATCH, *padding, *shape) if is_batched(x) else shape)


@converter("Gemm")
def _gemm(source: SourceNode) -> Tensor:
    given = source.attributes
    a, b = (_aligned(source.inputs[i], source.shape(i), 2) for i in (0, 1))
    a = ops.move_axis(a, -1, -2) if given.get("transA") else a
    b = ops.move_axis(b, -1, -2) if given.get("transB") else b
    alpha, beta = given.get("alpha", 1.0), given.get("beta", 1.0)
    bias = _aligned(source.inputs[2], source.shape(2), 2) if source.has(2) else None
    if b.rank == 2 and alpha == beta == 1 and (bias is None or bias.rank == 1):
        return ops.gemm(ops.reshape(a, [-1, a.shape[-1]]), b, bias)
    return a @ b * alpha if bias is None else a @ b * alpha + bias * beta


@converter("Einsum")
def _einsum(source: SourceNode) -> Tensor:
    """One or two operands, as a stack of matrix products."""
    terms, arrow, result = source.attributes["equation"].replace(" ", "").partition("->")
    inputs, labels = [], []
    for index, term in enumerate(terms.split(",")):
        hidden = "".join(map(str, range(len(source.shape(index)) - len(term) + 3)))[::-1]
        labels.append("#" * is_batched(source.inputs[index]) + term.replace("...", hidden))
        inputs.append(_aligned(source.inputs[index], source.shape(index), 0))
    if len(inputs) > 2 or any(len(set(term)) < len(term) for term in labels):
        raise NoGradient("it has over two operands, or takes a diagonal")
    every = "".join(labels)
    hidden = "".join(sorted(set(filter(str.isdigit, every)), reverse=True))
    once = "".join(sorted(label for label in every if label.isalpha() and every.count(label) == 1))
    result = "#" * ("#" in every) + (result if arrow else f"...{once}").replace("...", hidden)
    if len(inputs) == 1:
        inputs, labels = [*inputs, constant(1)], [*labels, ""]
    pairs = [
        pair
        for term, x in zip(labels, inputs, strict=True)
        for pair in zip(term, x.shape, strict=True)
    ]
    sizes = dict(pairs)
    if any(sizes[label] != size for label, size in pairs):
        raise NoGradient("its operands broadcast")

    def arranged(index: int, *groups: list[str]) -> Tensor:
        kept = [label for group in groups for label in group]
        summed = [label for label in labels[index] if label not in kept]
        x = ops.transpose(inputs[index], [labels[index].index(label) for label in kept + summed])
        x = ops.reduce("ReduceSum", x, range(len(kept), x.rank))
        return ops.reshape(x, [math.prod(sizes[label] for label in group) for group in groups])

    both = [label for label in labels[0] if label in labels[1]]
    stack, inner = [c for c in both if c in result], [c for c in both if c not in result]
    rows, columns = ([c for c in term if c in result and c not in both] for term in labels)
    order = stack + rows + columns
    product = arranged(0, stack, rows, inner) @ arranged(1, stack, inner, columns)
    return ops.transpose(
        ops.reshape(product, [sizes[c] for c in order]), [*map(order.index, result)]
    )
