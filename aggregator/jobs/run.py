"""A job as it runs on the aggregator: profile the data, train in rounds, gate and release.

After each event its parts advance in turn. `Rounds` closes and opens rounds, `Rollout` takes each
candidate to release, and the fleet then tells each device whatever has changed for it.
"""

import math
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from aggregator.audit import in_words, job_changes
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
from aggregator.jobs.host import JobHost
from aggregator.jobs.participants import Participant
from aggregator.jobs.profiling import Profiling
from aggregator.jobs.records import RunState
from aggregator.jobs.revising import Compile, Compiled, NotCompiled, Revising
from aggregator.jobs.rollout import Rollout
from aggregator.jobs.rounds import Rounds
from aggregator.jobs.settings import apply_edit, graph_keys, refusal, revises
from aggregator.jobs.steering import steer_releases
from aggregator.jobs.uploads import UploadQueries, UploadsArrived
from covey.algorithms import algorithm_of
from covey.codec import weights_id
from covey.conventions import Conventions
from covey.errors import InputError
from covey.events import Clock
from covey.job import Job
from covey.job.data import Data
from covey.job.traits import Trait
from covey.memo import Memo
from covey.operator_log import OperatorLog
from covey.plan import seeded_weights
from covey.privacy.budget import Entropy
from covey.privacy.strictness import stricter_keys
from covey.revision import FIRST
from covey.state.records import Records
from covey.wire.envelope import Ed25519
from covey.wire.instructions import revisions_of
from covey.wire.messages import NO_RELEASE, Flag, Release, Report

