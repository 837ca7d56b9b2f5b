import numpy as np
import pytest
from support.logs import make_job

from covey.algorithms.algorithm import MeanUpdate, ServerState
from covey.algorithms.fedavg import FedAvg
from covey.codec import Codec


class Answers:
    def __init__(self, mean):
        self._mean = np.float32(mean)

    def mean(self):
        return MeanUpdate(self._mean, 1.0)


def broadcast(job, codec, mean_at, rounds, step_bytes):
    """The broadcast copy after each round, from zero, and the last residual."""
    copies, memory = [np.zeros(codec.size, np.float32)], {}
    for _ in range(rounds):
        state = ServerState(job, None, codec, copies[-1], step_bytes, memory)
        step = FedAvg().apply(state, Answers(mean_at(copies[-1])))
        memory = memory | step.memory
        copies.append(copies[-1] + codec.decode(step.payload))
    return np.array(copies[1:]), memory["residual"]


def test_momentum_is_nesterovs_and_leaves_statistics_alone():
    job = make_job("aggregate.momentum=0.5", "aggregate.rate=2")

    copies, _ = broadcast(job, Codec(2, np.array([1])), lambda _: [1, 1], 2, 8)

    assert copies.tolist() == [[3, 1], [6.5, 2]]


def test_with_no_momentum_the_copy_and_the_residual_add_up_to_every_update():
    mean = np.random.default_rng(0).normal(size=300)

    copies, residual = broadcast(
        make_job("aggregate.momentum=0"), Codec(300), lambda _: mean, 9, 40
    )

    assert np.abs(residual).max() > 1
    np.testing.assert_allclose(copies[-1] + residual, 9 * mean, atol=1e-4)


@pytest.mark.parametrize(("step_bytes", "rounds"), [(1200, 3), (150, 20)])
def test_the_default_settles_when_devices_train_to_convergence(step_bytes, rounds):
    best = np.random.default_rng(0).normal(size=300)

    copies, _ = broadcast(make_job(), Codec(300), lambda now: best - now, rounds, step_bytes)

    assert np.linalg.norm(copies[-1] - best) < 0.05 * np.linalg.norm(best)


def test_differences_lose_nothing_of_any_update_though_each_is_coded_from_the_base():
    random, job, codec = np.random.default_rng(0), make_job("aggregate.momentum=0"), Codec(300)
    base, means = random.normal(size=300).astype(np.float32), random.normal(size=(9, 300))
    weights, memory = base, {}
    for mean in means:
        state = ServerState(job, None, codec, weights, 40, memory, base=base)
        step = FedAvg().apply(state, Answers(mean))
        weights, memory = base + codec.decode(step.payload), step.memory

    assert 0 < np.count_nonzero(weights - base) < 60
    np.testing.assert_allclose(weights + memory["residual"], base + means.sum(0), atol=1e-4)
