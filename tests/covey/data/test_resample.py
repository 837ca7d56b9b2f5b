import numpy as np
import pandas as pd
import pytest
from log_samples import everything, job_for, write

from covey.data import scan_windows
from covey.datasets import open_dataset
from covey.errors import InputError
from covey.logs import sorting, text


def rows_of(tmp_path, *lines, **data):
    job = job_for(**{"window": 1, "stride": 1, **data})
    return everything(open_dataset(write(tmp_path / "log", *lines), job).train)[:, 0].tolist()


def test_jitter_and_a_dropped_row_do_not_end_a_recording(tmp_path):
    lines = ["time,x", "0,0", "1.1,1", "1.9,2", "4,4", "5.05,5"]

    assert rows_of(tmp_path, *lines, window=5) == [[0]]


def test_a_repeated_or_late_row_is_dropped(tmp_path):
    lines = [f"{n},{n}" for n in range(20)]

    rows = rows_of(tmp_path, "time,x", *lines[:9], "8,99", "7,7", *lines[9:])

    assert rows == [[n] for n in range(20)]


def test_rows_that_share_a_tick_of_a_coarse_clock_are_all_kept(tmp_path):
    rows = rows_of(tmp_path, "time,x", *(f"{n // 10},{n}" for n in range(40)))

    assert rows == [[n] for n in range(40)]


def test_a_missing_reading_is_held_but_not_for_ever(tmp_path):
    lines = [f"{n},{n},{'' if n == 2 or 10 <= n < 20 else -n}" for n in range(22)]

    rows = dict(rows_of(tmp_path, "time,x,y", *lines, channels=["x", "y"]))

    assert (rows[2], rows[14], rows[20]) == (-1, -9, -20)
    assert set(range(22)) - set(rows) == set(range(15, 20))


def test_a_slow_channel_is_read_off_at_each_reading_of_the_fastest(tmp_path):
    readings = [(n, "x", n) for n in range(60)] + [(n + 0.5, "y", n) for n in range(0, 60, 20)]
    lines = [f"{time},{name},{value}" for time, name, value in sorted(readings)]

    rows = rows_of(tmp_path, "time,sensor,value", *lines, channels=["y", "x"])

    assert rows == [[(n - 1) // 20 * 20, n] for n in range(1, 60)]


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("order", ["by sensor", "by time", "newest first"])
def test_long_form_is_widened_as_pandas_pivots_it(tmp_path, monkeypatch, order, on_disk):
    if on_disk:
        monkeypatch.setattr(sorting, "_MEMORY_BYTES", 100)
        monkeypatch.setattr(text, "BLOCK_BYTES", 1000)
    table = pd.DataFrame({"tag": np.repeat(["a", "other", "b"], 80), "time": [*range(80)] * 3})
    table["reading"] = np.random.default_rng(0).integers(100, size=240)
    if order != "by sensor":
        table = table.sort_values("time", ascending=order == "by time", kind="stable")

    rows = rows_of(tmp_path, table.to_csv(index=False), channels=["a", "b"])

    assert rows == table.pivot(index="time", columns="tag")["reading"][["a", "b"]].values.tolist()


def test_long_form_with_several_values_to_a_sensor(tmp_path):
    lines = ["time,sensor,x,y", "0,accel,1,2", "0,gyro,3,4", "1,accel,5,6", "1,gyro,7,8"]

    assert rows_of(tmp_path, *lines, channels=["accel.y", "gyro x"]) == [[2, 3], [6, 7]]


def test_a_log_written_newest_first_is_turned_round(tmp_path):
    assert rows_of(tmp_path, "time,x", "3,3", "2,2", "1,1") == [[1], [2], [3]]


def test_groups_that_take_turns_are_gathered(tmp_path):
    lines = [f"{n},{unit},{n + 10 * unit}" for n in range(6) for unit in (2, 1)]

    assert rows_of(tmp_path, "time,unit,x", *lines, group="unit", window=6) == [[20], [10]]


@pytest.mark.parametrize("period", [0.05, 0.1, 0.4])
def test_a_period_resamples_as_pandas_does(tmp_path, monkeypatch, period):
    monkeypatch.setattr(text, "BLOCK_BYTES", 3000)
    rng = np.random.default_rng(0)
    ticks = np.delete(np.arange(400), [50, 51, 300])
    values = rng.integers(100, size=len(ticks))
    jitter = rng.uniform(-0.01, 0.01, len(ticks))
    lines = [f"{1.7e9 + t / 10 + j:.3f},{v}" for t, j, v in zip(ticks, jitter, values, strict=True)]

    rows = rows_of(tmp_path, "time,x", *lines, period=period)

    series = pd.Series(values, pd.to_timedelta(ticks * 100, "ms"))
    expected = series.resample(f"{round(period * 1000)}ms").mean().ffill()
    np.testing.assert_allclose(np.ravel(rows), expected, rtol=1e-6)


def test_a_period_in_the_wrong_unit_is_refused(tmp_path):
    with pytest.raises(InputError, match="is in seconds"):
        rows_of(tmp_path, "time,x", "0,1", "3600,2", period=0.001)


def test_a_stated_gap_replaces_the_usual_one(tmp_path):
    path = write(tmp_path / "log", "time,x", *(f"{t},{t}" for t in (0, 1, 2, 4, 5, 6, 60)))

    def last_times(gap):
        (batch,) = scan_windows(path, job_for(window=3, stride=1, gap=gap).data)
        return batch.times

    assert last_times(None) == (2, 4, 5, 6)
    assert last_times(1.5) == (2, 6)
    assert last_times(100) == (2, 4, 5, 6, 60)


def test_a_channel_keeps_to_its_first_unit(tmp_path):
    lines = ["time,x", "0,980 mA", "1,1.02 A", "2,990.0mA", "3,995"]

    assert rows_of(tmp_path, *lines) == [[980], [1020], [990], [995]]


def test_in_long_form_each_sensor_has_its_own_unit(tmp_path):
    lines = ["time,sensor,value", "0,a,1 V", "0,b,2 mA", "1,a,3 V", "1,b,4 mA"]

    assert rows_of(tmp_path, *lines, channels=["a", "b"]) == [[1, 2], [3, 4]]
