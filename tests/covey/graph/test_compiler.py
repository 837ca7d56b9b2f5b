"""Losses and optimisers against PyTorch's, and what a plan promises."""

import json
import lzma

import msgspec
import numpy as np
import onnx
import pytest
import torch
from plans import PLAIN_SGD, compiled, make_job, named, predict, random_batches
from torch.nn import functional as F

from covey.compiler.plan import check_architecture, compile_plan
from covey.compiler.report import examine_job
from covey.errors import InputError
from covey.plan import Plan, Trainer, render_model, render_step
from covey.profile import Profile

BATCHES = random_batches([8, 1, 8, 3, 8, 8])


def race(batches, rate, loss_of, make_optimiser, before_step=lambda parameters: None, **settings):
    plan, _ = compiled("linear", **settings)
    first = np.random.default_rng(1).normal(0, 0.2, plan.size).astype(np.float32)
    weight, bias = parameters = [
        torch.tensor(x, requires_grad=True) for x in named(plan, first).values()
    ]
    optimiser = make_optimiser(parameters)
    for x, y in batches:
        optimiser.zero_grad()
        loss_of(torch.tensor(x).flatten(1) @ weight + bias, torch.tensor(y)).backward()
        before_step(parameters)
        optimiser.step()
    expected = torch.cat([weight.flatten(), bias]).detach()
    np.testing.assert_allclose(Trainer(plan).train(first, batches, rate)[0], expected, atol=2e-5)


def add_l1(parameters):
    for parameter in parameters:
        parameter.grad += 0.1 * parameter.detach().sign()


@pytest.mark.parametrize(
    ("settings", "kind", "arguments", "before_step"),
    [
        ({"momentum": 0}, "SGD", {}, None),
        ({"momentum": 0.8, "l2": 0.1}, "SGD", {"momentum": 0.8, "weight_decay": 0.1}, None),
        ({"momentum": 0, "l1": 0.1}, "SGD", {}, add_l1),
        ({"clip": 3}, "SGD", {"momentum": 0.9}, lambda p: torch.nn.utils.clip_grad_norm_(p, 3)),
        ({"name": "adam", "l2": 0.1}, "Adam", {"weight_decay": 0.1}, None),
        ({"name": "adamw", "l2": 0.1}, "AdamW", {"weight_decay": 0.1}, None),
    ],
)
def test_optimisers(settings, kind, arguments, before_step):
    def make(parameters):
        return getattr(torch.optim, kind)(parameters, 0.02, **arguments)

    race(
        BATCHES, 0.02, F.cross_entropy, make, before_step or len, optimiser={"clip": 0, **settings}
    )


def test_adam_leaves_the_taps_that_met_only_padding():
    plan, first = compiled("cnn", rows=8, optimiser={"name": "adam"})
    tensors = named(plan, first)
    tensors["conv2.weight"][:], tensors["conv2.bias"][:] = 0, 1
    tensors["conv3.weight"][:] = np.float32([-1, -1, 1, 1, 1])[:, None] / 56

    weights, _ = Trainer(plan).train(first, random_batches([8], rows=8), 0.01)

    # The maximum is at the first row, whose first two taps lie over padding.
    moved = named(plan, weights - first)["conv3.weight"]
    assert not moved[:, :2].any()
    assert np.abs(moved[:, 2:]).mean() == pytest.approx(0.01, rel=0.05)


def plain(parameters):
    return torch.optim.SGD(parameters, 0.05)


def test_class_weights():
    def loss_of(logits, y):
        return F.cross_entropy(logits, y, torch.tensor([1, 5, 1, 0.5]), reduction="none").mean()

    race(BATCHES, 0.05, loss_of, plain, optimiser=PLAIN_SGD, class_weights={"b": 5, "d": 0.5})


