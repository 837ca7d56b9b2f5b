"""The faster forms of an operator give what NumPy or PyTorch gives for the plain one."""

import itertools

import numpy as np
import pytest
import torch
from plans import run_model

import covey.graph.gradients  # noqa: F401
from covey.graph import ops
from covey.graph.autodiff import differentiate
from covey.graph.convolution import Axis
from covey.graph.export import export_graph, export_header
from covey.graph.lowering import expand
from covey.graph.tensor import BATCH, constant, placeholder, walk
from covey.graph.winograd import convolve_short, saves_work


def evaluate(outputs, x, windows):
    outputs = expand(outputs)
    model = export_header(outputs)[0]
    model.graph.CopyFrom(export_graph("test", [x], {f"y{i}": y for i, y in enumerate(outputs)}))
    return run_model(model.SerializeToString(), windows)


def operators(y):
    return {node.op for node in walk(expand([y]))}


@pytest.mark.parametrize(
    ("taps", "stride", "length", "padding"),
    list(itertools.product([4, 5], [1, 2], [5, 16, 19, 64], [(0, 0), (1, 2), (4, 0)])),
)
def test_minimal_filtering_is_a_convolution_to_rounding(taps, stride, length, padding):
    random = np.random.default_rng(length)
    arrays = [random.standard_normal(s, np.float32) for s in [(3, length, 7), (6, taps, 7), (6,)]]
    exact = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays]
    padded = torch.nn.functional.pad(exact[0].mT, padding)
    expected = torch.conv1d(padded, exact[1].mT, exact[2], stride).mT
    (expected.square().sum() / 2).backward()

    inputs = [placeholder("windows", [BATCH, length, 7]), *map(constant, arrays[1:])]
    y = convolve_short(*inputs, Axis(taps, stride, 1, *padding))
    found = evaluate([y, *differentiate({y: y}, inputs)], inputs[0], arrays[0])

    for ours, theirs in zip(found, [expected.detach(), *(x.grad for x in exact)], strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5 * float(theirs.abs().max()))


def test_minimal_filtering_is_kept_for_short_sequences_of_many_channels():
    assert saves_work(Axis(5, before=2, after=2), 16, 56, 64)
    assert not saves_work(Axis(5, before=2, after=2), 16, 6, 64)
    assert not saves_work(Axis(5, before=2, after=2), 1024, 512, 512)
    assert not saves_work(Axis(5, dilation=2), 16, 56, 64)
    assert not saves_work(Axis(7), 16, 56, 64)


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize(
    ("op", "oracle", "axes", "becomes"),
    [
        ("ReduceSum", np.sum, (0,), "Gemm"),
        ("ReduceSum", np.sum, (2,), "Gemm"),
        ("ReduceSum", np.sum, (0, 2), "ReduceSum"),
        ("ReduceMean", np.mean, (0, 1), "Gemm"),
        ("ReduceMean", np.mean, (1,), "ReduceMean"),
        ("ReduceMax", np.max, (0,), "Max"),
        ("ReduceMin", np.min, (0,), "Min"),
    ],
)
def test_reductions(op, oracle, axes, becomes, batch):
    windows = np.random.default_rng(0).standard_normal((batch, 6, 40), np.float32)
    x = placeholder("windows", [BATCH, 6, 40])
    y = ops.reduce(op, ops.softmax(ops.move_axis(x, 1, 0)), axes)

    expected = oracle(torch.tensor(windows).softmax(2).numpy().swapaxes(0, 1), axes, keepdims=True)
    assert becomes in operators(y)
    np.testing.assert_allclose(evaluate([y], x, windows)[0], expected, rtol=1e-5)
