"""A model for each cohort. When the fleet's release goes live, each cohort trains on from it.

They take turns, and a turn ends in a candidate that must beat the fleet's release on that cohort's
own data. A job with an end does this once, after its last round.
"""

import math
from dataclasses import dataclass

import msgspec

from aggregator.jobs.participants import Participants
from aggregator.jobs.releases import ReleaseStore
from aggregator.jobs.rollout import Rollout
from aggregator.jobs.rounds import Rounds
from aggregator.jobs.settings import JobSettings
from covey.operator_log import OperatorLog
from covey.state.records import Records

_TRIES = 3


class _Turns(msgspec.Struct):
    base: int = 0
    """The serial of the fleet's release that they start from."""
    queue: list[str] = []


@dataclass(eq=False)
class CohortTraining:
    """Gives each cohort its turn with `rounds`, while the fleet's own rounds wait."""

    _settings: JobSettings
    _participants: Participants
    rounds: Rounds
    _fleet: Rounds
    _releases: ReleaseStore
    _rollout: Rollout
    _records: Records
    _log: OperatorLog

    def __post_init__(self) -> None:
        self._turns = self._records.get("cohorts", _Turns) or _Turns()
        self._hold()

    @property
    def busy(self) -> bool:
        return bool(self._turns.queue or self.rounds.progress.cohort)

    @property
    def wake_at(self) -> float:
        return self.rounds.wake_at if self.rounds.progress.cohort else math.inf

    def save(self) -> None:
        self._records.put_if_changed("cohorts", self._turns)
        self.rounds.save()

    def _hold(self) -> None:
        # A device has one residual, so it serves one model's rounds at a time.
        self._fleet.hold(self.busy)
        self.rounds.hold(bool(self._fleet.open))

    def advance(self) -> None:
        turns, rollout, fleet, rounds = self._turns, self._rollout, self._fleet, self.rounds
        live, tag = self._releases.catalogue.live, self._settings.job.cohorts.tag
        steered = rollout.state.pinned or self._releases.catalogue.overruled
        steered |= not (self._releases.live and rounds.can_train_on(self._releases.live))
        if self.busy and (turns.base != live or not tag or steered):
            rounds.end_cohort()
            turns.queue = []
        due = not fleet.total or (fleet.finished and not rollout.is_due(fleet.progress.round))
        if turns.base != live and tag and due and rollout.current is None and not steered:
            cohorts = set(map(self._participants.cohort_of, self._participants.enrolled())) - {""}
            turns.base, turns.queue = live, sorted(cohorts)
            absent = f'cohorts.tag is "{tag}", but no agent has that --tag'
            self._log.note("cohorts", "" if turns.queue else absent)
        self._hold()
        while self.busy and (rounds.progress.cohort or rollout.current is None):
            if not rounds.progress.cohort:
                assert self._releases.live is not None
                allowance = fleet.progress.first or fleet.progress.allowance
                rounds.start_cohort(turns.queue.pop(0), self._releases.live, allowance)
            rounds.advance()
            if rounds.finished:
                rollout.propose(fleet.progress.round, rounds.progress)
            elif rounds.open or not self._hopeless():
                break
            else:
                self._log.note(
                    "cohorts",
                    f"{rounds.progress.cohort} got no model of its own, as none of its devices "
                    "could train. It gets another turn after the fleet's next release.",
                )
            rounds.end_cohort()
        self._hold()

    def _hopeless(self) -> bool:
        """Its devices have gone, or fail: the fleet must not wait for them."""
        progress = self.rounds.progress
        gone = bool(progress.waiting) and not self._participants.trainers(progress.cohort)
        return gone or progress.failures >= _TRIES
