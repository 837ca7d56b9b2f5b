"""Gradients of elementwise operators, reductions and matrix products."""

import math
from collections.abc import Callable

from covey.graph import ops
from covey.graph.autodiff import Gradients, gradient
from covey.graph.ops import elementwise as op
from covey.graph.tensor import Node, Tensor


def _is(comparison: str, a: Tensor, b: Tensor | float) -> Tensor:
    """1 where the comparison holds, else 0. Multiplying by it is faster than a Where."""
    return ops.cast(op(comparison, a, b))


def _positive(x: Tensor) -> Tensor:
    """1 above zero, else 0, in one vectorised pass. Only values under 1e-37 fall between."""
    return op("HardSigmoid", x, alpha=1e37, beta=0.0)


def _at_least(a: Tensor, b: Tensor) -> Tensor:
    return op("HardSigmoid", a - b, alpha=1e37, beta=1.0)


def _between(x: Tensor, low: Tensor | float, high: Tensor | float) -> Tensor:
    return _is("Greater", x, low) * _is("Less", x, high)


def _exponential_slope(x: Tensor, below: Tensor, above: float) -> Tensor:
    return below + _positive(x) * (above - below)


def _selu(x: Tensor, y: Tensor, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Tensor:
    return _exponential_slope(x, y + alpha * gamma, gamma)


def _leaky_relu(x: Tensor, y: Tensor, alpha: float = 0.01) -> Tensor:
    return _positive(x) * (1 - alpha) + alpha


def _mish(x: Tensor, y: Tensor) -> Tensor:
    tanh = op("Tanh", op("Softplus", x))
    return tanh + x * op("Sigmoid", x) * (1 - tanh * tanh)


# The derivative of each function of one tensor, from its input, its output and its attributes.
_SLOPES: dict[str, Callable[..., Tensor]] = {
    "Abs": lambda x, y: op("Sign", x),
    "Atan": lambda x, y: 1 / (1 + x * x),
    "Celu": lambda x, y, **a: _exponential_slope(x, y / a.get("alpha", 1) + 1, 1),
    "Cos": lambda x, y: -op("Sin", x),
    "Elu": lambda x, y, **a: _exponential_slope(x, y + a.get("alpha", 1), 1),
    "Erf": lambda x, y: op("Exp", -(x * x)) * (2 / math.sqrt(math.pi)),
    "Exp": lambda x, y: op("Min", y, 3e38),  # Or a saturated 1 / (1 + exp) gives 0 × infinity.
    "HardSigmoid": lambda x, y, **a: _between(y, 0, 1) * a.get("alpha", 0.2),
    "HardSwish": lambda x, y: _between(x, -3, 3) * (x / 3 + 0.5) + _is("GreaterOrEqual", x, 3),
    "LeakyRelu": _leaky_relu,
    "Log": lambda x, y: 1 / x,
    "Mish": _mish,
    "Reciprocal": lambda x, y: -(y * y),
    "Relu": lambda x, y: _positive(y),
    "Selu": _selu,
    "Sigmoid": lambda x, y: y - y * y,
    "Sin": lambda x, y: op("Cos", x),
    "Softplus": lambda x, y: op("Sigmoid", x),
    "Softsign": lambda x, y: (1 - op("Abs", y)) / (1 + op("Abs", x)),
    # A standard deviation of zero, as a stuck sensor gives, gets no gradient instead of NaN.
    "Sqrt": lambda x, y: _positive(y) * 0.5 / op("Max", y, 1e-30),
    "Tanh": lambda x, y: 1 - y * y,
}


@gradient(*_SLOPES)
def _function(node: Node, upstream: Tensor) -> Gradients:
    return (upstream * _SLOPES[node.op](node.inputs[0], node.outputs[0], **node.attributes),)


@gradient("Neg")
def _neg(node: Node, upstream: Tensor) -> Gradients:
    return (-upstream,)


@gradient("Add")
def _add(node: Node, upstream: Tensor) -> Gradients:
    return upstream, upstream


@gradient("Sub")
def _sub(node: Node, upstream: Tensor) -> Gradients:
    return upstream, -upstream


@gradient("Mul")
def _mul(node: Node, upstream: Tensor) -> Gradients:
    a, b = node.inputs
    return upstream * b, upstream * a


@gradient("Div")
def _div(node: Node, upstream: Tensor) -> Gradients:
    share = upstream / node.inputs[1]
    return share, -(share * node.outputs[0])


@gradient("Pow")
def _pow(node: Node, upstream: Tensor) -> Gradients:
    x, exponent = node.inputs[0], ops.cast(node.inputs[1])
    log = op("Log", op("Max", x, 1e-30))
    # A root is infinitely steep at zero. As with Sqrt, it gets no gradient there.
    steep = _is("Less", op("Abs", x), 1e-30) * _is("Less", exponent, 1)
    slope = exponent * op("Pow", x + steep, exponent - 1) * (1 - steep)
    return upstream * slope, upstream * node.outputs[0] * log


@gradient("Max", "Min")
def _extreme(node: Node, upstream: Tensor) -> Gradients:
    """A tie goes to the first operand, so max pooling picks the position that PyTorch picks."""
    first = upstream * _at_least(*node.inputs[:: 1 if node.op == "Max" else -1])
    return first, upstream - first


@gradient("Clip")
def _clip(node: Node, upstream: Tensor) -> Gradients:
    x, low, high = node.inputs
    inside = upstream * _is("Equal", x, node.outputs[0])
    return inside, upstream * _is("Less", x, low), upstream * _is("Greater", x, high)


@gradient("PRelu")
def _prelu(node: Node, upstream: Tensor) -> Gradients:
    x, slope = node.inputs
    below = upstream * _is("LessOrEqual", x, 0)
    return upstream + below * (slope - 1), below * x


@gradient("Where")
def _where(node: Node, upstream: Tensor) -> Gradients:
    chosen = upstream * ops.cast(node.inputs[0])
    return None, chosen, upstream - chosen


@gradient("ReduceSum")
def _reduce_sum(node: Node, upstream: Tensor) -> Gradients:
    return (ops.expand(upstream, node.inputs[0].shape),)


@gradient("ReduceMean")
def _reduce_mean(node: Node, upstream: Tensor) -> Gradients:
    x = node.inputs[0]
    return (ops.expand(upstream / ops.count(x.size // upstream.size), x.shape),)


@gradient("ReduceMax", "ReduceMin")
def _reduce_extreme(node: Node, upstream: Tensor) -> Gradients:
    winners = _at_least(*[node.inputs[0], node.outputs[0]][:: 1 if node.op == "ReduceMax" else -1])
    return (winners * (upstream / ops.reduce("ReduceSum", winners, node["axes"])),)


@gradient("Softmax")
def _softmax(node: Node, upstream: Tensor) -> Gradients:
    y = node.outputs[0]
    return ((upstream - ops.reduce("ReduceSum", upstream * y, [node["axis"]])) * y,)


@gradient("LogSoftmax")
def _log_softmax(node: Node, upstream: Tensor) -> Gradients:
    spread = ops.reduce("ReduceSum", upstream, [node["axis"]])
    return (upstream - op("Exp", node.outputs[0]) * spread,)


@gradient("Gemm")
def _gemm(node: Node, upstream: Tensor) -> Gradients:
    a, b = node.inputs[:2]
    ta, tb = node.attributes.get("transA", 0), node.attributes.get("transB", 0)
    da = ops.gemm(b, upstream, None, tb, 1) if ta else ops.gemm(upstream, b, None, 0, 1 - tb)
    db = ops.gemm(upstream, a, None, 1, ta) if tb else ops.gemm(a, upstream, None, 1 - ta, 0)
    return da, db, upstream


@gradient("MatMul")
def _matmul(node: Node, upstream: Tensor) -> Gradients:
    a, b = node.inputs
    # An operand that is a transpose gets a gradient that is one too, so the two cancel.
    da = ops.swap(b @ ops.swap(upstream)) if ops.is_swap(a) else upstream @ ops.swap(b)
    db = ops.swap(ops.swap(upstream) @ a) if ops.is_swap(b) else ops.swap(a) @ upstream
    return da, db
