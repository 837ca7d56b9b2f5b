import numpy as np

from simulations.engine import shortcuts
from simulations.engine.shortcuts import RememberingPredictor, SharedMemo

WINDOWS = np.arange(24, dtype=np.float32).reshape(4, 3, 2)


def test_each_row_is_computed_once_for_the_same_arguments():
    asked, memo = [], SharedMemo()

    def multiples(keys, factor):
        asked.append(keys.tolist())
        return np.outer(keys, [1, factor])

    assert memo.rows(multiples, np.array([3, 5]), 10).tolist() == [[3, 30], [5, 50]]
    assert memo.rows(multiples, np.array([5, 4, 3]), 10).tolist() == [[5, 50], [4, 40], [3, 30]]
    assert memo.rows(multiples, np.array([5]), 2).tolist() == [[5, 10]]
    assert asked == [[3, 5], [4], [5]]


def by_place(batches):
    """A model whose outputs depend on the place in the batch, as their last bit may."""

    def model(windows):
        batches.append(len(windows))
        return windows.sum(1) + np.arange(len(windows))[:, None] / len(windows)

    return model


def test_a_window_is_scored_again_only_in_another_place_or_size_of_batch():
    batches = []
    ours, oracle = RememberingPredictor(by_place(batches), {}), by_place([])
    for picks in ([0, 1], [2, 3], [0, 3], [2, 1], [1, 0], [0, 1, 2], [0, 1, 2]):
        assert ours(WINDOWS[picks]).tolist() == oracle(WINDOWS[picks]).tolist()
    assert batches == [2, 2, 2, 3]


def test_with_no_room_left_every_window_is_scored(monkeypatch):
    monkeypatch.setattr(shortcuts, "_MAX_BYTES", WINDOWS[:2].nbytes)
    batches, ids = [], {}
    ours = RememberingPredictor(by_place(batches), ids)
    for picks in ([0, 1], [2, 3], [2, 3]):
        assert ours(WINDOWS[picks]).tolist() == by_place([])(WINDOWS[picks]).tolist()
    assert (batches, len(ids)) == ([2, 2, 2], 2)
