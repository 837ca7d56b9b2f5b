"""The fleet's profile from sums alone: masked, noisy or both.

Nothing is known of a channel's range, so it closes in: the size of the readings around a centre,
then the mean's offset within that size, then the size around the new centre. `surveys` has each
device's answer to those questions.
"""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterable

import msgspec
import numpy as np

from covey.errors import CoveyError
from covey.job import Job
from covey.job.traits import Trait
from covey.logs.limits import MAX_CLASSES
from covey.operator_log import OperatorLog
from covey.privacy import names, surveys
from covey.privacy.budget import PrivacyBudget
from covey.privacy.log_histogram import typical_size
from covey.privacy.surveys import NAMES, OFFSETS, SIZES
from covey.profile import Summary
from covey.state.records import Records
from covey.tasks import task_of
from covey.wire.instructions import Query

MOST_SURVEYED = 300
"""Channels."""
SURVEY_RECORD = "profiling"
_NAMES_SHARE, _STEP_SHARE = 0.04, 0.02
_UNSETTLED = 4
_SLIP_SHARE = 0.05  # Of delta.


class _Found(msgspec.Struct):
    steps: list[str]
    """Those still to take."""
    classes: dict[str, int]
    centres: list[float]
    sizes: list[float]
    unknown: list[int]
    """The columns that the job does not describe."""
    hidden: set[int]
    """Those that noise has kept unknown."""
    table: int = 0


