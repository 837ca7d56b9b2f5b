"""The fleet's profile from sums alone: masked, noisy or both.

Nothing is known of a channel's range, so it closes in: the size of the readings around a centre,
then the mean's offset within that size, then the size around the new centre.
"""

import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from aggregator.context import Context
from aggregator.devices.roster import Device
from aggregator.privacy.ledger import spend_on_profile, whole_precision
from aggregator.privacy.masked_poll import MaskedPoll
from aggregator.rounds import fleet_profile
from covey.errors import CoveyError
from covey.job import Job
from covey.privacy import names, surveys
from covey.privacy.octaves import usual_size
from covey.privacy.surveys import NAMES, OFFSETS, SIZES
from covey.profile import Profile, Summary
from covey.wire.tasks import Query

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


def _columns(job: Job) -> list[str | None]:
    """By name, if the job can describe them. A forecast's target may be a change."""
    target = job.data.target if job.model.task == "regress" else None
    return [*job.data.channels, *[target] * fleet_profile.targets_of(job)]


def _start(job: Job) -> _Found:
    privacy = job.privacy
    given = [privacy.normalisation.get(name or "") for name in _columns(job)]
    if job.model.task == "forecast":  # A change is centred on zero, and seldom beyond the spread.
        targets = [job.data.target] if job.data.target else job.data.channels
        stated = [privacy.normalisation.get(name) for name in targets]
        changes = [each and (0.0, each[1]) for each in stated]
        given[len(job.data.channels) :] = changes if job.data.can_persist else stated
    unknown = [column for column, each in enumerate(given) if each is None]
    steps = [NAMES] * (job.model.task == "classify" and not privacy.classes)
    steps += [SIZES, *[OFFSETS, SIZES] * (2 if privacy.epsilon else 1)] * bool(unknown)
    centres, sizes = ([(each or (0.0, 1.0))[part] for each in given] for part in (0, 1))
    return _Found(steps, dict.fromkeys(privacy.classes, 1), centres, sizes, unknown, {*unknown})


def _name_threshold(job: Job) -> float:
    """A name that one device alone has stays under it (Gopi et al., arXiv:2002.09745)."""
    chance = _SLIP_SHARE * job.privacy.delta / surveys.MOST_NAMES
    deviation = (_NAMES_SHARE * whole_precision(job)) ** -0.5
    return 1 - deviation * statistics.NormalDist().inv_cdf(chance)


def _check_enough(job: Job, found: _Found, devices: int) -> None:
    """Before any of the budget is spent on what noise would hide."""
    needs = {}
    if NAMES in found.steps:
        needs["privacy.classes"] = 3 * _name_threshold(job)
    if found.hidden:
        deviation = math.sqrt(len(found.unknown) / (_STEP_SHARE * whole_precision(job)))
        needs["privacy.normalisation"] = 8 * deviation
    if keys := [key for key, needed in needs.items() if devices < needed]:
        raise CoveyError(
            f"at privacy.epsilon = {job.privacy.epsilon:g}, noise would hide what {devices:,} "
            f"device(s) say of their data; that takes about {math.ceil(max(needs.values())):,}, "
            "and learning takes more",
            f"Add devices, or set {' and '.join(keys)}.",
        )


