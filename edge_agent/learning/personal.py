"""A device's own model: the release, with some layers tuned on the device's windows.

It is served only while it beats the release on the device's held-out windows. The served file is
all the state there is, as it names the release that it came from. None of it leaves the device.
"""

from collections.abc import Callable

import numpy as np

from covey.data import Dataset
from covey.errors import CoveyError
from covey.plan import Trainer
from covey.plan.patterns import personal_names
from covey.predictor import PERSONAL, Predictor, metadata_of, outputs_for
from covey.scoring import SCORING
from covey.wire.messages import Release
from covey.wire.tasks import Train
from edge_agent.core.work import Fit, Personalise
from edge_agent.learning.fitting import Lesson
from edge_agent.learning.usable import scored, usable

_LEAST_HELD_OUT = 10


def contest(
    work: Personalise,
    dataset: Dataset,
    trainer: Trainer,
    random: np.random.Generator,
    cancelled: Callable[[], bool],
) -> tuple[bytes, str]:
    """The file to serve, and why. Raises `CoveyError` if there can be no contest."""
    kit, release, held_out = work.kit, work.release, dataset.held_out
    if len(held_out) < _LEAST_HELD_OUT:
        raise CoveyError(f"judging one takes {_LEAST_HELD_OUT} held-out windows")
    indices, targets = scored(held_out, kit)
    assert targets is not None

    def loss(model: bytes) -> float:
        outputs = outputs_for(Predictor(model), held_out, indices)
        scoring = SCORING[work.job.model.task]
        return scoring.total(outputs, targets[indices], kit.profile) / len(indices)

    task = Train(0, 0, release.weights, work.job.personal.rate or 0.0, 0)
    examples = usable(dataset.train, kit)
    fit = Fit(task, work.job, kit, work.weights)
    weights = _tuned(Lesson(fit, trainer, dataset.train, *examples, np.asarray, random, cancelled))
    own = kit.render(weights, release.number, release.metadata | {PERSONAL: release.digest.hex()})
    plain = plain_release(work)
    ours, theirs = loss(own), loss(plain)
    figures = f"its held-out loss is {ours:.3g}, and release {release.number}'s is {theirs:.3g}"
    if ours < theirs:
        return own, f"serving a personal model: {figures}"
    return plain, f"the personal model is not served: {figures}"


def plain_release(work: Personalise) -> bytes:
    return work.kit.render(work.weights, work.release.number, work.release.metadata)


def _tuned(lesson: Lesson) -> np.ndarray:
    """Always from the release, so that no mistake of an earlier personal model lives on."""
    work, tensors = lesson.work, lesson.work.kit.plan.tensors
    own = personal_names([each.name for each in tensors], work.job)
    shared = np.repeat([each.name not in own for each in tensors], [each.size for each in tensors])
    batches = lesson.batches(work.job.personal.steps)
    rate, seed = work.task.rate, lesson.seed()
    return lesson.trainer.train(work.weights, batches, rate, seed, kept=shared)[0]


def is_personal(model: bytes | None, release: Release) -> bool:
    return metadata_of(model).get(PERSONAL) == release.digest.hex()
