"""Optimisers, as graphs over the flat weights. They follow PyTorch's definitions."""

from covey.graph import ops
from covey.graph.ops import elementwise as op
from covey.graph.tensor import Tensor, placeholder
from covey.job.model import Optimiser

Updates = dict[Tensor, Tensor]
"""Each input that a step carries, with its next value. State starts at zero."""

_SECOND_BETA = 0.999
_EPSILON = 1e-8


def optimise(settings: Optimiser, weights: Tensor, scaled: Tensor, rate: Tensor) -> Updates:
    """The next weights and optimiser state. `scaled` is the gradient times the rate.

    Scaling where the backward pass starts costs nothing, and saves a pass over the weights here.
    The state is in the same units, so the rate must not change while it is carried.
    """
    if settings.clip:
        row = ops.reshape(scaled, [1, -1])
        norm = op("Sqrt", ops.reshape(ops.gemm(row, row, transB=1), [])) / rate
        scaled = scaled * op("Min", settings.clip / (norm + 1e-6), 1)
    if settings.l1:
        scaled = scaled + op("Sign", weights) * (rate * settings.l1)
    if settings.l2 and settings.name != "adamw":
        scaled = scaled + weights * (rate * settings.l2)
    return (_sgd if settings.name == "sgd" else _adam)(settings, weights, scaled, rate)


def _sgd(settings: Optimiser, weights: Tensor, scaled: Tensor, rate: Tensor) -> Updates:
    if not settings.momentum:
        return {weights: weights - scaled}
    velocity = placeholder("velocity", weights.shape)
    moved = velocity * settings.momentum + scaled
    return {weights: weights - moved, velocity: moved}


def _adam(settings: Optimiser, weights: Tensor, scaled: Tensor, rate: Tensor) -> Updates:
    # The moments are kept as decayed sums. Dividing by the sum of the decays, a scalar, both
    # averages them and corrects their bias, and saves two passes over the weights.
    first, second = placeholder("first", weights.shape), placeholder("second", weights.shape)
    decays = placeholder("decays", [2])
    state = {
        first: first * settings.momentum + scaled,
        second: second * _SECOND_BETA + scaled * scaled,
        decays: decays * [settings.momentum, _SECOND_BETA] + 1,
    }
    first_total, second_total = ops.split(state[decays], 0, 2)
    root = op("Sqrt", second_total)
    step = (
        state[first]
        / (op("Sqrt", state[second]) + root * rate * _EPSILON)
        * (rate * root / first_total)
    )
    kept = (
        weights * (1 - rate * settings.l2) if settings.name == "adamw" and settings.l2 else weights
    )
    return {weights: kept - step, **state}
