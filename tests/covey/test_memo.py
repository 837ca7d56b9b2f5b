import numpy as np
import pytest

from covey.memo import NO_MEMO
from simulations.engine.shortcuts import SharedMemo


@pytest.fixture
def doubled():
    def doubled(vector):
        doubled.calls += 1
        return 2 * vector

    doubled.calls = 0
    return doubled


def frozen(*values):
    return np.frombuffer(np.float32(values).tobytes(), np.float32)


def test_a_result_is_shared_only_through_a_shared_memo(doubled):
    memo = SharedMemo()
    results = [memo(doubled, frozen(value)) for value in (1, 1, 3)]

    assert [each.tolist() for each in results] == [[2], [2], [6]]
    assert doubled.calls == 2 and not results[0].flags.writeable


def test_the_default_memo_remembers_nothing(doubled):
    vector = frozen(1)

    assert [NO_MEMO(doubled, vector).tolist() for _ in range(2)] == [[2], [2]]
    assert doubled.calls == 2


def test_an_array_that_could_change_or_is_only_a_part_is_never_looked_up(doubled):
    memo, vector, pair = SharedMemo(), np.ones(1, np.float32), frozen(1, 2)
    memo(doubled, vector)
    vector += 1
    assert memo(doubled, vector).tolist() == [4]
    parts = pair, pair[:1], pair[::-1]
    assert [memo(doubled, part).tolist() for part in parts] == [[2, 4], [2], [4, 2]]


def test_old_results_are_forgotten(doubled):
    memo = SharedMemo()
    for value in [*range(1000), 999, 0]:
        memo(doubled, frozen(value))
    assert doubled.calls == 1001