_LEAST_REST = 10
_STOPPED = "training has stopped, and devices send nothing of their data"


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
        )
        self.rounds = rounds(self._profiling, records, clock, log)
        self.revising = Revising(
            settings, revisions, history, self._profiling, self.rounds.progress, records, clock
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
        return math.inf if self.settings.stopped else min([part.wake_at for part in parts])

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

    def begin(self, compiled: Compiled) -> None:
        if not self._profiling.compiling:
            return
        revisions, weights, is_first = self.revisions, compiled.weights, not self.revising.last
        if is_first:
            revisions.begin(compiled.revision)
        graph = FIRST if is_first else revisions.add(compiled.revision)
        seeded = seeded_weights(revisions[graph].plan)
        from_seed = seeded is not None and weights_id(seeded) == weights_id(weights)
        self._profiling.forget()
        self.use_graph(graph)
        self.revising.on_compiled(graph)
        self.rounds.begin(self.history.begin(weights, seeded=from_seed), graph)
        self.rollout.skip_to(self.rounds.progress.round)
        self._settle(self._as_measured(self.settings.job))
        carried = "" if is_first else f", of which {compiled.carried:.0%} carry over"
        self.log.notice(f"the model has {len(weights):,} weights{carried}")
        self.log.note("compile", "")

    def on_not_compiled(self, event: NotCompiled) -> None:
        """It waits for an edit. Or if nobody asked for this revision, it goes on without."""
        if not self._profiling.compiling:
            return
        self.log.note("compile", text := f"the model can't be built: {event.reason}")
        if self.revising.seeks_classes and not self.revising.keys:
            self.revising.seek_classes(False)
            self._change_graph()
        else:
            self.rounds.wait_for(text)

    def _change_graph(self) -> None:
        """Begin on the graph that the job now calls for."""
        for part in (self.rounds, self.cohorts.rounds, self.stats, self._uploads):
            part.abandon()
        self._profiling.forget()
        self.rounds.drop_residuals()
        self.use_graph(self.revising.wanted_graph)
        self.revising.skip_profiling(always=self._is_budgeted)
        self.rounds.on_edited()

    def _as_measured(self, job: Job) -> Job:
        """A sampling period or a unit that the job leaves open stays that of the last model."""
        if (revision := self.revising.last) is None:
            return job
        last = revision.data
        # A period that was measured with the time's unit mistaken is as wrong as that was.
        period = last.sampling_period if job.data.time_unit == last.time_unit else None
        return replace(job, data=job.data.settled(Conventions(period or 0.0, last.units)))

    def _settle(self, job: Job) -> None:
        if job != self.settings.job:
            period, units = job.data.sampling_period, job.data.units
            found = [f"a row every {period:g} s"] if period else []
            found += [f'"{name}" in {unit}' for name, unit in units.items() if unit]
            self.apply_settings(job, f"the model takes {', '.join(found)}")

    def outcome_of(self, edited: Job) -> tuple[Job, list[str]]:
        """The job that an edit would leave, and the keys that can't change."""
        if self.revising.last is None:
            return edited, []
        return apply_edit(self.settings.job, self._as_measured(edited))

    def edit(self, edited: Job) -> bool:
        """True if the job has changed."""
        before, compiled = self.settings.job, self.revising.last is not None
        job, refused = self.outcome_of(edited)
        why = refused and f"an edit was not applied: {refusal(refused, before).one_line}"
        self.log.note("edit", why or "")
        if stricter_keys(job, before):
            self._abandon_polls()
            self.contributions.forget()
        unmet, was_stopped = ", ".join(stricter_keys(edited, job)), self.settings.stopped
        self.stop_training(
            f"the stricter {unmet} can't be applied to a model that has trained without it. Give "
            "the job another name and retire this one, or change it back to go on as before."
            if unmet
            else ""
        )
        if job == before:
            return was_stopped != self.settings.stopped
        self.apply_settings(job)
        revised = compiled and revises(before, job)
        self.revising.record(in_words(job_changes(before, job)), revision=revised)
        described = (job.data, job.privacy) != (before.data, before.privacy)
        if compiled and (graph_keys(before, job) or (described and self.revisions.profiling)):
            self.log.note("compile", "")
            self._change_graph()
        elif not compiled and (described or graph_keys(before, job)):
            self._profiling.forget()
        if job.compression != before.compression:
            self.participants.want_sums_again()
        self._go_on(anew=revised)
        most = self.polls.stages.most_rounds()
        if most is not None and job.train.rounds > most:
            self.settings.end_after(most)
            text = f"the privacy budget runs out after {most} rounds, so training stops there"
            self.log.note("budget", f"{text}, whatever train.rounds says")
        else:
            self.log.note("budget", "")
        return True

    def _go_on(self, *, anew: bool) -> None:
        """With `anew`, a job whose rounds are done gets as many again, but not under epsilon."""
        settings, round = self.settings, self.rounds.progress.round
        if anew and 0 < settings.last_round <= round and not self._is_budgeted:
            spent, dense = self.participants.spent, self.participants.dense
            term = replace(
                settings.term, rounds_before=round, spent_before=spent, dense_before=dense
            )
            settings.set_term(term)
        self.rounds.on_edited()
        self.rollout.forgive()
        self.log.note("patience", "")
        self.state.done &= self.rounds.finished

    def stop_training(self, why: str) -> None:
        """For privacy that is wanted and is not in force. With no reason, training goes on."""
        text = why and f"{_STOPPED}: {why}"
        if bool(why) != self.settings.stopped:
            self._abandon_polls()
            self._drop_candidate()
            self.settings.stop(bool(why))
            self.rounds.on_edited()
            self.reviews.add_everyone()
        self.log.note("privacy", text)
        if why or self.rounds.progress.waiting.startswith(_STOPPED):
            self.rounds.wait_for(text)

    def retire(self) -> None:
        self._drop_candidate("the job was retired")
        self._abandon_polls()

    def _abandon_polls(self) -> None:
        """Their answers are forgotten unread, before the stages that they were put with change."""
        for part in (self.rounds, self.cohorts.rounds, self.stats, self._uploads):
            part.abandon()
        if self._profiling.poll:
            self._profiling.forget()
        if self.rollout.poll:
            self._drop_candidate()

    def _drop_candidate(self, why: str = "the job's privacy settings became stricter") -> None:
        if candidate := self.rollout.current:
            self.rollout.withdraw(why)
            if not (candidate.cohort or candidate.proposed):
                self.rollout.reopen()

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
        if control.fitted_to != self.revisions.graph:
            raise InputError("the job has been revised meanwhile", "Propose the model again.")
        revision, number = self.revisions.add(control.revision), self.settings.term.revision
        entry = self.rollout.propose_model(
            self.rounds.progress.round, revision, number, control.file
        )
        self.state.done = False
        text = f"{control.file} goes to the gate, as release {entry.number}"
        return Reply(
            f"{text}. `covey releases` shows how it fares", facts={"release": entry.number}
        )

    def _pause(self, control: Pause | Resume) -> str:
        if self.settings.stopped and isinstance(control, Resume):
            raise InputError(self.rounds.progress.waiting)
        self.state.paused = isinstance(control, Pause)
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
        if self.settings.stopped:
            return False
        rounds, rollout = self.rounds, self.rollout
        before = self.releases.catalogue.serials, rollout.state.current
        if self._following.is_due():
            self._follow()
        rounds.advance()
        if self._profiling.settled:
            self._settle(self._profiling.settled)
            self._profiling.forget()
        rollout.advance()
        self._stop_if_patience_is_out()
        self.cohorts.advance()
        free = rollout.current is None and not self.cohorts.busy
        if free and rollout.is_due(rounds.progress.round, ended=rounds.progress.ended):
            rollout.propose(rounds.progress.round, rounds.progress)
        rollout.advance()  # A new candidate, a cohort's too, goes to the gate at once.
        self.stats.advance()
        self._uploads.advance(self.releases.live)
        return before != (self.releases.catalogue.serials, rollout.state.current)

    def _follow(self) -> None:
        """Within the job's budgets, and never against what an operator has said."""
        job, current, live = self.settings.job, self.revisions.current, self.releases.live
        held = self.state.paused or self.rollout.state.pinned or self._is_budgeted
        if held or job.train.serve_only or not (job.train.follow and current):
            return
        classes, fixed = current.profile.classes, job.model.classes or job.privacy.classes
        least = self.polls.stages.least_devices
        if classes and not fixed and (why := self._following.new_classes(classes, least)):
            self.revising.seek_classes(True)
            self._change_graph()
            self._go_on_for(f"{why}, so the model is revised", "revise")
        elif (
            live
            and self.state.done
            and (why := self._following.fall(live, classifies=bool(classes)))
        ):
            self._go_on_for(f"{why}, so the job trains again", "train")

    def _go_on_for(self, why: str, operation: str) -> None:
        self.revising.record(why, revision=operation == "revise")
        self.audit(operation, why)
        self.log.notice(why)
        self._go_on(anew=True)

    def on_report(self, address: str, report: Report) -> None:
        super().on_report(address, report)
        if report.live or report.unknown or report.flags & Flag.NEW_CLASS:
            self._following.look_soon()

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

    def on_forgotten(self, address: str) -> str:
        """Without one device, a masked sum would differ from the last by just what it gave."""
        solves = algorithm_of(self.settings.job).keeps_answers and not self.polls.stages.hides
        self._uploads.forget(address)
        if not (remains := super().on_forgotten(address)):
            return ""
        if not solves:
            return f"{remains}: only a new job starts without that"
        self._go_on(anew=True)
        return f"{self.name} is solved again without it, but its earlier releases keep what it gave"

    def conclude(self, delivered: bool) -> None:
        busy = self.rollout.current or self.cohorts.busy or self._uploads.poll
        done = self.rounds.finished and not busy and (self.state.done or delivered)
        if done and not self.state.done:
            self.log.notice("the job is done")
            self._following.look_soon()
        self.state.done = done
        self.log.note("revision", self._earlier_release_note())

    def _earlier_release_note(self) -> str:
        live, data = self.releases.live, self.settings.job.data
        if live is None or (revision := self.revisions[live.revision]).data == data:
            return ""
        served = replace(revision.data_under(data), labels=revision.data.labels)
        edited = [k for k in Data.__struct_fields__ if getattr(served, k) != getattr(data, k)]
        if not edited:
            return ""
        way = "The edit ships with a release of the newest revision"
        most = self.polls.stages.most_rounds()
        if most is not None and self.rounds.progress.round >= most:
            way = "The privacy budget is spent, so the edit needs a new job"
        elif self.state.done:
            way += ": make one live, or raise train.rounds to train another"
        keys = ", ".join(f"data.{key}" for key in edited)
        return f"release {live.number} is served with the {keys} that it was trained with. {way}."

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
        asked = (name for poll in self.polls.by_id.values() for name in revisions_of(poll.subject))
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
