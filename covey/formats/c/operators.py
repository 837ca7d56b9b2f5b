"""One rule for each operator: a C expression for one value of its output."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto

from covey.formats.c.index import (
    ZERO,
    Index,
    Position,
    broadcast,
    depth_of,
    ravel,
    replaced,
    unravel,
)
from covey.formats.c.writer import Rule, Writer, literal
from covey.formats.trace import attribute

RULES: dict[str, Rule] = {}
_LARGEST_TABLE = 4096
_FORMULAS = {
    **{
        op: f"{{0}} {sign} {{1}}"
        for op, sign in {
            **{"Add": "+", "Sub": "-", "Mul": "*", "Div": "/", "And": "&&", "Or": "||"},
            **{"Greater": ">", "GreaterOrEqual": ">=", "Less": "<", "LessOrEqual": "<="},
            "Equal": "==",
        }.items()
    },
    **{op: f"{op.lower()}f({{0}})" for op in ("Sqrt", "Exp", "Log", "Tanh", "Erf", "Floor")},
    "Abs": "fabsf({0})",
    "Cos": "cosf({0})",
    "Sin": "sinf({0})",
    "Pow": "powf({0}, {1})",
    "Min": "{0} < {1} ? {0} : {1}",
    "Max": "{0} > {1} ? {0} : {1}",
    "Mod": "({0} % {1} + {1}) % {1}",
    "Neg": "-{0}",
    "Not": "!{0}",
    "Reciprocal": "1.0f / {0}",
    "Relu": "{0} < 0 ? 0 : {0}",
    "Sigmoid": "1.0f / (1.0f + expf(-{0}))",
    "Softplus": "{0} > 20 ? {0} : log1pf(expf({0}))",
    "Where": "{0} ? {1} : {2}",
}
_FOLDS = {
    "Sum": ("0.0f", "{0} + {1}"),
    "Mean": ("0.0f", "{0} + {1}"),
    "Max": ("-INFINITY", "{1} > {0} ? {1} : {0}"),
    "Min": ("INFINITY", "{1} < {0} ? {1} : {0}"),
}


def rule(*ops: str, moves: bool = False) -> Callable[[Any], Any]:
    def register(value: Any) -> Any:
        RULES.update(dict.fromkeys(ops, Rule(value, moves)))
        return value

    return register


def _operand(c: Writer, tensor: str, at: Sequence[Index]) -> str:
    return c.read(tensor, broadcast(at, c.shape(tensor)))


def _integers(c: Writer, node: NodeProto, place: int, name: str, default: Any) -> list[int]:
    """A setting that is an input in newer opsets, and an attribute in older ones."""
    given = c.constant(node, place)
    return [*attribute(node, name, default)] if given is None else given.ravel().tolist()


@rule(*_FORMULAS)
def _formula(c: Writer, node: NodeProto, output: str, at: Position) -> str:
    op, kind = node.op_type, c.type_of(output)
    if op in ("Cos", "Sin") and (entry := _looked_up(c, output, at)):
        return entry
    if (op in ("Min", "Max") and len(node.input) != 2) or (op, kind) == ("Mod", "float"):
        raise c.refusal(node, "in a form that has no rule")
    first, *others = (_operand(c, name, at) for name in node.input)
    first = f"(int64_t){first}" if kind == "int64_t" and op != "Where" else first
    known = [c.trace.values[name] for name in node.input if name in c.trace.constants]
    if op == "Mod" and len(known) == 2 and min(each.min() for each in known) >= 0:
        return f"{first} % {others[0]}"
    return _FORMULAS[op].format(first, *others)


def _looked_up(c: Writer, output: str, at: Position) -> str:
    """A wave that is a function of one small whole number is read from a table."""
    trace, source = c.trace, output
    while source in trace.constants and trace.values[source].dtype.kind == "f":
        node = trace.makers.get(source)
        varying = [name for name in node.input if trace.values[name].size > 1] if node else []
        if node is None or node.op_type not in (*_FORMULAS, "Cast") or len(varying) != 1:
            return ""
        source = varying[0]
    places = trace.values[source]
    if source not in trace.constants or not 0 <= places.min() <= places.max() < _LARGEST_TABLE:
        return ""
    table = np.zeros(places.max() + 1, np.float32)
    table[places.ravel()] = trace.values[output].ravel()
    return f"{c.table(table)}[{_operand(c, source, at)}]"


@rule("Cast")
def _cast(c: Writer, node: NodeProto, output: str, at: Position) -> str:
    value, boolean = c.read(node.input[0], at), c.trace.values[output].dtype == bool
    return f"{value} != 0" if boolean else f"({c.type_of(output)}){value}"


@rule("Clip")
def _clip(c: Writer, node: NodeProto, output: str, at: Position) -> str:
    x = c.read(node.input[0], at)
    low, high = (
        literal(far) if c.constant(node, place) is None else c.read(node.input[place], ())
        for place, far in ((1, -math.inf), (2, math.inf))
    )
    return f"{x} < {low} ? {low} : {x} > {high} ? {high} : {x}"


@rule("LeakyRelu")
def _leaky_relu(c: Writer, node: NodeProto, output: str, at: Position) -> str:
    x = c.read(node.input[0], at)
    return f"{x} < 0 ? {x} * {literal(attribute(node, 'alpha', 0.01))} : {x}"


def _grid(c: Writer, node: NodeProto, at: Position) -> tuple[str, str]:
    """The scale and the zero point."""
    if len(c.shape(node.input[1])) > 1:
        raise c.refusal(node, "in blocks")
    own = (at[attribute(node, "axis", 1)],) if len(at) > 1 else at
    zero = "0" if c.constant(node, 2) is None else _operand(c, node.input[2], own)
    return _operand(c, node.input[1], own), zero


@rule("QuantizeLinear")
def _quantise(c: Writer, node: NodeProto, output: str, at: Position) -> str:
    (scale, zero), ends = _grid(c, node, at), np.iinfo(c.trace.values[output].dtype)
    x = f"rintf({c.read(node.input[0], at)} / {scale}) + {zero}"
    return f"({c.type_of(output)})fminf(fmaxf({x}, {ends.min}), {ends.max})"


@rule("DequantizeLinear")
def _dequantise(c: Writer, node: NodeProto, output: str, at: Position) -> str:
    scale, zero = _grid(c, node, at)
    return f"({c.read(node.input[0], at)} - {zero}) * {scale}"


@rule("Identity", "Dropout", "Reshape", "Flatten", "Squeeze", "Unsqueeze", moves=True)
def _reshape(c: Writer, node: NodeProto, output: str, at: Position) -> str:
    before, after = c.shape(node.input[0]), c.shape(output)
    if [x for x in before if x > 1] == [x for x in after if x > 1]:
        kept = (index for index, size in zip(at, after, strict=True) if size > 1)
        return c.read(node.input[0], tuple(next(kept) if size > 1 else ZERO for size in before))
    return c.read(node.input[0], unravel(ravel(at, after), before))


@rule("Expand", moves=True)
def _expand(c: Writer, node: NodeProto, output: str, at: Position) -> str:
    return _operand(c, node.input[0], at)


@rule("Transpose", moves=True)
def _transpose(c: Writer, node: NodeProto, output: str, at: Position) -> str:
    order = [*attribute(node, "perm", range(len(at))[::-1])]
    return c.read(node.input[0], tuple(at[order.index(axis)] for axis in range(len(at))))


@rule("Slice", moves=True)
def _slice(c: Writer, node: NodeProto, output: str, at: Position) -> str:
    starts, shape = _integers(c, node, 1, "starts", ()), c.shape(node.input[0])
    axes = _integers(c, node, 3, "axes", range(len(starts)))
    steps = _integers(c, node, 4, "steps", [1] * len(starts))
    for start, axis, step in zip(starts, axes, steps, strict=True):
        first = min(max(start + shape[axis] * (start < 0), 0), shape[axis] - 1)
        at = replaced(at, axis, at[axis] * step + first)
    return c.read(node.input[0], at)


@rule("Split", moves=True)
def _split(c: Writer, node: NodeProto, output: str, at: Position) -> str:
    axis, earlier = attribute(node, "axis", 0), node.output[: [*node.output].index(output)]
    start = sum(c.shape(each)[axis] for each in earlier)
    return c.read(node.input[0], replaced(at, axis, at[axis] + start))


@rule("Pad", moves=True)
def _pad(c: Writer, node: NodeProto, output: str, at: Position) -> str:
    if attribute(node, "mode", b"constant") != b"constant":
        raise c.refusal(node, "with other than a constant")
    widths, fill = _integers(c, node, 1, "pads", ()), c.constant(node, 2)
    for axis, before in zip(_integers(c, node, 3, "axes", range(len(at))), widths, strict=False):
        at = replaced(at, axis, at[axis] + -before)
    return c.read_or(node.input[0], at, "0" if fill is None else literal(fill))


@rule("Gather", moves=True)
def _gather(c: Writer, node: NodeProto, output: str, at: Position) -> str:
    (x, indices), places = node.input, c.constant(node, 1)
    assert places is not None
    axis = attribute(node, "axis", 0) % len(c.shape(x))
    own, size = at[axis : axis + places.ndim], c.shape(x)[axis]
    text = c.read(indices, own) if places.min() < places.max() else ""
    text = f"(({text} + {size}) % {size})" if places.min() < 0 else text
    index = Index.of(text, depth_of(own), int((places % size).min()), int((places % size).max()))
    return c.read(x, (*at[:axis], index, *at[axis + places.ndim :]))


@rule("Range", moves=True)
def _range(c: Writer, node: NodeProto, output: str, at: Position) -> str:
    start, step = (c.read(node.input[place], ()) for place in (0, 2))
    return f"({at[0]})" if (start, step) == ("0", "1") else f"({start} + ({at[0]}) * {step})"


@rule("Concat", moves=True)
def _concat(c: Writer, node: NodeProto, output: str, at: Position) -> str:
    def fill() -> str:
        array, axis, start = c.array(c.trace.values[output].size), attribute(node, "axis"), 0
        for part in (each for each in node.input if c.trace.values[each].size):
            with c.loops(c.shape(part)) as own:
                place = ravel(replaced(own, axis, own[axis] + start), c.shape(output))
                c.line(f"{array}[{place}] = {c.read(part, own)};", 0)
            start += c.shape(part)[axis]
        return array

    if c.type_of(output) != "float":
        raise c.refusal(node, "on whole numbers")
    return f"{c.once(output, 0, fill)}[{ravel(at, c.shape(output))}]"


@rule("TopK")
def _top(c: Writer, node: NodeProto, output: str, at: Position) -> str:
    """Shell's sort of one line."""
    x, axis = node.input[0], attribute(node, "axis", -1)
    size, line = c.shape(x)[axis], replaced(at, axis, ZERO)
    if output != node.output[0]:
        raise c.refusal(node, "for its indices")

    def sort() -> str:
        array = c.array(size)
        with c.loops([size]) as (i,):
            c.line(f"{array}[{i}] = {c.read(x, replaced(at, axis, i))};", 0)
        c.line(
            f"for (int32_t gap = {size // 2}; gap; gap = gap == 2 ? 1 : gap * 5 / 11)\n"
            f"  for (int32_t i = gap, j; i < {size}; i++) {{\n"
            f"    float moved = {array}[i];\n"
            f"    for (j = i; j >= gap && {array}[j - gap] > moved; j -= gap)\n"
            f"      {array}[j] = {array}[j - gap];\n"
            f"    {array}[j] = moved;\n  }}",
            2 * size * size.bit_length(),
        )
        return array

    rank = at[axis] * -1 + (size - 1) if attribute(node, "largest", 1) else at[axis]
    return f"{c.once((output, line), depth_of(line), sort)}[{rank}]"


