"""LSTM, GRU and RNN as loops. What depends only on the input is computed for all steps at once."""

from collections.abc import Callable, Iterator, Sequence

from covey.graph import ops
from covey.graph.export import ABSENT
from covey.graph.lowering.table import lowering
from covey.graph.recurrence import recur
from covey.graph.tensor import Node, Tensor

_Activation = Callable[[Tensor], Tensor]
_Tensors = Sequence[Tensor]

_DEFAULTS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
ACTIVATIONS = {
    "Relu": (),
    "Tanh": (),
    "Sigmoid": (),
    "Softsign": (),
    "Softplus": (),
    "LeakyRelu": ("alpha",),
    "Elu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
}
"""What a cell may use, with the parameters that each takes."""


def _activations(node: Node) -> Iterator[_Activation]:
    given = node.attributes
    values = {key: iter(given.get(f"activation_{key}", ())) for key in ("alpha", "beta")}
    for place, name in enumerate(given.get("activations", _DEFAULTS[node.op] * 2)):
        settings = {
            key: v for key in ACTIVATIONS[name] if (v := next(values[key], None)) is not None
        }
        # onnxruntime clips what goes into the gates, but not an LSTM's cell on its way out.
        of_the_cell = node.op == "LSTM" and place % 3 == 2
        yield _activation(name, settings, None if of_the_cell else given.get("clip"))


def _activation(name: str, settings: dict[str, float], clip: float | None) -> _Activation:
    return lambda x: ops.elementwise(
        name, ops.elementwise("Clip", x, -clip, clip) if clip else x, **settings
    )


def _step(
    node: Node, f: Sequence[_Activation], states: _Tensors, x: _Tensors, r: _Tensors
) -> _Tensors:
    h = states[0]
    if node.op == "RNN":
        return [f[0](ops.gemm(h, r[0], x[0]))]
    gates = [f[0](ops.gemm(h, r[gate], x[gate])) for gate in range(len(x) - 1)]
    if node.op == "LSTM":
        enter, leave, forget = gates
        c = forget * states[1] + enter * f[1](ops.gemm(h, r[3], x[3]))
        return [leave * f[2](c), c]
    update, reset = gates
    if node.attributes.get("linear_before_reset"):
        fresh = f[1](x[2] + reset * ops.gemm(h, r[2], r[3]))
    else:
        fresh = f[1](ops.gemm(reset * h, r[2], x[2]))
    return [fresh + update * (h - fresh)]


def _direction(
    node: Node,
    f: Sequence[_Activation],
    x: Tensor,
    weights: _Tensors,
    states: _Tensors,
    reverse: bool,
) -> tuple[Tensor, _Tensors]:
    w, r, b = weights
    steps, batch, width = x.shape
    # Each gate has its own products: splitting and joining them would copy at every step.
    parts = r.shape[0] // r.shape[1]
    inner, outer = (ops.split(half, 0, parts) for half in ops.split(b, 0, 2))
    biases = [left + right for left, right in zip(inner, outer, strict=True)]
    shared = [ops.move_axis(part, 0, 1) for part in ops.split(r, 0, parts)]
    if node.attributes.get("linear_before_reset"):
        biases[2] = inner[2]
        shared.append(outer[2])
    rows = ops.reshape(x, [-1, width])
    sequences = [
        ops.reshape(ops.gemm(rows, part, bias, transB=1), [steps, batch, -1])
        for part, bias in zip(ops.split(w, 0, parts), biases, strict=True)
    ]
    return recur(lambda *tensors: _step(node, f, *tensors), states, sequences, shared, reverse)


@lowering("RNN", "GRU", "LSTM")
def _recurrent(node: Node, x: Tensor, w: Tensor, r: Tensor, *optional: Tensor) -> _Tensors:
    b, _, *initial = [*optional, *[ABSENT] * 4][: 4 if node.op == "LSTM" else 3]
    directions, rows, hidden = r.shape
    b = ops.zeros([directions, 2 * rows]) if b is ABSENT else b
    initial = [ops.zeros([directions, x.shape[1], hidden]) if s is ABSENT else s for s in initial]
    activations, results = _activations(node), []
    for d in range(directions):
        own = [
            ops.reshape(ops.split(t, 0, directions)[d], t.shape[1:]) for t in (w, r, b, *initial)
        ]
        f = [next(activations) for _ in _DEFAULTS[node.op]]
        reverse = d == 1 or node.attributes.get("direction") == "reverse"
        y, last = _direction(node, f, x, own[:3], own[3:], reverse)
        results.append([y, *last])
    return [
        ops.concat([ops.reshape(y, [*y.shape[:-2], 1, *y.shape[-2:]]) for y in each], -3)
        for each in zip(*results, strict=True)
    ]
