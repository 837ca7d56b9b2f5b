"""A job as it runs on the aggregator: profile the data, train in rounds, gate and release.

After each event its parts advance in turn. `Rounds` closes and opens rounds, `Rollout` takes each
candidate to release, and the fleet then tells each device whatever has changed for it.
"""

import math
from collections.abc import Callable
from functools import partial

from aggregator.controls import (
    Approve,
    JobControl,
    Pause,
    Pin,
    Propose,
    Reply,
    Resume,
    Rollback,
    Unpin,
)
from aggregator.fleet.hosted import Pending
from aggregator.fleet.roster import FleetView
from aggregator.jobs.cohorts import CohortTraining
from aggregator.jobs.following import Following
from aggregator.jobs.forecasting import Forecasting
from aggregator.jobs.host import JobHost
from aggregator.jobs.live_quality import is_about_level
from aggregator.jobs.participants import Participant
from aggregator.jobs.profiling import Profiling
from aggregator.jobs.records import RunState
from aggregator.jobs.revising import Compile, Revising
from aggregator.jobs.rollout import Rollout
from aggregator.jobs.rounds import Rounds
from aggregator.jobs.steering import steer_releases
from aggregator.jobs.uploads import UploadQueries, UploadsArrived
from covey.errors import InputError
from covey.events import Clock
from covey.job import Job
from covey.job.traits import Trait
from covey.memo import Memo
from covey.operator_log import OperatorLog
from covey.privacy.budget import Entropy
from covey.revision import FIRST, split_setup
from covey.state.records import Records
from covey.wire.answers import LiveScore
from covey.wire.envelope import Ed25519
from covey.wire.instructions import revisions_of
from covey.wire.messages import NO_RELEASE, Flag, Release, Report

_LEAST_REST = 10


