"""Each operator of a file, over seeded attributes, against onnxruntime running the file itself.

A model here is a trained matrix, then the operator. Its release must give the file's answers, and
one step must move each weight by the slope of the file's own loss.
"""

import math

import numpy as np
import onnx
import onnxruntime
import pytest
from plans import PLAIN_SGD, compiled, named, predict, saved, text_model

from covey.graph.autodiff import FLAT, RULES
from covey.graph.importer.lifting import CONVERTERS
from covey.graph.lowering import LOWERINGS
from covey.plan import Trainer


def case(shape, body, opset=18, **tensors):
    """`body` maps `a`, of this shape, to `b`. A tensor given as a tuple is drawn in that shape."""
    return lambda random: (shape, body, opset, tensors)


def sliding(op):
    def draw(random):
        n = int(random.integers(1, 3))
        taps, strides, dilations = (random.integers(1, 4, n).tolist() for _ in range(3))
        groups, each = int(random.integers(1, 3)), int(random.integers(1, 3))
        mode = random.choice(["NOTSET", "NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"])
        if mode.startswith("SAME"):  # onnxruntime has no more than this.
            dilations, strides = [1] * n, list(map(min, strides, taps))
        pads = [int(random.integers(0, k)) for k in taps * 2]
        settings = f"kernel_shape={taps}, strides={strides}, dilations={dilations}, "
        settings += f"pads={pads}" if mode == "NOTSET" else f'auto_pad="{mode}"'
        shape = [int(random.integers(1, 3)), groups * each, *random.integers(7, 10, n).tolist()]
        if op.endswith("Pool"):
            settings += f", ceil_mode={random.integers(2) if mode == 'NOTSET' else 0}"
            settings += f", count_include_pad={random.integers(2)}" * (op == "AveragePool")
            return shape, f"b = {op}<{settings}>(a)", 19, {}
        kernel = (groups * 2, each, *taps)
        if op == "ConvTranspose":
            extra = [int(random.integers(0, s)) * (mode == "NOTSET") for s in strides]
            kernel, settings = (groups * each, 2, *taps), f"{settings}, output_padding={extra}"
        return (
            shape,
            f"b = {op}<{settings}, group={groups}>(a, k, c)",
            18,
            {"k": kernel, "c": (groups * 2,)},
        )

    return draw


def recurrent(op, gates):
    def draw(random):
        direction = random.choice(["forward", "reverse", "bidirectional"])
        ways, sequences = 1 + (direction == "bidirectional"), int(random.integers(1, 3))
        settings = f'hidden_size=3, direction="{direction}"'
        if op == "GRU":
            settings += f", linear_before_reset={random.integers(2)}"
        if op == "RNN" and random.integers(2):
            settings += ", activations=[" + ",".join(['"Relu"'] * ways) + "]"
        tensors = {"w": (ways, gates * 3, 2), "r": (ways, gates * 3, 3), "c": (ways, gates * 6)}
        tensors["h"] = (ways, sequences, 3)
        cell = op == "LSTM"
        inputs = ["a, w, r", "a, w, r, c", 'a, w, r, c, "", h' + ", h" * cell][random.integers(3)]
        body = f"all, last{', cell' * cell} = {op}<{settings}>({inputs})"
        body += " both = Add(all, last) b = " + ("Add(both, cell)" if cell else "Identity(both)")
        return [4, sequences, 2], body, 18, tensors

    return draw


def resize(random):
    mode = random.choice(["nearest", "linear", "cubic"])
    frame = random.choice(["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"])
    settings = f'mode="{mode}", coordinate_transformation_mode="{frame}"'
    if random.integers(2):
        target, inputs = [1, 1, *random.choice([0.6, 1.5, 2.0], 2)], 'a, "", to'
    else:
        target, inputs = [1, 2, *random.integers(2, 9, 2).tolist()], 'a, "", "", to'
    return [1, 2, 4, 5], f"b = Resize<{settings}>({inputs})", 18, {"to": target}


