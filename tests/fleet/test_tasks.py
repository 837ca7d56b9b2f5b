"""Each task from logs to an exported file, with only the keys that a job must have.

The figures are checked against the file itself, run on onnxruntime over rows that numpy cut.
"""

import csv
import io

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from sklearn import metrics
from support.fleet import Fleet
from support.processes import covey, covey_json

from covey.errors import InputError
from covey.job_file import parse_job
from simulations.rehearsal import simulate

WINDOW, STRIDE = 16, 4


def job(task, *settings, **data):
    data = {"channels": ["flow", "heat", "mains"], "window": WINDOW, "stride": STRIDE, **data}
    table = {"name": "pumps", "data": data, "model": {"task": task}}
    return parse_job(table, ("train.rounds=10", *settings))


def pump(seed, rows=2000, level=0.0, faults=False):
    """flow, heat, a constant, load and fault. Load follows the swing's size; a fault shakes it."""
    random, steps = np.random.default_rng(seed), np.arange(rows)
    load = 2 + np.sin(steps / 70 + seed)
    fault = faults & (steps % 500 >= 400)
    flow = level + load * np.sin(steps / 2) + random.normal(0, 0.1 + 1.5 * fault)
    heat = 300 + 9 * level + 5 * np.cos(steps / 2) + random.normal(0, 0.5, rows)
    return np.c_[flow, heat, np.full(rows, 230), 50 * load, fault].astype(np.float32)


def write(folder, logs):
    folder.mkdir()
    for index, rows in enumerate(logs):
        header = "flow,heat,mains,load,fault"
        np.savetxt(folder / f"pump-{index}.csv", rows, "%.9g", ",", header=header, comments="")
    return folder


def run(path, rows, output=0):
    """The model's output for each window, each window's last row, and the model's metadata."""
    session = onnxruntime.InferenceSession(path)
    windows = sliding_window_view(rows[:, :3], WINDOW, 0)[::STRIDE].transpose(0, 2, 1).copy()
    metadata = session.get_modelmeta().custom_metadata_map
    return session.run(None, {"windows": windows})[output], rows[WINDOW - 1 :: STRIDE], metadata


def alarms(path, rows):
    scores, last, metadata = run(path, rows)
    return scores.ravel() > float(metadata["covey.threshold"]), last[:, 4] > 0


def rehearsed(tmp_path, job, fleet, test):
    folders = write(tmp_path / "fleet", fleet), write(tmp_path / "test", test)
    return simulate(job, folders[0], tmp_path / "out", folders[1])


def test_regression_beats_the_mean_in_the_targets_units(tmp_path):
    test = pump(9)

    report = rehearsed(tmp_path, job("regress", target="load"), map(pump, range(3)), [test])

    values, last, _ = run(report.model, test)
    rmse = metrics.root_mean_squared_error(last[:, 3], values)
    assert report.metrics["rmse"] == pytest.approx(rmse, rel=1e-4)
    assert report.metrics["mean_rmse"] == pytest.approx(last[:, 3].std(), rel=0.05)
    assert report.release and rmse < 0.3 * last[:, 3].std()


@pytest.mark.parametrize(("target", "columns"), [("heat", [1]), (None, [0, 1, 2])])
def test_a_forecast_is_shown_beside_persistence_and_beats_it(tmp_path, target, columns):
    test, keys = pump(9), {"target": target} if target else {}

    report = rehearsed(tmp_path, job("forecast", horizon=4, **keys), map(pump, range(3)), [test])

    values, last, _ = run(report.model, test)
    for name, said in (("rmse", values[:-1]), ("persistence_rmse", last[:-1, columns])):
        rmse = np.sqrt(metrics.mean_squared_error(last[1:, columns], said))
        assert report.metrics[name] == pytest.approx(rmse, rel=1e-4)
    assert report.release and report.metrics["skill"] > 0.8


def test_a_forecast_of_a_column_that_is_not_a_channel_is_shown_beside_the_mean(tmp_path):
    settings = job("forecast", target="load", horizon=4)

    report = rehearsed(tmp_path, settings, map(pump, range(3)), [pump(9)])

    assert report.metrics["rmse"] < 0.3 * report.metrics["mean_rmse"]


def test_a_forecast_of_a_random_walk_is_plainly_no_better_than_persistence(tmp_path):
    logs = [np.random.default_rng(seed).normal(size=(2000, 5)).cumsum(0) for seed in range(4)]

    report = rehearsed(tmp_path, job("forecast", target="flow"), logs[:3], logs[3:])

    assert report.metrics["skill"] < 0.02
    assert report.metrics["skill"] > 0 or "the model does not beat persistence" in report.notes


@pytest.fixture(scope="module")
def anomaly_run(tmp_path_factory):
    folder, test = tmp_path_factory.mktemp("anomaly"), pump(9, 8000, faults=True)
    fleet = [pump(seed, 4000, faults=seed == 0) for seed in range(3)]
    settings = job(
        "anomaly", "anomaly.false_alarm_rate=0.05", "anomaly.scope=fleet", target="fault"
    )
    return folder, test, rehearsed(folder, settings, fleet, [test])


def test_anomaly_figures_match_scikit_learns(anomaly_run):
    _, test, report = anomaly_run
    said, truth = alarms(report.model, test)

    expected = {
        "f1": metrics.f1_score(truth, said),
        "precision": metrics.precision_score(truth, said),
        "recall": metrics.recall_score(truth, said),
        "false_alarm_rate": said[~truth].mean(),
        "auroc": metrics.roc_auc_score(truth, run(report.model, test)[0]),
        "always_alarm_f1": metrics.f1_score(truth, np.ones_like(truth)),
    }
    assert {name: report.metrics[name] for name in expected} == pytest.approx(expected, rel=1e-4)


