"""A round of Lloyd's k-means, from each device's count, sum and sum of squares for each cluster.

An empty cluster takes half of one of the loosest. A job with no given start has only empty ones
but the first, so it starts by bisection, and no window has to be sent as a seed.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from covey.algorithms.algorithm import ServerState, Solution, SumAlgorithm
from covey.errors import CoveyError
from covey.job import Job
from covey.job.aggregate import Aggregate
from covey.job.model import Optimiser
from covey.job.train import TrainSettings
from covey.job.traits import Conflict
from covey.predictor import in_batches
from covey.queries.kind import LocalQuery
from covey.revision import Revision
from covey.tasks.cluster import units_of
from covey.wire.instructions import Query

_HALF_MEAN = 0.8  # Of one half of a normal distribution, in deviations.
_LOOSE = 0.5  # A cluster is split only if its squared error is this share of the largest.
_LEAST_VARIANCE = 1e-10  # Any less is rounding.
_ABSURD = 1000  # A reading this many deviations out is an error code, and must not drag a centre.


class KMeans(SumAlgorithm):
    """The weights are the centres."""

    title, kind = "k-means", "cluster"

    def conflicts(self, job: Job) -> Iterator[Conflict]:
        train = job.train
        yield (
            train.method != TrainSettings().method
            or train.steps
            or train.epochs
            or job.optimiser != Optimiser(),
            "k-means takes no steps of an optimiser",
            "Remove train.method, train.steps, train.epochs and [optimiser].",
        )
        yield (
            job.aggregate != Aggregate(),
            "a round of k-means is solved from plain sums of the devices' windows",
            "Remove [aggregate].",
        )

    def size(self, query: Query, revision: Revision) -> int:
        return 1 + revision.plan.tensors[0].shape[0] + 2 * revision.plan.size

    def local(self, asked: LocalQuery) -> np.ndarray:
        """Gaps are taken from the centres, so the numbers stay small whatever the sensors read."""
        revision, windows = asked.revision, asked.dataset.train
        asked.dataset.check()
        if asked.weights is None:
            raise CoveyError("it was given no centres")
        model, profile = asked.load(revision, asked.weights), revision.profile
        centres = asked.weights.reshape(revision.plan.tensors[0].shape).astype(np.float64)
        units = units_of(profile, bool(asked.query.numbers[0]))
        mean, scale = np.array(profile.mean), np.array(profile.scale)
        sums = np.zeros((len(centres), 1 + 2 * centres[0].size))
        for _, batch in in_batches(windows, np.arange(len(windows))):
            nearness, features = model.every_output(batch)
            sane = (np.abs(batch - mean) < _ABSURD * scale).all((1, 2))
            nearest = nearness[sane].argmax(1)
            gaps = ((features[sane] - centres[nearest]) / units).reshape(-1, centres[0].size)
            np.add.at(sums, nearest, np.c_[np.ones(len(gaps)), gaps, gaps**2])
        if not sums[:, 0].any():
            raise CoveyError("its readings are all absurd", "Check its sensors and their units.")
        return np.r_[sums[:, 0].sum(), sums.ravel()]

    def solve(self, state: ServerState, sums: Iterable[np.ndarray]) -> Solution:
        job, revision = state.job, state.revision
        count, rows, _ = revision.plan.tensors[0].shape
        table = np.asarray(sum(sums))[1:].reshape(count, -1)
        members, (gaps, squares) = table[:, :1], np.hsplit(table[:, 1:], 2)
        units = np.tile(units_of(revision.profile, job.model.normalise), rows)
        empty = members[:, 0] < 0.5
        shifts = np.where(empty[:, None], 0, gaps / members.clip(1))
        variances = np.where(empty[:, None], 0, squares / members.clip(1) - shifts**2).clip(0)
        centres = state.weights.reshape(count, -1) + shifts * units
        _refill(centres, np.flatnonzero(empty).tolist(), variances, members[:, 0], units)
        readings = len(units) / (1 if job.cluster.features == "raw" else rows)
        loss = float(squares.sum() / members.sum() / readings)
        return Solution(centres.ravel().astype(np.float32), loss)


def _refill(
    centres: np.ndarray,
    empty: list[int],
    variances: np.ndarray,
    members: np.ndarray,
    units: np.ndarray,
) -> None:
    """Splits the loosest clusters along their widest feature; the next rounds turn the cut."""
    errors = members * variances.sum(1) * (variances.max(1) > _LEAST_VARIANCE)
    loose = [at for at in np.argsort(-errors, kind="stable") if errors[at] > _LOOSE * errors.max()]
    for spare, parent in zip(empty, loose, strict=False):
        widest = variances[parent].argmax()
        reach = _HALF_MEAN * np.sqrt(variances[parent, widest]) * units[widest]
        centres[spare] = centres[parent]
        centres[spare, widest] += reach
        centres[parent, widest] -= reach
    # The rest wait behind the first centre that is in use, which wins every tie with them.
    centres[empty[len(loose) :]] = centres[np.argmax(members >= 0.5)]