def _reduced(
    c: Writer, kind: str, x: str, axes: Sequence[int], at: Position, term: str = "{}"
) -> str:
    """Over those axes, whose positions in `at` don't matter. `term` wraps each value."""
    axes = [axis % len(at) for axis in axes]
    sizes = [size if axis in axes else 1 for axis, size in enumerate(c.shape(x))]
    at = tuple(ZERO if axis in axes else index for axis, index in enumerate(at))

    def value(own: Position) -> str:
        return term.format(c.read(x, tuple(a + b for a, b in zip(at, own, strict=True))))

    def write() -> str:
        result = c.fold(sizes, *_FOLDS[kind], value)
        return c.variable(f"{result} / {math.prod(sizes)}") if kind == "Mean" else result

    return c.once((kind, x, *axes, at, term), depth_of(at), write)


@rule(*(f"Reduce{kind}" for kind in _FOLDS))
def _reduce(c: Writer, node: NodeProto, output: str, at: Position) -> str:
    rank = len(c.shape(node.input[0]))
    every = () if attribute(node, "noop_with_empty_axes") else range(rank)
    axes = [axis % rank for axis in _integers(c, node, 1, "axes", ()) or every]
    if not attribute(node, "keepdims", 1):
        kept = iter(at)
        at = tuple(ZERO if axis in axes else next(kept) for axis in range(rank))
    return _reduced(c, node.op_type.removeprefix("Reduce"), node.input[0], axes, at)


