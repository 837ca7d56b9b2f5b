"""From logs to a model with `init` or a plain job: no class, rate, unit or error code misleads."""

import csv
import io
import json
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from covey.cli import root
from covey.errors import InputError
from covey.job_file import load_job

JOB = """\
name = "pumps"
[data]
channels = ["x"]
target = "state"
window = 32
[model]
task = "classify"
architecture = "{}"
[train]
rounds = 12
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def covey(line):
    return CliRunner().invoke(root, line.split(), catch_exceptions=False)


def write(path, values, states, step=0.02, name="x", times=None):
    times = np.arange(len(values)) * step if times is None else times
    rows = (f"{t:.4f},{x:.4f},{s}" for t, x, s in zip(times, values, states, strict=True))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("\n".join([f"time,{name},state", *rows]) + "\n", "utf-8")


def levels(seed, *events):
    """Noise around each (state, level, rows) in turn."""
    values = np.concatenate([np.full(rows, float(level)) for _, level, rows in events])
    states = [state for state, _, rows in events for _ in range(rows)]
    return values + np.random.default_rng(seed).normal(0, 0.3, len(values)), states


def tones(path, seed, hertz, seconds=30):
    """Idling at 4 Hz, then running at 8: at twice the rate, running looks just like idling."""
    random, times = np.random.default_rng(seed), np.arange(2 * seconds * hertz) / hertz
    running = times >= seconds
    values = np.sin(2 * np.pi * np.where(running, 8, 4) * times + random.uniform(0, 6))
    states = np.where(running, "running", "idle")
    write(path, values + random.normal(0, 0.05, len(times)), states, times=times)


def rehearse(flags=""):
    return json.loads(covey(f"simulate job.toml logs --out out --json {flags}").stdout)


def predicted(log):
    rows = csv.DictReader(io.StringIO(covey(f"predict out/model.onnx {log}").stdout))
    return [row["prediction"] for row in rows]


def accuracy(log):
    return json.loads(covey(f"evaluate out/model.onnx {log} --json").stdout)["metrics"]["accuracy"]


def metadata(key):
    entries = onnx.load("out/model.onnx").metadata_props
    return json.loads(next(entry.value for entry in entries if entry.key == f"covey.{key}"))


def jams(seed):
    return levels(seed, *[("idle", 0, 600), ("running", 3, 600), ("jam", 6, 100)] * 4)


def test_init_fits_the_window_to_short_events():
    for seed in range(3):
        write(f"logs/{seed}/log.csv", *jams(seed))
    write("new.csv", *jams(9))

    covey("init logs --set model.architecture=mlp --set train.rounds=12")
    rehearse()

    assert load_job(Path("job.toml")).data.window == 64
    assert metadata("classes") == ["idle", "jam", "running"]
    assert Counter(predicted("new.csv"))["jam"] >= 4


def test_a_stray_label_is_named_and_does_not_shorten_the_window():
    for seed in range(3):
        stray = [("idel", 0, 2)] * (seed == 0)
        write(f"logs/{seed}/log.csv", *levels(seed, ("idle", 0, 2000), *stray, ("run", 3, 2000)))

    said = covey("init logs").stderr

    assert load_job(Path("job.toml")).data.window == 128
    assert "idel never lasts 128 rows" in said


def test_a_class_that_gets_no_window_is_named_by_simulate_and_evaluate():
    for seed in range(3):
        write(f"logs/{seed}/log.csv", *jams(seed))
    Path("job.toml").write_text(JOB.format("logistic").replace("32", "128"))

    notes = rehearse()["notes"]

    assert any("jam" in note and "data.window" in note for note in notes)
    assert "no window is labelled jam" in covey("evaluate out/model.onnx logs/0").stderr


def test_a_model_reads_logs_at_any_rate_that_can_show_its_signal():
    for seed in range(3):
        tones(f"logs/{seed}/log.csv", seed, 50)
    Path("job.toml").write_text(JOB.format("mlp"))
    rehearse()

    for hertz in (100, 40, 64, 50, 400):
        tones(f"{hertz}.csv", 9, hertz)
        said = Counter(predicted(f"{hertz}.csv"))
        assert abs(said["idle"] - 93) <= 3 and abs(said["running"] - 93) <= 3, (hertz, said)
    assert metadata("data")["sampling_period"] == 0.02

    tones("slow.csv", 9, 5)
    with pytest.raises(InputError, match=r"data\.sampling_period"):
        covey("evaluate out/model.onnx slow.csv")


@pytest.mark.parametrize("written_by", ["init", "hand"])
def test_devices_at_different_rates_train_one_model(written_by):
    for seed, hertz in enumerate((50, 100, 50, 100, 200)):
        tones(f"logs/{seed}/log.csv", seed, hertz)
    tones("test/slow.csv", 8, 50)
    tones("test/fast.csv", 9, 200)
    if written_by == "init":
        covey("init logs --set model.architecture=mlp --set train.rounds=12 --set data.window=32")
    else:
        Path("job.toml").write_text(JOB.format("mlp"))

    assert rehearse("--test test")["metrics"]["accuracy"] > 0.98


@pytest.mark.parametrize("written_by", ["init", "hand"])
def test_one_channel_is_in_one_unit_on_every_device(written_by):
    def heat(path, seed, unit):
        values, states = levels(seed, ("cool", 20, 800), ("warm", 23, 800))
        write(path, values * 1.8 + 32 if unit == "°F" else values, states, name=f"x ({unit})")

    for seed, unit in enumerate(("°C", "°F", "°C", "°C", "°C")):
        heat(f"logs/{seed}/log.csv", seed, unit)
    heat("logs/0/newer.csv", 7, "°F")
    heat("test/log.csv", 9, "°F")
    if written_by == "init":
        covey("init logs --set model.architecture=logistic --set train.rounds=12")
    else:
        Path("job.toml").write_text(JOB.format("logistic"))

    assert rehearse("--test test")["metrics"]["accuracy"] == 1
    assert metadata("profile")[0] == pytest.approx([21.5], abs=0.1)
    assert accuracy("test") == 1


def test_labels_that_differ_only_in_case_are_one_class():
    for seed, idle in enumerate(("Idle", "idle", "idle")):
        events = (idle, 0, 400), ("RUN", 3, 20), ("run", 3, 380)
        write(f"logs/{seed}/log.csv", *levels(seed, *events))
    write("test/log.csv", *levels(9, ("IDLE", 0, 400), ("Run", 3, 400)))
    Path("job.toml").write_text(JOB.format("logistic"))

    assert rehearse("--test test")["metrics"]["accuracy"] == 1
    assert metadata("classes") == ["idle", "run"]


def test_single_letters_keep_their_case():
    for seed in range(3):
        write(f"logs/{seed}/log.csv", *levels(seed, ("a", 0, 400), ("A", 3, 400)))
    Path("job.toml").write_text(JOB.format("logistic"))

    rehearse()

    assert metadata("classes") == ["A", "a"]


def test_init_takes_an_error_code_for_a_missing_reading():
    def flaky(path, seed):
        values, states = levels(seed, ("low", 0, 1500), ("mid", 1, 1500), ("high", 2, 1500))
        write(path, np.where(np.random.default_rng(seed).random(4500) < 0.03, -999, values), states)

    for seed in range(3):
        flaky(f"logs/{seed}/log.csv", seed)
    flaky("test/log.csv", 9)

    covey("init logs --set model.architecture=mlp --set train.rounds=12")

    assert load_job(Path("job.toml")).data.missing == (-999,)
    assert rehearse("--test test")["metrics"]["accuracy"] > 0.95


def test_init_keeps_the_readings_of_a_sensor_at_its_limit():
    for seed in range(3):
        values, states = levels(seed, ("calm", 0, 1500), ("shaken", 0.5, 1500))
        write(f"logs/{seed}/log.csv", np.clip(np.rint(values * 40000), -32768, 32767), states)

    covey("init logs")

    assert load_job(Path("job.toml")).data.missing == ()


def test_a_machine_that_is_parked_at_weekends_gets_predictions():
    for seed in range(3):
        write(f"logs/{seed}/log.csv", *levels(seed, ("new", 0, 400), ("worn", 3, 400)), step=21600)
    Path("job.toml").write_text(JOB.format("logistic"))
    rehearse()
    quarters = np.arange(10 * 28)
    weekdays = quarters[quarters % 28 < 20] * 21600
    write("parked.csv", *levels(9, ("new", 0, 100), ("worn", 3, 100)), times=weekdays)

    said = predicted("parked.csv")

    assert (len(said), said[0], said[-1]) == (10, "new", "worn")