def test_balanced_class_weights_undo_the_fleets_counts():
    profile = Profile((0,) * 3, (1,) * 3, ("a", "b"), (30, 10))
    plan, first = compile_plan(make_job("logistic", class_weights="balanced"), profile, 0)
    losses = [Trainer(plan).train(first, [(BATCHES[1][0], np.array([y]))], 0.1)[1] for y in (0, 1)]
    assert losses == pytest.approx(np.log(2) * np.array([2 / 3, 2]))


def test_binary_cross_entropy():
    def loss_of(logits, y):
        return F.binary_cross_entropy_with_logits(logits, F.one_hot(y, 4).float())

    race(BATCHES, 0.05, loss_of, plain, optimiser=PLAIN_SGD, loss="binary_cross_entropy")


@pytest.mark.parametrize(
    ("loss", "oracle"), [("mse", F.mse_loss), ("mae", F.l1_loss), ("huber", F.huber_loss)]
)
def test_error_losses(loss, oracle):
    batches = [(x, x[:, 0, :2].copy()) for x, _ in BATCHES]
    race(batches, 0.05, oracle, plain, optimiser=PLAIN_SGD, task="regress", targets=2, loss=loss)


def test_units_make_no_difference():
    job, (x, _) = make_job("mlp", task="regress"), BATCHES[0]
    mean, scale = np.float32([100, -5, 0]), np.float32([20, 0.1, 3])
    unit, first = compile_plan(job, Profile((0,) * 3, (1,) * 3, (), (), (0,), (1,)), 0)
    raw, _ = compile_plan(
        job, Profile((*mean.tolist(),), (*scale.tolist(),), (), (), (50,), (10,)), 0
    )
    y = x[:, 0, :1].copy()

    weights, _ = Trainer(unit).train(first, [(x, y)] * 3, 0.05)

    in_units = Trainer(raw).train(first, [(x * scale + mean, y * 10 + 50)] * 3, 0.05)[0]
    np.testing.assert_allclose(in_units, weights, atol=1e-5)
    expected = predict(unit, weights, x) * 10 + 50
    np.testing.assert_allclose(predict(raw, weights, x * scale + mean), expected, atol=1e-3)


@pytest.mark.parametrize(("target", "columns"), [("c1", [1]), (None, [0, 1, 2])])
def test_a_forecast_starts_as_persistence(target, columns):
    plan, first = compiled(task="forecast", target=target, targets=len(columns))
    x = BATCHES[0][0]
    np.testing.assert_array_equal(predict(plan, first, x), x[:, -1, columns])


def test_a_plan_is_small_repeatable_and_readable():
    plan, first = compiled(rows=128, channels=6, seed=3)
    encoded = msgspec.msgpack.encode(plan)
    assert encoded == msgspec.msgpack.encode(compiled(rows=128, channels=6, seed=3)[0])
    assert msgspec.msgpack.decode(encoded, type=Plan) == plan
    assert len(lzma.compress(encoded)) < 5100
    assert plan.size <= 50_000

    step = onnx.load_from_string(render_step(plan))
    onnx.checker.check_model(step, full_check=True)
    assert {node.name for node in step.graph.node} == {""}
    shown = onnx.load_from_string(render_step(examine_job(make_job(rows=128, channels=6))[1]))
    assert {"conv1/Gemm", "head/grad/Gemm", "optimiser/Sub"} <= {n.name for n in shown.graph.node}
    release = onnx.load_from_string(render_model(plan, first, {"covey.release": "7"}))
    assert [n.name for n in release.graph.node if n.op_type == "Conv"] == [
        f"conv{i}/Conv" for i in (1, 2, 3)
    ]
    metadata = {entry.key: entry.value for entry in release.metadata_props}
    assert json.loads(metadata["covey.classes"]) == ["a", "b", "c", "d"]
    assert (metadata["covey.window"], metadata["covey.release"]) == ("128", "7")


