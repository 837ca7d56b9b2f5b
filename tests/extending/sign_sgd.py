"""A toy algorithm: devices send only the signs of their changes, and the majority wins."""

import numpy as np

from covey.algorithms.algorithm import Change, Step, UpdateAlgorithm
from covey.algorithms.fedavg import local_steps

STEP = 0.0625


class SignSGD(UpdateAlgorithm):
    title = "signSGD"
    implied = {"compression.ratio": 1}

    def local(self, training):
        change = local_steps(training)
        return Change(np.sign(change.delta), 1, change.loss)

    def apply(self, state, answers):
        votes = answers.mean()
        return Step(state.codec.encode(STEP * np.sign(votes.delta), state.step_bytes), votes.loss)
