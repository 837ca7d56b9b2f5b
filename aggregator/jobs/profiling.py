"""For each new graph: wait for devices, and have a model built from what they say of their data."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from aggregator.jobs.participants import Participant, Participants
from aggregator.jobs.polls import Polls
from aggregator.jobs.settings import JobSettings
from covey.conventions import Conventions, agree
from covey.errors import CoveyError
from covey.events import Clock
from covey.job import Job
from covey.job.traits import Trait
from covey.logs.limits import MAX_CLASSES
from covey.operator_log import OperatorLog
from covey.privacy.profiling import SURVEY_RECORD
from covey.profile import Profile, Summary, pool, profile_of, with_classes
from covey.revision import FIRST
from covey.state.records import Records
from covey.tasks import task_of
from covey.wire.instructions import Query

_GATHER_SECONDS = 10.0


@dataclass(frozen=True, slots=True)
class Profiled:
    """The job to compile, with what it left open settled, and the profile of the fleet's data."""

    job: Job
    profile: Profile | None
    """None if the devices were not asked."""


def take_summary(records: Records, address: str, summary: Summary, job: Job) -> str:
    """Store a device's summary, or say why it can't be used."""
    task = task_of(job)
    channels, targets = len(job.data.channels), len(task.numeric_targets(job.data))
    sizes = [len(summary.mean), len(summary.std), len(summary.target_mean), len(summary.target_std)]
    numbers = np.array([*summary.mean, *summary.std, *summary.target_mean, *summary.target_std])
    if (
        sizes != [channels, channels, targets, targets]
        or not (np.abs(numbers) < 1e30).all()
        or len(summary.stillest) not in (0, channels)
        or not all(0 <= rows < 2**31 for rows in summary.stillest)
    ):
        return "its channel statistics are misshapen or out of range. Check its logs."
    counts = summary.classes.values()
    if len(counts) > MAX_CLASSES or bool(counts) != (Trait.CLASSES in task.gives):
        return f"it reports {len(counts):,} classes. Check its label column."
    if summary.train < 1 or any(not 0 <= count <= summary.train for count in counts):
        return "its window counts make no sense. Check its logs."
    records.put(f"summary/{address}", summary)
    return ""


def read_summary(records: Records, participant: Participant) -> Summary | None:
    return records.get(f"summary/{participant.address}", Summary)


def forget_summaries(records: Records) -> None:
    records.delete_all("summary/")


def conventions_of(ready: Sequence[Participant]) -> Conventions:
    said = [each.reported.conventions or Conventions() for each in ready]
    return agree(said, [each.device_count for each in ready])


def checked_profile(whole: Summary, job: Job) -> Profile:
    profile = (
        with_classes(profile_of(whole), job.model.classes)
        if job.model.classes
        else profile_of(whole)
    )
    if Trait.CLASSES in task_of(job).gives and not 2 <= len(profile.classes) <= MAX_CLASSES:
        raise CoveyError(
            f"the devices have {len(profile.classes)} class(es) between them; classifying needs 2 "
            f"to {MAX_CLASSES}",
            f'Check that "{job.data.target}" is the label column, or wait for more data.',
        )
    return profile


def _is_reading(participant: Participant, by: float) -> bool:
    said = participant.reported
    unread = said.windows is None and not said.reason
    return unread and participant.takes_part and participant.device.reachable(by)


@dataclass(frozen=True)
class Wait:
    """Why there is no model yet, and when to look again if no device speaks."""

    reason: str = ""
    until: float = math.inf