def test_frozen_tensors_leave_the_flat_weights_and_travel_once():
    whole, _ = compiled("mlp")
    plan, first = compiled("mlp", freeze=["dense*"])
    assert [tensor.name for tensor in plan.tensors] == ["head.weight", "head.bias"]
    assert len(msgspec.msgpack.encode(plan)) < 4 * (whole.size - plan.size) + 5000
    assert predict(plan, first, BATCHES[0][0]).std() > 0.01


OWN = """
from covey import layers

def build(x, outputs, width=6):
    x = layers.gelu(layers.batch_norm(layers.conv(x, width, groups=3)))
    x = layers.average_pool(layers.max_pool(x), 3)
    x = layers.tanh(layers.gru(x, 4, bidirectional=True)) * layers.parameter("gain", [8], centre=1)
    return layers.softmax(layers.dense(layers.sigmoid(layers.last(x)), outputs))
"""


def test_a_users_own_architecture(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    plan, first = compiled(tmp_path / "own.py", options={"width": 9})
    x, y = BATCHES[0]

    weights, _ = Trainer(plan).train(first, [(x, y)] * 200, 0.1)

    assert [(t.name, t.shape) for t in plan.tensors if t.role == "statistic"] == [
        ("norm1.running_mean", (9,)),
        ("norm1.running_var", (9,)),
    ]
    assert (predict(plan, weights, x).argmax(1) == y).all()


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        ("def build(x", {}, "SyntaxError"),
        ("x = 1", {}, "no function `build`"),
        ("def build(x, outputs):\n    return 3", {}, "returned int"),
        ("def build(x, outputs):\n    return x + [1, 2]", {}, "line 2: .*don't broadcast"),
        (OWN, {"options": {"widht": 3}}, 'Did you mean "width"'),
        (OWN, {"options": {"width": "wide"}}, "wrong type"),
        (OWN, {"options": {"width": 3 * 10**9}}, "over 100,000,000 weights"),
        (None, {"architecture": "cnnn"}, 'Did you mean "cnn"'),
        (None, {"architecture": "mlp", "options": {"depth": 10**9}}, "over 2,000 layers"),
        (None, {"loss": "mse"}, "doesn't fit the task"),
    ],
)
def test_faults_are_found_before_any_data(source, settings, message, tmp_path):
    (tmp_path / "own.py").write_text(source or "")
    with pytest.raises(InputError, match=message):
        check_architecture(make_job(**{"architecture": tmp_path / "own.py", **settings}))


@pytest.mark.parametrize("architecture", ["cnn", "lstm", "transformer"])
def test_a_release_can_be_tuned_further_at_its_head_alone(architecture, tmp_path):
    whole, first = compiled(architecture, optimiser=PLAIN_SGD)
    (tmp_path / "release.onnx").write_bytes(render_model(whole, first, {}))
    head, _ = compiled(tmp_path / "release.onnx", optimiser=PLAIN_SGD, freeze=["*", "!head"])
    assert [tensor.name for tensor in head.tensors] == ["head.weight", "head.bias"]

    expected, found = (
        Trainer(plan).train(first[-plan.size :], BATCHES[:1], 0.1) for plan in (whole, head)
    )

    assert not np.allclose(found[0], first[-head.size :], atol=1e-3)
    np.testing.assert_allclose(found[0], expected[0][-head.size :], atol=1e-5)


@pytest.mark.parametrize("rows", ["x", "layers.mean(x)"])
def test_batch_norm_needs_more_than_one_value(rows, tmp_path):
    path = tmp_path / "mine.py"
    head = f"layers.dense(layers.flatten(layers.batch_norm({rows})), outputs)"
    path.write_text(f"from covey import layers\ndef build(x, outputs):\n    return {head}\n")
    job = make_job(path, optimiser={"batch_size": 1})

    if rows == "x":
        check_architecture(job)
    else:
        with pytest.raises(InputError, match="batch size of 2 or more"):
            check_architecture(job)
