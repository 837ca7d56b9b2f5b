"""Each way to train, through the whole fleet, against an independent implementation."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from sklearn.linear_model import Ridge
from support.fleet import Fleet
from support.logs import make_job, write_fleet, write_log

from aggregator.monitoring.lineage import read_model
from covey.algorithms import scaffold
from covey.datasets import open_dataset
from covey.predictor import Predictor
from covey.solver.fit import PENALTIES

EXACT = "compression.ratio=1", "optimiser.schedule=constant", "optimiser.rate=0.1"
PLAIN_STEPS = "optimiser.momentum=0", "optimiser.clip=0", "optimiser.batch_size=0", "train.steps=4"


def run(job, logs):
    """The fleet's last weights, and each device's normalised windows and targets."""
    fleet = Fleet(replace(job, train=replace(job.train, screen=False)), logs).finish()
    revision, devices = fleet.core.run.revisions.first, []
    for folder in sorted(logs.iterdir()):
        train = open_dataset(folder, job).train
        x = (np.float64(train.take(np.arange(len(train)))) - revision.profile.mean) / (
            revision.profile.scale
        )
        devices.append((x.reshape(len(x), -1), train.targets))
    flat, parts = fleet.weights, {}
    for tensor in revision.plan.tensors:
        parts[tensor.name], flat = flat[: tensor.size].reshape(tensor.shape), flat[tensor.size :]
    return fleet, np.vstack([parts["head.weight"], parts["head.bias"]]), devices


def loss(weights, x, y):
    logits = torch.tensor(x) @ weights[:-1] + weights[-1]
    return torch.nn.functional.cross_entropy(logits, torch.tensor(y))


def gradient(weights, x, y):
    weights = torch.tensor(weights, requires_grad=True)
    return torch.autograd.grad(loss(weights, x, y), weights)[0].numpy()


@pytest.fixture(scope="module")
def unlike(tmp_path_factory):
    """Equally many windows each, with the labels of one device turned round."""
    folder = write_fleet(tmp_path_factory.mktemp("unlike"), 2, rows=80)
    write_log(folder / "pump-2" / "log.csv", 2, rows=80, labels=("run", "stall", "idle"))
    return folder


def test_gradient_averaging_is_single_machine_training(tmp_path):
    for index, rows in enumerate((60, 100, 333)):
        write_log(tmp_path / f"pump-{index}" / "log.csv", index, rows)
    _, ours, devices = run(make_job(*EXACT, "train.method=gradient", rounds=12), tmp_path)

    x, y = map(np.concatenate, zip(*devices, strict=True))
    theirs = torch.zeros(ours.shape, dtype=torch.float64, requires_grad=True)
    optimiser = torch.optim.SGD([theirs], lr=0.1, momentum=0.8, nesterov=True)
    for _ in range(12):
        optimiser.zero_grad()
        loss(theirs, x, y).backward()
        optimiser.step()
    assert np.abs(ours).max() > 0.1
    np.testing.assert_allclose(ours, theirs.detach(), atol=1e-6)


def test_fedprox_is_the_papers(unlike):
    job = make_job(*EXACT, *PLAIN_STEPS, "aggregate.momentum=0", "optimiser.proximal=2", rounds=3)
    _, ours, devices = run(job, unlike)

    shared = np.zeros(ours.shape)
    for _ in range(3):
        own = [shared] * 3
        for _ in range(4):
            own = [
                w - 0.1 * (gradient(w, *d) + 2 * (w - shared))
                for w, d in zip(own, devices, strict=True)
            ]
        shared = np.mean(own, 0)
    np.testing.assert_allclose(ours, shared, atol=1e-6)


def test_scaffold_is_the_papers_when_nothing_fades(unlike, monkeypatch):
    monkeypatch.setattr(scaffold, "KEPT", 1.0)
    job = make_job(*EXACT, *PLAIN_STEPS, "aggregate.momentum=0", "train.method=scaffold")
    _, ours, devices = run(job, unlike)

    shared, controls = np.zeros(ours.shape), np.zeros((3, *ours.shape))
    for _ in range(4):
        own, mean = np.array([shared] * 3), controls.mean(0)
        for _ in range(4):
            slopes = [gradient(w, *d) for w, d in zip(own, devices, strict=True)]
            own = own - 0.1 * (slopes - controls + mean)
        controls, shared = controls - mean + (shared - own) / (4 * 0.1), own.mean(0)
    np.testing.assert_allclose(ours, shared, atol=1e-6)


@pytest.mark.parametrize("name", ["adam", "yogi"])
def test_fedadam_and_fedyogi_are_the_papers(name, unlike):
    job = make_job(*EXACT, "train.method=gradient", f"aggregate.optimiser={name}", rounds=6)
    _, ours, devices = run(job, unlike)

    weights, first, second = np.zeros((3, *ours.shape))
    for _ in range(6):
        change = -0.1 * np.mean([gradient(weights, *each) for each in devices], 0)
        first = 0.8 * first + 0.2 * change
        if name == "adam":
            second = 0.99 * second + 0.01 * change**2
        else:
            second = second - 0.01 * change**2 * np.sign(second - change**2)
        weights = weights + job.aggregate.rate * first / (np.sqrt(second) + 1e-3)
    np.testing.assert_allclose(ours, weights, atol=1e-6)


RIDGE = (
    "model.task=regress",
    "train.method=ridge",
    "data.channels=['flow']",
    "data.target=heat",
    "data.window=40",
    "release.rule=always",
)


def pooled(devices, profile):
    x, y = map(np.concatenate, zip(*devices, strict=True))
    return x, (np.float64(y[:, 0]) - profile.target_mean[0]) / profile.target_scale[0]


@pytest.mark.parametrize("l2", [0, 0.03])
def test_ridge_matches_scikit_learn_and_cross_validates_over_devices(l2, pump_logs):
    job = make_job(*RIDGE, f"optimiser.l2={l2}", rounds=1, architecture="linear")
    fleet, ours, devices = run(job, pump_logs)
    profile = fleet.core.run.revisions.first.profile

    def fitted(devices, l2):
        x, y = pooled(devices, profile)
        return Ridge(len(x) * l2 / 2).fit(x, y)

    def held_out_error(l2):
        errors = 0
        for index, device in enumerate(devices):
            x, y = pooled([device], profile)
            model = fitted(devices[:index] + devices[index + 1 :], l2)
            errors += ((model.predict(x) - y) ** 2).sum()
        return errors

    theirs = fitted(devices, l2 or min(PENALTIES, key=held_out_error))
    np.testing.assert_allclose(ours[:, 0], [*theirs.coef_, theirs.intercept_], atol=1e-6)
    x = devices[0][0]
    raw = np.float32(x[..., None] * profile.scale + profile.mean)
    np.testing.assert_allclose(
        Predictor(read_model(fleet.aggregator.records))(raw)[:, 0],
        theirs.predict(x) * profile.target_scale + profile.target_mean,
        rtol=1e-6,
    )
