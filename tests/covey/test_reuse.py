import numpy as np
import pytest

from covey.memo import Memo


@pytest.fixture
def doubled():
    @reusable
    def doubled(vector):
        doubled.calls += 1
        return 2 * vector

    doubled.calls = 0
    return doubled


def frozen(*values):
    return np.frombuffer(np.float32(values).tobytes(), np.float32)


def test_a_result_is_shared_only_while_a_memo_is_in_force(doubled):
    with Memo().in_force():
        results = [doubled(frozen(value)) for value in (1, 1, 3)]
    doubled(frozen(1))

    assert [each.tolist() for each in results] == [[2], [2], [6]]
    assert doubled.calls == 3 and not results[0].flags.writeable


def test_an_array_that_could_change_or_is_only_a_part_is_never_looked_up(doubled):
    vector, pair = np.ones(1, np.float32), frozen(1, 2)
    with Memo().in_force():
        doubled(vector)
        vector += 1
        assert doubled(vector).tolist() == [4]
        assert [doubled(part).tolist() for part in (pair, pair[:1], pair[::-1])] == [
            [2, 4],
            [2],
            [4, 2],
        ]


def test_old_results_are_forgotten(doubled):
    with Memo().in_force():
        for value in [*range(1000), 999, 0]:
            doubled(frozen(value))
    assert doubled.calls == 1001
