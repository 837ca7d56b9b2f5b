"""A task or an algorithm is one file and one line. These two are examples to copy."""

import json
import tomllib

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from extending import sign_sgd
from extending.peak import Peak
from onnx import numpy_helper
from support.logs import job_text, write_fleet

import covey
from covey.algorithms import ALGORITHMS
from covey.cli import root
from covey.tasks import TASKS


def simulate(logs, folder, **settings):
    job, test = tomllib.loads(job_text(rounds=10)), write_fleet(folder / "test", 1, first_seed=9)
    return covey.simulate(job, logs, test=test, out=folder / "out", settings=settings, processes=1)


def weights_of(report):
    tensors = onnx.load(report.model).graph.initializer
    return np.concatenate([numpy_helper.to_array(t).ravel() for t in tensors if "head" in t.name])


def test_a_new_task_is_trained_gated_scored_and_served(monkeypatch, pump_logs, tmp_path):
    monkeypatch.setitem(TASKS, "peak", Peak())

    report = simulate(pump_logs, tmp_path, **{"model.task": "peak", "model.architecture": "mlp"})

    assert report.release and report.metrics["rmse"] < 0.4  # The mean's is about 1.1.
    log = tmp_path / "test" / "pump-0" / "log.csv"
    printed = CliRunner().invoke(root, ["predict", report.model, str(log), "--json"]).stdout
    flow = np.loadtxt(log, delimiter=",", skiprows=1, usecols=1)
    said = [each["prediction"] for each in json.loads(printed)["predictions"]]
    truth = np.lib.stride_tricks.sliding_window_view(flow, 8)[::4].max(1)
    assert np.abs(said - truth).mean() < 0.6


def test_a_new_algorithm_runs_both_its_halves(monkeypatch, pump_logs, tmp_path):
    monkeypatch.setitem(ALGORITHMS, "signs", sign_sgd.SignSGD())
    always = {"train.method": "signs", "release.rule": "always"}

    first = weights_of(simulate(pump_logs, tmp_path, **always, **{"train.rounds": 1}))
    report = simulate(pump_logs, tmp_path, **always)

    steps = (weights_of(report) - first) / sign_sgd.STEP
    assert np.abs(steps - steps.round()).max() < 1e-4 and np.abs(steps).max() >= 5
    assert report.metrics["accuracy"] > 0.9


def test_what_a_new_row_declares_is_enough_to_refuse_a_combination(
    monkeypatch, pump_logs, tmp_path
):
    monkeypatch.setitem(TASKS, "peak", Peak())

    with pytest.raises(covey.InputError, match='needs classes, and the task is "peak"'):
        simulate(pump_logs, tmp_path, **{"model.task": "peak", "augment.balance": True})
