"""The aggregator's core: a fleet and its jobs. Events in, effects out, and no I/O."""

import os
from dataclasses import dataclass

from msgspec.structs import replace

from aggregator.audit import Changes, audit_own, audit_settings, in_words, job_changes
from aggregator.controls import Apply, JobControl, Override, Reply, Retire
from aggregator.fleet.fleet import Fleet, FleetEffect, FleetEvent
from aggregator.fleet.job_list import job_records, read_jobs
from aggregator.jobs.editing import EditableJob
from aggregator.jobs.releases import job_hash
from aggregator.jobs.revising import Compile, Compiled, NotCompiled
from aggregator.jobs.settings import refusal
from aggregator.jobs.uploads import UploadsArrived
from aggregator.overrides import OVERRIDES
from covey.errors import InputError
from covey.events import Clock
from covey.job import Job
from covey.job.traffic import LinkSettings
from covey.memo import NO_MEMO, Memo
from covey.operator_log import OperatorLog
from covey.privacy.budget import Entropy
from covey.state.records import Records, Store
from covey.wire.envelope import ED25519, Ed25519
from covey.wire.fields import MAX_JOBS

_FILE, _OVERRULED = "file", "file overruled"
"""The name and the hash of the watched file's job; and that hash, once a command has changed it."""


@dataclass(frozen=True, slots=True)
class Edited:
    """An event: a job's file has changed."""

    job: Job
    overrides: dict[str, Override] | None = None


@dataclass(frozen=True, slots=True)
class PrivacyUnread:
    """An event: a job's file has new lines on privacy, and a mistake that keeps it from use."""

    name: str


Event = FleetEvent | Compiled | NotCompiled | Edited | PrivacyUnread
Effect = FleetEffect | Compile | UploadsArrived