def reduction(op):
    def draw(random):
        axes = random.permutation(3)[: random.integers(1, 4)] - 3 * random.integers(2)
        shape = [int(random.integers(1, 3)), 3, 2]
        return shape, f"b = {op}<keepdims={random.integers(2)}>(a, axes)", 18, {"axes": axes}

    return draw


DRAWN = {
    **{op: sliding(op) for op in ("Conv", "ConvTranspose", "MaxPool", "AveragePool")},
    **{op: recurrent(op, gates) for op, gates in [("RNN", 1), ("GRU", 3), ("LSTM", 4)]},
    **{
        f"Reduce{op}": reduction(f"Reduce{op}")
        for op in ("Sum", "Mean", "Max", "Min", "L1", "L2", "LogSumExp")
    },
    "Resize": resize,
}
PADS = [0, 1, 2, 0, 2, 1]
FIXED = {
    "pools after minimal filtering": case(
        [1, 32, 12],
        "wide = Conv<pads=[2, 2]>(a, k) pooled = MaxPool<kernel_shape=[2], strides=[2]>(wide) "
        "image = Unsqueeze(pooled, at) b = GlobalAveragePool(image)",
        k=np.random.default_rng(0).normal(0, 0.05, (32, 32, 5)),
        at=[2],
    ),
    **{
        f"Pad {mode}": case([1, 3, 4], f'b = Pad<mode="{mode}">(a, p)', 19, p=PADS)
        for mode in ("constant", "reflect", "edge", "wrap")
    },
    **{
        f"{op} clip": case(
            [6, 1, 2],
            f'b = {op}<hidden_size=3, clip=0.5, direction="bidirectional">(a, w, r, c)',
            w=(2, gates * 3, 2),
            r=(2, gates * 3, 3),
            c=np.linspace(-0.2, 0.6, gates * 12).reshape(2, -1),
        )
        for op, gates in [("RNN", 1), ("GRU", 3), ("LSTM", 4)]
    },
    "Pad crop": case([2, 4], "b = Pad(a, p, v)", p=[1, -1, 0, 2], v=0.5),
    "Softmax": case([2, 3], "b = Softmax<axis=0>(a)"),
    "LogSoftmax": case([1, 3, 2], "b = LogSoftmax<axis=1>(a)"),
    "Gemm": case(
        [3, 2], "b = Gemm<transA=1, transB=1, alpha=0.5, beta=2.0>(a, k, c)", k=(4, 3), c=(2, 1)
    ),
    "Gemm left": case([3, 2], "b = Gemm(k, a)", k=(4, 3)),
    "MatMul itself": case([1, 3, 3], "b = MatMul(a, a)"),
    "MatMul vectors": case(
        [3], "m = MatMul(k, a) n = MatMul(m, v) b = MatMul(a, n)", k=(3, 2, 3), v=(2,)
    ),
    "MatMul stack": case([1, 2, 3], "b = MatMul(a, k)", k=(4, 3, 2)),
    "Einsum": case([1, 2, 3], 'b = Einsum<equation="...qd,...kd->...kq">(a, a)'),
    "Einsum implicit": case([2, 3], 'b = Einsum<equation="ij,jkl">(a, k)', k=(3, 2, 2)),
    "Max Min Sum Mean": case(
        [2, 3], "m = Max(a, k, c) n = Min(a, c) s = Sum(a, m, n) b = Mean(s, a)", k=(3,), c=(2, 1)
    ),
    "Clip": case([1, 6], 'b = Clip(a, "", top)', top=0.3),
    "Pow": case([1, 6], "s = Pow(a, two) b = Pow(s, two)", two=2.0),
    "Where Cast": case(
        [1, 6],
        "m = Greater(a, z) c = Cast<to=1>(m) d = CastLike(z, a) e = Mul(a, c) b = Where(m, e, d)",
        z=0.1,
    ),
    "Concat Expand": case(
        [1, 3], "e = Expand(a, s) b = Concat<axis=0>(e, k, a)", s=[2, 1], k=(1, 3)
    ),
    "Split": case([5, 2], "p, q = Split<num_outputs=2>(a) b = Concat<axis=0>(q, p)"),
    "Slice": case(
        [4, 5], "b = Slice(a, s, e, axes, by)", s=[-1, 1], e=[-99, 99], axes=[0, -1], by=[-2, 3]
    ),
    "Gather": case([3, 4], "b = Gather<axis=1>(a, i)", i=[[0, -1], [0, 2]]),
    "GatherND": case([3, 2, 2], "b = GatherND(a, i)", i=[[2, 0], [2, 0], [0, 1]]),
    "GatherElements": case([2, 3], "b = GatherElements<axis=1>(a, i)", i=[[2, 2], [0, 1]]),
    "Tile": case([2, 3], "b = Tile(a, n)", n=[2, 2]),
    "DepthToSpace": case([1, 4, 2, 2], "b = DepthToSpace<blocksize=2>(a)"),
    "SpaceToDepth": case([1, 1, 4, 2], "b = SpaceToDepth<blocksize=2>(a)"),
    "ReverseSequence": case([3, 2], "b = ReverseSequence(a, n)", n=[3, 2]),
    "Transpose": case(
        [1, 2, 3], "t = Transpose(a) u = Squeeze(t) v = Unsqueeze(u, n) b = Flatten(v)", n=[1]
    ),
    "Trilu": case([3, 3], "b = Trilu<upper=0>(a)"),
    "CumSum": case([2, 3], "b = CumSum<reverse=1>(a, n)", n=0),
    "Pools": case([1, 2, 5], "m = GlobalMaxPool(a) n = GlobalAveragePool(a) b = Mul(m, n)"),
    "Relu then pool": case([1, 2, 6], "r = Relu(a) b = MaxPool<kernel_shape=[2], strides=[2]>(r)"),
    "Relu then maximum": case([1, 4, 2], "r = Relu(a) b = GlobalMaxPool(r)"),
    "LpNormalization": case([2, 3], "m = LpNormalization<p=1>(a) b = LpNormalization<axis=0>(m)"),
    "LayerNormalization": case(
        [2, 3, 2], "b = LayerNormalization<axis=1>(a, k, c)", k=(3, 2), c=(3, 2)
    ),
    "InstanceNormalization": case([2, 3, 4], "b = InstanceNormalization(a, k, c)", k=(3,), c=(3,)),
    "GroupNormalization": case(
        [1, 4, 3], "b = GroupNormalization<num_groups=2>(a, k, c)", 21, k=(4,), c=(4,)
    ),
    "BatchNormalization frozen": case(
        [2, 2, 3],
        "b = BatchNormalization(a, k, c, mean, variance)",
        k=(2,),
        c=(2,),
        mean=(2,),
        variance=[0.5, 2.0],
    ),
    "Attention": case(
        [1, 3, 4], "b = Attention<q_num_heads=2, kv_num_heads=2, is_causal=1>(a, a, a)", 23
    ),
    "Gelu Swish": case([1, 6], 'g = Gelu<approximate="tanh">(a) b = Swish(g)', 24),
    "Scaler": case([1, 2], "b = ai.onnx.ml.Scaler<offset=[1.0, 2.0], scale=[0.5, 3.0]>(a)"),
    "Dropout of nothing": case([1, 6], "b = Dropout(a, ratio)", ratio=0.0),
    "If": case(
        [1, 6],
        "n = Size(a) big = Greater(n, two) b = If<then_branch = t() => (float[1,6] p) { p = "
        "Sin(a) }, else_branch = e() => (float[1,6] q) { q = Neg(a) }>(big)",
        two=2,
    ),
    "Loop": case(
        [1, 3],
        "last, all = Loop<body = l(int64 i, bool go, float[1,3] h) => (bool on, float[1,3] "
        "next, float[1,3] out) { on = Identity(go) m = MatMul(h, k) next = Tanh(m) out = "
        'Add(next, a) }>(n, "", a) b = Mul(all, last)',
        n=3,
        k=(3, 3),
    ),
}


