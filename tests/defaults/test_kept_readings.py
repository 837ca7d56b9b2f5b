"""Readings are kept through faults, overwritten files, damage and a full store, or are counted."""

import json
import os

import numpy as np
import pytest
from log_samples import append, everything, job_for, write

from covey import data
from covey.datasets import example_spec
from covey.errors import CoveyError

NOISE = np.random.default_rng(0).normal(size=40_000).round(4).tolist()


def view(logs, store, task="classify", **settings):
    keys = {"target": "state", "window": 10, "stride": 10} | settings
    dataset = data.Dataset(logs, example_spec(job_for(task, **keys)), store)
    dataset.refresh()
    return dataset


def classes(dataset):
    return dataset.summary().classes


def save(path, rows, label, start=0, scale=1):
    """Each save is later than the last, however coarse the file system's clock."""
    modified = path.stat().st_mtime + 1 if path.exists() else 1
    lines = (f"{start + at},{NOISE[n] * scale},{label}" for at, n in enumerate(rows))
    os.utime(write(path, "time,x,state", *lines), (modified, modified))
    return path


def publish(store, rows, faulty=False, shift=0, padding=0, **fields):
    noise = np.random.default_rng(rows[0]).bytes
    records = (
        {"time": n, "x": NOISE[n], "y": NOISE[-n] + shift, "pad": noise(padding).hex(), **fields}
        for n in rows
    )
    data.open_store(store).add_payloads(
        [data.Payload("pump", json.dumps(each).encode(), 1.7e9, faulty) for each in records]
    )


def test_labelled_readings_from_a_sensor_fault_are_trained_on(tmp_path):
    publish(tmp_path, range(200), state="run")
    publish(tmp_path, range(200, 300), faulty=True, shift=900, state="overheat")

    assert classes(view(None, tmp_path, channels=["x", "y"])) == {"overheat": 10, "run": 20}


def test_unlabelled_ones_are_trained_on_once_the_job_leaves_out_the_faulty_channel(tmp_path):
    publish(tmp_path, range(200))
    publish(tmp_path, range(200, 300), faulty=True, shift=900)

    both = view(None, tmp_path, "anomaly", channels=["x", "y"])

    assert sum(map(len, both.rows())) == 300
    assert len(both.train) == 20 and everything(both.train).max() < 9
    assert len(view(None, tmp_path, "anomaly", channels=["x"]).train) == 30


def test_units_that_take_turns_on_a_topic_each_give_their_windows(tmp_path):
    _one_run = data.open_store(tmp_path)
    for n in range(0, 100, 2):
        for unit in (1, 2):
            publish(tmp_path, range(n, n + 2), unit=unit, state="run")

    assert classes(view(None, tmp_path, group="unit")) == {"run": 20}


def test_a_new_recording_saved_over_a_log_keeps_the_one_before(tmp_path):
    log, store = tmp_path / "logs/log.csv", tmp_path / "store"
    for run, label in enumerate("abc"):
        view(save(log, range(200 * run, 200 * run + 200), label).parent, store).close()

    for edit in ({}, {"missing": [-9]}):
        assert classes(view(log.parent, store, **edit)) == {"a": 20, "b": 20, "c": 20}


@pytest.mark.parametrize("start", [0, 1_736_035_200])
@pytest.mark.parametrize(
    ("edit", "windows"),
    [
        ({"rows": range(400)}, 40),
        ({"rows": range(400), "scale": 9.81}, 40),
        ({"rows": range(100)}, 10),
        ({"rows": [*range(150), *range(250, 400)]}, 30),
    ],
)
def test_an_edit_replaces_what_it_revises(tmp_path, start, edit, windows):
    log, store = tmp_path / "logs/log.csv", tmp_path / "store"
    view(save(log, range(400), "wrong", start).parent, store).close()

    save(log, label="right", start=start, **edit)

    assert classes(view(log.parent, store)) == {"right": windows}


def test_an_export_of_the_last_hours_that_is_saved_again_keeps_the_hours_before(tmp_path):
    log, store = tmp_path / "logs/log.csv", tmp_path / "store"
    for first in range(0, 300, 75):
        save(log, range(first, first + 275), "run", 1_736_035_200 + first)
        view(log.parent, store).close()

    assert classes(view(log.parent, store)) == {"run": 50}