class Aggregator:
    """Runs the stored jobs, and `job` if one is given.

    The keyword arguments are for the simulator, which has cheaper or seeded ones to hand in.
    """

    def __init__(
        self,
        job: Job | None,
        secret: bytes,
        store: Store,
        now: float,
        *,
        entropy: Entropy = os.urandom,
        scheme: Ed25519 = ED25519,
        memo: Memo = NO_MEMO,
    ) -> None:
        self.records, self._clock = Records(store), Clock(now)
        self._tools = entropy, scheme, memo
        self.log = OperatorLog(self.records)
        self.fleet = Fleet(secret, self.records, self._clock, self.log, scheme)
        self.fleet.steer, self.fleet.retired_jobs = self._steer, self._retired
        self.runs: dict[str, EditableJob] = {}
        """By name, oldest first."""
        for listed in read_jobs(self.records):
            if not listed.retired:
                self._host(listed.number, listed.records(self.records).need("job", Job))
        if job:
            self.start_with(Edited(job))

    def start_with(self, file: Edited) -> None:
        """A file that has not changed does not undo a later `covey apply` or `covey retire`."""
        if self.records.get(_OVERRULED, str) != job_hash(file.job):
            self._take_file(file, "the job file and flags, at a start")

    @property
    def run(self) -> EditableJob:
        """The first job."""
        return next(iter(self.runs.values()))

    @property
    def done(self) -> bool:
        return all(run.state.done for run in self.runs.values())

    @property
    def wake_at(self) -> float:
        return self.fleet.wake_at

    def handle(self, event: Event, now: float) -> list[Effect]:
        self._clock.now = now
        match event:
            case Compiled() | NotCompiled():
                for run in (each for each in self.runs.values() if each.number == event.owner):
                    run.begin(event) if isinstance(event, Compiled) else run.on_not_compiled(event)
            case Edited():
                self._take_file(event, "the job file, when it was saved")
            case PrivacyUnread():
                if unread := self.runs.get(event.name):
                    unread.stop_training("the saved job changes its privacy, but has a mistake")
                    self.fleet.on_edited()
            case _:
                self.fleet.take(event)
        settled = self.fleet.settle()
        return [*settled, *(effect for run in self.runs.values() for effect in run.drain())]

    def _open(self, number: int, job: Job) -> EditableJob:
        records = job_records(self.records, number)
        log = self.log.of_job(records, job.name) if number else self.log
        run = EditableJob(number, job, self.fleet.roster, records, self._clock, log, *self._tools)
        run.audit = lambda what, why: audit_own(self.records, what, job.name, why, self._clock.now)
        return run

    def _retired(self) -> list[EditableJob]:
        listed = (each for each in read_jobs(self.records) if each.retired)
        return [self._open(x.number, x.records(self.records).need("job", Job)) for x in listed]

    def _host(self, number: int, job: Job) -> EditableJob:
        run = self._open(number, job)
        run.participants.select({})
        ordered = sorted([*self.runs.values(), run], key=lambda each: each.number)
        self.runs = {each.name: each for each in ordered}
        self.fleet.host(run)
        return run

    def _steer(self, control: JobControl | Apply) -> Reply:
        if isinstance(control, Apply):
            return self._apply(control)
        if not isinstance(control, Retire):
            return self.fleet.steer_job(control)
        run = self.runs.pop(self.fleet.job_named(control.job).name)
        run.retire()
        self.fleet.drop(run)
        self._overrule_file(run.name)
        return Reply(
            f"{run.name} is retired: its devices stop serving it, and its releases are kept"
        )

    def _take_file(self, file: Edited, by: str) -> None:
        """As much of it as can apply."""
        if self.fleet.keys.moved_to:
            return
        self.records.put(_FILE, (file.job.name, job_hash(file.job)))
        self.records.delete(_OVERRULED)
        try:
            self._put(self._with_fleets_link(file.job), file.overrides, by)
            self.log.note("file", "")
        except InputError as error:
            self.log.note("file", f"the job file was not applied: {error.one_line}")

    def _overrule_file(self, name: str) -> None:
        if (file := self.records.get(_FILE, tuple[str, str])) and file[0] == name:
            self.records.put(_OVERRULED, file[1])

    def _apply(self, control: Apply) -> Reply:
        """All of it, or none."""
        job = self._with_fleets_link(control.settings)
        run = self.runs.get(job.name)
        known = run or next((each for each in self._retired() if each.name == job.name), None)
        if known and (refused := known.outcome_of(job)[1]):
            raise refusal(refused, known.settings.job)
        changes = self._put(job, control.overrides, "`covey apply`")
        self._overrule_file(job.name)
        revision = self.runs[job.name].settings.term.revision
        what = (in_words(changes) or "nothing has changed") if run else "it is added to the fleet"
        facts = {"job": job.name, "revision": revision, "changes": changes}
        return Reply(f"{job.name}, revision {revision}: {what}", facts=facts)

    def _with_fleets_link(self, job: Job) -> Job:
        """Devices have one connection and one budget, so `[link]` is the first job's."""
        if not self.runs or self.run.name == job.name:
            return job
        if job.link not in (LinkSettings(), link := self.run.settings.job.link):
            raise InputError(
                f"its [link] is not that of {self.run.name}, and all jobs share one connection",
                f"Leave [link] out of it, and set it in {self.run.name}.",
            )
        return replace(job, link=link)

    def _put(self, job: Job, overrides: dict[str, Override] | None, by: str) -> Changes:
        run = self.runs.get(job.name) or self._add(job, by)
        if overrides is not None:
            job_records(self.records, run.number).put(OVERRIDES, overrides)
        before = run.settings.job
        if not run.edit(job):
            return {}
        self.fleet.on_edited()
        run.rollout.shorten_soak()
        if before.devices != job.devices:
            self.fleet.ask_after_all()
        for other in self.runs.values():
            if other.settings.job.link != job.link:
                other.apply_settings(replace(other.settings.job, link=job.link))
        if changes := job_changes(before, run.settings.job):
            audit_settings(self.records, changes, by, self._clock.now, job.name)
            run.log.notice(f"changed {in_words(changes)}")
        return changes

    def _add(self, job: Job, by: str) -> EditableJob:
        """A retired job of that name comes back, with its releases and what it has spent."""
        if len(self.runs) >= MAX_JOBS:
            raise InputError(f"the fleet runs {MAX_JOBS} jobs, which is the most", "Retire one.")
        listed = read_jobs(self.records)
        number = next((each.number for each in listed if each.name == job.name), len(listed))
        run = self._host(number, job_records(self.records, number).get("job", Job) or job)
        run.revising.record("added to the fleet", revision=False)
        if listed:
            added = {"name": {"old": None, "new": job.name}}
            audit_settings(self.records, added, by, self._clock.now, job.name)
        if number < len(listed):  # What its devices last said of it may no longer hold.
            self.fleet.ask_after_all()
        return run
