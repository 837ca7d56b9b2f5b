"""A log that is cut into daily files gives the windows of the whole."""

import numpy as np
import pytest

from covey.data import FileFollower, scan_windows
from covey.datasets import open_dataset
from covey.job_file import parse_job

DAYS = 12
TIMES = np.datetime64("2026-03-01T00:00") + np.arange(24 * DAYS).astype("m8[h]")
LOADS = np.random.default_rng(0).normal(5, 1, len(TIMES)).round(3)


def job(**more):
    data = {"channels": ["load"], "window": 60, "stride": 1, "sampling_period": 3600} | more
    return parse_job({"name": "homes", "data": data, "model": {"task": "anomaly"}})


def write(path, first_day, days=1):
    rows = slice(24 * first_day, 24 * (first_day + days))
    path.parent.mkdir(exist_ok=True)
    lines = (f"{time},{load}\n" for time, load in zip(TIMES[rows], LOADS[rows], strict=True))
    path.write_text("time,load\n" + "".join(lines))


def whole(first_day=0, days=DAYS):
    loads = LOADS[24 * first_day : 24 * (first_day + days)].astype(np.float32)
    return np.lib.stride_tricks.sliding_window_view(loads, 60).tolist()


def listed(batches):
    return [window for batch in batches for window in batch.windows[:, :, 0].tolist()]


@pytest.mark.parametrize(("absent", "period"), [(None, 3600), (5, 3600), (5, 0)])
def test_training_and_predicting_span_the_files_but_no_gap(absent, period, tmp_path):
    for day in set(range(DAYS)) - {absent}:
        write(tmp_path / f"day-{day}.csv", day)
    expected = whole(0, 5) + whole(6, 6) if absent else whole()

    windows = open_dataset(tmp_path, job(sampling_period=period), held_out=0).train

    assert windows.take(np.arange(len(windows)))[:, :, 0].tolist() == expected
    assert listed(scan_windows(tmp_path, job().data, notes := [])) == expected and notes == []


def test_held_out_windows_share_no_row_with_training(tmp_path):
    for day in range(0, DAYS, 4):
        write(tmp_path / f"day-{day}.csv", day, 4)
    dataset = open_dataset(tmp_path, job(window=8))
    apart = np.abs(dataset.train.starts[:, None] - dataset.held_out.starts)
    assert apart.size and apart.min() >= 8


@pytest.mark.parametrize("history", [1, 4])
def test_each_new_file_is_scored_from_its_first_row(history, tmp_path):
    write(tmp_path / "old.csv", 0, history)
    follower, found = FileFollower(tmp_path, job().data), []
    assert listed(follower.poll(0)) == []
    for day in range(history, DAYS):
        write(tmp_path / f"day-{day}.csv", day)
        follower = FileFollower(tmp_path, job().data, follower.save())
        found += listed(follower.poll(day))
    assert found == whole()[max(0, 24 * history - 59) :]


def test_files_that_come_together_are_scored_in_their_order(tmp_path):
    follower = FileFollower(tmp_path, job().data)
    assert listed(follower.poll(0)) == []
    for day in range(DAYS):
        write(tmp_path / f"day-{day}.csv", day)
    assert listed(follower.poll(1)) == whole()


@pytest.mark.parametrize(("name", "more"), [("{}/log.csv", {}), ("{}.csv", {"labels": "file"})])
def test_other_folders_and_files_that_are_labels_stay_apart(name, more, tmp_path):
    for day in (0, 3):
        write(tmp_path / name.format(day), day, 3)
    assert listed(scan_windows(tmp_path, job(**more).data)) == whole(0, 3) + whole(3, 3)
