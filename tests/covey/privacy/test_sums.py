"""The graph's sizes, and each thing that is turned into numbers that add up."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import hypergeom
from support.logs import make_job

from covey.algorithms.algorithm import Change
from covey.codec import Codec
from covey.privacy import names
from covey.privacy.graph import graph_for
from covey.privacy.log_histogram import LOG_BINS, log_histogram, typical_size
from covey.privacy.masks import MaskedVector
from covey.privacy.projection import Projection
from covey.stages import DeviceStages
from covey.state.records import MemoryStore, Records
from covey.wire.envelope import Signer
from covey.wire.instructions import Mask, Train


def failures(size, degree, threshold, corrupt, dropouts):
    spies, lost = math.ceil(corrupt * size), math.ceil(dropouts * size)
    spied = hypergeom.sf(threshold - 1, size - 1, spies, degree)
    cut = hypergeom.pmf(degree // 2, size, spies + lost, degree // 2)
    return size * (spied + cut), size * hypergeom.cdf(
        threshold - 1, size - 1, size - 1 - lost, degree
    )


@pytest.mark.parametrize("size", [100, 1000, 20_000])
@pytest.mark.parametrize("shares", [(0.05, 0.3), (0.2, 0.1)])
def test_the_degree_is_the_least_that_keeps_both_failures_under_the_bound(size, shares):
    graph = graph_for(size, *shares)
    assert max(failures(size, graph.degree, graph.threshold, *shares)) < 2**-40
    fewer = graph.degree - 2
    assert all(max(failures(size, fewer, t, *shares)) >= 2**-40 for t in range(1, fewer + 1))


def test_eight_devices_are_all_neighbours_and_may_lose_three():
    graph = graph_for(8, 0.05, 0.3)
    assert (graph.degree, graph.threshold) == (7, 4)


def test_names_are_recovered_with_their_sums_or_not_at_all():
    random, outcomes = np.random.default_rng(0), set()
    for count in (1, 7, 30, 45, 60, 200):
        pool = [f"état\0{index}" for index in range(count)]
        devices = [
            {n: int(random.integers(500)) for n in pool if random.random() < 0.5} for _ in range(9)
        ]
        truth = {n: sum(d.get(n, 0) for d in devices) for n in pool if any(n in d for d in devices)}
        small, large = (
            names.recover(sum(names.tabulate(d, t) for d in devices), t) for t in (0, 1)
        )
        assert small in (None, truth) and large == truth
        outcomes.add(small is None)
    assert outcomes == {True, False}


def test_the_largest_table_holds_the_most_classes():
    classes = dict.fromkeys((f"class {index}" for index in range(1000)), 2)
    assert names.recover(names.tabulate(classes, 2), 2) == classes


def test_sizes_pool_exactly_and_an_absurd_one_is_left_out():
    sizes = np.array([0.7, 1.1, 3.0, 2.2, 0.05])
    counts = log_histogram(np.r_[sizes, 1e9]).sum(0)
    assert typical_size(counts) == pytest.approx(np.sqrt((sizes**2).mean()))


def test_a_size_shows_through_noise_or_is_said_not_to():
    random = np.random.default_rng(0)
    counts = log_histogram(300 * random.lognormal(0, 0.3, 1000)).sum(0)
    for _ in range(50):
        noise = random.normal(0, 30, LOG_BINS)
        assert 220 < typical_size(counts + noise, 30) < 440
        assert typical_size(counts / 1000 + noise, 30) is None
        assert typical_size(log_histogram(np.zeros(1000)).sum(0) + noise, 30) == 0


def projection(codec, size, group, length, bound=None, round=1):
    return Projection(Train(1, round, b"", 0.1, size, 0, bound, Mask(0, group, 0, length)), codec)


def test_updates_add_up_to_their_weighted_mean_and_nothing_is_lost():
    random, codec = np.random.default_rng(0), Codec(5000, np.arange(4990, 5000))
    changes = random.normal(0, 0.01, (5, 5000)).astype(np.float32)
    examples, rotation = [10, 20, 30, 40, 9000], projection(codec, 2300, 5, 0.7 * 30)
    total, weights, sent = MaskedVector(rotation.shape), [], []
    for change, count in zip(changes, examples, strict=True):
        tallies, part, left = rotation.encode(change, count, 2.0)
        np.testing.assert_allclose((part + left)[:4990], change[:4990], atol=1e-7)
        assert np.linalg.norm(left) < 0.9 * np.linalg.norm(change) and len(tallies.pack()) <= 2300
        total.add(tallies.pack())
        weights.append(tallies.numbers[0])
        sent.append(np.r_[part[:4990], change[4990:]])
    summed = rotation.decode(total)
    assert weights[:4] == examples[:4] and 40 < weights[4] < 100
    np.testing.assert_allclose(
        summed.change / summed.weight, np.average(sent, 0, weights), atol=1e-7
    )
    assert summed.loss / summed.weight == pytest.approx(2)


def encode_within(codec, total, bound, budget):
    records = Records(MemoryStore())
    revisions = SimpleNamespace(codec=codec)
    stages = DeviceStages(records, revisions, Signer(bytes(32)), "fleet", 0)
    round, job = Train(1, 1, b"", 0.1, budget, bound=bound), make_job("compression.values=levels")
    encoded = stages.encode(round, Change(total, 10, 1.0), job)
    return encoded.payload, encoded.residual


@pytest.mark.parametrize("budget", [40, 600, 2500, 8000])
def test_what_is_finally_sent_is_within_the_bound_and_the_residual_does_not_grow(budget):
    random, codec = np.random.default_rng(budget), Codec(2000)
    drift = random.standard_t(2, 2000).astype(np.float32)
    sparse = masked = np.zeros(2000, np.float32)
    for round in range(1, 30):
        change = drift * np.float32(10.0 ** random.integers(-4, 3))
        payload, sparse = encode_within(codec, change + sparse, 0.5, budget)
        rotation = projection(codec, budget + 32, 50, 0.5, 0.5, round)
        tallies, _, masked = rotation.encode(change + masked, 10, 1.0)
        assert np.linalg.norm(codec.decode(payload).astype(float)) <= 0.5 + 1e-7
        assert np.linalg.norm(rotation.decode(tallies).change) <= 0.5
        assert np.linalg.norm(sparse) <= 0.5
        assert np.linalg.norm(masked) <= 2 * 0.5 * (2000 / rotation.shape.values) ** 0.5
