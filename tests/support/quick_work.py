"""Made-up numbers in place of a device's training and scoring, for tests of what carries them."""

import contextlib
import zlib
from unittest import mock

import numpy as np

from covey.algorithms.algorithm import Change
from covey.codec import sparse
from covey.wire.answers import Scores, Tally
from edge_agent.jobs import installer, worker

WINDOWS = 50


def _fit(self, work):
    chance = np.random.default_rng([work.instruction.round, self._salt])
    delta = chance.standard_normal(len(work.model.weights), np.float32) / 10
    return Change(delta, int(chance.integers(50, 100)), 1.0)


def _assess(work, *_):
    """Every device finds the same: a candidate beats the baseline, and its rival half the time."""
    windows = (WINDOWS,) * len(work.model.revision.profile.classes)
    loss = 10.0 if zlib.crc32(work.model.weights) % 2 else 30.0
    rival = work.rival and Tally(20.0, windows, windows)
    return Scores(work.instruction.id, windows, 100.0, Tally(loss, windows, windows), rival)


def _threshold(sizes, bits, style, least):
    """Any gives a sound payload. The codec would search for the best."""
    return max(least, float(sizes.max()) / 2)


@contextlib.contextmanager
def quick_work():
    with (
        mock.patch.object(worker.Worker, "_fit", _fit),
        mock.patch.object(worker, "assess", _assess),
        mock.patch.object(installer, "_smoke_test", lambda *_: None),
        mock.patch.object(sparse, "_threshold", _threshold),
    ):
        yield
