"""The aggregator's core: a fleet and its job. Events in, effects out, and no I/O."""

import os
from dataclasses import dataclass

from aggregator.controls import Request, audit_settings, job_values
from aggregator.fleet.fleet import Fleet, FleetEffect
from aggregator.jobs.profiling import Compile, Compiled
from aggregator.jobs.run import JobRun
from aggregator.jobs.uploads import UploadsArrived
from covey.events import Clock, LinkEvent, Tick
from covey.job import Job
from covey.memo import NO_MEMO, Memo
from covey.operator_log import OperatorLog
from covey.privacy.budget import Entropy
from covey.state.records import Records, Store
from covey.wire.envelope import ED25519, Ed25519


@dataclass(frozen=True, slots=True)
class Edited:
    """An event: the job's file has changed."""

    job: Job


@dataclass(frozen=True, slots=True)
class PrivacyUnread:
    """An event: the job's file has new lines on privacy, and a mistake that keeps it from use."""


Event = LinkEvent | Tick | Request | Compiled | Edited | PrivacyUnread
Effect = FleetEffect | Compile | UploadsArrived


class Aggregator:
    """The keyword arguments are for the simulator, which has cheaper or seeded ones to hand in."""

    def __init__(
        self,
        job: Job,
        secret: bytes,
        store: Store,
        now: float,
        *,
        entropy: Entropy = os.urandom,
        scheme: Ed25519 = ED25519,
        memo: Memo = NO_MEMO,
    ) -> None:
        self.records, self._clock = Records(store), Clock(now)
        self.log = OperatorLog(self.records)
        self.fleet = Fleet(secret, self.records, self._clock, self.log, scheme)
        stored = self.records.get("job", Job) or job
        self.run = JobRun(
            stored, self.fleet.roster, self.records, self._clock, self.log, entropy, scheme, memo
        )
        self.fleet.host(self.run)
        self._edit(job, "the job file and flags, at a start")

    @property
    def done(self) -> bool:
        return self.run.state.done

    @property
    def wake_at(self) -> float:
        return self.fleet.wake_at

    def handle(self, event: Event, now: float) -> list[Effect]:
        self._clock.now = now
        match event:
            case Compiled():
                self.run.begin(event)
            case Edited():
                self._edit(event.job, "the job file, when it was saved")
            case PrivacyUnread():
                self.run.stop_training("the saved job changes its privacy, but has a mistake")
                self.fleet.on_edited()
            case _:
                self.fleet.take(event)
        return [*self.fleet.settle(), *self.run.drain()]

    def _edit(self, job: Job, by: str) -> None:
        before = job_values(self.run.settings.job)
        if self.run.edit(job):
            self.fleet.on_edited()
            self.run.rollout.shorten_soak()
            after = job_values(self.run.settings.job)
            if changes := audit_settings(self.records, before, after, by, self._clock.now):
                self.log.notice(f"changed {changes}")
