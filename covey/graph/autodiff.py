"""Reverse-mode differentiation: one table of rules and one walk back through the graph.

A rule takes a node and the gradient of each of its outputs, and returns the gradient of each input:
`None` where there is none, and it may stop short. It builds them all; export drops what goes
unused. A gradient may have the shape that its input was broadcast to, and is summed back here.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from covey.graph import ops
from covey.graph.tensor import BATCH, ELEMENTWISE, Node, Shape, Tensor, scope, walk

Gradients = Sequence[Tensor | None]
Rule = TypeVar("Rule", bound=Callable[..., Gradients])

RULES: dict[str, Callable[..., Gradients]] = {}
FLAT = {"Sign", "Floor", "Ceil", "Round"}
"""Operators whose gradient is zero wherever it exists."""
_POLES = {"Log": 0, "Sqrt": 0, "Pow": 0, "Reciprocal": 0, "Div": 1}
"""Operators that are not defined everywhere, and the input that decides."""
_LINEAR = {"Add", "Sub", "Neg", "Reshape", "Transpose", "Expand", "Slice"}


def gradient(*names: str) -> Callable[[Rule], Rule]:
    """Add a row to the table."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def path(roots: Iterable[Tensor], sources: Sequence[Tensor]) -> tuple[list[Node], set[Tensor]]:
    """The nodes that a gradient passes through, last first, and the tensors that carry one."""
    varying, roots = set(sources), list(roots)
    nodes = walk(roots)
    for node in nodes:
        if node.op not in FLAT and varying.intersection(node.inputs):
            varying.update(y for y in node.outputs if y.dtype.kind == "f")
    reached = varying.intersection(roots)
    passed = []
    for node in reversed(nodes):
        if node.inputs and reached.intersection(node.outputs):
            passed.append(node)
            reached.update(varying.intersection(node.inputs))
    return passed, reached


def differentiate(upstream: Mapping[Tensor, Tensor], sources: Sequence[Tensor]) -> list[Tensor]:
    """The gradient for each source, given the gradients of some tensors that depend on them."""
    nodes, varying = path(upstream, sources)
    found, unbounded = dict(upstream), _near_poles(upstream, varying)
    for node in nodes:
        if not any(output in found for output in node.outputs):
            continue
        with scope(f"{node.scope}/grad"):
            above = [found[z] if z in found else ops.zeros(z.shape) for z in node.outputs]
            for x, share in zip(node.inputs, RULES[node.op](node, *above), strict=False):
                if share is not None and x in varying:
                    if node in unbounded and node.op not in _LINEAR:
                        # Its result may be infinite where a later node drops it: 0 × ∞ is NaN.
                        share = ops.elementwise(
                            "Where", ops.elementwise("Equal", above[0], 0), 0, share
                        )
                    share = _unbroadcast(share, x.shape)
                    found[x] = _accumulate(found[x], share) if x in found else share
    return [found[x] if x in found else ops.zeros(x.shape) for x in sources]


def _near_poles(roots: Iterable[Tensor], varying: set[Tensor]) -> set[Node]:
    """The nodes that may give infinity or NaN, as Log does, and the arithmetic on their results."""
    found: set[Node] = set()
    for node in walk(roots):
        if node.op in _POLES:
            x = node.inputs[_POLES[node.op]]
            if (x in varying or x.size % BATCH == 0) and not _kept_from_zero(x):
                found.add(node)
        carries = node.op in ELEMENTWISE - {"Where"} or node.op in _LINEAR
        if carries and any(x.node in found for x in node.inputs):
            found.add(node)
    return found


def _kept_from_zero(x: Tensor) -> bool:
    """By a floor, or by an epsilon as in a layer normalisation that is written out."""
    node = x.node
    if node.op in ("Sqrt", "Reshape", "Expand"):
        return _kept_from_zero(node.inputs[0])
    bounds = {"Add": node.inputs, "Max": node.inputs, "Clip": node.inputs[1:2]}.get(node.op, ())
    fixed = [each.node["value"] for each in bounds if each.node.op == "Constant"]
    most = 0.01 if node.op == "Add" else float("inf")
    return any(((value > 0) & (value < most)).all() for value in fixed)


def _accumulate(total: Tensor, share: Tensor) -> Tensor:
    node = share.node
    if node.op == "Gemm" and len(node.inputs) == 2:  # Gemm adds for free.
        return ops.gemm(node.inputs[0], node.inputs[1], total, **node.attributes)
    return total + share


def _unbroadcast(share: Tensor, shape: Shape) -> Tensor:
    extra = share.rank - len(shape)
    axes = [axis for axis in range(share.rank) if axis < extra or shape[axis - extra] == 1]
    return ops.reshape(ops.reduce("ReduceSum", share, axes), shape)
