import numpy as np
import pytest
from msgspec.structs import replace
from support.logs import make_job

from aggregator.jobs.profiling import checked_profile, take_summary
from covey.profile import Summary, pool
from covey.state.records import MemoryStore, Records

JOB = make_job('model.task="anomaly"')


def summary_of(rows, stillest=()):
    moments = tuple(rows.mean(0).tolist()), tuple(rows.std(0).tolist())
    return Summary(len(rows), 1, *moments, stillest=stillest)


def combine(summaries):
    return checked_profile(pool(summaries), JOB)


def fault_in(summary):
    return take_summary(Records(MemoryStore()), "address", summary, JOB)


def devices(count, seed=0):
    random = np.random.default_rng(seed)
    return [
        random.normal(random.normal([20, -1e5], [2, 300]), [1, 500], (random.integers(50, 200), 2))
        for _ in range(count)
    ]


@pytest.mark.parametrize("count", [1, 2, 3, 20])
@pytest.mark.parametrize("seed", range(5))
def test_it_equals_the_moments_of_all_the_rows(count, seed):
    parts = devices(count, seed)

    profile = combine([summary_of(rows) for rows in parts])

    np.testing.assert_allclose(profile.mean, np.concatenate(parts).mean(0), rtol=1e-6)
    np.testing.assert_allclose(profile.scale, np.concatenate(parts).std(0), rtol=1e-6)


@pytest.mark.parametrize("count", [1, 2, 3, 20])
@pytest.mark.parametrize("rows", [slice(None), slice(1)])
@pytest.mark.parametrize("value", [1e9, -3e20, 65535])
def test_a_device_with_absurd_values_is_left_out_of_that_channel_only(count, rows, value):
    *sane, odd = devices(count + 1)
    odd[rows, 0] = value

    profile = combine([summary_of(each) for each in (odd, *sane)])

    expected = np.concatenate(sane)[:, 0].std(), np.concatenate([*sane, odd])[:, 1].std()
    np.testing.assert_allclose(profile.scale, expected, rtol=1e-6)


@pytest.mark.parametrize("level", [0.0, 518.67, 1e9])
def test_a_constant_channel_does_not_magnify_rounding_noise(level):
    parts = devices(3)
    for rows in parts:
        rows[:, 0] = level

    profile = combine([summary_of(rows) for rows in parts])

    assert profile.mean[0] == pytest.approx(level)
    assert np.spacing(np.float32(level)) / profile.scale[0] < 1e-3


def test_a_channel_that_moves_on_only_one_device_keeps_its_spread():
    parts = devices(8)
    for rows in parts[1:]:
        rows[:, 0] = 0

    profile = combine([summary_of(rows) for rows in parts])

    assert profile.scale[0] == pytest.approx(np.concatenate(parts)[:, 0].std())


def test_one_stuck_sensor_does_not_make_stillness_usual():
    runs = [(3, 0), (4, 0), (0, 0), (2, 9)]

    profile = combine(list(map(summary_of, devices(4), runs)))

    assert profile.stillest == (4, 0)


@pytest.mark.parametrize(
    "change",
    [
        {"mean": (1.0,)},
        {"std": (1.0, np.nan)},
        {"train": 0},
        {"stillest": (1,)},
        {"stillest": (1, -1)},
    ],
)
def test_a_senseless_summary_is_refused(change):
    sound = summary_of(devices(1)[0])

    assert not fault_in(sound)
    assert "Check its logs" in fault_in(replace(sound, **change))
