"""Scores a candidate, and its rival, on a device's held-out windows."""

from collections.abc import Callable

import numpy as np
from msgspec.structs import replace

from covey.data import Dataset, Windows
from covey.predictor import Predictor, outputs_for
from covey.reuse import reusable
from covey.scoring import SCORING
from covey.sketch import sketch_of
from covey.wire.answers import Scores, Tally
from edge_agent.core.work import (
    Assess,
)
from edge_agent.learning.usable import scored

_WORTH_OPTIMISING = 1 << 19


@reusable
def _loaded(model: bytes) -> Predictor:
    """A small model scores its windows in less time than it would take to optimise it."""
    return Predictor(model, optimise=len(model) > _WORTH_OPTIMISING)


Units = Callable[[np.ndarray], np.ndarray]


def assess(work: Assess, dataset: Dataset, units: Units) -> Scores:
    scores = _score(work, dataset.held_out, units)
    if work.rival is not None or not SCORING[work.job.model.task].lead:
        return scores
    seen = _score(work, dataset.train, units)
    return replace(scores, fit=(seen.candidate.loss, seen.baseline))


def _score(work: Assess, windows: Windows, units: Units) -> Scores:
    profile = work.kit.profile
    indices, targets = scored(windows, work.kit)
    truth = np.zeros(len(indices)) if targets is None else targets[indices]
    scoring = SCORING[work.job.model.task]

    def counts(labels: np.ndarray) -> tuple[int, ...]:
        return tuple(np.bincount(labels, minlength=len(profile.classes)).tolist())

    def tally(predict: Callable[[np.ndarray], np.ndarray]) -> Tally:
        outputs = outputs_for(lambda x: predict(units(x)), windows, indices)
        loss = scoring.total(outputs, truth, profile)
        if not profile.classes:
            return Tally(loss)
        said = outputs.argmax(1)
        return Tally(loss, counts(truth[truth == said]), counts(said))

    candidate, sketch = _loaded(work.kit.render(work.weights, 0, {})), None
    if work.job.model.task == "anomaly":  # Of the fleet's file, which takes raw readings.
        sketch = sketch_of(outputs_for(candidate, windows, indices))
    return Scores(
        work.task.task,
        counts(truth) if profile.classes else (len(indices),),
        tally(lambda x: scoring.baseline(x, work.job.data, profile)).loss,
        tally(candidate),
        None if work.rival is None else tally(_loaded(work.kit.render(work.rival, 0, {}))),
        sketch,
    )
