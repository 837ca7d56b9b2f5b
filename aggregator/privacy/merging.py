"""A round's mean update under either kind of privacy: the sum, and then any noise."""

import math

import numpy as np

from aggregator.context import Context
from aggregator.devices.poll import Poll
from aggregator.privacy.masked_poll import USUAL_LENGTH, MaskedPoll
from aggregator.privacy.noisy_rounds import noisy_mean
from aggregator.rounds.merge import LARGEST_CHANGE
from covey.codec import Vector
from covey.errors import CoveyError
from covey.privacy.clipping import length_of
from covey.privacy.projection import Projection, Summed
from covey.wire.answers import Update
from covey.wire.tasks import Train

_WILDEST_LOG = 1000


def _clipped_sum(context: Context, poll: Poll, bound: float) -> Summed:
    """Devices clip, but the guarantee to the rest must not hang on a faulty one's doing so."""
    total, loss, clipped = np.zeros(context.codec.size), 0.0, 0
    for _, update in poll.answers():
        assert isinstance(update, Update) and isinstance(update.payload, bytes)
        change = context.codec.decode(update.payload).astype(np.float64)
        total += change * (bound / max(length_of(change), bound))
        loss, clipped = loss + update.loss, clipped + update.clipped
    return Summed(total, poll.useful, loss, 0.0, clipped)


def private_mean(context: Context, poll: Poll) -> tuple[Vector, float | None]:
    """With the mean loss, which gets no noise: it is for the operator, and in no release."""
    task, devices = poll.subject, poll.contributors()
    assert isinstance(task, Train)
    if isinstance(poll, MaskedPoll):
        assert poll.total is not None
        summed = Projection(task, context.codec).decode(poll.total)
    else:
        assert task.bound is not None
        summed = _clipped_sum(context, poll, task.bound)
    loss = summed.loss / summed.weight if summed.weight > 0 else None
    if task.bound:
        return noisy_mean(context, summed.change, summed.clipped, devices, task.round), loss
    if abs(summed.log_length) > _WILDEST_LOG * len(devices):  # Or it would spoil the next too.
        raise CoveyError("the masked updates do not add up, so some device is faulty")
    usual = math.exp(min(max(summed.log_length / len(devices), -40), 40))
    # Even if the round is refused below: its retry needs a scale that fits its updates.
    context.records.put(USUAL_LENGTH, usual / task.rate)
    trained = context.codec.owed(summed.change.copy())
    if loss is None or np.abs(trained).max() > LARGEST_CHANGE * summed.weight:
        raise CoveyError("the masked updates' sum is far too large", "Lower optimiser.rate.")
    return (summed.change / summed.weight).astype(np.float32), loss
