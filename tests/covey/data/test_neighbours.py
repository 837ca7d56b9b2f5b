import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from covey.data.neighbours import MOST_ROWS, TargetSeries, beside, series_of, with_neighbours
from covey.data.view import MemoryTable, Windows
from covey.errors import GarbageError
from covey.job.data import Data

DATA = Data(channels=("heat", "speed"), target="speed", window=2, stride=1, period=10.0)
OWN = np.array([[[0, 50], [0, 60]]], np.float32)


def series(**readings):
    return TargetSeries(
        np.array([float(k[1:]) for k in readings]), np.array([*readings.values()], "f4")
    )


def further(*near):
    return beside(OWN, np.array([110.0]), near, DATA)[0, :, 2:].tolist()


def test_each_row_has_the_mean_the_lowest_and_the_highest_difference():
    near = (0.75, series(t100=54, t110=56)), (0.25, series(t100=42, t110=68))

    assert further(*near) == [[1, -8, 4], [-1, -4, 8]]


@pytest.mark.parametrize("late", [series(), series(t100=50), series(t100=50, t112=99)])
def test_a_reading_that_is_missing_stale_or_yet_to_come_counts_as_the_devices_own(late):
    assert further((0.5, series(t100=50, t110=64)), (0.5, late)) == [[0, 0, 0], [2, 0, 4]]


def test_a_neighbour_may_sample_at_another_phase():
    assert further((1.0, series(t93=51, t103=62, t113=99))) == [[1, 0, 1], [2, 0, 2]]


def test_training_windows_get_what_live_ones_would():
    values = np.random.default_rng(0).normal(size=(40, 2)).astype(np.float32)
    starts = np.arange(39)
    windows = Windows(MemoryTable(values), starts, 2, (), None, None, 10.0 * (starts + 1))
    own = series_of([windows], DATA)
    near = [(1.0, TargetSeries(own.times[20:], own.values[20:] + 3))]
    picks = np.array([30, 2, 19, 38])

    np.testing.assert_array_equal(own.values, values[:, 1])
    np.testing.assert_array_equal(
        with_neighbours(windows, near, DATA).take(picks),
        beside(windows.take(picks), windows.times[picks], near, DATA),
    )


def test_only_the_newest_readings_are_kept_and_they_travel_exactly():
    count = MOST_ROWS + 50
    kept = TargetSeries.of(
        [TargetSeries(1.7e9 + 0.25 * np.arange(count), np.arange(count, dtype="f4"))]
    )
    back = TargetSeries.unpack(kept.pack())

    assert back.values.tolist() == [*range(50, count)] and (back.times == kept.times).all()


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.binary(max_size=48))
def test_any_bytes_give_finite_readings_in_order_or_are_garbage(content):
    try:
        found = TargetSeries.unpack(zlib.compress(content))
    except GarbageError:
        return
    assert np.isfinite(found.values).all() and (np.diff(found.times) > 0).all()