@rule("GlobalAveragePool")
def _global_mean(c: Writer, node: NodeProto, output: str, at: Position) -> str:
    return _reduced(c, "Mean", node.input[0], range(2, len(at)), at)


@rule("CumSum")
def _running_sum(c: Writer, node: NodeProto, output: str, at: Position) -> str:
    x, (axis,) = node.input[0], _integers(c, node, 1, "axis", ())
    sign = "<>"[attribute(node, "reverse", 0)] + "=" * (not attribute(node, "exclusive"))

    def term(own: Position) -> str:
        return f"({own[0]} {sign} {at[axis]} ? {c.read(x, replaced(at, axis, own[0]))} : 0)"

    return c.total([c.shape(x)[axis]], term)


@rule("Softmax")
def _softmax(c: Writer, node: NodeProto, output: str, at: Position) -> str:
    x, axes = node.input[0], [attribute(node, "axis", -1)]
    power = f"expf({{}} - {_reduced(c, 'Max', x, axes, at)})"
    return f"{power.format(c.read(x, at))} / {_reduced(c, 'Sum', x, axes, at, power)}"


@rule("LayerNormalization")
def _layer_norm(c: Writer, node: NodeProto, output: str, at: Position) -> str:
    x, axes = node.input[0], range(attribute(node, "axis", -1) % len(at), len(at))
    if output != node.output[0]:
        raise c.refusal(node, "for its statistics")
    mean = _reduced(c, "Mean", x, axes, at)
    variance = _reduced(c, "Mean", x, axes, at, f"({{0}} - {mean}) * ({{0}} - {mean})")
    gain, *bias = (_operand(c, name, at) for name in node.input[1:] if name)
    deviation = f"sqrtf({variance} + {literal(attribute(node, 'epsilon', 1e-5))})"
    return " + ".join([f"({c.read(x, at)} - {mean}) / {deviation} * {gain}", *bias])


