"""FedAvg (McMahan et al., arXiv:1602.05629): local steps, then a mean weighted by examples.

`optimiser.proximal` makes the local steps FedProx's. The mean goes through a server optimiser:
Nesterov momentum, or FedAdam or FedYogi (Reddi et al., arXiv:2003.00295). The aggregator's exact
weights are the broadcast copy plus a residual, which holds what its compressed steps left out.
"""

import numpy as np

from covey.algorithms.algorithm import (
    Change,
    Interim,
    RoundAnswers,
    ServerState,
    Step,
    UpdateAlgorithm,
)
from covey.algorithms.training import LocalTraining
from covey.codec import Vector

_SECOND_BETA = 0.99
_ADAPTIVITY = 1e-3


class FedAvg(UpdateAlgorithm):
    """The default algorithm."""

    title = "FedAvg"

    def local(self, training: LocalTraining) -> Change | Interim:
        return local_steps(training)

    def apply(self, state: ServerState, answers: RoundAnswers) -> Step:
        merged, settings, codec = answers.mean(), state.job.aggregate, state.codec
        mean, zeros = merged.delta, np.zeros_like(merged.delta)
        velocity = settings.momentum * state.memory.get("velocity", zeros) + mean
        memory = {"velocity": velocity.astype(np.float32, copy=False)}
        if settings.optimiser in _SECOND_MOMENTS:
            squares = _SECOND_MOMENTS[settings.optimiser](state.memory.get("squares", zeros), mean)
            direction = (1 - settings.momentum) * velocity / (np.sqrt(squares) + _ADAPTIVITY)
            memory["squares"] = squares.astype(np.float32, copy=False)
        else:  # Unlike the heavy ball, Nesterov's does not ring when devices train to convergence.
            direction = mean + settings.momentum * velocity
        change = (settings.rate * direction).astype(np.float32, copy=False)
        # Running statistics are measurements: they are averaged, with no momentum.
        change[codec.statistics] = mean[codec.statistics]
        carried = state.memory.get("residual", zeros)
        if state.base is None:
            # Devices go on asking for a change until it is broadcast. Momentum already remembers
            # that, so a residual that also remembered all of it would overshoot.
            carried = (1 - settings.momentum / 2) * carried
        else:
            # Devices train from the coded weights, and their changes add up in the exact ones. So
            # training makes up for the coding, as it does with a straight-through estimator.
            change += state.weights - state.base
        payload, memory["residual"] = codec.encode_with_feedback(
            change, carried, state.step_bytes, state.job.compression.values
        )
        return Step(payload, merged.loss, memory)


def local_steps(training: LocalTraining, correction: Vector | None = None) -> Change:
    """`correction` is added to the weights, a part after each step."""
    start, rate = training.weights, training.round.rate
    pull = np.float32(rate * training.job.optimiser.proximal)
    push = None if correction is None else correction / np.float32(training.steps)

    def nudge(weights: np.ndarray) -> np.ndarray:
        size = len(weights)
        drawn_back = min(pull, np.float32(1)) * (start[:size] - weights) if pull else 0
        return np.asarray(drawn_back + (0 if push is None else push[:size]), np.float32)

    batches, nudges = training.batches(training.steps), pull or push is not None
    weights, loss = training.trainer.train(
        start, batches, rate, training.seed(), nudge if nudges else None
    )
    return Change(weights - start, training.count, loss, class_means=training.class_means)


def _adam(squares: Vector, mean: Vector) -> np.ndarray:
    return _SECOND_BETA * squares + (1 - _SECOND_BETA) * mean**2


def _yogi(squares: Vector, mean: Vector) -> np.ndarray:
    return squares - (1 - _SECOND_BETA) * mean**2 * np.sign(squares - mean**2)


_SECOND_MOMENTS = {"adam": _adam, "yogi": _yogi}
