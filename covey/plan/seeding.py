"""First weights from a seed, bit for bit the same on any CPU and any NumPy.

Weight `i` takes output `i` of SplitMix64. Its top 24 bits, `k`, give `u = k / 2^23 - 1`, which
float32 holds exactly. The weight is `u * spread + centre`: two float32 operations, each of which
IEEE 754 rounds one way only.
"""

import numpy as np

from covey.plan.record import Plan


def splitmix64(seed: int, start: int, count: int) -> np.ndarray:
    """Outputs `start` to `start + count` of the generator."""
    z = np.arange(start + 1, start + count + 1, dtype=np.uint64)
    z = z * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed % 2**64)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


def uniform(seed: int, start: int, count: int, centre: float, spread: float) -> np.ndarray:
    top = (splitmix64(seed, start, count) >> np.uint64(40)).astype(np.float32)
    unit = top * np.float32(2**-23) - np.float32(1)
    return unit * np.float32(spread) + np.float32(centre)


def seeded_weights(plan: Plan) -> np.ndarray | None:
    """The first flat weights, or `None` if the model came with weights of its own."""
    if plan.seed is None:
        return None
    weights, start = np.empty(plan.size, np.float32), 0
    for tensor in plan.tensors:
        values = uniform(plan.seed, start, tensor.size, tensor.centre, tensor.spread)
        weights[start : start + tensor.size] = values
        start += tensor.size
    return weights
