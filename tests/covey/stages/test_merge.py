import numpy as np
import pytest

from covey.codec import Codec, to_bytes
from covey.stages.merge import RunningSum, merge
from covey.wire.answers import Update


def update(values, examples=10, loss=1.0):
    return Update(1, examples, loss, to_bytes(np.array(values, np.float32)))


def test_the_mean_is_weighted_by_examples():
    merged = merge(lambda: [update([1, 0], 30, loss=2), update([0, 1], 10, loss=6)], Codec(2))
    assert (merged.mean.tolist(), merged.loss, merged.capped) == ([0.75, 0.25], 3, [False, False])


def test_an_absurd_example_count_is_capped_at_ten_times_the_usual():
    merged = merge(lambda: [update([1, 0]), update([1, 0]), update([0, 1], 10**15)], Codec(2))
    assert merged.mean.tolist() == pytest.approx([2 / 12, 10 / 12])
    assert merged.capped == [False, False, True]


def test_an_outsized_update_is_shrunk_to_ten_times_the_usual():
    merged = merge(lambda: [update([1, 0]), update([1, 0]), update([0, 900])], Codec(2))
    assert merged.mean.tolist() == pytest.approx([2 / 3, 10 / 3])


@pytest.mark.parametrize(
    ("usual", "own", "outsized"),
    [
        (1, update([0, 50]), True),
        (1, update([0, 50], loss=20), False),
        (1, update([0, 50], examples=90), False),
        (1, update([0, 500], examples=10**9), True),
        (1e-4, update([0, 0.5]), False),
    ],
)
def test_a_long_update_is_outsized_only_without_a_cause(usual, own, outsized):
    merged = merge(lambda: [update([usual, 0]), update([usual, 0]), own], Codec(2))
    assert merged.capped[2] and merged.outsized == [False, False, outsized]


@pytest.mark.parametrize(
    "bad",
    [
        update([np.nan, 0]),
        update([np.inf, 0]),
        update([1, 2, 3]),
        update([1e30, 0]),
        update([1, 0], examples=0),
        update([1, 0], loss=float("nan")),
    ],
)
def test_an_unsound_update_has_a_fault(bad):
    running = RunningSum(Codec(2))
    assert running.take("bad", bad)
    assert not running.take("sound", update([1, 0], examples=3))
    assert running.is_of(["sound"]) and running.total.total().tolist() == [3, 0]


def test_a_running_sum_gives_the_same_bits_in_any_order_as_reading_the_updates_again():
    random, codec = np.random.default_rng(0), Codec(500, np.arange(490, 500))
    changes = random.normal(0, 0.01, (40, 500)).astype(np.float32)
    sizes = random.choice([100, 400, 2000], 40)
    updates = [
        Update(0, int(random.integers(20, 99)), random.random(), codec.encode(change, size))
        for change, size in zip(changes, sizes, strict=True)
    ]
    again = merge(lambda: updates, codec)
    totals = set()
    for _ in range(5):
        running = RunningSum(codec)
        for index in random.permutation(40).tolist():
            running.take(index, updates[index])
        assert running.is_of(range(40)) and not running.is_of(range(39))
        merged = merge(lambda: pytest.fail("it read them"), codec, running=running)
        assert (merged.mean.tobytes(), merged.loss) == (again.mean.tobytes(), again.loss)
        totals.add(running.total.total().tobytes())
    assert len(totals) == 1
