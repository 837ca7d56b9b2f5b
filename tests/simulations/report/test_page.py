from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from msgspec.structs import replace
from sklearn.metrics import confusion_matrix
from support.logs import make_job, write_fleet, write_log

from covey.datasets import open_dataset
from simulations.fleet.scenario import load_scenario
from simulations.fleet.splits import Split
from simulations.rehearsal import simulate
from simulations.report.markup import ticks_for
from simulations.report.page import render_page
from simulations.report.records import Confusion, Spread

NASTY = '"><img src=x onerror=alert(1)>'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, text):
        self.texts.append(text)


def test_the_figures_are_those_of_the_exported_file_and_the_page_shows_them(pump_logs, tmp_path):
    job, test = make_job(), write_fleet(tmp_path / "test", 1, first_seed=9, noise=3)
    report = simulate(job, pump_logs, tmp_path, test)

    windows = open_dataset(test, job, held_out=0).train
    feed = {"windows": windows.take(np.arange(len(windows)))}
    said = onnxruntime.InferenceSession(report.model).run(None, feed)[0].argmax(1)
    assert report.confusion.counts == confusion_matrix(windows.targets, said).tolist()
    last, page = report.curve.points[-1], Page(report.page)
    assert last.value == report.metrics["accuracy"] < 1
    assert [each.round for each in report.curve.points] == [1, 2, 3, 4]
    assert report.curve.points[0].bytes < last.bytes < report.traffic.up + report.traffic.down
    assert list(report.spread.devices) == ["pump-0", "pump-1", "pump-2"]
    assert {f"{last.value:.1%}", str(report.confusion.counts[1][1])} <= set(page.texts)
    assert (page.tags.count("svg"), page.tags.count("circle")) == (3, 8)
    assert list((tmp_path / "tensorboard").iterdir())


def test_users_text_stays_text_and_nothing_is_fetched(tmp_path):
    for index in range(3):
        write_log(tmp_path / "logs" / f"{NASTY}{index}" / "a.csv", labels=(NASTY[1:], "&lt;", "c"))
    scenario = load_scenario({"tags": {NASTY: NASTY}})
    job = make_job(f"name='</title>{NASTY}'")

    page = Page(simulate(job, tmp_path / "logs", tmp_path, scenario=scenario).page)

    assert not {"img", "script", "link"} & set(page.tags)
    assert not {"src", "href", "onerror"} & page.attributes
    assert f"</title>{NASTY}" in page.texts and "1 · &lt;" in page.texts


@pytest.mark.parametrize(
    ("settings", "title"),
    [
        (["model.task=forecast", "data.target=flow", "model.architecture=linear"], "RMSE"),
        (["model.task=anomaly", "model.architecture=pca"], "Loss"),
        (["model={task='cluster'}"], "Loss"),
    ],
)
def test_other_tasks_get_their_own_curve(pump_logs, tmp_path, settings, title):
    page = Page(simulate(make_job(*settings, rounds=1), pump_logs, tmp_path, split=Split(4)).page)
    assert f"{title} over bytes" in page.texts and "Confusion matrix" not in page.texts


@pytest.mark.parametrize(
    ("low", "high"), [(0, 0), (1, 1), (-3, -3), (0.31, 0.87), (1e-12, 3e-12), (5, 1e15)]
)
def test_an_axis_covers_its_values_with_a_few_ticks(low, high):
    ticks = ticks_for(low, high)
    assert 2 <= len(ticks) <= 7 and ticks[0] <= low and high <= ticks[-1] * (1 + 1e-9 * (high > 0))


def test_the_page_names_each_poor_device_and_says_what_guessing_scores(pump_logs, tmp_path):
    job = make_job()
    report = simulate(job, pump_logs, tmp_path)

    def page(*scores, **changes):
        spread = Spread("accuracy", {f"d{at}": each for at, each in enumerate(scores)})
        changed = replace(report, spread=spread, **changes)
        return render_page(changed, job, Split(), load_scenario({})).decode()

    assert "Worst first: d3 (20.0%), d1 (30.0%)." in page(1, 0.3, 1, 0.2, 1)
    assert "Worst" not in page(1, 1, 1)
    lopsided = page(1, release=None, confusion=Confusion(["a", "b"], [[886, 0], [114, 0]]))
    assert "Accuracy, not released" in lopsided and "commonest class scores 88.6%" in lopsided
