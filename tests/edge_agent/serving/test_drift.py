import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from covey.data import Windows
from covey.data.view import MemoryTable
from covey.job.data import Data
from covey.profile import Profile
from edge_agent.serving.drift import DriftWatch, usual_in

DATA = Data(channels=("flow", "heat"), window=16, stride=4)


def rows(random, count, level=0.0, spread=1.0):
    return np.c_[random.normal(level, spread, count), np.full(count, 7)].astype(np.float32)


def verdicts(random, stream):
    """The device has two known states, and its windows come in batches of any size."""
    known = np.concatenate([rows(random, 4000), rows(random, 500, 5, 2)])
    history = Windows(MemoryTable(known), np.arange(0, len(known) - 16, 4), 16, (), None)
    usual, watch = usual_in(history, Profile((0, 7), (2, 1)), "1"), DriftWatch(DATA)
    windows = sliding_window_view(stream, 16, 0)[::4].transpose(0, 2, 1)
    said = [""]
    for batch in np.split(windows, np.unique(random.integers(1, len(windows), len(windows) // 5))):
        watch.add(batch)
        if (verdict := str(watch.verdict(usual) or "")) != said[-1]:
            said.append(verdict)
    return said[1:]


@pytest.mark.parametrize("seed", range(5))
def test_a_long_stay_in_a_known_state_and_a_short_upset_are_not_drift(seed):
    random = np.random.default_rng(seed)
    parts = rows(random, 3000, 5, 2), rows(random, 100, 30), rows(random, 3000)

    assert verdicts(random, np.concatenate(parts)) == []


@pytest.mark.parametrize(
    ("level", "spread", "words"),
    [
        (9, 1, "reads higher"),
        (-3, 1, "reads lower"),
        (2, 4, "varies more"),
        (0, 0.1, "varies less"),
    ],
)
def test_a_lasting_shift_is_named_once_and_ends_with_it(level, spread, words):
    random = np.random.default_rng(0)
    parts = rows(random, 500), rows(random, 2000, level, spread), rows(random, 500)

    said = verdicts(random, np.concatenate(parts))

    assert said == [f'"flow" {words} than when its release trained', ""]
