import itertools

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from covey.data import Windows
from covey.data.view import MemoryTable
from covey.job.data import Data
from covey.profile import Profile
from covey.sensors import SensorWatch, Stillness, stillest

DATA = Data(channels=("flow", "valve", "mains"), window=8, stride=4)
PROFILE = Profile((10, 0.5, 230), (1, 0.5, 1), stillest=(2, 300, 0))


def sound_rows(count):
    flow = np.random.default_rng(0).normal(10, 1, count)
    return np.c_[flow, np.arange(count) // 300 % 2, np.full(count, 230)].astype(np.float32)


def fault_after(rows, absent=()):
    watch = SensorWatch(DATA)
    for window in sliding_window_view(rows, 8, 0)[::4].transpose(0, 2, 1):
        watch.add(window[None])
    return str(watch.fault(PROFILE, absent) or "")


@pytest.mark.parametrize("seed", range(10))
def test_runs_of_equal_readings_are_counted_across_any_batches(seed):
    random = np.random.default_rng(seed)
    rows = (random.random((300, 3)) < [0.5, 0.1, 0.01]).cumsum(0).astype(np.float32)
    stillness = Stillness(3)

    for batch in np.split(rows, np.unique(random.integers(1, 300, 40))):
        stillness.add(batch)

    runs = [[len(list(run)) for _, run in itertools.groupby(column)] for column in rows.T]
    assert stillness.longest.tolist() == [max(each) for each in runs]
    assert stillness.current.tolist() == [each[-1] for each in runs]


def test_logs_show_how_still_each_channel_can_be():
    windows = Windows(MemoryTable(sound_rows(1000)), np.arange(0, 993, 4), 8, (), None)

    assert stillest(windows, DATA) == (1, 300, 0)


@pytest.mark.parametrize(
    ("rows", "channel", "value", "words"),
    [
        (120, 0, 10, '"flow" is stuck'),
        (3100, 1, 1, '"valve" is stuck'),
        (40, 0, -999, '"flow" is out of range'),
        (40, 2, 0, '"mains" is out of range'),
    ],
)
def test_a_broken_sensor_is_named_until_it_is_mended(rows, channel, value, words):
    stream = sound_rows(4000)
    stream[-rows:, channel] = value

    assert words in fault_after(stream)
    assert not fault_after(np.concatenate([stream, sound_rows(40)]))


def test_a_spike_a_shift_a_resting_valve_and_a_constant_are_not_faults():
    stream = sound_rows(2000)
    stream[:, 1], stream[:, 0] = 1, stream[:, 0] + 10
    stream[-10:, 0] = 1e9

    assert fault_after(stream) == ""


def test_an_absent_sensor_is_named():
    assert '"valve" is absent' in fault_after(sound_rows(100), ["valve"])