def test_the_stated_false_alarm_rate_holds_on_a_new_device_despite_labelled_faults(anomaly_run):
    _, test, report = anomaly_run
    said, truth = alarms(report.model, test)

    assert said[truth].mean() > 0.9
    assert 0.02 < alarms(report.model, pump(10, 20000))[0].mean() < 0.09


def test_with_no_test_logs_every_labelled_anomaly_counts_against_all_the_normal_rows(tmp_path):
    rows = np.concatenate([pump(0, faults=True), pump(1, 4000)])
    fleet = write(tmp_path / "fleet", [rows])

    report = simulate(
        job("anomaly", "anomaly.false_alarm_rate=0.1", target="fault"), fleet, tmp_path
    )

    said, truth = alarms(report.model, rows)
    hits, false = said[truth].sum(), report.metrics["false_alarm_rate"] * (~truth).sum()
    assert report.metrics["f1"] == pytest.approx(2 * hits / (hits + false + truth.sum()), abs=0.002)
    assert report.metrics["recall"] == pytest.approx(said[truth].mean())


def test_predict_names_an_unreadable_log_and_keeps_a_files_name_as_text(anomaly_run, tmp_path):
    folder, _, report = anomaly_run
    (tmp_path / "=sum(1).csv").write_bytes((folder / "fleet" / "pump-0.csv").read_bytes())
    (tmp_path / "other.csv").write_text("a,b\n1,2\n")

    done = covey("predict", report.model, ".", cwd=tmp_path)

    assert done.stdout.splitlines()[1].startswith("'=sum(1).csv,16,")
    assert 'other.csv has no column "flow"' in done.stderr


@pytest.mark.parametrize("command", ["evaluate", "predict"])
def test_a_file_that_is_not_a_model_is_refused(anomaly_run, command):
    logs = anomaly_run[0] / "test"

    assert "can't load" in covey(command, logs / "pump-0.csv", logs, expect=2).stderr


def test_evaluate_and_predict_need_only_the_exported_file(anomaly_run):
    folder, test, report = anomaly_run

    scored = covey_json("evaluate", report.model, folder / "test")
    table = csv.DictReader(io.StringIO(covey("predict", report.model, folder / "test").stdout))

    assert scored["metrics"] == report.metrics
    assert [row["anomaly"] == "True" for row in table] == alarms(report.model, test)[0].tolist()


def test_by_default_each_unlike_device_finds_its_own_faults(tmp_path):
    levels = [0, 100, -5000]
    fleet = [pump(seed, level=level) for seed, level in enumerate(levels)]
    tests = [pump(9 + seed, level=level, faults=True) for seed, level in enumerate(levels)]
    settings = job("anomaly", target="fault")

    report = rehearsed(tmp_path, settings, fleet, tests)

    paths = [tmp_path / "out" / "devices" / f"pump-{index}.onnx" for index in range(3)]
    said, truth = map(np.concatenate, zip(*map(alarms, paths, tests), strict=True))
    assert report.metrics["f1"] == pytest.approx(metrics.f1_score(truth, said))
    assert report.metrics["f1"] > 0.85
    onnx.checker.check_model(paths[2], full_check=True)
    restored, last, _ = run(paths[2], fleet[2], output=1)
    assert np.abs(restored[:, -1] - last[:, :3]).mean() < 1


def test_a_restart_keeps_a_devices_own_model_though_its_logs_now_hold_a_fault(tmp_path):
    logs = write(tmp_path / "fleet", [pump(0)])
    fleet = Fleet(job("anomaly"), logs).finish()
    host = fleet.devices["pump-0.csv"]
    model = host.model
    with (logs / "pump-0.csv").open("a") as log:
        np.savetxt(log, 3 * pump(1), "%.9g", ",")

    host.start()
    fleet.wait(30)

    assert fleet.device("pump-0.csv").windows > 800
    assert b"covey.calibrated_from" in model and host.model == model


def test_an_ungated_anomaly_release_has_a_threshold_too(tmp_path):
    settings = job("anomaly", "release.rule=always", "train.rounds=2", "anomaly.scope=fleet")

    report = rehearsed(tmp_path, settings, [pump(0)], [pump(1)])

    assert report.metrics["alarm_rate"] < 0.1 and "f1" not in report.metrics
    assert any("needs 100 separate held-out windows" in note for note in report.notes)


def test_a_device_with_absurd_readings_sits_out_and_the_rest_learn(tmp_path):
    fleet = [pump(seed) for seed in range(4)]
    fleet[3][:, 1] *= 1e7

    report = rehearsed(tmp_path, job("regress", target="load"), fleet, [pump(9)])

    assert report.metrics["skill"] > 0.7
    assert report.devices[3].updates["merged"] == 0
    assert '"heat" is out of range' in report.devices[3].reason


@pytest.mark.parametrize(
    ("task", "setting", "words"),
    [
        ("forecast", "anomaly.false_alarm_rate=0.1", "Remove that section"),
        ("anomaly", "anomaly.false_alarm_rate=5", "false_alarm_rate"),
        ("anomaly", "data.held_out=0", "threshold"),
    ],
)
def test_a_job_that_cannot_give_a_threshold_is_refused(task, setting, words):
    with pytest.raises(InputError, match=words):
        job(task, setting)