def test_labels_outlive_their_side_file_and_stay_with_their_recording(tmp_path):
    log, store, keys = tmp_path / "logs/log.csv", tmp_path / "store", {"labels": "labels.csv"}
    for run, label in enumerate(["idle", "running"]):
        save(log, range(200 * run, 200 * run + 200), "")
        write(log.with_name("labels.csv"), "start,end,label", f"0,199,{label}")
        view(log.parent, store, **keys).close()
    for each in log.parent.iterdir():
        each.unlink()

    assert classes(view(log.parent, store, **keys)) == {"idle": 20, "running": 20}


def test_a_log_that_turns_unreadable_keeps_the_rows_that_it_gave(tmp_path):
    log, store = save(tmp_path / "logs/log.csv", range(200), "run"), tmp_path / "store"
    dataset = view(log.parent, store)

    append(log, "".join(f"{n},0,label {n}\n" for n in range(200, 1400)))
    dataset.refresh()

    assert classes(dataset) == {"run": 20} and "different labels" in dataset.notes[0]
    log.unlink()
    assert classes(view(log.parent, store, missing=[-9])) == {"run": 20}


def test_a_topic_with_too_many_labels_loses_no_row_and_says_so(tmp_path):
    publish(tmp_path, range(300), state="run")
    records = ({"time": n, "x": NOISE[n], "state": f"s{n}"} for n in range(300, 10_310))
    data.open_store(tmp_path).add_payloads(
        [data.Payload("pump", json.dumps(each).encode(), 1.7e9) for each in records]
    )

    dataset = view(None, tmp_path)

    assert sum(map(len, dataset.rows())) == 10_310
    assert any("different labels" in note for note in dataset.notes)


@pytest.mark.parametrize(("task", "labels"), [("classify", "ab"), ("regress", (1, 2))])
@pytest.mark.parametrize("refreshed", [True, False])
def test_a_full_store_drops_unlabelled_readings_first_and_counts_them(
    tmp_path, task, labels, refreshed
):
    dataset = view(None, tmp_path, task, store_mb=1)
    for at, label in enumerate(labels):
        publish(tmp_path, range(1500 * at, 1500 * at + 1500), padding=200, state=label)
    for start in range(3000, 9000, 1000):
        publish(tmp_path, range(start, start + 1000), padding=200)
        if refreshed:
            dataset.refresh()
    dataset.close()

    rebuilt = view(None, tmp_path, task, store_mb=1, missing=[-9])

    lost = 9000 - sum(map(len, rebuilt.rows()))
    assert len(rebuilt.train) == 300 and lost > 4000
    assert (rebuilt.dropped.removed, rebuilt.dropped.labelled) == (lost, 0)
    assert f"{lost:,} readings were removed" in rebuilt.notes[0]
    assert [notice.count for notice in rebuilt.notices] == [lost]


def test_a_full_view_drops_unlabelled_rows_first_and_counts_them(tmp_path):
    lines = (f"{n},{n},{'run' if n < 36_000 else ''}" for n in range(100_000))

    dataset = view(write(tmp_path / "log.csv", "time,x,state", *lines), tmp_path / "s", store_mb=1)

    assert classes(dataset) == {"run": 3600}
    assert dataset.dropped.unused == 100_000 - sum(map(len, dataset.rows())) > 0


@pytest.mark.parametrize("page", [1, 60])
def test_a_damaged_store_keeps_what_can_be_read_and_goes_on(tmp_path, page):
    publish(tmp_path, range(4000), padding=100, state="run")
    with (tmp_path / "readings.db").open("r+b") as file:
        file.seek(4096 * page)
        file.write(b"\xff" * 4096)

    for _ in range(2):
        try:
            dataset = view(None, tmp_path)
        except CoveyError as error:
            assert "malformed" in error.cause
    publish(tmp_path, range(5000, 5100), state="stop")
    dataset.refresh()

    assert classes(dataset)["stop"] == 10 and 340 < classes(dataset)["run"] <= 400
