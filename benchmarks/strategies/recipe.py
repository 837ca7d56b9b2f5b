"""The default recipe, beside the same recipe on one device that holds everyone's windows."""

from collections.abc import Iterator

from benchmarks.strategies.harness import Harness, ResultRow, joined, with_windows


def federated(harness: Harness, seed: int, *settings: str) -> float:
    return harness.trained(seed, harness.devices(seed), *settings)


def pooled(harness: Harness, seed: int, *settings: str) -> float:
    each = list(harness.devices(seed).values())
    whole = with_windows(
        each[0], joined([d.train for d in each]), joined([d.held_out for d in each])
    )
    return harness.trained(seed, {"all": whole}, "compression.ratio=1", *settings)


def EXPERIMENT(harness: Harness) -> Iterator[ResultRow]:
    yield ResultRow("As it is", "defaults", harness.each_seed(federated))
    yield ResultRow("", "defaults, on pooled data, lossless", harness.each_seed(pooled))
