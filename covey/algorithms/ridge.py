"""Ridge regression on a model's last layer, in one round (as in Fed3R, arXiv:2406.01116).

A device sends the Gram matrix of its targets and features. The aggregator keeps each device's, so
one that changes or leaves is replaced or taken out, and the head is solved again from the rest.
"""

import contextlib
import zlib
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
from msgspec.structs import replace

from covey.algorithms.algorithm import (
    Contributions,
    Recall,
    RoundAnswers,
    ServerState,
    Step,
    SumAlgorithm,
    no_solution,
    takes_no_steps,
)
from covey.algorithms.class_means import looks_for_swaps
from covey.codec import Vector, from_bytes, to_bytes
from covey.data.changes import sketch_examples
from covey.errors import CoveyError, GarbageError
from covey.job import Job
from covey.job.traits import Conflict, Need, Trait
from covey.least_counts import LEAST_WINDOWS, require
from covey.plan import Head, Plan
from covey.predictor import in_batches
from covey.queries.kind import LocalQuery, QueryAnswer, check_sums
from covey.revision import Revision
from covey.solver import gram, private, screening
from covey.solver.calibration import calibrated
from covey.solver.fit import CrossValidation, fold_count, squared_error
from covey.solver.private import Batch, FeatureFrame
from covey.solver.swaps import ClassMeans, find_swaps
from covey.tasks import task_of
from covey.tasks.classify import class_weights
from covey.wire.instructions import Query, Train

_EXACT, _COMPRESSED = b"\0", b"\1"
_BYTES_A_FEATURE, _VALUE_BITS = 38, 16
_EXACT_FOR_CLASSES, _EXACT_FOR_VALUES = 4096, 65536
"""Matrices of up to so many bytes are sent as they are."""
_STANDARDISED_BITS = 12
_MOST_WINDOWS = 1e9
_MOST_KEPT_BYTES = 128 << 20
_LINEAR = Head("head.weight", "head.bias", scaled=False)
"""That of a plan in format 1 or 2, which is always the `linear` model's."""


def _head(plan: Plan) -> Head:
    return plan.head or _LINEAR


def _shape(revision: Revision) -> tuple[int, int]:
    """How many targets, and how many features."""
    name = _head(revision.plan).weight
    features, targets = next(each.shape for each in revision.plan.tensors if each.name == name)
    return targets, features


def _frame(query: Query, revision: Revision) -> FeatureFrame:
    return FeatureFrame.read(from_bytes(query.frame), _shape(revision)[1])


