"""Rounds: choose devices, collect their answers, and have those move the broadcast copy."""

import math

from aggregator.context import Context
from aggregator.devices.poll import Poll
from aggregator.privacy import noisy_rounds
from aggregator.privacy.ledger import read_ledger
from aggregator.privacy.masked_poll import poll_kind
from aggregator.privacy.sizes import private_allowance
from aggregator.rounds import bookkeeping, broadcast, pacing, steps
from aggregator.rounds.allowance import allow
from aggregator.rounds.gathering import Gathering
from aggregator.stored import Progress
from covey.codec import Vector, weights_id
from covey.errors import CoveyError
from covey.job import Job
from covey.job.aggregate import ROBUST_RULES
from covey.plan import learning_rate, seeded_weights
from covey.wire.setup import Kit, pack_kit
from covey.wire.tasks import Task, Train

_LOOK_SECONDS = 0.25  # So that devices that come together start together.


class Training:
    """Of the fleet's model, or with a `prefix` for its records, of one cohort's at a time."""

    def __init__(self, context: Context, prefix: str = "") -> None:
        self._context, self._prefix = context, prefix
        self.progress = context.records.get(f"{prefix}progress", Progress) or Progress()
        self.polls = poll_kind(context).resume_all(context, f"{prefix}round")
        # The clock may have been set back while the aggregator was down.
        self.progress.opens_at = min(
            self.progress.opens_at, context.now + context.job.train.interval
        )
        self._look_at = context.now
        self._gathering = Gathering(context, resumes=not prefix)
        self.held = False
        """No round opens while another training has the devices."""

    @property
    def poll(self) -> Poll | None:
        return self.polls[-1] if self.polls else None

    @property
    def rounds(self) -> int:
        job = self._context.job
        return job.cohorts.rounds if self._prefix else job.train.rounds

    @property
    def finished(self) -> bool:
        return not self.polls and 0 < self.rounds <= self.progress.round

    @property
    def _least(self) -> int:
        """Among fewer than three, no rule can tell which is faulty. A cohort has only its gate."""
        return 3 if self._context.job.aggregate.rule in ROBUST_RULES and not self._prefix else 1

    @property
    def wake_at(self) -> float:
        polls = filter(None, [*self.polls, self._gathering.profiling.poll])
        return min([self._opens_at, *(poll.deadline for poll in polls if poll.unanswered)])

    @property
    def _opens_at(self) -> float:
        context, progress = self._context, self.progress
        stopped = self.held or context.facts.paused or self._gathering.compiling
        if stopped or 0 < self.rounds <= progress.round or not pacing.places(context, self.polls):
            return math.inf
        return max(self._look_at, progress.opens_at)

    def save(self) -> None:
        self._context.save_if_changed(f"{self._prefix}progress", self.progress)

    def look_soon(self) -> None:
        """Some device's standing has changed."""
        self._look_at = min(self._look_at, self._context.now + _LOOK_SECONDS)

    def replan(self, before: Job) -> None:
        """The job was edited."""
        context, progress = self._context, self.progress
        progress.first, self._look_at = None, context.now
        progress.opens_at = min(progress.opens_at, context.now + context.job.train.interval)
        asks_otherwise = any(
            getattr(before, name) != getattr(context.job, name)
            for name in ("data", "model", "privacy")
        )
        if context.kit is None and asks_otherwise:
            self._gathering.forget()
        noisy_rounds.hold_to_budget(context)

    def advance(self) -> None:
        context = self._context
        for poll in self.polls:
            if poll.unanswered and context.now >= poll.deadline:
                self._expire(poll)
        if self.polls and pacing.is_ready(context, self.polls, 1 if self.held else self._least):
            self._close()
        self.polls = [poll for poll in self.polls if poll.chosen]
        if self._gathering.profiling.advance():
            self._look_at = context.now
        if context.now >= self._opens_at:
            if context.kit is None:
                self.progress.waiting, self._look_at = self._gathering.look()
            else:
                self._look_at = math.inf
                self._open()

    def begin(self, kit: Kit, weights: Vector) -> None:
        context = self._context
        context.load_kit(pack_kit(kit))
        context.records.put_bytes("kit", context.packed_kit)
        seeded = seeded_weights(kit.plan)
        from_seed = seeded is not None and weights_id(seeded) == weights_id(weights)
        self._restart_from(context.history.begin(weights, seeded=from_seed))
        self._gathering.forget()
        context.notice(f"the model has {len(weights):,} weights")

    def reset(self, head: bytes) -> None:
        """Go back to old weights, with no momentum and no residuals."""
        self.abandon()
        self.progress.era = self._context.new_task()
        self._restart_from(head)

    def abandon(self) -> None:
        for poll in self.polls:
            bookkeeping.discard(self._context, poll.contributors())
            poll.close()
        self.polls = []

    def _restart_from(self, head: bytes) -> None:
        self.progress.head, self._look_at = head, self._context.now
        broadcast.restart(self._context, self._prefix)

    def _open(self) -> None:
        context, job, progress = self._context, self._context.job, self.progress
        workers = context.workers(cohort=progress.cohort)
        needed = 1 if progress.cohort else math.ceil((job.train.min_devices or 1) / 2)
        needed = max(needed, self._least, job.privacy.least_devices)
        short = (ready := context.heads(workers)) < needed
        progress.waiting = f"{ready} of {needed} devices are ready" if short else ""
        free = workers.without(address for poll in self.polls for address in poll.chosen)
        if short or not free:
            return
        purpose = f"{progress.round + 1} {progress.failures}"
        try:
            chosen = (
                noisy_rounds.choose(context, free)
                if job.privacy.epsilon
                else pacing.choose(context, free, pacing.places(context, self.polls), purpose)
            )
        except CoveyError as error:
            progress.waiting = error.one_line
            return
        if job.privacy.epsilon and job.privacy.secure_aggregation and not chosen:
            noisy_rounds.end_early(context, progress.round)
            return
        task = self._task(
            pacing.buffer_size(job.aggregate, pacing.at_work(self.polls) + len(chosen))
        )
        progress.opens_at = context.now + job.train.interval
        name = f"{self._prefix}round/{task.task:012}"
        self.polls.append(poll_kind(context).open(context, name, task, chosen))
        if not chosen:  # No coin came up, and no answer will come to close the round.
            self._close()
            self.polls = []

    def _task(self, merged_at_once: int) -> Task:
        context, progress = self._context, self.progress
        if query := steps.query_for(context, progress.head):
            return query
        if context.job.privacy.on:
            progress.allowance = private_allowance(context, progress.round)
        elif not (progress.cohort and progress.allowance):  # A cohort keeps its size.
            progress.allowance = allow(
                context, progress.head, progress.round, merged_at_once, progress.first
            )
        progress.first, size = progress.first or progress.allowance, progress.allowance.update
        number = progress.round + 1
        rate = learning_rate(context.job.optimiser, number, self.rounds)
        bound = read_ledger(context.records).bound if context.job.privacy.epsilon else None
        return Train(context.new_task(), number, progress.head, rate, size, progress.era, bound)

    def _expire(self, poll: Poll) -> None:
        context = self._context
        bookkeeping.blame_the_late(context, poll, self.progress.round + 1)
        poll.dismiss(poll.unanswered)
        self._look_at = context.now

    def _close(self) -> None:
        context, progress = self._context, self.progress
        useful = sum(poll.useful for poll in self.polls)
        try:
            if failure := self.polls[0].failure:
                raise CoveyError(f"{failure}; trying again")
            # Under noise, a round that was tried again would show that it had been empty.
            if not useful and not context.job.privacy.epsilon:
                raise CoveyError("no device sent an update in the last round; trying again")
            if 0 < useful < self._least:
                raise CoveyError("too few updates came for aggregate.rule to judge; trying again")
            self._merge()
        except CoveyError as error:
            self.abandon()
            progress.failures += 1
            pause = context.pause_after(progress.failures)
            progress.opens_at = max(progress.opens_at, context.now + pause)
            progress.waiting = error.one_line
            context.notice(progress.waiting, warning=True)
        overlap = context.job.aggregate.mode == "async" and not 0 < self.rounds <= progress.round
        for poll in self.polls:
            bookkeeping.note_answers(context, poll, progress.round)
            if poll.answered or not overlap:
                poll.dismiss(poll.answered if overlap else poll.chosen)
        self._look_at = context.now

    def _merge(self) -> None:
        context, progress = self._context, self.progress
        step_bytes = progress.allowance.step if progress.allowance else 0
        step = steps.take(
            context, self.polls, progress.head, progress.round, step_bytes, self._prefix
        )
        progress.head, sync = step.head, context.job.aggregate.mode == "sync"
        asked = sum(poll.asked if sync else len(poll.answered) for poll in self.polls)
        bookkeeping.count_round(
            context, progress, progress.round + 1, step.loss, step.devices, asked
        )