@rule("BatchNormalization")
def _batch_norm(c: Writer, node: NodeProto, output: str, at: Position) -> str:
    gain, bias, mean, variance = (c.read(name, at[1:2]) for name in node.input[1:])
    deviation = f"sqrtf({variance} + {literal(attribute(node, 'epsilon', 1e-5))})"
    return f"({c.read(node.input[0], at)} - {mean}) / {deviation} * {gain} + {bias}"


@rule("MatMul")
def _matmul(c: Writer, node: NodeProto, output: str, at: Position) -> str:
    a, b = node.input
    if min(len(c.shape(a)), len(c.shape(b))) < 2:
        raise c.refusal(node, "on a vector")

    def term(k: Position) -> str:
        return f"{_operand(c, a, (*at[:-1], *k))} * {_operand(c, b, (*at[:-2], *k, at[-1]))}"

    return c.total(c.shape(a)[-1:], term)


@rule("Gemm")
def _gemm(c: Writer, node: NodeProto, output: str, at: Position) -> str:
    a, b, *bias = filter(None, node.input)
    way_a, way_b = (-1 if attribute(node, name) else 1 for name in ("transA", "transB"))
    alpha, beta = (literal(attribute(node, name, 1.0)) for name in ("alpha", "beta"))

    def term(k: Position) -> str:
        return f"{c.read(a, (at[0], *k)[::way_a])} * {c.read(b, (*k, at[1])[::way_b])}"

    total = c.total(c.shape(a)[::way_a][1:], term)
    return " + ".join([f"{alpha} * {total}", *(f"{beta} * {_operand(c, x, at)}" for x in bias)])


def _under(c: Writer, node: NodeProto, at: Position, taps: Position) -> Position:
    """The input's position that a tap of a sliding window covers."""
    if attribute(node, "auto_pad", b"NOTSET") not in (b"NOTSET", b"VALID"):
        raise c.refusal(node, "with automatic padding")
    settings = (("strides", 1), ("dilations", 1), ("pads", 0))
    strides, dilations, pads = (attribute(node, name, [x] * len(taps)) for name, x in settings)
    return tuple(
        at[2 + n] * strides[n] + tap * dilations[n] + -pads[n] for n, tap in enumerate(taps)
    )