class JobRun(JobHost):
    """Builds the job's parts, hands each what it needs, and runs them in order."""

    def __init__(
        self,
        number: int,
        job: Job,
        fleet: FleetView,
        records: Records,
        clock: Clock,
        log: OperatorLog,
        entropy: Entropy,
        scheme: Ed25519,
        memo: Memo,
    ) -> None:
        super().__init__(number, job, fleet, records, clock, log, entropy, scheme, memo)
        settings, participants, polls = self.settings, self.participants, self.polls
        revisions, history, releases = self.revisions, self.history, self.releases
        self.state = records.get("run", RunState) or RunState()
        self._profiling = Profiling(settings, participants, polls, records, clock, log)
        rounds = partial(
            Rounds,
            settings,
            participants,
            polls,
            revisions,
            history,
            self.journal,
            self.state,
            self.contributions,
            self.screening,
            self.outages,
            Forecasting(settings, participants, revisions, history, releases),
        )
        self.rounds = rounds(self._profiling, records, clock, log)
        self.revising = Revising(
            settings, revisions, self.halves, self._profiling, self.rounds.progress, records, clock
        )
        self.revising.skip_profiling(always=self._is_budgeted)
        self.rollout = Rollout(
            settings,
            participants,
            polls,
            revisions,
            history,
            releases,
            self.reviews,
            records,
            clock,
            log,
        )
        self.cohorts = CohortTraining(
            settings,
            participants,
            rounds(None, records, clock, log),
            self.rounds,
            releases,
            self.rollout,
            records,
            log,
        )
        self._uploads = UploadQueries(settings, participants, revisions, polls, records, clock, log)
        self.audit: Callable[[str, str], None] = lambda operation, why: None
        """Puts what the job has decided by itself in the fleet's audit log."""
        self._following = Following(participants, records, clock)
        self._kept_heads = self._heads

    @property
    def wake_at(self) -> float:
        parts = self.rounds, self.rollout, self.cohorts, self.stats, self._uploads, self._following
        return math.inf if self._stands_still else min([part.wake_at for part in parts])

    @property
    def _stands_still(self) -> bool:
        return bool(self.settings.stopped or self.state.frozen)

    @property
    def candidate_weights(self) -> bytes:
        return self.rollout.current.weights if self.rollout.current else b""

    @property
    def _heads(self) -> tuple[bytes, bytes]:
        return self.rounds.progress.head, self.cohorts.rounds.progress.head

    @property
    def _is_budgeted(self) -> bool:
        """All that it may ever learn from its devices is paid for from one budget."""
        return Trait.EXACT_SUMS in self.polls.stages.hides

    def objection_to(self, participant: Participant) -> str:
        if self.rounds.progress.owner in ("", participant.address):
            return super().objection_to(participant)
        return (
            "the model was made while the fleet had one device, and shows that one's readings. "
            "To include others, apply it under another name, and set train.min_devices."
        )

    def release_for(self, participant: Participant) -> Release | None:
        if self.rounds.progress.owner not in ("", participant.address):
            return NO_RELEASE
        if self.rollout.is_canary(participant.address) and self.rollout.current:
            return self.rollout.current.release
        return super().release_for(participant)

    def drain(self) -> list[Compile | UploadsArrived]:
        return [*self.revising.drain(), *self._uploads.drain()]

    def _settle(self, job: Job) -> None:
        if job != self.settings.job:
            period, units = job.data.sampling_period, job.data.units
            found = [f"a row every {period:g} s"] if period else []
            found += [f'"{name}" in {unit}' for name, unit in units.items() if unit]
            self.apply_settings(job, f"the model takes {', '.join(found)}")

    def steer(self, control: JobControl) -> Reply:
        match control:
            case Rollback() | Pin() | Unpin() | Approve():
                return Reply(steer_releases(control, self.releases, self.rollout, self.rounds))
            case Pause() | Resume():
                return Reply(self._pause(control))
            case Propose():
                return self._propose(control)
        return super().steer(control)

    def _propose(self, control: Propose) -> Reply:
        if self.settings.stopped:
            raise InputError(self.rounds.progress.waiting)
        if self.rollout.state.pinned:
            raise InputError("releases are held by a rollback or a pin", "Run `covey unpin` first.")
        current = self.revisions.current
        if not current or control.fitted_to != current.whole_graph:
            raise InputError("the job has been revised meanwhile", "Propose the model again.")
        revision, number = self.revisions.add(control.revision), self.settings.term.revision
        entry = self.rollout.propose_model(
            self.rounds.progress.round, revision, number, control.file
        )
        self._has_work(True)
        text = f"{control.file} goes to the gate, as release {entry.number}"
        return Reply(
            f"{text}. `covey releases` shows how it fares", facts={"release": entry.number}
        )

    def _pause(self, control: Pause | Resume) -> str:
        if self.settings.stopped and isinstance(control, Resume):
            raise InputError(self.rounds.progress.waiting)
        self.state.paused = isinstance(control, Pause)
        self.state.frozen &= self.state.paused
        self.rounds.look_soon()
        self._following.look_soon()
        if self.state.paused:
            return "training is paused: no new round opens until `covey resume`"
        if self.rounds.finished:
            return "training is not paused, but every round is done. Raise train.rounds for more"
        return "training goes on"

    def on_connected(self) -> None:
        super().on_connected()
        self.rollout.restart_clock()

    def on_changed(self, address: str) -> None:
        super().on_changed(address)
        self.rollout.reconsider(self.participants[address])
        self.rounds.look_soon()
        self.cohorts.rounds.look_soon()

    def on_delayed(self, address: str, pending: Pending) -> None:
        super().on_delayed(address, pending)
        if pending.release:
            self.rollout.give_time(address)

    def advance(self) -> bool:
        if self._stands_still:
            return False
        rounds, rollout = self.rounds, self.rollout
        before = self.releases.catalogue.serials, rollout.state.current
        merged = rounds.progress.round
        rounds.advance()
        if rounds.progress.round != merged:  # Screening may have left a device out, or let it in.
            self.introductions.on_round()
        if rounds.progress.round:
            self.log.note("graph", self.introductions.warning)
        if self._profiling.settled:
            self._settle(self._profiling.settled)
            self._profiling.forget()
        rollout.advance()
        self._stop_if_patience_is_out()
        self.cohorts.advance()
        free = rollout.current is None and not self.cohorts.busy
        if free and rollout.is_due(rounds.progress.round, ended=rounds.progress.ended):
            rollout.propose(rounds.progress.round, rounds.as_candidate())
        rollout.advance()  # A new candidate, a cohort's too, goes to the gate at once.
        self.stats.advance()
        self._uploads.advance(self.releases.live)
        return before != (self.releases.catalogue.serials, rollout.state.current)

    def on_report(self, address: str, report: Report) -> None:
        super().on_report(address, report)
        self.releases.on_served(report.release)
        unbuilt = self.revisions.first is None and self.revisions.graph is not None
        if unbuilt and any(split_setup(report.setup).first):
            self.use_graph(None)  # The records of its model were lost, so it must start again.
        if report.live or report.unknown or report.flags & Flag.NEW_CLASS:
            self._following.look_soon()
        if self.state.done and report.live and self.participants[address].record.left_out:
            self._readmit(address, report.live.score)

    def _readmit(self, address: str, score: LiveScore) -> None:
        """With no round to come, a repair shows only as labels that agree with the release."""
        gate = self.releases.live.metrics if self.releases.live else {}
        if is_about_level(score, gate):
            others = (each for each in self.participants.left_out() if each.address != address)
            self.participants.leave_out({each.address: each.record.left_out for each in others})
            self.screening.judge_again(address)

    def _stop_if_patience_is_out(self) -> None:
        patience, round = self.settings.job.train.patience, self.rounds.progress.round
        if patience and self.rollout.state.losses >= patience and not self.rounds.finished:
            self.rounds.end()
            self.rollout.skip_to(round)
            text = f"training stopped after round {round}, as {patience} candidate(s) in a row lost"
            self.log.note("patience", f"{text} (train.patience). Any edit of the job resumes it.")

    def on_revoked(self, address: str) -> None:
        super().on_revoked(address)
        self.rounds.look_soon()

    def _has_work(self, has: bool) -> None:
        self.state.done &= not has

    def conclude(self, delivered: bool) -> None:
        busy = self.rollout.current or self.cohorts.busy or self._uploads.poll
        done = self.rounds.finished and not busy and (self.state.done or delivered)
        if done and not self.state.done:
            self.log.notice("the job is done")
            self._following.look_soon()
        self.state.done = done

    def save(self) -> None:
        if self._heads != self._kept_heads:
            self._kept_heads = self._heads
            self.keep_weights(self._heads)
            self._keep_revisions()
        super().save()
        self._records.put_if_changed("run", self.state)
        self.rounds.save()
        self.cohorts.save()
        self.rollout.save()

    def _keep_revisions(self) -> None:
        trained = (each.progress.revision for each in (self.rounds, self.cohorts.rounds))
        asked = (name for each in self.polls.instructions() for name in revisions_of(each))
        released = (x.revision for x in self.releases.entries.values() if x.state != "rejected")
        last = self.revising.last
        self.revisions.keep_only([*trained, *asked, *released, last.graph if last else FIRST])

    def rest(self, address: str) -> int:
        job, now, rounds, rollout = self.settings.job, self._clock.now, self.rounds, self.rollout
        if not job.link.disconnect or self.revisions.profiling or self.cohorts.busy:
            return 0
        if (job.upload.bytes and rollout.current) or any(
            p.exchange.goes_on for p in self.polls.of(address)
        ):
            return 0
        until = now + job.link.heartbeat
        if not rounds.finished:
            candidate_next = rounds.open and rollout.is_due(rounds.progress.round + 1)
            until = min(until, now if candidate_next else rounds.progress.opens_at)
        if rollout.current and rollout.state.phase != "held":
            until = min(until, rollout.state.until if rollout.state.phase == "soak" else 0)
        return int(until - now) if until - now >= _LEAST_REST else 0
