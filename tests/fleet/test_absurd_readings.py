"""Readings such as 3e38, which controllers write for "no value", which no model can take."""

import csv
import io
import json
import math

import numpy as np
import pytest
from click.testing import CliRunner
from support.fleet import Fleet
from support.logs import make_job, write_fleet, write_log

from aggregator.monitoring.lineage import read_model
from covey.commands.predict import predict
from covey.data.suspect import absurd_in
from covey.evaluation import describe, job_of
from covey.predictor import Predictor
from covey.sources import source_of
from edge_agent.serving.scorer import RecentPredictions, ServedModel

FORECAST = "model.task=forecast", "data.target=flow"
ANOMALY = "model.task=anomaly", "model.architecture=pca", "data.target=''"
JOBS = {
    "classify": ("model.architecture=cnn",),
    "solved": ("model.architecture=features",),
    "regress": ("model.task=regress", "data.target=heat", 'data.channels=["flow"]'),
    "forecast": FORECAST,
    "forecast of steps": (*FORECAST, "forecast.steps=3"),
    "cluster": ("model.task=cluster", "cluster.k=3"),
    "pretrain": ("model.task=pretrain", "model.architecture=cnn"),
    "anomaly": ANOMALY,
}


def spoil(log, value, rows, column=1):
    lines = [line.split(",") for line in log.read_text().splitlines()]
    for row in rows:
        lines[1 + row][column] = repr(value)
    log.write_text("".join(",".join(cells) + "\n" for cells in lines))
    return log


def trained(name, logs):
    settings = *JOBS[name], "release.rule=always", "release.stages=[]"
    return Fleet(make_job(*settings, rounds=1, architecture=None), logs).finish()


@pytest.fixture(scope="module", params=JOBS)
def release(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    fleet = trained(request.param, write_fleet(folder / "logs", rows=80))
    (folder / "model.onnx").write_bytes(read_model(fleet.aggregator.records))
    return folder / "model.onnx"


@pytest.mark.parametrize("value", [3e38, -1e20, 1e10])
def test_a_window_with_an_absurd_reading_names_the_sensor_and_gets_no_answer(release, value):
    model = Predictor.from_file(release)
    job, profile = job_of(model), model.profile
    windows = np.tile(np.float32(profile.mean), (3, job.data.window, 1))
    before = describe(model, job, windows)
    windows[1, 2, 0] = value

    first, spoiled, last = describe(model, job, windows)

    assert [first, last] == before[::2] and "sensor_fault" not in first
    assert '"flow"' in spoiled["sensor_fault"]
    if model.threshold:
        assert spoiled["anomaly"] and model.threshold < spoiled["score"] < math.inf
        assert next(iter(spoiled["shares"])) == "flow"
    else:
        said = (each for key, each in spoiled.items() if key not in ("sensor_fault", "target"))
        assert set(np.hstack([*said])) == {None}


def test_a_device_serves_no_class_for_it(tmp_path):
    logs = write_fleet(tmp_path, rows=80)
    model = ServedModel.load(read_model(trained("solved", logs).aggregator.records))
    log, data = spoil(logs / "pump-0" / "log.csv", 3e38, [0]), model.job.data
    batch = next(source_of(data).scan(log, data, []))

    spoiled, sound, *_ = RecentPredictions().make("pumps", model, batch, None, None, 0)

    assert spoiled["prediction"] is None and "probability" not in spoiled
    assert "out of range" in spoiled["sensor_fault"] and sound["prediction"] == "idle"


def test_predict_keeps_its_columns_and_says_what_was_wrong(release, tmp_path):
    log = spoil(write_log(tmp_path / "log.csv", rows=20), 3e38, [0])

    result = CliRunner().invoke(predict, [str(release), str(log)])
    as_json = CliRunner().invoke(predict, [str(release), str(log), "--json"])

    rows = list(csv.reader(io.StringIO(result.stdout)))
    assert len({len(row) for row in rows}) == 1 and all(rows[-1][-2:])
    assert "nan" not in result.stdout and "inf" not in result.stdout
    assert result.stderr.count('"flow"') == 1
    faulty = ["sensor_fault" in each for each in json.loads(as_json.stdout)["predictions"]]
    assert faulty == [True] + [False] * (len(faulty) - 1)


@pytest.mark.parametrize(
    ("name", "value", "column"),
    [*((name, 3e38, 1) for name in JOBS), ("classify", -1e20, 1), ("regress", 3e38, 2)],
)
def test_every_device_trains_around_a_few_and_says_so(name, value, column, tmp_path):
    logs = write_fleet(tmp_path, rows=80)
    for log in logs.glob("*/log.csv"):
        spoil(log, value, [20, 110, 235], column)

    fleet = trained(name, logs)

    profile, sensor = fleet.core.run.revisions.current.profile, ["flow", "heat"][column - 1]
    assert fleet.status.release and max(*profile.scale, *profile.target_scale) < 20
    for device in fleet.status.devices:
        assert (device.state, device.updates["merged"]) == ("ready", 1)
        assert f'3 row(s) with absurd readings of "{sensor}"' in device.reason


def test_a_device_with_nothing_else_names_the_sensor(tmp_path):
    spoil(write_fleet(tmp_path, rows=80) / "pump-0" / "log.csv", 3e38, range(240))
    fleet = Fleet(make_job(devices=2), tmp_path).finish()
    assert '"flow" is out of range' in fleet.device("pump-0").reason


def test_readings_that_are_all_large_or_seldom_above_zero_are_not_absurd():
    values = np.float32([[1e19, 0, 1e-12]] * 9 + [[3e20, 5e11, 1e4]])
    assert not absurd_in(values).any()