def build(draw, random):
    shape, body, opset, tensors = draw(random)
    tensors = {
        k: random.normal(0, 0.6, v) if isinstance(v, tuple) else v for k, v in tensors.items()
    }
    whole = f"mixed = MatMul(x, first_layer) a = Reshape(mixed, shape) {body} y = Reshape(b, row)"
    first = random.normal(0, 0.6, (3, math.prod(shape)))
    return text_model(
        whole, "float[1,3]", opset, first_layer=first, shape=shape, row=[1, -1], **tensors
    )


def oracle(model):
    """The file on each window alone, with some of its stored tensors replaced."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    model.graph.input.extend(
        onnx.helper.make_tensor_value_info(t.name, 1, t.dims)
        for t in model.graph.initializer
        if t.data_type == 1
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda windows, tensors: np.concatenate(
        [session.run(None, {"x": x, **tensors})[0] for x in windows]
    )


def check(draw, seed, folder):
    random = np.random.default_rng(seed)
    model = build(draw, random)
    run, x = oracle(model), random.standard_normal((3, 1, 3), np.float32)
    expected = run(x, {})
    freeze = ["mean", "variance"] if "BatchNormalization" in str(model.graph.node) else []
    plan, first = compiled(
        saved(model, folder),
        task="regress",
        rows=1,
        targets=expected.shape[1],
        optimiser=PLAIN_SGD,
        freeze=freeze,
    )
    np.testing.assert_allclose(predict(plan, first, x), expected, atol=1e-4, rtol=1e-4)

    def loss(weights):
        return np.mean((run(x, named(plan, weights.astype(np.float32))).astype(float) - y) ** 2)

    y = random.standard_normal(expected.shape, np.float32)
    moved, reported = Trainer(plan).train(first, [(x, y)], 1.0)
    assert reported == pytest.approx(loss(first), rel=1e-4)
    for span in named(plan, np.arange(plan.size)).values():
        errors = []
        for _ in range(3):  # One direction in three may cross a kink.
            direction = np.zeros(plan.size)
            direction[span.ravel()] = random.choice([-1, 1], span.size)
            slope = (loss(first + 5e-4 * direction) - loss(first - 5e-4 * direction)) / 1e-3
            errors.append(abs((first - moved) @ direction - slope))
        assert (
            np.median(errors)
            < 0.02 * np.linalg.norm((first - moved)[span.ravel()]) + 3e-4 * reported
        )


@pytest.mark.parametrize("name", DRAWN)
def test_operator_with_drawn_attributes(name, tmp_path):
    for seed in range(4 if name.startswith("Reduce") else 16):
        check(DRAWN[name], seed, tmp_path)


@pytest.mark.parametrize("name", FIXED)
def test_operator(name, tmp_path):
    check(FIXED[name], 0, tmp_path)


def test_every_converter_and_lowering_has_a_case():
    models = [build(draw, np.random.default_rng(0)) for draw in (DRAWN | FIXED).values()]
    covered = {node.op_type for model in models for node in model.graph.node}
    assert LOWERINGS.keys() <= covered
    # The elementwise operators share one converter, and the gradient table's test has them all.
    shared = {op for op, row in CONVERTERS.items() if row is CONVERTERS["Add"]}
    assert CONVERTERS.keys() - shared <= covered
    assert shared - RULES.keys() - FLAT == {
        *["And", "Or", "Xor", "Not", "Mod", "IsNaN", "IsInf", "Equal"],
        "Greater",
        "GreaterOrEqual",
        "Less",
        "LessOrEqual",
    }
