"""Does a gateway's work by putting it to the site, and answers with the site's sum."""

import math
import statistics

import numpy as np
from msgspec.structs import replace

from aggregator.context import Context
from aggregator.devices.poll import Poll
from aggregator.releases.catalogue import Entry, job_hash
from aggregator.releases.rollout import Rollout
from aggregator.rounds import bookkeeping, fleet_profile, pacing, steps
from aggregator.rounds.training import Training
from covey.profile import Summary
from covey.queries import KINDS, Sums
from covey.sketch import merged
from covey.wire.answers import Decline, Scores, Tally
from covey.wire.tasks import Query, Score, Task, Train
from edge_agent.core.work import (
    Fitted,
    Install,
    Installed,
    Measured,
    Outcome,
    Personalise,
    Personalised,
    Survey,
    Surveyed,
    Work,
)

DEADLINE_SHARE = 0.8  # So that the site's answer is upstream before the poll closes there.
_LOOK_SECONDS = 0.25
_NOBODY = "no device at its site is ready. `covey status` on the gateway says why."


class Relay:
    def __init__(self, context: Context, training: Training, rollout: Rollout) -> None:
        self._context, self._training, self._rollout = context, training, rollout
        # After a restart the poll goes on, and its result waits until the task is given again.
        self._poll = Poll.resume(context, "relayed")
        self._task: Task | None = None
        self._install: tuple[Install, Entry | None, float] | None = None
        self._look_at = math.inf

    @property
    def wake_at(self) -> float:
        if self._task is None:
            return self._look_at
        return min(self._look_at, self._poll.deadline if self._poll else self._context.now)

    def take(self, work: Work) -> list[Outcome]:
        if isinstance(work, Survey):
            return [self._survey(work)]
        if isinstance(work, Personalise):  # Its devices each do that for themselves.
            return [Personalised("")]
        if isinstance(work, Install):
            self._begin_install(work)
        else:
            self._task = work.task
            if self._poll and self._poll.task.task != work.task.task:
                self._abandon(self._poll)
        return []

    def advance(self) -> list[Outcome]:
        outcomes: list[Outcome] = []
        if self._task and self._poll is None:
            self._poll = self._open(self._task)
        quorum = self._context.job.train.quorum if isinstance(self._task, Train) else 1.0
        if self._task and (self._poll is None or self._poll.over(quorum)):
            useful = self._poll if self._poll and self._poll.useful else None
            outcomes.append(self._sum(useful) if useful else Decline(self._task.task, _NOBODY))
            if self._poll:
                self._end(self._poll)
            self._task = self._poll = None
        if self._context.now >= self._look_at:
            outcomes += self._watch_install()
        return outcomes

    def _survey(self, work: Survey) -> Surveyed:
        context, records = self._context, self._context.records
        ready = list(context.workers())
        if context.kit is None:
            found = (records.get(f"summary/{each.address}", Summary) for each in ready)
            pairs = [(summary, d.heads) for summary, d in zip(found, ready, strict=True) if summary]
            summaries, heads = [each for each, _ in pairs], [each for _, each in pairs]
            summary = fleet_profile.pool(summaries, heads) if pairs else None
        else:
            heads, windows = [d.heads for d in ready], [d.windows or (0, 0) for d in ready]
            train, held_out = (sum(each[part] for each in windows) for part in (0, 1))
            summary = Summary(train, held_out, (), ()) if ready else None
        return Surveyed(work.job, summary, "" if summary else _NOBODY, behind=sum(heads))

    def _open(self, task: Task) -> Poll | None:
        context, most = self._context, self._context.job.train.devices_per_round
        if isinstance(task, Train):
            chosen = pacing.choose(context, context.workers(), most, f"relay {task.task}")
        elif isinstance(task, Score):
            chosen = context.sample(context.workers(scoring=True), most, f"gate {task.task}")
        else:
            by = context.now + context.patience
            chosen = [each.address for each in context.members() if each.can_answer(by)]
        seconds = None
        if isinstance(task, Query) and task.seconds:
            seconds = DEADLINE_SHARE * task.seconds
            task = replace(task, seconds=seconds)
        return Poll.open(context, "relayed", task, chosen, seconds) if chosen else None

    def _end(self, poll: Poll) -> None:
        context, task = self._context, poll.task
        if isinstance(task, Train):
            bookkeeping.note_answers(context, poll, task.task)
            if context.now >= poll.deadline:
                bookkeeping.blame_the_late(context, poll, task.task)
        poll.close()

    def _abandon(self, poll: Poll) -> None:
        if isinstance(poll.task, Train):
            bookkeeping.discard(self._context, poll.contributors())
        poll.close()
        self._poll = None

    def _sum(self, poll: Poll) -> Outcome:
        if isinstance(poll.task, Train):
            return self._merge(poll, poll.task)
        if isinstance(poll.task, Query):
            kind = KINDS[poll.task.kind]
            assert isinstance(kind, Sums)  # A gateway never offers to upload windows.
            total = sum(sums for _, sums in steps.findings(self._context, poll))
            return Measured(poll.task, kind.pack(np.asarray(total)), b"")
        return _added([each for _, each in poll.answers() if isinstance(each, Scores)])

    def _merge(self, poll: Poll, task: Train) -> Fitted:
        context, progress = self._context, self._training.progress
        result, devices = steps.merge_polls(context, [poll], task.round - 1)
        bookkeeping.count_round(context, progress, task.round, result.loss, devices, poll.asked)
        return Fitted(task, result.mean, result.examples, result.loss)

    def _begin_install(self, work: Install) -> None:
        context, rollout, release = self._context, self._rollout, work.release
        before, entry = rollout.live, rollout.catalogue.entries.get(release.number)
        if release.number and (entry is None or entry.release != release):
            lineage = self._training.progress.round, release.weights, job_hash(context.job)
            entry = Entry(release.number, *lineage, [], context.now)
            entry.release, entry.metadata = release, release.metadata
            rollout.pipeline.serials = max(rollout.pipeline.serials, release.number)
        if entry is not before:
            rollout.go_live(entry, "the aggregator took it back")
        self._install, self._look_at = (work, before, context.now + context.patience), context.now

    def _watch_install(self) -> list[Outcome]:
        """The site has the release once its devices do, and refuses it if most of them do."""
        assert self._install is not None
        context, (work, before, until) = self._context, self._install
        number = work.release.number
        present = [each for each in context.members() if each.reachable(context.now)]
        refusals = [(d.name, d.refused[1]) for d in present if d.refused and d.refuses(number)]
        settled = len(refusals) + sum(each.release == number for each in present) >= len(present)
        if not settled and context.now < until:
            self._look_at = context.now + _LOOK_SECONDS
            return []
        self._install, self._look_at = None, math.inf
        if 2 * len(refusals) <= len(present):
            return [Installed(work.release)]
        fault = "most of its site refused it; {} says: {}".format(*min(refusals))
        self._rollout.go_live(before, fault)
        return [Installed(work.release, fault)]


def _added(scores: list[Scores]) -> Scores:
    def counts(parts: list[tuple[int, ...]]) -> tuple[int, ...]:
        return tuple(map(sum, zip(*parts, strict=True)))

    def tally(parts: list[Tally]) -> Tally:
        hits, said = [each.hits for each in parts], [each.said for each in parts]
        return Tally(sum(each.loss for each in parts), counts(hits), counts(said))

    rivals = [each.rival for each in scores if each.rival]
    fits = [each.fit[0] / each.fit[1] for each in scores if each.fit and each.fit[1] > 0]
    sketches = [each.sketch or {} for each in scores]
    return Scores(
        scores[0].task,
        counts([each.windows for each in scores]),
        sum(each.baseline for each in scores),
        tally([each.candidate for each in scores]),
        tally(rivals) if rivals else None,
        merged(sketches) if all(sketches) else None,
        (statistics.median(fits), 1.0) if fits else None,
    )
