"""A model for each cohort. When the fleet's release goes live, each cohort trains on from it.

They take turns, and a turn ends in a candidate that must beat the fleet's release on that cohort's
own data. A job with an end does this once, after its last round.
"""

import math

import msgspec

from aggregator.context import Context
from aggregator.releases.rollout import Rollout
from aggregator.rounds.training import Training

_TRIES = 3


class _Turns(msgspec.Struct):
    base: int = 0
    """The serial of the fleet's release that they start from."""
    queue: list[str] = []


class Cohorts:
    def __init__(self, context: Context, fleet: Training, rollout: Rollout) -> None:
        self._context, self._fleet, self._rollout = context, fleet, rollout
        self._turns = context.records.get("cohorts", _Turns) or _Turns()
        self.training = Training(context, "cohort/")
        self._hold()

    @property
    def busy(self) -> bool:
        return bool(self._turns.queue or self.training.progress.cohort)

    @property
    def wake_at(self) -> float:
        return self.training.wake_at if self.training.progress.cohort else math.inf

    def save(self) -> None:
        self._context.save_if_changed("cohorts", self._turns)
        self.training.save()

    def _hold(self) -> None:
        # A device has one residual, so it serves one training at a time.
        self._fleet.held, self.training.held = self.busy, bool(self._fleet.polls)

    def advance(self) -> None:
        context, turns, rollout = self._context, self._turns, self._rollout
        pipeline, progress, fleet = rollout.pipeline, self.training.progress, self._fleet
        stale = turns.base != pipeline.live or pipeline.overruled or not context.job.cohorts.tag
        if self.busy and (stale or pipeline.pinned):
            self.training.abandon()
            turns.queue, progress.cohort = [], ""
        due = not fleet.rounds or (fleet.finished and not rollout.is_due(fleet.progress.round))
        free = rollout.current is None and not pipeline.pinned and not pipeline.overruled
        if turns.base != pipeline.live and context.job.cohorts.tag and due and free:
            turns.base = pipeline.live
            turns.queue = sorted(
                set(map(context.cohort_of, context.roster.by_name.values())) - {""}
            )
            absent = f'cohorts.tag is "{context.job.cohorts.tag}", but no agent has that --tag'
            context.note("cohorts", "" if turns.queue else absent)
        self._hold()
        while self.busy and (progress.cohort or rollout.current is None):
            if not progress.cohort:
                self._start(turns.queue.pop(0))
            self.training.advance()
            if self.training.finished:
                self._propose()
            elif self.training.polls or not self._hopeless():
                break
            else:
                context.note(
                    "cohorts",
                    f"{progress.cohort} got no model of its own, as none of its devices could "
                    "train. It gets another turn after the fleet's next release.",
                )
            progress.cohort = ""
        self._hold()

    def _start(self, cohort: str) -> None:
        progress, live = self.training.progress, self._rollout.live
        assert live is not None
        progress.cohort, progress.round, progress.failures = cohort, 0, 0
        progress.allowance = self._fleet.progress.first or self._fleet.progress.allowance
        progress.waiting, progress.opens_at = "", 0.0
        self.training.reset(live.weights)

    def _hopeless(self) -> bool:
        """Its devices have gone, or fail: the fleet must not wait for them."""
        progress = self.training.progress
        gone = bool(progress.waiting) and not self._context.workers(cohort=progress.cohort)
        return gone or progress.failures >= _TRIES

    def _propose(self) -> None:
        progress = self.training.progress
        self._rollout.propose(self._fleet.progress.round, progress.head, progress.cohort)
