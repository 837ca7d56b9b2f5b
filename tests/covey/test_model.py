"""`covey.Model`, and `covey.simulate` on what is in memory."""

import html
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from plans import run_model
from support.logs import STATES, job_text

import covey

JOB = tomllib.loads(job_text())


def rehearse(folder, fleet, job=JOB, **more):
    return covey.simulate(job, fleet, out=folder / "out", processes=1, **more)


@pytest.fixture(scope="module")
def frames(pump_logs):
    return {each.name: pd.read_csv(each / "log.csv") for each in sorted(pump_logs.iterdir())}


@pytest.fixture(scope="module")
def report(pump_logs, tmp_path_factory):
    return rehearse(tmp_path_factory.mktemp("model"), pump_logs)


def answers(predictions):
    return [(each["prediction"], round(each["probability"], 4)) for each in predictions]


def test_files_frames_rows_and_windows_give_onnxruntimes_answers(report, pump_logs, frames):
    model, frame = covey.Model(report.model), frames["pump-0"]
    rows = frame[[*model.channels]].to_numpy(np.float32)
    windows = np.stack([rows[at : at + 8] for at in range(0, len(rows) - 7, 4)])
    shares = run_model(Path(report.model).read_bytes(), windows)[0]
    expected = [(STATES[each.argmax()], pytest.approx(each.max(), abs=1e-4)) for each in shares]

    times = pd.date_range("2026-03-01", periods=len(frame), freq="100ms")
    dated = frame.drop(columns="time").set_index(times)
    shuffled = frame[["state", "heat", "time", "flow"]].rename(columns=str.upper)
    assert model.predict(frame)[0]["source"] == "the table"
    twice = frame.loc[frame.index.repeat(2), [*model.channels]]
    elapsed = twice.set_index(pd.to_timedelta(np.arange(len(twice)) * 50, unit="ms"))
    assert abs(len(model.predict(elapsed)) - len(expected)) <= 1  # It is resampled.
    for given in (pump_logs / "pump-0", frame, dated, shuffled, rows, rows.tolist(), windows):
        assert answers(model.predict(given)) == expected
    assert (model.classes, model.window, model.task) == (STATES, 8, "classify")
    assert model.release == report.release == covey.Model(Path(report.model).read_bytes()).release


def test_it_scores_labelled_data_in_any_form(report, pump_logs, frames):
    model, frame = covey.Model(report.model), frames["pump-0"]
    rows, labels = frame[["flow", "heat"]].to_numpy(), frame["state"]
    on_files = model.evaluate(pump_logs / "pump-0")
    assert model.evaluate(frame) == model.evaluate((rows, labels)) == on_files
    assert model.evaluate((rows.reshape(-1, 8, 2), labels[::8]))["windows"] == len(rows) // 8


@pytest.mark.parametrize(
    ("given", "error"),
    [
        (np.zeros((50, 3)), r"\[windows, 8, 2\]"),
        (np.zeros((5, 2)), r"shape \[5, 2\]"),
        (np.zeros(50), r"shape \[50\]"),
        (7, r"shape \[\]"),
        ({"flow": [1]}, "no array of numbers"),
        (pd.DataFrame({"flow": range(50)}), "^the table .*heat"),
    ],
)
def test_what_does_not_fit_is_refused(report, given, error):
    with pytest.raises(covey.InputError, match=error):
        covey.Model(report.model).predict(given)


def test_readings_that_can_not_be_trusted_are_marked(report):
    model = covey.Model(report.model)
    with pytest.warns(UserWarning, match="flow"):
        model.predict(np.full((100, 2), [900, 300]))
    [gap] = model.predict(np.full((1, 8, 2), [np.nan, 300]))
    assert gap["prediction"] is None and gap["sensor_fault"]


def test_frames_and_arrays_rehearse_as_their_files_do(report, frames, tmp_path):
    pairs = {k: (x[["flow", "heat"]].to_numpy(), x["state"].to_numpy()) for k, x in frames.items()}
    for fleet in (frames, pairs):
        found = rehearse(tmp_path, fleet)
        assert found.metrics == report.metrics and [x.id for x in found.devices] == [*frames]


def test_ready_windows_are_kept_whole_and_one_table_is_dealt_out(frames, tmp_path):
    frame, order = pd.concat(frames.values()), np.random.default_rng(0).permutation(225)
    windows = frame[["flow", "heat"]].to_numpy().reshape(-1, 8, 2)[order]
    labels = frame["state"].to_numpy()[::8][order]

    found = rehearse(
        tmp_path, (windows, labels), devices=3, split="time", test=(windows[:40], labels[:40])
    )

    assert found.metrics["windows"] == 40 and found.metrics["accuracy"] > 0.9
    assert sum(each.windows + each.held_out for each in found.devices) == 225


def test_names_stay_names_and_bad_tables_are_refused(frames, tmp_path):
    frame = frames["pump-0"]
    named = rehearse(tmp_path, {"../a": frame, 7: frames["pump-1"], "c": frames["pump-2"]})
    assert len(named.devices) == 3
    for fleet, error in (({}, "no devices"), ((np.zeros((9, 2)), [1]), "targets of shape")):
        with pytest.raises(covey.InputError, match=error):
            rehearse(tmp_path, fleet)


def test_a_forecast_takes_only_rows(tmp_path):
    data = {"channels": ["flow"], "target": "flow", "window": 8}
    job = {"name": "flows", "data": data, "model": {"task": "forecast"}}
    for fleet, error in (
        (np.zeros((40, 8, 1)), "can't be given ready cut"),
        ((np.zeros((40, 8, 1)), np.zeros(40)), "can't be given ready cut"),
        ((np.zeros(400), np.zeros(400)), "is a channel"),
    ):
        with pytest.raises(covey.InputError, match=error):
            rehearse(tmp_path, fleet, job)


def test_a_notebook_shows_the_report(report):
    assert html.escape(Path(report.page).read_text()) in report._repr_html_()
