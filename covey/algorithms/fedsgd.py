"""FedSGD (McMahan et al., arXiv:1602.05629): one gradient from all of a device's windows."""

import math
from collections.abc import Iterator

import numpy as np

from covey.algorithms.algorithm import Change, takes_no_steps
from covey.algorithms.fedavg import FedAvg
from covey.algorithms.training import LocalTraining
from covey.job import Job
from covey.job.traits import Conflict


class FedSGD(FedAvg):
    """The aggregator's half is FedAvg's. Uncompressed, it is gradient descent on all the data."""

    title = "FedSGD"
    implied = {"optimiser.clip": 0}

    def conflicts(self, job: Job) -> Iterator[Conflict]:
        yield (
            job.optimiser.name != "sgd" or job.optimiser.clip,
            "a gradient that a device has clipped or rescaled no longer adds up to the pooled one",
            'Remove optimiser.name and optimiser.clip. For Adam, set aggregate.optimiser = "adam".',
        )
        yield takes_no_steps(job)

    def local(self, training: LocalTraining) -> Change:
        """Summed over batches, so that memory stays small."""
        start, order = training.weights, training.epoch()
        change, loss = np.zeros(len(start)), 0.0
        for picks in np.array_split(order, math.ceil(len(order) / training.batch_size)):
            if training.cancelled():
                break
            weights, own = training.trainer.train(
                start, [training.batch(picks)], training.round.rate, training.seed()
            )
            change += (weights - start) * (len(picks) / len(order))
            loss += own * len(picks) / len(order)
        return Change(change.astype(np.float32), len(order), loss, class_means=training.class_means)
