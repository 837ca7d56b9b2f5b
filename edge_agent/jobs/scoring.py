"""Scores a candidate, and its rival, on a device's held-out windows."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from covey.classes import class_numbers
from covey.codec import Vector
from covey.errors import CoveyError
from covey.job import Job
from covey.job.traits import Trait
from covey.least_counts import LEAST_ROWS, require, rows_in
from covey.predictor import Predictor, outputs_for
from covey.revision import Revision
from covey.sketch import sketch_of
from covey.tasks.task import MAX_LOSS, Examples
from covey.wire.answers import Scores, Tally
from edge_agent.jobs.views import Datasets, RevisionView
from edge_agent.jobs.work import Assess

Predict = Callable[[np.ndarray], np.ndarray]
Load = Callable[[Revision, Vector], Predictor]
_BLOCK, _LEAST_BLOCKS = 2, 8


@dataclass(frozen=True)
class Marks:
    """How one model did on each of some windows."""

    losses: np.ndarray
    said: np.ndarray
    truth: np.ndarray
    """With `said`, class numbers; zeros if the task has no classes."""
    squares: float = 0.0
    """For a task that predicts values: the sum of each window's mean squared error."""

    def tally(self, classes: int) -> Tally:
        loss = float(self.losses.sum())
        if not classes:
            return Tally(loss)
        hits = self.truth[self.truth == self.said]
        return Tally(loss, _counts(hits, classes), _counts(self.said, classes))


def _counts(labels: np.ndarray, classes: int) -> tuple[int, ...]:
    return tuple(np.bincount(labels, minlength=classes).tolist())


def mark(predict: Predict, view: RevisionView, examples: Examples) -> Marks:
    profile, indices, units = view.revision.profile, examples.indices, view.units()
    zeros = np.zeros(len(indices), np.int64)
    truth = zeros if examples.targets is None else examples.targets[indices]
    outputs = outputs_for(lambda x: predict(units(x)), examples.windows, indices)
    losses, squares = view.task.losses_on(examples, outputs, profile), 0.0
    if Trait.VALUES in view.task.gives:
        squares = float(mean_squares(view.task.errors(outputs, truth)).sum())
    said, truth = (outputs.argmax(1), truth) if profile.classes else (zeros, zeros)
    return Marks(losses, said, truth, squares)


def mean_squares(errors: np.ndarray) -> np.ndarray:
    return np.asarray(np.square(np.nan_to_num(errors).clip(-1e30, 1e30)).mean(1))


def _mark_baseline(view: RevisionView, examples: Examples) -> Marks:
    baselines = view.task.baselines(view.job.data, view.revision.profile).values()
    return min((mark(each, view, examples) for each in baselines), key=lambda x: x.losses.sum())


def assess(work: Assess, datasets: Datasets, load: Load) -> Scores:
    view = datasets.view(work.job, work.model.revision)
    held_out, classes = view.to_score(view.dataset.held_out), len(view.revision.profile.classes)
    require(rows_in(len(held_out.indices), view.job.data), LEAST_ROWS)
    candidate = load(work.model.revision, work.model.weights)
    baseline, rival, fit, sketch = _mark_baseline(view, held_out), None, None, None
    marks = mark(candidate, view, held_out)
    if (sketched := view.task.sketched(candidate, held_out)) is not None:
        sketch = sketch_of(sketched)  # Of the fleet's file, which takes raw readings.
    if work.rival is None and view.task.lead > 0:
        seen = view.to_score(view.dataset.train)
        fit = mark(candidate, view, seen).tally(0).loss, _mark_baseline(view, seen).tally(0).loss
    elif work.rival:
        earlier = work.rival.revision
        live = _in_terms_of(view, earlier, load(earlier, work.rival.weights))
        if cut := _cutter(view, earlier):
            rival = mark(lambda x: live(cut(x)), view, held_out)
        else:
            rival = _mark_earlier(live, work.job, earlier, view, datasets, baseline)
    return Scores(
        work.instruction.id,
        _counts(marks.truth, max(classes, 1)),
        baseline.tally(0).loss,
        marks.tally(classes),
        rival.tally(classes) if rival else None,
        sketch,
        fit,
        spread_between(marks, rival, view.job.data.overlap) if rival else (0.0, 0.0),
        (marks.squares, (rival or baseline).squares) if baseline.squares else (),
    )