class Profiling:
    def __init__(self, context: Context, resumes: bool) -> None:
        self._context = context
        poll = MaskedPoll.resume(context, "survey") if resumes else None
        self.poll = poll if isinstance(poll, MaskedPoll) else None
        self._failures, self.retry_at, self.waiting = 0, 0.0, ""

    def _found(self) -> _Found:
        return self._context.records.get("profiling", _Found) or _start(self._context.job)

    def forget(self) -> None:
        if self.poll:
            self.poll.close()
        self.poll, self.retry_at = None, 0.0
        self._context.records.delete("profiling")

    def look(self, ready: Sequence[Device]) -> Profile | None:
        """None while it waits for a masked sum. Raises `CoveyError` if it can't go on."""
        context, job, found = self._context, self._context.job, self._found()
        if self.poll or context.now < self.retry_at:
            return None
        if job.privacy.epsilon and found.steps:
            _check_enough(job, found, len(ready))
        while found.steps:
            query = self._query(found)
            if job.privacy.secure_aggregation:
                few = query.kind != NAMES and not job.privacy.epsilon
                count = job.train.devices_per_round if few else len(ready)
                chosen = context.sample(ready, count, "survey")
                poll = MaskedPoll.open(context, "survey", query, chosen)
                assert isinstance(poll, MaskedPoll)
                self.poll, self.waiting = poll, f"{len(chosen)} devices are summing statistics"
                return None
            self._take(found, query, self._in_the_clear(query, ready), len(ready))
        return self._profile(found)

    def advance(self) -> bool:
        """True if a masked sum has just ended."""
        context, poll = self._context, self.poll
        if poll is None or not poll.over():
            return False
        query = poll.subject
        assert isinstance(query, Query)
        try:
            if poll.total is None:
                raise CoveyError(poll.failure)
            total = poll.total.numbers
            if query.kind != OFFSETS and total.min() < 0:
                raise CoveyError("the masked statistics do not add up, so some device is faulty")
            if query.kind == NAMES and context.job.privacy.epsilon:
                total[0] = 0  # To ask again for one device's long name would tell the others of it.
            named = names.recover(total, int(query.numbers[0])) if query.kind == NAMES else total
            self._take(self._found(), query, named, poll.useful)
        except CoveyError as error:
            self._failures += 1
            pause = context.pause_after(self._failures)
            self.retry_at, self.waiting = context.now + pause, error.one_line
            context.notice(self.waiting, warning=True)
        poll.close()
        self.poll = None
        return True

    def _query(self, found: _Found) -> Query:
        job, kind = self._context.job, found.steps[0]
        if kind != NAMES:
            width = 2 if kind == SIZES else 3
            rows = [(c, found.centres[c], found.sizes[c] or 1.0)[:width] for c in found.unknown]
            return Query(self._context.new_task(), kind, 0, b"", tuple(np.ravel(rows).tolist()))
        if found.table == len(names.TABLES):
            raise CoveyError(
                f"the devices have over {fleet_profile.MAX_CLASSES} classes between them",
                f'Check that "{job.data.target}" is the label column.',
            )
        return Query(self._context.new_task(), kind, 0, b"", (float(found.table),))

    def _summaries(self, ready: Sequence[Device]) -> Iterator[Summary]:
        return (self._context.records.need(f"summary/{each.address}", Summary) for each in ready)

    def _in_the_clear(self, query: Query, ready: Sequence[Device]) -> np.ndarray | dict[str, float]:
        job, summaries = self._context.job, self._summaries(ready)
        if query.kind != NAMES:
            return np.asarray(sum(surveys.answer(query, summary, job) for summary in summaries))
        values: Counter[str] = Counter()
        for summary in summaries:
            values.update(surveys.name_values(summary, job))
        return dict(values)

    def _take(
        self, found: _Found, query: Query, total: np.ndarray | dict[str, float] | None, devices: int
    ) -> None:
        if total is None:
            found.table += 1
        else:
            if isinstance(total, dict):
                found.classes = self._classes(total)
            else:
                self._close_in(found, query.kind, total, devices)
            found.steps.pop(0)
        self._context.records.put("profiling", found)

    def _classes(self, values: dict[str, float]) -> dict[str, int]:
        job, ordered = self._context.job, sorted(values)
        if not job.privacy.epsilon:
            return {name: round(values[name]) for name in ordered}
        total, slip = np.array([values[n] for n in ordered]), _SLIP_SHARE * job.privacy.delta
        noisy, _ = spend_on_profile(self._context, total, 1.0, _NAMES_SHARE, slip)
        return {
            n: 1 for n, value in zip(ordered, noisy, strict=True) if value > _name_threshold(job)
        }

    def _close_in(self, found: _Found, kind: str, total: np.ndarray, devices: int) -> None:
        job, columns, noise = self._context.job, found.unknown, 0.0
        weight = devices if job.privacy.epsilon else max(total[-1], 1)
        total = total[:-1] if kind == OFFSETS else total
        if job.privacy.epsilon:
            total, noise = spend_on_profile(self._context, total, len(columns) ** 0.5, _STEP_SHARE)
        for column, part in zip(columns, np.split(total, len(columns)), strict=True):
            if kind == SIZES and (size := usual_size(part, noise)) is not None:
                last = len(found.steps) == 1 and job.privacy.epsilon
                if last and 0 < _UNSETTLED * size < found.sizes[column]:
                    self._context.note(
                        "normalisation",
                        f"noise left the spread of {_columns(job)[column] or 'the target'} "
                        "unsettled, as it varies little about a large mean. The model may ignore "
                        "it: start again with privacy.normalisation.",
                    )
                found.sizes[column] = size
                found.hidden.discard(column)
            elif kind == OFFSETS and column not in found.hidden:
                offset = min(max(float(part[0] / weight), -1), 1) * surveys.reach(job)
                found.centres[column] += offset * found.sizes[column]

    def _profile(self, found: _Found) -> Profile:
        job, channels = self._context.job, len(self._context.job.data.channels)
        if job.model.task == "classify" and job.privacy.epsilon and len(found.classes) < 2:
            raise CoveyError(
                "too few devices share any two class names for them to show through the noise",
                "List the names in privacy.classes.",
            )
        if hidden := [_columns(job)[column] or "the target" for column in sorted(found.hidden)]:
            raise CoveyError(
                f"the devices differ too much in {', '.join(hidden):.200} for a range to show "
                "through the noise",
                "Give it in privacy.normalisation.",
            )
        mean, std, classes = tuple(found.centres), tuple(found.sizes), sorted(found.classes.items())
        own, targets = (mean[:channels], std[:channels]), (mean[channels:], std[channels:])
        return fleet_profile.profile_of(Summary(0, 0, *own, dict(classes), *targets), job)