class ProfileSurvey:
    """The questions that are left, and what is known so far. With a budget, each sum gets noise.

    A method raises `CoveyError` if the survey can't go on.
    """

    def __init__(
        self, job: Job, records: Records, log: OperatorLog, budget: PrivacyBudget | None = None
    ) -> None:
        self._job, self._records, self._log, self._budget = job, records, log, budget
        self._columns = [*job.data.channels, *task_of(job).numeric_targets(job.data)]
        self._found = records.get(SURVEY_RECORD, _Found) or self._start()

    def _start(self) -> _Found:
        job, privacy, task = self._job, self._job.privacy, task_of(self._job)
        given = [*map(privacy.normalisation.get, job.data.channels), *task.stated_targets(job)]
        unknown = [column for column, each in enumerate(given) if each is None]
        classes = job.model.classes or privacy.classes
        steps = [NAMES] * (Trait.CLASSES in task.gives and not classes)
        steps += [SIZES, *[OFFSETS, SIZES] * (2 if self._budget else 1)] * bool(unknown)
        centres, sizes = ([(each or (0.0, 1.0))[part] for each in given] for part in (0, 1))
        return _Found(steps, dict.fromkeys(classes, 1), centres, sizes, unknown, {*unknown})

    @property
    def done(self) -> bool:
        return not self._found.steps

    def check_enough(self, devices: int) -> None:
        """Before any of the budget is spent on what noise would hide."""
        found, budget, needs = self._found, self._budget, {}
        if budget is None or self.done:
            return
        if NAMES in found.steps and self._job.privacy.secure_aggregation:
            raise CoveyError(
                "with both masks and privacy.epsilon, the devices can't be asked for their "
                "classes: one could forge its answer to find out the others'",
                "List them in model.classes.",
            )
        if NAMES in found.steps:
            needs["privacy.classes"] = 3 * self._name_threshold(budget)
        if found.hidden:
            deviation = math.sqrt(len(found.unknown) / (_STEP_SHARE * budget.whole))
            needs["privacy.normalisation"] = 8 * deviation
        if keys := [key for key, needed in needs.items() if devices < needed]:
            raise CoveyError(
                f"at privacy.epsilon = {self._job.privacy.epsilon:g}, noise would hide what "
                f"{devices:,} device(s) say of their data; that takes about "
                f"{math.ceil(max(needs.values())):,}, and learning takes more",
                f"Add devices, or set {' and '.join(keys)}.",
            )

    def query(self, new_id: Callable[[], int]) -> Query:
        found, kind = self._found, self._found.steps[0]
        if kind != NAMES:
            width = 2 if kind == SIZES else 3
            rows = [(c, found.centres[c], found.sizes[c] or 1.0)[:width] for c in found.unknown]
            return Query(new_id(), kind, 0, b"", tuple(np.ravel(rows).tolist()))
        if found.table == len(names.TABLES):
            raise CoveyError(
                f"the devices have over {MAX_CLASSES} classes between them",
                f'Check that "{self._job.data.target}" is the label column.',
            )
        return Query(new_id(), kind, 0, b"", (float(found.table),))

    def asks_all(self, query: Query) -> bool:
        """Otherwise a round's worth of devices is enough."""
        return query.kind == NAMES or self._budget is not None

    def take_summaries(self, query: Query, summaries: Iterable[Summary], devices: int) -> None:
        """Answer for the devices, from what they sent in the clear."""
        if query.kind != NAMES:
            total = sum(surveys.answer(query, summary, self._job) for summary in summaries)
            self._close_in(query.kind, np.asarray(total), devices)
            return
        values: Counter[str] = Counter()
        for summary in summaries:
            values.update(surveys.name_values(summary, self._job))
        self._name_classes(dict(values))

    def take_total(self, query: Query, total: np.ndarray, devices: int) -> None:
        """Take the sum of the devices' own answers."""
        # Under a budget, to ask again would tell a forger something of the exact sum.
        if query.kind != OFFSETS and total.min() < 0 and not self._budget:
            raise CoveyError("the masked statistics do not add up, so some device is faulty")
        if query.kind != NAMES:
            self._close_in(query.kind, total, devices)
            return
        if (values := names.recover(total, int(query.numbers[0]))) is None:
            self._found.table += 1
            self._records.put(SURVEY_RECORD, self._found)
        else:
            self._name_classes(values)

    def _step_done(self) -> None:
        self._found.steps.pop(0)
        self._records.put(SURVEY_RECORD, self._found)

    def _name_threshold(self, budget: PrivacyBudget) -> float:
        """A name that one device alone has stays under it (Gopi et al., arXiv:2002.09745)."""
        chance = _SLIP_SHARE * self._job.privacy.delta / surveys.MOST_NAMES
        deviation = (_NAMES_SHARE * budget.whole) ** -0.5
        return 1 - deviation * statistics.NormalDist().inv_cdf(chance)

    def _name_classes(self, values: dict[str, float]) -> None:
        ordered = sorted(values)
        if self._budget is None:
            self._found.classes = {name: round(values[name]) for name in ordered}
        else:
            total = np.array([values[n] for n in ordered])
            slip = _SLIP_SHARE * self._job.privacy.delta
            noisy, _ = self._budget.spend_on_profile(total, 1.0, _NAMES_SHARE, slip)
            least = self._name_threshold(self._budget)
            self._found.classes = {n: 1 for n, v in zip(ordered, noisy, strict=True) if v > least}
        self._step_done()

    def _close_in(self, kind: str, total: np.ndarray, devices: int) -> None:
        found, budget, columns, noise = self._found, self._budget, self._found.unknown, 0.0
        weight = devices if budget else max(total[-1], 1)
        total = total[:-1] if kind == OFFSETS else total
        if budget:
            total, noise = budget.spend_on_profile(total, len(columns) ** 0.5, _STEP_SHARE)
        for column, part in zip(columns, np.split(total, len(columns)), strict=True):
            if kind == SIZES and (size := typical_size(part, noise)) is not None:
                last = len(found.steps) == 1 and budget
                if last and 0 < _UNSETTLED * size < found.sizes[column]:
                    self._log.note(
                        "normalisation",
                        f"noise left the spread of {self._columns[column] or 'the target'} "
                        "unsettled, as it varies little about a large mean. The model may ignore "
                        "it: start again with privacy.normalisation.",
                    )
                found.sizes[column] = size
                found.hidden.discard(column)
            elif kind == OFFSETS and column not in found.hidden:
                offset = min(max(float(part[0] / weight), -1), 1) * surveys.reach(self._job)
                found.centres[column] += offset * found.sizes[column]
        self._step_done()

    def result(self) -> Summary:
        """As if one device had all the fleet's data."""
        job, found, channels = self._job, self._found, len(self._job.data.channels)
        if Trait.CLASSES in task_of(job).gives and self._budget and len(found.classes) < 2:
            raise CoveyError(
                "too few devices share any two class names for them to show through the noise",
                "List the names in privacy.classes.",
            )
        if hidden := [self._columns[column] or "the target" for column in sorted(found.hidden)]:
            raise CoveyError(
                f"the devices differ too much in {', '.join(hidden):.200} for a range to show "
                "through the noise",
                "Give it in privacy.normalisation.",
            )
        mean, std, classes = tuple(found.centres), tuple(found.sizes), sorted(found.classes.items())
        own, targets = (mean[:channels], std[:channels]), (mean[channels:], std[channels:])
        return Summary(0, 0, *own, dict(classes), *targets)