def spread_between(new: Marks, old: Marks, overlap: float) -> tuple[float, float]:
    """The variances of the sums of the differences. Neighbouring windows are taken in blocks."""
    hits = (new.said == new.truth).astype(float) - (old.said == old.truth)
    size = max(1, min(round(_BLOCK * overlap), len(hits) // _LEAST_BLOCKS))
    starts = np.arange(0, len(hits), size)

    def variance(differences: np.ndarray) -> float:
        sums = np.add.reduceat(differences - differences.mean(), starts)
        return float((sums**2).sum() * len(starts) / max(1, len(starts) - 1))

    return variance(old.losses - new.losses), variance(hits)


def _in_terms_of(view: RevisionView, earlier: Revision, model: Predict) -> Predict:
    """With the candidate's classes for outputs. It gives a class that it lacks no chance."""
    classes = view.revision.profile.classes
    if earlier.profile.classes == classes:
        return model
    places = class_numbers(classes, earlier.profile.classes)
    return lambda x: np.pad(model(x), [(0, 0), (0, 1)])[:, places]


def _cutter(view: RevisionView, earlier: Revision) -> Predict | None:
    """Cuts the rival's windows out of the candidate's, if they are in there."""
    ours, theirs = view.job.data, earlier.data_under(view.job.data)
    if earlier.trunk_id != view.revision.trunk_id:
        return None
    if theirs == ours:
        return np.asarray
    # The others' outputs are in terms of the channels.
    has_target = view.revision.profile.classes or (ours.target and not view.task.predicts_channels)
    within = theirs.window <= ours.window and set(theirs.channels) <= set(ours.channels)
    units = {
        name: unit for name, unit in ours.units.items() if name in (*theirs.channels, ours.target)
    }
    shaped = replace(ours, channels=theirs.channels, window=theirs.window, units=units)
    if not (has_target and within and shaped == theirs):
        return None
    columns = [ours.channels.index(name) for name in theirs.channels]
    return lambda x: np.ascontiguousarray(x[:, -theirs.window :, columns])


def _mark_earlier(
    live: Predict,
    job: Job,
    revision: Revision,
    candidate: RevisionView,
    datasets: Datasets,
    baseline: Marks,
) -> Marks:
    """Any other rival is scored as it is served: on the windows that its own settings cut.

    To compare, those are resampled to the candidate's count in each class, and the losses scaled so
    that the baseline's are equal. Where its settings give no window, it does as the baseline does.
    """
    try:
        view = datasets.view(job, revision)
        if (profile := candidate.revision.profile).classes:
            view = dataclasses.replace(
                view, revision=dataclasses.replace(revision, profile=profile)
            )
        held_out = view.to_score(view.dataset.held_out)
    except CoveyError:
        return baseline
    own, own_baseline = mark(live, view, held_out), _mark_baseline(view, held_out)
    losses, said = baseline.losses.copy(), baseline.said.copy()
    for label in np.unique(own.truth):
        places, theirs = np.flatnonzero(baseline.truth == label), np.flatnonzero(own.truth == label)
        if len(places):
            picks = theirs[np.arange(len(places)) * len(theirs) // len(places)]
            scale = baseline.losses[places].sum() / max(own_baseline.losses[picks].sum(), 1e-30)
            losses[places] = (own.losses[picks] * scale).clip(0, MAX_LOSS)
            said[places] = own.said[picks]
    return Marks(losses, said, baseline.truth, own.squares * len(losses) / len(own.losses))
