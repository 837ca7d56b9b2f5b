"""A device's own model: the release, with some layers tuned on the device's windows.

It is served only while it beats the release on the device's held-out windows. The served file is
all the state there is, as it names the release that it came from. None of it leaves the device.
"""

import numpy as np

from covey.algorithms.training import LocalTraining
from covey.errors import CoveyError
from covey.plan import Plan
from covey.plan.patterns import personal_names
from covey.predictor import PERSONAL, Predictor
from edge_agent.jobs.scoring import mark
from edge_agent.jobs.views import RevisionView
from edge_agent.jobs.work import Personalise

_LEAST_HELD_OUT = 10


def better_of(
    work: Personalise, plain: bytes, view: RevisionView, training: LocalTraining
) -> tuple[bytes, str]:
    """The file to serve, and why. Raises `CoveyError` if the two can't be compared."""
    release = work.release
    if len(view.dataset.held_out) < _LEAST_HELD_OUT:
        raise CoveyError(f"judging one takes {_LEAST_HELD_OUT} held-out windows")
    held_out = view.to_score(view.dataset.held_out)
    metadata = release.metadata | {PERSONAL: release.digest.hex()}
    tuned = _tuned(training, view.revision.plan) if work.own is None else work.own
    own = view.revision.render(tuned, release.number, metadata)
    ours, theirs = (
        mark(Predictor(view.revision.render_head(each)), view, held_out).losses.mean()
        for each in (tuned, training.weights)
    )
    figures = f"its held-out loss is {ours:.3g}, and release {release.number}'s is {theirs:.3g}"
    if ours < theirs:
        return own, f"serving a personal model: {figures}"
    return plain, f"the personal model is not served: {figures}"


def _tuned(training: LocalTraining, plan: Plan) -> np.ndarray:
    """Always from the release, so that no mistake of an earlier personal model lives on."""
    own = personal_names([each.name for each in plan.tensors], training.job)
    shared = np.repeat(
        [each.name not in own for each in plan.tensors], [each.size for each in plan.tensors]
    )
    batches = training.batches(training.job.personal.steps)
    rate, seed = training.round.rate, training.seed()
    return training.trainer.train(training.weights, batches, rate, seed, kept=shared)[0]
