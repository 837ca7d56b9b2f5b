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
    ("taps", "length", "padding"),
    list(itertools.product([4, 5], [5, 16, 19, 41, 64], [(0, 0), (1, 2), (4, 0)])),
)
def test_minimal_filtering_is_a_convolution_to_rounding(taps, length, padding):
    random = np.random.default_rng(length)
    arrays = [random.standard_normal(s, np.float32) for s in [(3, length, 7), (6, taps, 7), (6,)]]
    exact = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays]
    padded = torch.nn.functional.pad(exact[0].mT, padding)
    expected = torch.conv1d(padded, exact[1].mT, exact[2]).mT
    (expected.square().sum() / 2).backward()

    inputs = [placeholder("windows", [BATCH, length, 7]), *map(constant, arrays[1:])]
    y = convolve_short(*inputs, Axis(taps, 1, 1, *padding))
    found = evaluate([y, *differentiate({y: y}, inputs)], inputs[0], arrays[0])

    for ours, theirs in zip(found, [expected.detach(), *(x.grad for x in exact)], strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5 * float(theirs.abs().max()))


def test_minimal_filtering_is_kept_for_short_sequences_of_many_channels():
    assert saves_work(Axis(5, before=2, after=2), 16, 56, 64)
    assert not saves_work(Axis(5, before=2, after=2), 16, 6, 64)
    assert not saves_work(Axis(5, before=2, after=2), 1024, 512, 512)
    assert not saves_work(Axis(5, dilation=2), 16, 56, 64)
    assert not saves_work(Axis(5, stride=2), 16, 56, 64)
    assert not saves_work(Axis(7), 16, 56, 64)


@pytest.mark.parametrize(("batch", "rows"), [(1, 6), (3, 6), (3, 7)])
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
def test_reductions(op, oracle, axes, becomes, batch, rows):
    windows = np.random.default_rng(0).standard_normal((batch, rows, 40), np.float32)
    x = placeholder("windows", [BATCH, rows, 40])
    y = ops.reduce(op, ops.softmax(ops.move_axis(x, 1, 0)), axes)

    expected = oracle(torch.tensor(windows).softmax(2).numpy().swapaxes(0, 1), axes, keepdims=True)
    assert becomes in operators(y)
    np.testing.assert_allclose(evaluate([y], x, windows)[0], expected, rtol=1e-5)


def test_attention_heads():
    windows = np.random.default_rng(0).standard_normal((3, 5, 2, 4), np.float32)
    x = placeholder("windows", [BATCH, 5, 2, 4])
    heads = ops.move_axis(x, 2, 1)
    y = ops.move_axis(heads @ ops.swap(heads) @ heads, 1, 2)

    expected = np.einsum("bqhi,bkhi,bkhj->bqhj", windows, windows, windows)
    moves = [node for node in walk(expand([y])) if node.op == "Transpose"]
    assert all(ops.is_swap(node.outputs[0]) for node in moves)
    np.testing.assert_allclose(evaluate([y], x, windows)[0], expected, atol=1e-4)
