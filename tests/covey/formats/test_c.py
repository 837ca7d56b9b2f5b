"""The C export against onnxruntime, built by a real compiler with every warning an error."""

import json
import re
import subprocess

import numpy as np
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from plans import compiled, make_profile, text_model
from support.microcontroller import STRICT, run_here, run_on_a_cortex_m4
from support.processes import need

from covey.compiler.architecture import zoo
from covey.compiler.plan import compile_plan
from covey.errors import InputError
from covey.formats import int8
from covey.formats.c.file import write_c
from covey.formats.c.index import Index, ravel, unravel
from covey.formats.c.operators import RULES
from covey.formats.trace import Trace
from covey.job_file import parse_job
from covey.plan import render_model

CHECKED = "-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"


def stirred(plan, first, **metadata):
    """No weight is left at 0, so that every layer shows in the outputs."""
    noise = np.random.default_rng(0).normal(0, 0.05, len(first)).astype(np.float32)
    return render_model(plan, first + noise, metadata)


def of_job(channels=1, data=None, **sections):
    data = {"channels": [f"c{i}" for i in range(channels)], "target": "c0", **(data or {})}
    job = parse_job({"name": "test", "data": data, **sections})
    return stirred(*compile_plan(job, make_profile(channels), 0))


def samples(model, count=5):
    """Its inputs, and what onnxruntime makes of them."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session, random = onnxruntime.InferenceSession(model, options), np.random.default_rng(1)
    feeds = [
        {x.name: random.normal(0, 1, [1, *x.shape[1:]]).astype("f4") for x in session.get_inputs()}
        for _ in range(count)
    ]
    first, *others = (each.name for each in session.get_outputs())
    wanted = [first, *{"quantiles"}.intersection(others)]
    outputs = zip(*(session.run(wanted, feed) for feed in feeds), strict=True)
    return [np.stack([x[name] for x in feeds]) for name in feeds[0]], [*map(np.stack, outputs)]


def agrees(model, folder, *flags, within=2e-4):
    source, footprint = write_c(Trace(model, "m.onnx"), "model")
    inputs, expected = samples(model)
    for ours, theirs in zip(
        run_here(folder, source, inputs, expected, *flags), expected, strict=True
    ):
        np.testing.assert_allclose(ours, theirs, rtol=within, atol=within)
    return footprint


ANYWHERE = [name for name in zoo() if name not in ("cepstra", "seasonal")]


@pytest.mark.parametrize("name", ANYWHERE)
def test_each_model_of_the_zoo_agrees(name, tmp_path):
    agrees(stirred(*compiled(name, rows=40)), tmp_path)


MODELS = {
    "every front end": lambda: stirred(
        *compiled("features", rows=300, options={"spectrum": 8, "envelope": 8, "kernels": 120})
    ),
    "an anomaly score": lambda: stirred(*compiled(task="anomaly", rows=21)),
    "a regression": lambda: stirred(*compiled(task="regress")),
    "clusters": lambda: stirred(*compiled(task="cluster")),
    "a forecast with bands and a calendar": lambda: of_job(
        2,
        {"window": 48, "sampling_period": 3600},
        model={"task": "forecast"},
        forecast={"steps": 6, "season": 12, "quantiles": [0.1, 0.5, 0.9], "calendar": True},
    ),
    "sound": lambda: of_job(
        1,
        {"window": 4000, "source": "sound", "rate": 8000, "target": None, "labels": "folder"},
        model={"task": "classify", "architecture": "cepstra", "options": {"kernels": 40}},
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_each_kind_of_model_agrees_and_stays_within_its_arrays(name, tmp_path):
    agrees(MODELS[name](), tmp_path, *CHECKED, within=3e-3)


def test_an_int8_model_keeps_its_weights_small(tmp_path):
    trace = Trace(model := stirred(*compiled("cnn", rows=40)), "m.onnx")
    small = int8.quantise(trace, dict.fromkeys(int8.activations(trace), (-4.0, 4.0)))
    whole = write_c(Trace(model, "m.onnx"), "model")[1]
    assert agrees(small, tmp_path, within=0.02).flash_bytes < 0.4 * whole.flash_bytes


def test_random_kernels_and_cosines_are_worked_out_and_not_stored():
    model = stirred(*compiled("features", rows=128, channels=6, options={"kernels": 400}))
    footprint = write_c(Trace(model, "m.onnx"), "model")[1]
    assert footprint.flash_bytes < 4 * 400 * 6 * 9 and footprint.ram_bytes < 4 * 100 * 120


RANDOM = np.random.default_rng(2)
W = {name: RANDOM.normal(0, 0.5, shape) for name, shape in {"k": (4, 8, 2), "m": (5, 3)}.items()}
NUMBERS = {
    "zero": [0],
    "one": [1],
    "two": [2],
    "back": [-1],
    "far": [99],
    "half": 0.5,
    "flat": [1, -1],
}
CASES = {
    **{op: f"y = {op}(x)" for op in ("Abs", "Cos", "Sin", "Exp", "Tanh", "Erf", "Floor", "Neg")},
    **{op: f"y = {op}(x)" for op in ("Reciprocal", "Relu", "Sigmoid", "Softplus", "Identity")},
    **{op: f"y = {op}(x)" for op in ("LeakyRelu", "Dropout", "Flatten", "GlobalAveragePool")},
    **{op: f"a = Abs(x) y = {op}(a)" for op in ("Sqrt", "Log")},
    **{op: f"y = {op}(x, half)" for op in ("Add", "Sub", "Mul", "Div", "Min", "Max", "Clip")},
    **{
        op: f"a = {op}(x, half) y = Where(a, x, half)"
        for op in ("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal")
    },
    **{
        op: f"a = Less(x, half) n = Not(a) b = {op}(a, n) y = Cast<to=1>(b)" for op in ("And", "Or")
    },
    **{f"Reduce{x}": f"y = Reduce{x}<keepdims=0>(x, one)" for x in ("Sum", "Mean", "Max", "Min")},
    "Where": "a = Less(x, half) n = Neg(x) y = Where(a, n, x)",
    "Not": "a = Less(x, half) b = Not(a) y = Cast<to=1>(b)",
    "Cast": "a = Cast<to=7>(x) y = Cast<to=1>(a)",
    "Mod": "a = Cast<to=7>(x) b = Mod(a, two) y = Cast<to=1>(b)",
    "Pow": "a = Abs(x) y = Pow(a, half)",
    "Reshape": "a = Transpose<perm=[0,2,1]>(x) y = Reshape(a, shape)",
    "Transpose": "y = Transpose(x)",
    "Squeeze": "y = Squeeze(x, zero)",
    "Unsqueeze": "y = Unsqueeze(x, two)",
    "Expand": "a = ReduceSum(x, two) s = Shape(x) y = Expand(a, s)",
    "Slice": "y = Slice(x, far, two, one, back)",
    "Split": "a, y = Split<axis=1, num_outputs=2>(x)",
    "Pad": "y = Pad(x, widths, half)",
    "Gather": "y = Gather<axis=1>(x, places)",
    "Range": "r = Range(start, end, half) y = Add(x, r)",
    "Concat": "a = Neg(x) y = Concat<axis=-1>(x, a, x)",
    "TopK": "y, i = TopK<axis=1>(x, two)",
    "CumSum": "y = CumSum<reverse=1, exclusive=1>(x, axis)",
    "Softmax": "y = Softmax<axis=1>(x)",
    "LayerNormalization": "y = LayerNormalization(x, three, three)",
    "BatchNormalization": "y = BatchNormalization(x, each, each, each, each)",
    "MatMul": "a = Transpose(m) y = MatMul(x, a)",
    "Gemm": "a = Squeeze(x, zero) y = Gemm<transB=1, alpha=0.5, beta=2.0>(a, m, half)",
    "Conv": "y = Conv<group=2, pads=[2,1], dilations=[2]>(x, k)",
    "MaxPool": "y = MaxPool<kernel_shape=[2], pads=[1,1], strides=[2]>(x)",
    "AveragePool": "y = AveragePool<kernel_shape=[2]>(x)",
    "QuantizeLinear": "a = QuantizeLinear(x, step, point) y = Cast<to=1>(a)",
    "DequantizeLinear": "a = QuantizeLinear(x, step) y = DequantizeLinear(a, step)",
    **{
        op: f"a = Transpose<perm=[1,0,2]>(x) y = {op}<hidden_size=2, "
        f'direction="bidirectional"{more}>(a, w{gates}, r{gates}, b{gates})'
        for op, gates, more in (
            ("RNN", 1, ""),
            ("GRU", 3, ", linear_before_reset=1"),
            ("LSTM", 4, ""),
        )
    },
}
STORED = {
    **W,
    **NUMBERS,
    **{"shape": [4, 6, 2], "widths": [0, 2, 1, 0, 0, 3], "places": [[-1, 3], [0, 0]], "axis": 1},
    **{"start": 1.0, "end": 2.5, "step": 0.01, "point": np.int8(-20)},
    **{"three": [1.0, 2.0, 3.0], "each": np.linspace(0.5, 2, 16)},
    **{
        f"{name}{n}": RANDOM.normal(0, 0.5, shape)
        for n in (1, 3, 4)
        for name, shape in (("w", (2, 2 * n, 3)), ("r", (2, 2 * n, 2)), ("b", (2, 4 * n)))
    },
}


def of_text(text):
    used = {name: value for name, value in STORED.items() if name in re.findall(r"\w+", text)}
    model = text_model(text, **used)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model.SerializeToString()


def test_each_rule_agrees(tmp_path):
    """As one model, since the compiler takes most of the time."""
    assert CASES.keys() == RULES.keys()
    own = (
        re.sub(r"\b([abinrsy])\b", rf"\1_{op}", text) + f" z_{op} = Reshape(y_{op}, flat)"
        for op, text in CASES.items()
    )
    joined = f"{' '.join(own)} y = Concat<axis=1>({', '.join(f'z_{op}' for op in CASES)})"
    agrees(of_text(joined), tmp_path, *CHECKED)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("y = Elu(x)", "it uses Elu"),
        ('y = Pad<mode="edge">(x, widths)', "Pad with other than a constant"),
        ('y = Conv<auto_pad="SAME_UPPER", group=2>(x, k)', "automatic padding"),
        ("a, i = TopK<axis=1>(x, two) y = Cast<to=1>(i)", "for its indices"),
        ("y = AveragePool<kernel_shape=[2], pads=[1,1]>(x)", "AveragePool in a form"),
    ],
)
def test_what_has_no_rule_is_refused_by_name(text, words):
    with pytest.raises(InputError, match=words):
        write_c(Trace(of_text(text), "m.onnx"), "model")


def test_names_stay_text(tmp_path):
    names = ['a"b\\', "??/ */\n", "süd", "%s"]
    model = stirred(*compiled("logistic"), **{"covey.classes": json.dumps(names)})
    (tmp_path / "m.h").write_bytes(write_c(Trace(model, "m.onnx"), "3 */ wörds")[0])
    (tmp_path / "main.c").write_text(
        '#include <stdio.h>\n#include "m.h"\nint main(void) {\n'
        "for (int i = 0; i < MODEL_3_W_RDS_CLASSES; i++)\n"
        '  printf("%s|", model_3_w_rds_classes[i]);\nreturn 0; }\n'
    )
    subprocess.run(["gcc", *STRICT, "main.c", "-lm"], cwd=tmp_path, check=True)
    assert subprocess.check_output(tmp_path / "a.out").decode().split("|")[:-1] == names


SHAPES = st.lists(st.integers(1, 5), min_size=1, max_size=4)


@given(SHAPES, st.data())
def test_a_reshape_reads_what_numpy_does(shape, data):
    other = data.draw(st.permutations(shape))
    other[:2] = data.draw(st.sampled_from([other[:2], [int(np.prod(other[:2]))]]))
    at = [Index.of(f"i{n}", n + 1, 0, size - 1) for n, size in enumerate(shape)]
    texts = [str(each).replace("/", "//") for each in unravel(ravel(at, shape), other)]
    for flat, own in enumerate(np.ndindex(*shape)):
        found = [eval(text, {f"i{n}": each for n, each in enumerate(own)}) for text in texts]
        assert tuple(found) == np.unravel_index(flat, other)


def test_a_solved_model_runs_on_a_cortex_m4_in_the_room_that_is_stated(tmp_path):
    need("arm-none-eabi-gcc"), need("qemu-system-arm")
    model = stirred(*compiled("features", rows=128, channels=6, classes=6))
    source, stated = write_c(Trace(model, "m.onnx"), "model")
    inputs, expected = samples(model)
    firmware = run_on_a_cortex_m4(tmp_path, source, inputs, expected)
    np.testing.assert_allclose(firmware.outputs[0], expected[0], atol=1e-4)
    assert 0.75 < firmware.flash_bytes / stated.flash_bytes < 1.1
    assert 0 <= firmware.ram_bytes - stated.ram_bytes < 1000
