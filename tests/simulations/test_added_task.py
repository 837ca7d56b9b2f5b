"""The simulator knows a task only by its row, so one that is added to the table just works."""

import tomllib
from pathlib import Path

import pytest
from support.logs import job_text

import covey
from covey.tasks import TASKS
from covey.tasks.regress import Regress
from covey.tasks.task import HIGHER

JOB = tomllib.loads(job_text())
SETTINGS = {"model.task": "gauge", "data.target": "heat", "data.channels": ["flow"]}
SETTINGS |= {"model.architecture": "linear"}


class Gauge(Regress):
    """Its one metric is new, and higher is better."""

    ranking, curve = {"closeness": HIGHER}, "closeness"

    def metrics(self, test, outputs):
        return {"closeness": 1 / (1 + super().metrics(test, outputs)["rmse"])}


@pytest.fixture(autouse=True)
def gauge(monkeypatch):
    monkeypatch.setitem(TASKS, "gauge", Gauge())


def test_its_report_plots_its_metric_and_names_the_worst_device(pump_logs, tmp_path):
    report = covey.simulate(JOB, pump_logs, out=tmp_path, settings=SETTINGS, processes=1)

    page, scores = Path(report.page).read_text("utf-8"), report.spread.devices
    assert report.curve.points[-1].value == pytest.approx(report.metrics["closeness"])
    assert "Closeness over bytes" in page
    assert f"Worst first: {min(scores, key=scores.get)} " in page


def test_a_sweep_ranks_it_by_its_metric(pump_logs, tmp_path, pool_in_place):
    space = {"optimiser.rate": [1e-6, 0.05]}

    ranking = covey.sweep(JOB, pump_logs, space, out=tmp_path, settings=SETTINGS)

    first, second = ranking.candidates
    assert ranking.metric == "closeness" and first.score > second.score


def test_a_scenario_may_flip_its_labels(pump_logs, tmp_path):
    honest, flipped = (
        covey.simulate(JOB, pump_logs, out=tmp_path, settings=SETTINGS, scenario=each, processes=1)
        for each in ({}, {"fault": "flip_labels"})
    )
    assert flipped.metrics["closeness"] != pytest.approx(honest.metrics["closeness"], rel=0.1)