@rule("Conv")
def _conv(c: Writer, node: NodeProto, output: str, at: Position) -> str:
    x, kernels, *bias = filter(None, node.input)
    count, channels = c.shape(kernels)[:2]
    first = divmod(at[1], count // attribute(node, "group", 1))[0] * channels

    def term(own: Position) -> str:
        value = c.read_or(x, (at[0], first + own[0], *_under(c, node, at, own[1:])), "0")
        return f"{value} * {c.read(kernels, (at[1], *own))}"

    return " + ".join([c.total(c.shape(kernels)[1:], term), *(c.read(x, at[1:2]) for x in bias)])


@rule("MaxPool", "AveragePool")
def _pool(c: Writer, node: NodeProto, output: str, at: Position) -> str:
    kind, taps = "Max" if node.op_type == "MaxPool" else "Mean", attribute(node, "kernel_shape")
    uneven = any(attribute(node, "pads", ())) and not attribute(node, "count_include_pad")
    if output != node.output[0] or (kind == "Mean" and (uneven or attribute(node, "ceil_mode"))):
        raise c.refusal(node, "in a form that has no rule")

    def term(own: Position) -> str:
        return c.read_or(node.input[0], (*at[:2], *_under(c, node, at, own)), _FOLDS[kind][0])

    result = c.fold(taps, *_FOLDS[kind], term)
    return f"{result} / {math.prod(taps)}" if kind == "Mean" else result


_CELLS = {
    "RNN": "tanhf({x[0]} + {r[0]})",
    "GRU": "{s[0]} * {h} + (1 - {s[0]}) * tanhf({x[2]} + {s[1]} * {r[2]})",
    "LSTM": "{s[1]} * tanhf({c} = {s[2]} * {c} + {s[0]} * tanhf({x[3]} + {r[3]}))",
}
"""The next state, from each gate's sums over the input and the state, and their sigmoid."""


@rule(*_CELLS, moves=True)
def _recurrent(c: Writer, node: NodeProto, output: str, at: Position) -> str:
    names: list[str] = [*node.input, ""]
    x, inputs, hidden, bias, *more = names
    (steps, batch, _), (ways, gates, width) = c.shape(x), c.shape(hidden)
    usual = {"hidden_size", "direction", "linear_before_reset"}
    plain = usual.issuperset(each.name for each in node.attribute) and batch == 1 and not any(more)
    resets = node.op_type != "GRU" or attribute(node, "linear_before_reset")
    if not (plain and resets and bias and output == node.output[0]):
        raise c.refusal(node, "in a form that has no rule")

    def dot(weights: str, row: Position, start: Index, other: Callable[[Index], str]) -> str:
        size = c.shape(weights)[2:]
        total = c.total(size, lambda k: f"{c.read(weights, (*row, *k))} * {other(k[0])}")
        return f"{total} + {c.read(bias, (row[0], start))}"

    def run() -> str:
        states, h, cell = c.array(steps * ways * width), c.array(width), c.array(width)
        from_input, from_state = c.array(gates), c.array(gates)
        for way in range(ways):
            with c.loops([width]) as (j,):
                c.line(f"{h}[{j}] = {cell}[{j}] = 0;", 0)
            with c.loops([steps]) as (t,):
                backward = way or attribute(node, "direction") == b"reverse"
                t, side = t * -1 + (steps - 1) if backward else t, ZERO + way
                with c.loops([gates]) as (g,):
                    now = dot(inputs, (side, g), g, lambda k, t=t: c.read(x, (t, ZERO, k)))  # type: ignore[misc]
                    c.line(f"{from_input}[{g}] = {now};")
                    past = dot(hidden, (side, g), g + gates, lambda k: f"{h}[{k}]")
                    c.line(f"{from_state}[{g}] = {past};")
                with c.loops([width]) as (j,):
                    xs, rs = (
                        [f"{array}[{j + first}]" for first in range(0, gates, width)]
                        for array in (from_input, from_state)
                    )
                    squashed = [
                        f"(1 / (1 + expf(-{a} - {b})))" for a, b in zip(xs, rs, strict=True)
                    ]
                    state = _CELLS[node.op_type].format(
                        x=xs, r=rs, s=squashed, h=f"{h}[{j}]", c=f"{cell}[{j}]"
                    )
                    place = ravel((t, side, j), (steps, ways, width))
                    c.line(f"{states}[{place}] = {h}[{j}] = {state};", 4 * len(xs))
        return states

    return f"{c.once(output, 0, run)}[{ravel(at, c.shape(output))}]"