class Ridge(SumAlgorithm):
    """The penalty is `optimiser.l2`, or is cross-validated by leaving devices out."""

    title, kind = "ridge regression", "ridge"
    gives = Trait.BOUNDED | Trait.SOLVED_HEAD
    keeps_answers, masked_bytes = True, 7
    implied = {
        "model.architecture": {"classify": "features", "regress": "linear", "forecast": "linear"},
        "train.rounds": 1,
        "train.devices_per_round": 1000,
        "release.every": 1,
    }

    def needs(self, job: Job) -> Iterator[Need]:
        yield Need(
            Trait.CLASSES | Trait.VALUES,
            'ridge regression solves only for known answers, and the task "{task}" has none',
            "Remove train.method and train.warm_start, or choose another model.architecture.",
        )

    def conflicts(self, job: Job) -> Iterator[Conflict]:
        yield takes_no_steps(job)
        yield (
            job.model.loss not in (None, task_of(job).losses[0]) or job.optimiser.l1,
            "ridge regression solves only for squared error, with a penalty on squared weights",
            'Remove model.loss and optimiser.l1, or set train.method = "local".',
        )

    # The question.

    def instruct(self, round: Train, job: Job, revision: Revision, recall: Recall) -> Query:
        weights = class_weights(job, revision.profile)
        numbers = tuple(weights.tolist()) if (weights != 1).any() else ()
        numbers = numbers if revision.plan.head else (float(job.model.standardises),)
        query = Query(round.id, self.kind, 0, round.weights, numbers, revision=round.revision)
        if job.privacy.epsilon:
            frame = FeatureFrame.read(recall("frame"), _shape(revision)[1])
            query = replace(query, share=private.SHARES[frame.done], frame=to_bytes(frame.pack()))
        exact = self.with_room(query, revision)
        if job.privacy.on or job.compression.ratio == 1:
            return exact
        budget = max(self._budget(job, exact, revision), gram.least_bytes(*_shape(revision)))
        return replace(exact, answer_bytes=min(budget, exact.answer_bytes))

    def _budget(self, job: Job, exact: Query, revision: Revision) -> int:
        """Features that predict values are often all but collinear, so those get more bits."""
        size, goal, (targets, features) = (
            self.size(exact, revision),
            job.compression,
            _shape(revision),
        )
        if job.train.method == self.kind and (goal.update_bytes or goal.ratio):
            return goal.update_bytes or int(4 * size / (goal.ratio or 1))
        if revision.profile.classes:
            return max(_EXACT_FOR_CLASSES, (_BYTES_A_FEATURE + targets) * features)
        return max(_EXACT_FOR_VALUES, size * _VALUE_BITS // 8)

    def size(self, query: Query, revision: Revision) -> int:
        targets, features = _shape(revision)
        if query.share:
            return 1 + _frame(query, revision).size(targets)
        return 1 + (1 + targets + features) * (2 + targets + features) // 2

    # The device's half.

    def local(self, asked: LocalQuery) -> np.ndarray:
        asked.dataset.check()
        targets, count = _shape(asked.revision)[0], len(asked.examples.indices)
        require(count, LEAST_WINDOWS)
        if asked.query.share:
            return np.r_[1, _frame(asked.query, asked.revision).answer(_guarded(asked), targets)]
        total = _gram_of(_guarded(asked))
        if not total[0, 0]:
            raise CoveyError("none of its classes has a weight (model.class_weights)")
        return np.r_[count, gram.to_triangle(total)]

    def answer(self, asked: LocalQuery) -> QueryAnswer:
        answer, examples = super().answer(asked), asked.examples
        sketch = sketch_examples(examples.windows, examples.indices, examples.targets)
        return QueryAnswer(answer.payload, sketch)

    def pack(self, numbers: np.ndarray, query: Query, revision: Revision) -> bytes:
        if not np.isfinite(numbers).all():
            raise CoveyError("the loss turned NaN: its features are not numbers")
        if query.answer_bytes >= self.with_room(query, revision).answer_bytes:
            return _EXACT + super().pack(numbers, query, revision)
        matrix, targets = gram.from_triangle(numbers[1:]), _shape(revision)[0]
        head = _COMPRESSED + round(numbers[0]).to_bytes(5)
        return head + gram.compress(matrix, targets, query.answer_bytes - len(head))

    # The aggregator's half.

    def read(self, payload: bytes, query: Query, revision: Revision) -> np.ndarray:
        if payload[:1] == _EXACT:
            numbers = super().read(payload[1:], query, revision)
        elif payload[:1] == _COMPRESSED and not query.share:
            with np.errstate(all="ignore"):
                matrix = gram.expand(payload[6:], *_shape(revision))
            numbers = check_sums(np.r_[int.from_bytes(payload[1:6]), gram.to_triangle(matrix)])
        else:
            raise GarbageError("its sums are misshapen")
        heaviest = 1.001 * max([1, *query.numbers])
        if not query.share and not (
            numbers[1] <= heaviest * min(numbers[0], _MOST_WINDOWS)
            and gram.is_possible(gram.from_triangle(numbers[1:]), len(revision.profile.classes))
        ):
            raise GarbageError("its sums are out of range")
        return numbers

    def screen(self, contributions: Contributions, revision: Revision, job: Job) -> dict[str, str]:
        return self._screen(_grams(contributions), revision, job)

    def _screen(self, grams: screening.Grams, revision: Revision, job: Job) -> dict[str, str]:
        found, classes = screening.find_absurd(grams), revision.profile.classes
        if looks_for_swaps(job):
            means = {k: _class_means(x(), len(classes)) for k, x in grams.items() if k not in found}
            found |= find_swaps(means, [*means.values()], classes)
        if job.train.screen:
            rest = {name: read for name, read in grams.items() if name not in found}
            targets, scaled = _shape(revision)[0], _head(revision.plan).scaled
            # It fails if most are absurd. Solving will then fail too, and say so.
            with contextlib.suppress(np.linalg.LinAlgError):
                found |= screening.find_contrary(rest, targets, scaled, bool(classes))
        return found

    def apply(self, state: ServerState, answers: RoundAnswers) -> Step:
        try:
            with np.errstate(all="ignore"):
                if state.job.privacy.epsilon:
                    return _apply_privately(state, next(answers.sums()))
                return self._solve(state, answers.contributions())
        except np.linalg.LinAlgError:
            raise no_solution() from None

    def _solve(self, state: ServerState, contributions: Contributions) -> Step:
        revision, offered = state.revision, _grams(contributions)
        left_out = self._screen(offered, revision, state.job)
        targets, features = _shape(revision)
        grams = [read for name, read in offered.items() if name not in left_out]
        if not grams:
            raise CoveyError("no device's sums are left to solve from")
        side = 1 + targets + features
        folds = np.zeros((fold_count(len(grams), side), side, side))
        for at, read in enumerate(grams):
            folds[at % len(folds)] += read()
        if not gram.is_possible(folds.sum(0), len(revision.profile.classes)):
            raise no_solution()  # Nobody could check the parts of a masked sum.
        tried = CrossValidation(list(folds), targets, _head(revision.plan).scaled)
        given = state.job.optimiser.l2 if state.job.train.method == self.kind else 0
        fit, l2 = tried.whole, given or tried.best_penalty()
        coefficients = calibrated(tried, l2) if revision.profile.classes else fit.coefficients(l2)
        return Step(
            _step_to(state, coefficients, fit.mean, fit.spread),
            squared_error(tried.total, fit.coefficients(l2)) / (fit.count * targets),
            remark="" if given else f"cross-validation chose optimiser.l2 = {l2:.3g}",
            left_out=left_out,
        )


def _batches(asked: LocalQuery) -> Iterator[Batch]:
    revision, examples = asked.revision, asked.examples
    extract = asked.extractor() if revision.plan.head else None
    profile, weights = revision.profile, np.array(asked.query.numbers)
    assert examples.targets is not None
    for indices, windows in in_batches(examples.windows, examples.indices, 1 << 17):
        known, ones = examples.targets[indices], np.ones(len(indices))
        if extract:
            x = extract(windows).astype(np.float64)
        else:  # In formats 1 and 2, the features are the readings.
            mean, scale = (profile.mean, profile.scale) if weights[0] else (0.0, 1.0)
            x = ((windows - np.array(mean)) / scale).reshape(len(ones), -1)
        if profile.classes:
            y = np.equal.outer(known, range(len(profile.classes))).astype(np.float64)
            yield y, x, weights[known] if len(weights) else ones
        else:
            task, rows = task_of(asked.job), windows.astype(np.float64)
            yield task.residuals(rows, known, revision.data, profile), x, ones


def _gram_of(batches: Iterable[Batch]) -> np.ndarray:
    rows = (np.c_[np.ones(len(x)), y, x] * np.sqrt(w)[:, None] for y, x, w in batches)
    return np.asarray(sum(each.T @ each for each in rows))


def _guarded(asked: LocalQuery) -> Iterator[Batch]:
    """The mean of a class with few windows would all but be one of them, so those are blurred.

    Their mean then lies as far from each of them as a mean of `LEAST_WINDOWS` would.
    """
    examples, classes = asked.examples, len(asked.revision.profile.classes)
    assert examples.targets is not None
    counts = np.bincount(
        examples.targets[examples.indices] if classes else np.zeros(0, int), None, classes
    )
    blurs = np.sqrt((counts > 0) * (1 - counts / LEAST_WINDOWS).clip(0))
    if not blurs.any():
        yield from _batches(asked)
        return
    spread = _spread_within(_gram_of(_batches(asked)), classes)
    for y, x, weights in _batches(asked):
        for at in np.flatnonzero(y @ blurs):
            # A window always gets the same noise, so that asking again does not average it away.
            random = np.random.default_rng(zlib.crc32(x[at].astype(np.float32).tobytes()))
            x[at] += y[at] @ blurs * spread * random.standard_normal(len(spread))
        yield y, x, weights


def _spread_within(total: np.ndarray, classes: int) -> np.ndarray:
    """Each feature's deviation within a class, but at least a tenth of its whole deviation."""
    counts, sums = total[0, 1 : classes + 1, None], total[1 : classes + 1, classes + 1 :]
    within = total.diagonal()[classes + 1 :] - (sums**2 / counts.clip(1e-30)).sum(0)
    whole = gram.moments(total)[1].diagonal()[classes:]
    return np.sqrt(np.maximum(within / max(total[0, 0], 1e-30), whole / 100).clip(0))


def _class_means(total: np.ndarray, classes: int) -> ClassMeans:
    """Without the classes whose means are blurred."""
    counts, sums = total[0, 1 : classes + 1], total[1 : classes + 1, classes + 1 :]
    labels = np.flatnonzero(counts.round() >= LEAST_WINDOWS)
    return ClassMeans(labels, sums[labels] / counts[labels, None], _spread_within(total, classes))


def _grams(contributions: Contributions) -> screening.Grams:
    """A solve reads each six times or more, so as many as there is room for are decoded once."""
    kept: dict[str, np.ndarray] = {}

    def read(name: str) -> np.ndarray:
        numbers = kept[name] if name in kept else contributions[name]()
        if (len(kept) + 1) * numbers.nbytes <= _MOST_KEPT_BYTES:
            kept[name] = numbers
        return gram.from_triangle(numbers[1:])

    return {name: partial(read, name) for name in contributions}


def _apply_privately(state: ServerState, noisy: np.ndarray) -> Step:
    (targets, features), noise, total = _shape(state.revision), float(noisy[0]), noisy[1:]
    frame = FeatureFrame.read(state.memory.get("frame"), features)
    if frame.done + 1 < len(private.SHARES):
        return Step(b"", None, {"frame": frame.after(total, noise, targets).pack()}, final=False)
    classes = bool(state.revision.profile.classes)
    coefficients = frame.solve(total, noise, targets, classes, state.job.optimiser.l2)
    return Step(_step_to(state, coefficients, frame.centre, frame.spread), None)


def _step_to(
    state: ServerState, coefficients: np.ndarray, mean: np.ndarray, spread: np.ndarray
) -> bytes:
    """The payload that gives the model this head, and standardises its features if it can."""
    plan, codec, goal = state.revision.plan, state.codec, state.job.compression
    head, places, change = _head(plan), plan.places(), np.zeros(codec.size, np.float32)
    budget = 4 * coefficients.size + 64
    if head.shift:
        budget = coefficients.size * _STANDARDISED_BITS // 8 + 4 * len(mean) + 64
    own = state.job.train.method == Ridge.kind and goal.step_bytes
    budget = codec.lossless_bytes if goal.ratio == 1 else own or budget

    def move(name: str, values: np.ndarray) -> Vector:
        change[places[name]] = values.ravel() - state.weights[places[name]]
        if not np.isfinite(change).all():
            raise no_solution()
        return change

    intercepts, slopes = coefficients[0], coefficients[1:]
    if head.shift:  # The head makes up for how these two are rounded on the way.
        move(head.log_gain, -np.log(spread))
        sent = state.weights + codec.decode(codec.encode(move(head.shift, -mean / spread), budget))
        slopes = slopes / np.exp(sent[places[head.log_gain]], dtype=np.float64)[:, None]
        intercepts = intercepts - sent[places[head.shift]] @ slopes
    move(head.weight, slopes)
    return codec.encode(move(head.bias, intercepts), budget)
