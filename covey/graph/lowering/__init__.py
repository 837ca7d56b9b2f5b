"""Rewrites a model in the operators that have gradient rules, in the form that trains fastest."""

from collections.abc import Callable, Mapping, Sequence

from covey.graph.autodiff import path
from covey.graph.convolution import expand_convolve
from covey.graph.lowering import fast_paths, normalisation, products, recurrent, sliding
from covey.graph.lowering.table import LOWERINGS, Lowering
from covey.graph.standardise import expand_standardise
from covey.graph.tensor import Node, Tensor, rewrite

__all__ = [
    "LOWERINGS",
    "expand",
    "expand_own",
    "lower",
    "normalisation",
    "products",
    "recurrent",
    "sliding",
]

_FAST_PATHS: dict[str, Lowering] = {
    "Transpose": lambda *given: (
        fast_paths.write_heads(*given) or fast_paths.squeeze_transpose(*given)
    ),
    "MatMul": fast_paths.read_heads,
    **dict.fromkeys(("Add", "Sub", "Mul", "Div"), fast_paths.widen),
    **dict.fromkeys(("ReduceSum", "ReduceMean"), fast_paths.sum_by_product),
    **dict.fromkeys(("ReduceMax", "ReduceMin"), fast_paths.reduce_halves),
}
_OWN: dict[str, Lowering] = {"Convolve": expand_convolve, "Standardise": expand_standardise}


def lower(roots: Sequence[Tensor], trained: Sequence[Tensor], keep_zeros: bool) -> list[Tensor]:
    """Before differentiation. Frozen layers stay whole: onnxruntime is at its best on those.

    Minimal filtering leaves a rounding error in a gradient of zero, so `keep_zeros` rules it out.
    """
    short = {"Conv": lambda *given: sliding.short_conv(*given) or LOWERINGS["Conv"](*given)}
    learning = set(path(roots, trained)[0])
    return _by_table(
        roots, LOWERINGS if keep_zeros else LOWERINGS | short, lambda node: node in learning
    )


def expand_own(roots: Sequence[Tensor]) -> list[Tensor]:
    """Our own operators, in ONNX's."""
    return _by_table(roots, _OWN)


def expand(roots: Sequence[Tensor]) -> list[Tensor]:
    """After differentiation: in ONNX's operators, and on their fast paths."""
    return _by_table(expand_own(roots), _FAST_PATHS)


def _by_table(
    roots: Sequence[Tensor],
    table: Mapping[str, Lowering],
    chosen: Callable[[Node], bool] = lambda node: True,
) -> list[Tensor]:
    def row(node: Node, inputs: list[Tensor]) -> Tensor | Sequence[Tensor] | None:
        applies = node.op in table and "_obstacle" not in node.attributes and chosen(node)
        return table[node.op](node, *inputs) if applies else None

    return rewrite(roots, row)
