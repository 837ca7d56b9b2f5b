"""Ridge regression in one round, from each device's sums of products.

With z = [1, readings, targets] in the model's own units, a device sends the upper half of ΣzzT.
Any group of devices can then be fitted, or scored, from the sum of theirs.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from covey.algorithms.algorithm import ServerState, Solution, SumAlgorithm, takes_no_steps
from covey.job import Job
from covey.job.traits import Conflict, Need, Trait
from covey.predictor import in_batches
from covey.queries.kind import LocalQuery
from covey.revision import Revision
from covey.tasks import TASKS
from covey.wire.instructions import Query

MAX_RIDGE_FEATURES = 2048
_FOLDS = 5
PENALTIES = 10.0 ** np.arange(-8, 3.1, 0.5)
"""Values of `optimiser.l2` to choose from."""
_SOLVES_ONLY = (
    'ridge regression solves only the whole "linear" model for squared error, to regress or '
    "forecast",
    "Remove model.architecture, model.loss, model.freeze and optimiser.l1, or train.method.",
)


class Ridge(SumAlgorithm):
    """The penalty is `optimiser.l2`, or is cross-validated by leaving devices out."""

    title, kind = "ridge regression", "ridge"
    implied = {"model.architecture": "linear", "train.rounds": 1}

    def needs(self, job: Job) -> Iterator[Need]:
        yield Need(Trait.VALUES, *_SOLVES_ONLY)

    def conflicts(self, job: Job) -> Iterator[Conflict]:
        model = job.model
        yield takes_no_steps(job)
        plain = (model.architecture, model.loss or "mse") == ("linear", "mse")
        yield (not plain or model.freeze or job.optimiser.l1, *_SOLVES_ONLY)
        yield (
            (features := job.data.window * len(job.data.channels)) > MAX_RIDGE_FEATURES,
            f"ridge regression takes up to {MAX_RIDGE_FEATURES:,} readings in a window, not "
            f"{features:,}, as its statistics grow with the square",
            "Lower data.window, or remove train.method.",
        )

    def size(self, query: Query, revision: Revision) -> int:
        return _side(revision) * (_side(revision) + 1) // 2

    def local(self, asked: LocalQuery) -> np.ndarray:
        revision, windows = asked.revision, asked.dataset.train
        asked.dataset.check()
        assert windows.targets is not None
        profile, products = revision.profile, np.zeros((_side(revision),) * 2)
        mean, scale = (profile.mean, profile.scale) if asked.query.numbers[0] else (0.0, 1.0)
        for indices, batch in in_batches(windows, np.arange(len(windows)), 1 << 17):
            x = batch.astype(np.float64)
            base = TASKS[revision.task].baseline(x, revision.data, profile)
            y = (windows.targets[indices] - base) / profile.target_scale
            z = np.c_[np.ones(len(x)), ((x - mean) / scale).reshape(len(x), -1), y]
            products += z.T @ z
        return products[np.triu_indices(len(products))]

    def solve(self, state: ServerState, sums: Iterable[np.ndarray]) -> Solution:
        revision, given = state.revision, state.job.optimiser.l2
        side, targets = _side(revision), len(revision.profile.target_mean)
        halves: dict[int, np.ndarray] = {}
        for index, each in enumerate(sums):
            halves[index % _FOLDS] = halves.get(index % _FOLDS, 0) + each
        folds = [np.zeros((side, side)) for _ in halves]
        for fold, half in zip(folds, halves.values(), strict=True):
            fold[np.triu_indices(side)] = fold.T[np.triu_indices(side)] = half
        total = sum(folds[1:], folds[0])
        fit = _Fit(total, targets)
        l2 = given or _best_penalty(folds, fit, targets)
        coefficients = fit.coefficients(l2)
        parts = {"head.weight": coefficients[1:], "head.bias": coefficients[0]}
        weights = np.concatenate([parts[each.name].ravel() for each in revision.plan.tensors])
        loss = _squared_error(total, coefficients) / float(fit.count * targets)
        remark = "" if given else f"cross-validation chose optimiser.l2 = {l2:.3g}"
        return Solution(weights.astype(np.float32), loss, remark)


def _side(revision: Revision) -> int:
    data = revision.data
    return 1 + data.window * len(data.channels) + len(revision.profile.target_mean)


class _Fit:
    """One eigendecomposition serves every penalty. The intercept is not penalised."""

    def __init__(self, products: np.ndarray, targets: int) -> None:
        self.count, self._targets = products[0, 0], targets
        self._means = products[0, 1:] / self.count
        centred = products[1:, 1:] - self.count * np.outer(self._means, self._means)
        values, self._basis = np.linalg.eigh(centred[:-targets, :-targets])
        self._values = values.clip(0)[:, None]
        self._projected = self._basis.T @ centred[:-targets, -targets:]

    def coefficients(self, l2: float) -> np.ndarray:
        """The intercept, then a row for each reading."""
        slopes = self._basis @ (self._projected / (self._values + self.count * l2 / 2))
        split = -self._targets
        return np.vstack([self._means[split:] - self._means[:split] @ slopes, slopes])

    def freedom(self, l2: float) -> float:
        return 1 + float((self._values / (self._values + self.count * l2 / 2)).sum())


def _squared_error(products: np.ndarray, coefficients: np.ndarray) -> float:
    residual = np.vstack([coefficients, -np.eye(coefficients.shape[1])])
    return max(0.0, float(((products @ residual) * residual).sum()))


def _best_penalty(folds: list[np.ndarray], whole: _Fit, targets: int) -> float:
    total, errors = sum(folds[1:], folds[0]), np.zeros(len(PENALTIES))
    if len(folds) == 1:  # One device, or one masked sum: generalised cross-validation.
        for index, l2 in enumerate(PENALTIES):
            spare = max(1 - whole.freedom(l2) / whole.count, 1e-9)
            errors[index] = _squared_error(total, whole.coefficients(l2)) / spare**2
    else:
        for fold in folds:
            fit = _Fit(total - fold, targets)
            errors += [_squared_error(fold, fit.coefficients(l2)) for l2 in PENALTIES]
    return float(PENALTIES[errors.argmin()])
