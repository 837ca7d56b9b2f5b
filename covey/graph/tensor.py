"""The graph: immutable nodes, each an ONNX operator, joined by tensors of known shape.

Shapes are plain integers. The batch size is the one unknown, and stands in them as `BATCH`, a prime
larger than any real dimension. So shape arithmetic needs no algebra, and a dimension that holds the
batch, alone or merged with others, is one that `BATCH` divides.

The constructors that a tensor's own arithmetic needs are here too. `ops` has the rest.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

BATCH = 100_000_007
Shape = tuple[int, ...]

COMPARISONS = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "IsNaN", "IsInf"}
ELEMENTWISE = COMPARISONS | set(
    """Abs Add And Atan Cast Ceil Celu Clip Cos Div Elu Erf Exp Floor HardSigmoid HardSwish
    LeakyRelu Log Max Min Mish Mod Mul Neg Not Or Pow PRelu Reciprocal Relu Round Selu Sigmoid Sign
    Sin Softplus Softsign Sqrt Sub Tanh Where Xor""".split()  # noqa: SIM905
)

_INTERFACE = re.compile(
    r"windows|targets|rate|loss|weights|statistics|velocity|first|second|decays|probabilities"
    r"|values|score|reconstruction|nearness|features|gradient|result|neighbours|noise\d+|next_\w+|%.*"
)
"""The names that plans and releases use themselves."""

_scope: ContextVar[str] = ContextVar("scope", default="")


@contextmanager
def scope(name: str) -> Iterator[None]:
    """Name the nodes made inside the block."""
    token = _scope.set(name)
    try:
        yield
    finally:
        _scope.reset(token)


class Node:
    """One operator. `Input`, `Weight` and `Constant` are the leaves."""

    def __init__(
        self,
        op: str,
        inputs: Sequence[Tensor],
        attributes: dict[str, Any],
        results: Iterable[tuple[Sequence[int], DTypeLike]],
    ) -> None:
        self.op = op
        self.inputs = tuple(inputs)
        self.attributes = attributes
        self.scope = _scope.get()
        self.outputs = tuple(Tensor(self, shape, dtype) for shape, dtype in results)

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes[attribute]


class Tensor:
    """A value in the graph. Arithmetic operators broadcast as NumPy's do."""

    __array_ufunc__ = None  # `array * tensor` comes to `__rmul__`.

    def __init__(self, node: Node, shape: Sequence[int], dtype: DTypeLike) -> None:
        self.node = node
        self.shape: Shape = tuple(int(size) for size in shape)
        self.dtype = np.dtype(dtype)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __repr__(self) -> str:
        return f"<{self.node.op} {describe(self.shape)}>"

    def __add__(self, other: Tensor | ArrayLike) -> Tensor:
        return elementwise("Add", self, other)

    def __sub__(self, other: Tensor | ArrayLike) -> Tensor:
        return elementwise("Sub", self, other)

    def __rsub__(self, other: ArrayLike) -> Tensor:
        return elementwise("Sub", other, self)

    def __mul__(self, other: Tensor | ArrayLike) -> Tensor:
        return elementwise("Mul", self, other)

    def __truediv__(self, other: Tensor | ArrayLike) -> Tensor:
        return elementwise("Div", self, other)

    def __rtruediv__(self, other: ArrayLike) -> Tensor:
        return elementwise("Div", other, self)

    def __neg__(self) -> Tensor:
        return elementwise("Neg", self)

    def __matmul__(self, other: Tensor) -> Tensor:
        return matmul(self, other)

    __radd__ = __add__
    __rmul__ = __mul__


def describe(shape: Sequence[int]) -> str:
    """A shape as a user reads it: [batch, 128, 6]."""
    words = (str(size) if size % BATCH or not size else f"{size // BATCH}×batch" for size in shape)
    return f"[{', '.join('batch' if word == '1×batch' else word for word in words)}]"


def apply(
    op: str, inputs: Sequence[Tensor], result: Sequence[int], dtype: DTypeLike | None = None, /,
    **attributes: Any,
) -> Tensor:  # fmt: skip
    """A node with one output, of the first input's type unless told."""
    kind = inputs[0].dtype if dtype is None else dtype
    return Node(op, inputs, attributes, [(result, kind)]).outputs[0]


def placeholder(name: str, shape: Sequence[int], dtype: DTypeLike = np.float32) -> Tensor:
    return apply("Input", (), shape, dtype, name=name)


def constant(value: ArrayLike, dtype: DTypeLike = np.float32) -> Tensor:
    array = np.asarray(value, dtype)
    return apply("Constant", (), array.shape, dtype, value=array)


def weight(name: str, shape: Sequence[int], role: str = "trained", **origin: Any) -> Tensor:
    """A named tensor of the model. It starts as a `value`, or within a `spread` of a `centre`."""
    if _INTERFACE.fullmatch(name):
        name += "_"
    return apply("Weight", (), shape, np.float32, name=name, role=role, **origin)


# What the arithmetic operators build.


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    columns = [set(sizes) - {1} for sizes in zip(*(_padded(s, rank) for s in shapes), strict=True)]
    if any(len(sizes) > 1 for sizes in columns):
        raise ValueError(f"shapes {' and '.join(map(describe, shapes))} don't broadcast")
    return tuple(max(sizes, default=1) for sizes in columns)


def _padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def inverse(perm: Sequence[int]) -> list[int]:
    return sorted(range(len(perm)), key=perm.__getitem__)