@dataclass(eq=False)
class Profiling:
    """Finds the fleet's profile from the devices' summaries, or if those are hidden, from sums."""

    _settings: JobSettings
    _participants: Participants
    _polls: Polls
    _records: Records
    _clock: Clock
    _log: OperatorLog

    def __post_init__(self) -> None:
        self._gathered, self._last_arrival = 0, self._clock.now
        self._failures, self._wait = 0, Wait(until=0.0)
        self.found: Profiled | None = None
        self.compiling = False
        """No more is asked of the devices."""
        self.settled: Job | None = None
        """The job to profile in place of this one, whose devices do not agree on rate or units."""
        self.poll = self._polls.resume("survey")

    def forget(self) -> None:
        if self.poll:
            self.poll.close()
        self.compiling, self.poll, self._wait = False, None, Wait(until=0.0)
        self.settled = self.found = None
        self._records.delete(SURVEY_RECORD)
        forget_summaries(self._records)
        self._participants.index.forget()

    def _is_ready(self, participant: Participant, by: float) -> bool:
        current = participant.reported.setup.startswith(self._settings.id)
        return (
            current
            and participant.can_train(by)
            and (
                not self._polls.stages.gets_summaries
                or self._records.get_bytes(f"summary/{participant.address}") is not None
            )
        )

    def _is_on_its_way(self, participant: Participant, by: float) -> bool:
        """It can train, and its summary has yet to come: it may be the one with a new class."""
        return participant.can_train(by) and not self._is_ready(participant, by)

    def look(self) -> Wait:
        job, now, stages = self._settings.job, self._clock.now, self._polls.stages
        ready = self._participants.index.group(self._is_ready)
        if (count := self._participants.device_count(ready)) > self._gathered:
            self._last_arrival = now
        self._gathered = count
        is_first = self._settings.term.graph == FIRST
        needed = (job.train.min_devices or 1) if is_first else self._participants.least
        if count < (needed := max(needed, stages.least_devices)):
            return Wait(f"{count} of {needed} devices are ready")
        # The classes and the normalisation are fixed for long, so give stragglers a moment.
        settle = 0 if job.train.min_devices else _GATHER_SECONDS
        group = self._participants.index.group
        if group(_is_reading) or (not is_first and group(self._is_on_its_way)):
            settle = self._settings.timing.patience
        if now < self._last_arrival + settle:
            return Wait(f"{count} devices are ready; more may come", self._last_arrival + settle)
        if self.poll or now < self._wait.until:
            return Wait(self._wait.reason, math.inf if self.poll else self._wait.until)
        usual = conventions_of(ready)
        settled = replace(job, data=job.data.settled(usual))
        if usual.mixed and settled != job:
            self.settled = settled
            return Wait("devices are reading their logs again, at one rate and in the same units")
        try:
            profile = (
                self._survey(ready) if Trait.EACH_ANSWER in stages.hides else self._pool(ready)
            )
        except CoveyError as error:
            return Wait(error.one_line)
        if profile is None:
            return Wait(self._wait.reason)
        self.found, self.compiling = Profiled(settled, profile), True
        return Wait()

    def _summaries(self, ready: Iterable[Participant]) -> Iterator[Summary]:
        return (self._records.need(f"summary/{each.address}", Summary) for each in ready)

    def _pool(self, ready: Sequence[Participant]) -> Profile:
        summaries = list(self._summaries(ready))
        try:
            whole = pool(summaries, [each.device_count for each in ready])
            return checked_profile(whole, self._settings.job)
        except CoveyError as error:
            most, name = max(
                (len(s.classes), p.name) for s, p in zip(summaries, ready, strict=True)
            )
            raise CoveyError(error.one_line + f" {name} has {most:,}." * (most > 1)) from None

    def _survey(self, ready: Sequence[Participant]) -> Profile | None:
        """None if the devices must first be asked."""
        stages, job = self._polls.stages, self._settings.job
        survey = stages.survey()
        survey.check_enough(len(ready))
        while not survey.done:
            query = survey.query(self._polls.new_id)
            if stages.gets_summaries:
                survey.take_summaries(query, self._summaries(ready), len(ready))
                continue
            count = len(ready) if survey.asks_all(query) else job.train.devices_per_round
            chosen = self._participants.sample(ready, count, "survey")
            self.poll = self._polls.open("survey", query, chosen)
            self._wait = Wait(f"{len(chosen)} devices are summing statistics", 0.0)
            return None
        return checked_profile(survey.result(), job)

    def advance(self) -> bool:
        """True if a question of the survey has just been answered, or given up."""
        poll, stages = self.poll, self._polls.stages
        if poll is None or not poll.over():
            return False
        assert isinstance(poll.subject, Query)
        try:
            if poll.failure:
                raise CoveyError(poll.failure)
            stages.survey().take_total(poll.subject, next(stages.sums(poll)), poll.useful)
        except CoveyError as error:
            self._failures += 1
            self._wait = Wait(
                error.one_line, self._clock.now + self._settings.pause_after(self._failures)
            )
            self._log.notice(error.one_line, warning=True)
        poll.close()
        self.poll = None
        return True
