"""Short ways for tests to compile a plan and look inside it."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime

from covey.compiler.plan import compile_plan
from covey.job_file import parse_job
from covey.plan import render_model
from covey.profile import Profile

PLAIN_SGD = {"momentum": 0, "clip": 0}


def make_job(
    architecture=None, task="classify", rows=16, channels=3, optimiser=None, target=None, **model
):
    target = target or ("label" if task in ("classify", "regress") else None)
    data = {"channels": [f"c{i}" for i in range(channels)], "window": rows, "target": target}
    model = {"task": task, "architecture": architecture and str(architecture), **model}
    return parse_job({"name": "test", "data": data, "model": model, "optimiser": optimiser or {}})


def make_profile(channels=3, classes=4, targets=1):
    names = tuple("abcdefgh"[:classes])
    return Profile(
        (0.0,) * channels,
        (1.0,) * channels,
        names,
        (1,) * classes,
        (0.0,) * targets,
        (1.0,) * targets,
    )


def compiled(architecture=None, classes=4, targets=1, seed=0, **settings):
    job = make_job(architecture, **settings)
    return compile_plan(job, make_profile(len(job.data.channels), classes, targets), seed)


def named(plan, weights):
    parts = np.split(weights, np.cumsum([tensor.size for tensor in plan.tensors])[:-1])
    return {t.name: part.reshape(t.shape) for t, part in zip(plan.tensors, parts, strict=True)}


def run_model(model, windows):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)
    return session.run(None, {session.get_inputs()[0].name: windows})


def predict(plan, weights, windows):
    """The release's first output, once the release has passed ONNX's full check."""
    model = render_model(plan, weights, {})
    onnx.checker.check_model(model, full_check=True)
    return run_model(model, windows)[0]


def random_batches(sizes, rows=16, channels=3, classes=4, seed=0):
    random = np.random.default_rng(seed)
    return [
        (random.standard_normal((n, rows, channels), np.float32), random.integers(0, classes, n))
        for n in sizes
    ]


def text_model(text, input="float[1,16,3]", opset=18, **tensors):
    """A model from ONNX's text form. It maps x to y, and stores the keyword arguments."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "ai.onnx.ml": 1, "own": 1]>'
    model = onnx.parser.parse_model(f"{header} test({input} x) => (float[?,?] y) {{ {text} }}")
    for name, value in tensors.items():
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def saved(model, folder):
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"