def shared_perm(tensors: Sequence[Tensor]) -> Shape | None:
    """The permutation, if all of these are the same Transpose of something."""
    perms = {x.node["perm"] if x.node.op == "Transpose" else None for x in tensors}
    return perms.pop() if len(perms) == 1 else None


def elementwise(op: str, *operands: Tensor | ArrayLike, **attributes: Any) -> Tensor:
    """An operator that broadcasts its operands. Plain numbers take the tensors' type."""
    values = operands[1:] if op == "Where" else operands
    dtype = next((x.dtype for x in values if isinstance(x, Tensor)), np.dtype(np.float32))
    inputs = [x if isinstance(x, Tensor) else constant(x, dtype) for x in operands]
    shape = broadcast(*(x.shape for x in inputs))
    compact = [x.node.inputs[0] if x.node.op == "Expand" else x for x in inputs]
    if compact != inputs:
        return expand(elementwise(op, *compact, **attributes), shape)
    if perm := shared_perm([x for x in inputs if x.shape == shape]):
        inputs = [
            transpose(reshape(x, _padded(x.shape, len(shape))), inverse(perm)) if x.rank else x
            for x in inputs
        ]
        return transpose(elementwise(op, *inputs, **attributes), perm)
    result = np.dtype(bool) if op in COMPARISONS else attributes.get("to", dtype)
    return apply(op, inputs, shape, result, **attributes)


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    known = math.prod(size for size in shape if size != -1)
    shape = tuple(x.size // known if size == -1 else size for size in shape)
    if math.prod(shape) != x.size:
        raise ValueError(f"can't reshape {describe(x.shape)} to {describe(shape)}")
    if shape == x.shape:
        return x
    if x.node.op == "Reshape":
        return reshape(x.node.inputs[0], shape)
    if x.node.op == "Constant":
        return constant(x.node["value"].reshape(shape), x.dtype)
    return apply("Reshape", [x], shape, shape=shape)


def transpose(x: Tensor, perm: Sequence[int]) -> Tensor:
    if x.node.op == "Transpose":
        return transpose(x.node.inputs[0], [x.node["perm"][axis] for axis in perm])
    shape = [x.shape[axis] for axis in perm]
    moved = [axis for axis in perm if x.shape[axis] != 1]
    if moved == sorted(moved):
        return reshape(x, shape)
    return apply("Transpose", [x], shape, perm=tuple(perm))


def expand(x: Tensor, shape: Sequence[int]) -> Tensor:
    shape = broadcast(x.shape, tuple(shape))
    if math.prod(shape) == x.size:
        return reshape(x, shape)
    source = x.node.inputs[0] if x.node.op == "Expand" else x
    sizes = [
        n if n != m else 1 for n, m in zip(shape, _padded(source.shape, len(shape)), strict=True)
    ]
    target = constant([1 if size % BATCH == 0 else size for size in sizes], np.int64)
    if any(size % BATCH == 0 for size in sizes):
        multiples = [size // BATCH if size % BATCH == 0 else 0 for size in sizes]
        target = batch_size() * multiples + [size if size % BATCH else 0 for size in sizes]
    return apply("Expand", [source, target], shape)


def batch_size() -> Tensor:
    """The number of windows in the batch, as int64 [1]. Every graph has the input "windows"."""
    return apply("Shape", [placeholder("windows", [BATCH])], [1], np.int64, end=1)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Products of the last two axes; the others broadcast."""
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"can't multiply {describe(a.shape)} by {describe(b.shape)}")
    return apply(
        "MatMul", [a, b], (*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    )


# Walking and rewriting.


def walk(roots: Iterable[Tensor]) -> list[Node]:
    """Every node that the roots depend on, each after its inputs."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root.node, False) for root in reversed(list(roots))]
    while stack:
        node, ready = stack.pop()
        if ready:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack.extend((x.node, False) for x in reversed(node.inputs))
    return order


def weights_of(roots: Iterable[Tensor]) -> list[Tensor]:
    return [node.outputs[0] for node in walk(roots) if node.op == "Weight"]


Rewriter = Callable[[Node, list[Tensor]], Tensor | Sequence[Tensor] | None]

REBUILDERS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(ELEMENTWISE, lambda node, *xs: elementwise(node.op, *xs, **node.attributes)),
    "Reshape": lambda node, x, *_: reshape(x, node["shape"]),
    "Transpose": lambda node, x, *_: transpose(x, node["perm"]),
}
"""By operator: how to make a node again from new inputs, through a constructor that simplifies."""


def _rebuild(node: Node, inputs: Sequence[Tensor]) -> Tensor | Sequence[Tensor]:
    """The same operator on other inputs of the same shapes."""
    if node.op in REBUILDERS and "_obstacle" not in node.attributes:
        return REBUILDERS[node.op](node, *inputs)
    results = [(y.shape, y.dtype) for y in node.outputs]
    return Node(node.op, inputs, node.attributes, results).outputs


def rewrite(roots: Sequence[Tensor], rule: Rewriter) -> list[Tensor]:
    """Rebuild a graph. The rule sees each node with its new inputs; `None` keeps the node."""
    new: dict[Tensor, Tensor] = {}
    for node in walk(roots):
        inputs = [new[x] for x in node.inputs]
        with scope(node.scope):
            result = rule(node, inputs)
            if result is None:
                unchanged = tuple(inputs) == node.inputs
                result = node.outputs if unchanged else _rebuild(node, inputs)
        results = [result] if isinstance(result, Tensor) else result
        for old, made in zip(node.outputs, results, strict=False):
            assert old.shape == made.shape, f"{node.op} in {node.scope}: {old} became {made}"
            new[old] = made
    return [new[root] for root in roots]
