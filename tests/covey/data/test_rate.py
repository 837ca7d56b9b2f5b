import msgspec
import numpy as np
import pytest

from covey.data.rate import RateMatcher
from covey.data.rows import join, row_type


def rows_at(times, values=None):
    rows = np.zeros(len(times), row_type(1))
    rows["time"], rows["row"], rows["target"] = times, np.arange(len(times)), np.nan
    rows["values"][:, 0] = np.sin(times) if values is None else values
    rows["first"][0] = True
    return rows


def matched(rows, period, cuts=()):
    matcher, given = RateMatcher(period), [rows[:0]]
    for batch in np.split(rows.copy(), cuts):
        given += matcher.match(batch, 1e9)
        matcher = msgspec.msgpack.decode(msgspec.msgpack.encode(matcher), type=RateMatcher)
    return join(*given)


@pytest.mark.parametrize("hertz", [12.5, 25, 40, 64, 100, 128, 1000])
def test_a_signal_comes_out_as_if_it_had_been_sampled_at_the_models_rate(hertz):
    rows = matched(rows_at(np.arange(20 * hertz) / hertz), 0.02)[20:]

    assert np.diff(rows["time"]) == pytest.approx(0.02, rel=0.01)
    delay = max(0, 0.02 - 1 / hertz) / 2  # A row is the mean of the period that it ends.
    assert rows["values"][:, 0] == pytest.approx(np.sin(rows["time"] - delay), abs=2e-3)
    assert not rows["first"].any()


def test_a_tone_that_the_model_cannot_hear_is_damped_and_not_folded_down():
    times = np.arange(4000) / 400

    rows = matched(rows_at(times, np.sin(2 * np.pi * 55 * times)), 0.02)

    assert np.abs(rows["values"][20:]).max() < 0.1


CLOCKS = {
    "jitter": lambda times, random: times + random.uniform(-0.3, 0.3, len(times)) * times[1],
    "whole seconds": lambda times, random: np.floor(times + random.random()),
    "packets": lambda times, random: times[np.arange(len(times)) // 10 * 10],
    "milliseconds": lambda times, random: times.round(3),
}


@pytest.mark.parametrize("clock", CLOCKS)
def test_a_poor_clock_changes_no_row_at_the_right_rate_and_hides_no_wrong_one(clock):
    for seed in range(20):
        random = np.random.default_rng(seed)
        same, twice = (rows_at(CLOCKS[clock](np.arange(20000) / hz, random)) for hz in (300, 600))

        assert np.array_equal(matched(same, 1 / 300)["values"], same["values"])
        assert len(matched(twice, 1 / 300)) == pytest.approx(10000, rel=0.12)


def test_a_logger_may_change_its_rate():
    times = np.r_[np.arange(1000) / 50, 20 + np.arange(2000) / 100]

    rows = matched(rows_at(times), 0.02)

    assert np.diff(rows["time"][rows["time"] > 23]) == pytest.approx(0.02)


def test_a_sparse_target_survives_thinning():
    rows = rows_at(np.arange(1000) / 200)
    rows["target"][101::100] = np.arange(9)

    targets = matched(rows, 0.02)["target"]

    assert targets[np.isfinite(targets)].tolist() == list(range(9))


@pytest.mark.parametrize("seed", range(40))
def test_rows_do_not_depend_on_how_they_are_batched(seed):
    random = np.random.default_rng(seed)
    steps = np.repeat(random.choice([0.003, 0.01, 0.02, 0.031, 0.2], 3), 400)
    rows = rows_at(np.cumsum(steps * random.uniform(0.9, 1.1, 1200)), random.normal(size=1200))
    rows["first"][random.integers(0, 1200, 5)] = True

    whole = matched(rows, 0.02)
    pieces = matched(rows, 0.02, np.unique(random.integers(1, 1200, 300)))

    for field in ("time", "row", "first", "values"):
        np.testing.assert_allclose(pieces[field], whole[field], atol=1e-6)
