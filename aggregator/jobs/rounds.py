"""Rounds: choose devices, collect their answers, and have the algorithm move the weights.

A sync round is one poll. In async mode (FedBuff, arXiv:2106.06639) polls overlap: whenever the
buffer is full it is merged, and a new poll puts as many devices back to work on the new weights.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from aggregator.jobs.answers import PolledAnswers
from aggregator.jobs.contributions import ContributionStore
from aggregator.jobs.forecasting import Forecasting
from aggregator.jobs.history import History
from aggregator.jobs.journal import Journal
from aggregator.jobs.outages import Outages
from aggregator.jobs.participants import Participant, Participants
from aggregator.jobs.polls import Polls
from aggregator.jobs.profiling import Profiling
from aggregator.jobs.records import Progress, RunState, Term
from aggregator.jobs.releases import ReleaseRecord
from aggregator.jobs.screening import Screening
from aggregator.jobs.settings import JobSettings
from aggregator.jobs.solving import Solving
from covey.algorithms import algorithm_of, first_algorithm
from covey.algorithms.algorithm import Algorithm, ServerState, Step, SumAlgorithm
from covey.algorithms.peer import precise_bytes
from covey.codec import Vector, apply_steps, from_bytes, to_bytes, weights_id
from covey.errors import CoveyError
from covey.events import Clock
from covey.job.aggregate import ROBUST_RULES, Aggregate
from covey.job.traits import Trait
from covey.operator_log import OperatorLog
from covey.plan import learning_rate
from covey.revision import RevisionStore
from covey.stages.stage import NoMoreRoundsError
from covey.state.records import Records
from covey.wire.answers import SiteUpdate
from covey.wire.cost import Allowance
from covey.wire.instructions import Query, Train

_LOOK_SECONDS = 0.25  # So that devices that come together start together.
_BUFFER_SHARE = 0.2
_MOST_VALUES_AT_ONCE = 1 << 28  # Any rule but the mean holds all of a round's updates in memory.


def buffer_size(settings: Aggregate, at_work: int) -> int:
    if settings.mode != "async":
        return at_work
    least = 5 if settings.rule in ROBUST_RULES else 2
    return min(at_work, settings.buffer or max(least, math.ceil(_BUFFER_SHARE * at_work)))


@dataclass(eq=False)
class Rounds:
    """Trains the fleet's model, or with no `profiling`, one cohort's at a time."""

    _settings: JobSettings
    _participants: Participants
    _polls: Polls
    _revisions: RevisionStore
    _history: History
    _journal: Journal
    _run: RunState
    _contributions: ContributionStore
    _screening: Screening
    _outages: Outages
    _forecasting: Forecasting
    _profiling: Profiling | None
    _records: Records
    _clock: Clock
    _log: OperatorLog

    def __post_init__(self) -> None:
        self._prefix = "" if self._profiling else "cohort/"
        self.progress = self._records.get(f"{self._prefix}progress", Progress) or Progress()
        self.open = self._polls.resume_all(f"{self._prefix}round")
        self._look_at = self._clock.now
        self._held = False
        self._solving = Solving(
            self._settings, self._participants, self._polls, self._contributions
        )
        self._open_soon()  # The clock may have been set back while the aggregator was down.

    @property
    def total(self) -> int:
        return self._settings.job.cohorts.rounds if self._prefix else self._settings.last_round

    @property
    def _before(self) -> Term:
        """What had been done when these rounds began."""
        return Term() if self._prefix else self._settings.term

    @property
    def finished(self) -> bool:
        return not self.open and self._at_end

    @property
    def _at_end(self) -> bool:
        if self._settings.job.train.serve_only:  # It still needs a profile of the data.
            return not self._revisions.profiling
        return self.progress.ended or 0 < self.total <= self.progress.round

    @property
    def _algorithm(self) -> Algorithm:
        first = not self._prefix and self.progress.round == self.progress.began
        return (first_algorithm if first else algorithm_of)(self._settings.job)

    @property
    def _keeps_answers(self) -> bool:
        """Not for a cohort, nor for a round that only starts the training."""
        return algorithm_of(self._settings.job).keeps_answers and not self._prefix

    @property
    def _sync(self) -> bool:
        return self._settings.job.aggregate.mode != "async" or self._algorithm.keeps_answers

    @property
    def _least(self) -> int:
        """Among fewer than three, no rule can tell which is faulty. A cohort has only its gate."""
        if self._prefix or self._settings.job.aggregate.rule not in ROBUST_RULES:
            return 1
        left_out, trainers = self._participants.left_out(), self._participants.trainers()
        sound = len(trainers.without(each.address for each in left_out))
        return max(1, min(3, sound)) if len(trainers) >= 3 else 3

    @property
    def wake_at(self) -> float:
        polls = filter(None, [*self.open, self._profiling.poll if self._profiling else None])
        return min([self._opens_at, *(poll.deadline for poll in polls if poll.unanswered)])

    @property
    def _opens_at(self) -> float:
        stopped = self._held or self._run.paused or (self._profiling and self._profiling.compiling)
        if stopped or self._at_end or not self._places:
            return math.inf
        return max(self._look_at, self.progress.opens_at)

    @property
    def _at_work(self) -> int:
        return sum(len(poll.waiting) + poll.useful for poll in self.open)

    @property
    def _places(self) -> int:
        """How many more devices may start now."""
        job = self._settings.job
        if self.open and self._sync:
            return 0
        most = job.train.devices_per_round
        if job.aggregate.rule != "mean":
            most = min(most, max(3, _MOST_VALUES_AT_ONCE // max(self._revisions.codec.size, 1)))
        return max(0, most - self._at_work)

    def save(self) -> None:
        progress = self.progress
        progress.waiting_since = (
            (progress.waiting_since or self._clock.now) if progress.waiting else 0.0
        )
        self._records.put_if_changed(f"{self._prefix}progress", self.progress)

    def look_soon(self) -> None:
        """Some device's standing has changed."""
        self._look_at = min(self._look_at, self._clock.now + _LOOK_SECONDS)

    def hold(self, held: bool) -> None:
        """No round opens while other rounds have the devices."""
        self._held = held

    def wait_for(self, reason: str) -> None:
        self.progress.waiting = reason

    def on_edited(self) -> None:
        self.progress.first, self.progress.ended, self._look_at = None, False, self._clock.now
        self._open_soon()

    def end(self) -> None:
        """Stop short of `train.rounds`."""
        self.abandon()
        self.progress.ended, self.progress.waiting = True, ""

    def _open_soon(self) -> None:
        latest = self._clock.now + self._settings.job.train.interval
        self.progress.opens_at = min(self.progress.opens_at, latest)

    def start_from(self, head: bytes) -> None:
        """With none of what the algorithm remembered."""
        self.progress.head, self._look_at = head, self._clock.now
        self._records.delete_all(f"{self._prefix}algorithm/")

    def begin(self, head: bytes, graph: bytes) -> None:
        """With the first weights of a graph that has just been compiled."""
        progress = self.progress
        progress.revision, progress.began, progress.failures = graph, progress.round, 0
        self.on_edited()
        self.start_from(head)

    def drop_residuals(self) -> None:
        self.progress.restart = self._polls.new_id()

    def can_train_on(self, release: ReleaseRecord) -> bool:
        current = self._revisions.current
        return (
            current is not None and self._revisions[release.revision].graph == current.whole_graph
        )

    def as_candidate(self) -> Progress:
        """With the whole model, if rounds train only its front."""
        progress = self.progress
        if (whole := self._revisions.whole_of(progress.revision)) == progress.revision:
            return progress
        weights = self._polls.halves.joined(progress.revision, progress.head)
        head = self._history.store(weights_id(weights), weights)
        return replace(progress, revision=whole, head=head)

    def reset(self, release: ReleaseRecord) -> None:
        """Go back to a release's weights, and have devices drop their residuals."""
        self.abandon()
        name = self._revisions.name_for(self._revisions[release.revision].data)
        self.progress.restart, self.progress.revision = self._polls.new_id(), name
        self.progress.revision_number = release.revision_number
        weights = self._polls.halves.start_from(name, self._history.weights(release.weights))
        self.start_from(self._history.store(weights_id(weights), weights))

    def start_cohort(
        self, cohort: str, release: ReleaseRecord, allowance: Allowance | None
    ) -> None:
        progress = self.progress
        progress.cohort, progress.round, progress.failures, progress.ended = cohort, 0, 0, False
        progress.allowance, progress.waiting, progress.opens_at = allowance, "", 0.0
        self.reset(release)

    def end_cohort(self) -> None:
        self.abandon()
        self.progress.cohort = ""

    def abandon(self) -> None:
        for poll in self.open:
            self._participants.count_discarded(poll.contributors())
            poll.close()
        self.open = []

    def advance(self) -> None:
        now, profiling = self._clock.now, self._profiling
        for poll in self.open:
            if poll.unanswered and now >= poll.deadline:
                self._participants.missed_turn(poll.waiting, self.progress.round + 1)
                poll.dismiss(poll.unanswered)
                self._look_at = now
        if self.open and self._is_ready():
            self._close()
        self.open = [poll for poll in self.open if poll.chosen]
        if profiling and profiling.advance():
            self._look_at = now
        if now < self._opens_at:
            return
        if profiling and self._revisions.profiling:
            wait = profiling.look()
            self.progress.waiting, self._look_at = wait.reason, wait.until
        else:
            self._look_at = math.inf
            self._open_round()

    def _open_round(self) -> None:
        job, progress, stages = self._settings.job, self.progress, self._polls.stages
        if self.open and self._revisions[self.open[0].subject.revision].data != job.data:
            self.abandon()  # Or a slow async update could take the model back to its revision.
        trainers = self._participants.trainers(progress.cohort)
        needed = 1 if progress.cohort else self._participants.least
        needed = max(needed, self._least, stages.least_devices)
        short = (ready := self._participants.device_count(trainers)) < needed
        progress.waiting = f"{ready} of {needed} devices are ready" if short else ""
        free: Sequence[Participant]
        free = trainers.without(address for poll in self.open for address in poll.chosen)
        if short or not free:
            return
        if self._keeps_answers:
            free = self._solving.to_ask(free, self._revisions.name_for(job.data))
            if not free and not self._contributions.unsolved:
                progress.ended = bool(self.total)
                return
        try:
            chosen = stages.choose(free, self._polls.last_id)
        except CoveyError as error:
            progress.waiting = error.one_line
            return
        except NoMoreRoundsError as reason:
            # What the rounds so far have bought becomes a candidate.
            self._settings.end_after(progress.round)
            self._log.note("budget", f"training stops after {progress.round} rounds: {reason}")
            return
        if chosen is None:
            purpose = f"{progress.round + 1} {progress.failures}"
            chosen = self._participants.choose(free, self._places, purpose)
            workers = (x for x in self._participants.workers() if not self._keeps_answers)
            always = {x.address for x in (*workers, *self._participants.back_from_outage())}
            chosen += sorted(always.difference(chosen, *(poll.chosen for poll in self.open)))
        instruction = self._instruction(buffer_size(job.aggregate, self._at_work + len(chosen)))
        progress.opens_at = self._clock.now + job.train.interval
        self.open.append(
            self._polls.open(f"{self._prefix}round/{instruction.id:012}", instruction, chosen)
        )
        if not chosen:  # No answer will come to close the round.
            self._close()
            self.open = []

    def _recall(self, name: str) -> Vector | None:
        content = self._records.get_bytes(f"{self._prefix}algorithm/{name}")
        return None if content is None else from_bytes(content)

    def _instruction(self, merged_at_once: int) -> Train | Query:
        job, progress, stages = self._settings.job, self.progress, self._polls.stages
        number, revision = progress.round + 1, self._revisions.name_for(job.data)
        before = self._before.rounds_before
        rate = learning_rate(job.optimiser, number - before, self.total and self.total - before)
        round = Train(
            self._polls.new_id(),
            number,
            progress.head,
            rate,
            0,
            progress.restart,
            revision=revision,
        )
        instruction = self._algorithm.instruct(round, job, self._revisions[revision], self._recall)
        if not isinstance(instruction, Train):
            return instruction
        if not (progress.cohort and progress.allowance):  # A cohort keeps its size.
            outlook = self._forecasting.outlook(progress, self._before, merged_at_once)
            progress.allowance = stages.allowance(outlook, progress.first)
        progress.first = progress.first or progress.allowance
        if self._participants.back_from_outage():
            precise, usual = precise_bytes(job, self._revisions.codec.size), progress.allowance
            progress.allowance = Allowance(
                max(usual.update, precise), max(usual.step, precise), usual.ratio
            )
        return stages.prepare(replace(instruction, update_bytes=progress.allowance.update))

    def _is_ready(self) -> bool:
        """An async buffer with too few updates for the rule waits for the next poll."""
        job = self._settings.job
        if self._sync:
            vet = self._solving.check_change if self._keeps_answers else None
            return all(poll.over(job.train.quorum, vet) for poll in self.open)
        size, least = buffer_size(job.aggregate, self._at_work), 1 if self._held else self._least
        return not size or sum(poll.useful for poll in self.open) >= max(size, least)

    def _close(self) -> None:
        self._screening.screen(self.open)
        progress, useful, sync = self.progress, sum(poll.useful for poll in self.open), self._sync
        needs_none = self._polls.stages.merges_empty_rounds or self._contributions.unsolved
        try:
            if failure := self.open[0].failure:
                raise CoveyError(f"{failure}; trying again")
            if self._keeps_answers and progress.round == progress.began:
                self._solving.check_turnout(self.open[0], progress.failures)
            if not useful and not needs_none:
                raise CoveyError("no device sent an update in the last round; trying again")
            if 0 < useful < self._least:
                raise CoveyError("too few updates came for aggregate.rule to judge; trying again")
            self._apply()
        except CoveyError as error:
            self.abandon()
            progress.failures += 1
            pause = self._settings.pause_after(progress.failures)
            progress.opens_at = max(progress.opens_at, self._clock.now + pause)
            progress.waiting = error.one_line
            self._log.notice(progress.waiting, warning=True)
        overlap = not sync and not self._at_end
        for poll in self.open:
            self._participants.had_turn(poll.answered, progress.round)
            if poll.answered or not overlap:
                poll.dismiss(poll.answered if overlap else poll.chosen)
        self._look_at = self._clock.now

    def _apply(self) -> None:
        """Raises `CoveyError`, with the weights as they were, if the answers lead nowhere."""
        job, progress, codec = self._settings.job, self.progress, self._revisions.codec
        revision, prefix = self.open[-1].subject.revision, f"{self._prefix}algorithm/"
        memory = {
            key.removeprefix(prefix): from_bytes(self._records.need_bytes(key))
            for key in self._records.names(prefix)
        }
        weights = self._history.weights(progress.head)
        step_bytes = progress.allowance.step if progress.allowance else 0
        devices = 1 if progress.owner else self._participants.enrolled_count
        peers = Trait.PEERS in self._algorithm.gives
        sites = (
            [x for _, x in self.open[-1].answers() if isinstance(x, SiteUpdate)] if peers else []
        )
        base = self._forecasting.base(progress) if Trait.UPDATES in self._algorithm.gives else None
        state = ServerState(
            job,
            self._revisions[revision],
            codec,
            weights,
            step_bytes,
            memory,
            devices,
            bool(sites),
            base,
        )
        kept = self._contributions if self._keeps_answers else None
        answers = PolledAnswers(
            self.open, self._polls.stages, progress.round, self._participants, self._revisions, kept
        )
        step = self._algorithm.apply(state, answers)
        for name, vector in step.memory.items():
            self._records.put_bytes(prefix + name, to_bytes(vector))
        if step.final:
            start = weights if base is None else base
            moved = apply_steps(codec, start, [step.payload])
            progress.head = self._history.extend(weights_id(start), step.payload, moved)
            self.open[-1].exchange.on_merged()
            for rounds in self._outages.on_merged(sites, codec):
                self._log.notice(f"merged what a site learned by itself, up to its round {rounds}")
            self._count(step)
            progress.round, progress.revision = progress.round + 1, revision
            progress.loss, progress.failures = step.loss, 0
            progress.revision_number = self._settings.term.revision

    def _count(self, step: Step) -> None:
        """What a round that has moved the weights says of its devices."""
        progress, participants, algorithm = self.progress, self._participants, self._algorithm
        answered, query = (
            [p for poll in self.open for p in poll.contributors()],
            self.open[0].subject,
        )
        if step.remark:
            self._log.notice(step.remark)
        self._log.note("algorithm", step.warning)
        if step.private:
            progress.owner = answered[0].address
        if isinstance(algorithm, SumAlgorithm) and isinstance(query, Query):
            size = algorithm.size(query, self._revisions[query.revision])
            for each in answered:
                participants.count_dense(each.address, 4 * size)
        if self._keeps_answers:
            self._solving.on_solved(answered, step.left_out)
        else:
            for address, reason in step.left_out.items():
                participants.blame(address, reason)
        progress.ended = algorithm.keeps_answers and bool(self._prefix)
        merged = [each for each in answered if each.address not in step.left_out]
        asked = sum(poll.asked if self._sync else len(poll.answered) for poll in self.open)
        self._journal.count(progress, progress.round + 1, step.loss, merged, asked)
