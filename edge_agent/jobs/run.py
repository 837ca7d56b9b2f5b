"""A job as it runs on a device: take what an order brings, install its release, do its instruction.

Slow work is asked for as an effect, and its outcome comes back as an event. Each answer goes
through the stages into the outbox, where the session finds it.
"""

import math
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from covey.algorithms import kind_of
from covey.algorithms.algorithm import Change, Interim
from covey.data.neighbours import TargetSeries
from covey.errors import CoveyError, GarbageError
from covey.events import FromSite, Notice, Received
from covey.faults import Code, Fault, FaultError, fault_of
from covey.job import Job
from covey.live_score import Predicted
from covey.memo import Memo
from covey.privacy.strictness import stricter_keys
from covey.queries import QUERIES
from covey.queries.kind import QueryAnswer
from covey.stages import DeviceStages, WorkerStages
from covey.state.records import Records
from covey.wire.answers import Answer, Decline, Scores
from covey.wire.envelope import Signer
from covey.wire.fields import Blob
from covey.wire.instructions import (
    DataInstruction,
    Instruction,
    Query,
    Score,
    ScoreTurn,
    Train,
    TrainTurn,
    revisions_of,
    weights_of,
)
from covey.wire.labels import OWN
from covey.wire.messages import NO_RELEASE, Order, Receipt, Report, Verdict
from edge_agent.jobs.directory import Directory
from edge_agent.jobs.live_report import LiveReporter
from edge_agent.jobs.models import FollowedPath, ModelStore
from edge_agent.jobs.neighbours import NO_SERIES
from edge_agent.jobs.outbox import Outbox
from edge_agent.jobs.readiness import Readiness
from edge_agent.jobs.releases import PersonalSchedule, ServedRelease
from edge_agent.jobs.reporter import Reporter
from edge_agent.jobs.talk import Talk, TalkEffect
from edge_agent.jobs.work import (
    Assess,
    Failed,
    Fit,
    Hold,
    Installed,
    JobEvent,
    Measure,
    Personalised,
    Result,
    ServingNews,
    Survey,
    Surveyed,
    Watch,
    Watched,
    Work,
)
from edge_agent.session.identity import Identity
from edge_agent.session.trust import DeviceTrust

_TURN, _SCORE = "turn", "score"
_UPLOADS = {_TURN, _SCORE, *(name for name, each in QUERIES.items() if each.sends_readings)}
"""The kinds of answer that need the owner's consent for as long as they wait to be sent."""


class DeviceJobRun:
    """Owns the job's settings, revisions and weights, the residual, the outbox and the release."""

    def __init__(
        self,
        identity: Identity,
        trust: DeviceTrust,
        signer: Signer,
        survey_every: float,
        memo: Memo,
        chance: random.Random,
        number: int,
        records: Records,
    ) -> None:
        token, self._identity, self._trust = identity.token, identity, trust
        self.models = models = ModelStore(records, memo)
        self.outbox = Outbox(records)
        self.release = ServedRelease(records, models, trust.is_signed, memo)
        directory, shares = Directory(number, records, signer, trust), identity.shares_readings
        self.talk = Talk(directory, models, self.outbox, records, chance, shares=shares)
        self._personal = PersonalSchedule(models, self.release, self.talk.own_weights)
        self._readiness, self.live, self._now = Readiness(survey_every), LiveReporter(records), 0.0
        self._stages = (WorkerStages if token.ticket.worker else DeviceStages)(
            records, models.revisions, signer, token.fleet, identity.least_group
        )
        self._reporter = Reporter(
            models,
            self.release,
            self._readiness,
            self.outbox,
            self.live,
            self._stages,
            self.talk,
            identity,
        )
        if (self.refused or self._stages.unmet(models.job)) and self.outbox.answer:
            self.outbox.put(None)  # It is from before the owner required masks, or refused the job.
        if self.answer and not identity.may_upload and self.outbox.kind in _UPLOADS:
            self.outbox.settle(Receipt(self.answer.id, Verdict.REJECTED), models.revisions.codec)
        self._instruction: Instruction | None = None
        self._working: DataInstruction | None = None
        self._site_rounds, self.keep = 0, b""
        """Weights that may become a release."""
        self._reply = 0, b""
        """The id of a turn, and what came with it."""
        self._wants_snapshot = self._answer_is_due = False
        self._in_touch = False
        """It has heard, since it connected, that its settings are still the job's."""
        self._work_is_void = False
        """What it is working on was asked under weaker privacy than the job now has."""
        self._effects: list[Notice | Work | FollowedPath] = []

    # As the session sees it.

    @property
    def installing(self) -> bool:
        return self.release.installing is not None

    @property
    def busy(self) -> bool:
        surveying = self._readiness.surveying and (self._instruction or not self._readiness.known)
        return bool(self._working or surveying or self.installing)

    @property
    def answer(self) -> Answer | None:
        return self.outbox.answer

    @property
    def has_fresh_answer(self) -> bool:
        return self._answer_is_due and self._in_touch

    @property
    def has_news(self) -> bool:
        return self._reporter.has_news

    def payload(self, handle: bytes) -> bytes | None:
        return self.outbox.payload(handle)

    def on_order(self, order: Order) -> None:
        self.talk.on_order(order)
        if order.receipt:
            self.outbox.settle(order.receipt, self.models.revisions.codec)
        self._instruction, self.keep = order.instruction, order.keep
        self.release.want(order.release)
        held_back, self._in_touch = not self._in_touch, order.settings is None
        self._answer_is_due |= bool(self.answer and (order.instruction or held_back))

    def on_delivery(self, order: Order, content: Callable[[Blob], bytes]) -> bool:
        models, in_use, complete = self.models, self.release.in_use, True
        revisions = [*revisions_of(self._instruction), *(each.revision for each in in_use)]
        try:
            if order.settings is not None:
                self._take_settings(content(order.settings))
            if order.labels is not None:
                models.take_labels(content(order.labels))
                self._readiness.survey_again(forget=False)
            if order.contacts is not None:
                self.talk.on_contacts(content(order.contacts))
                self._readiness.survey_again(forget=False)
            if order.reply is not None and order.instruction:
                self._reply = order.instruction.id, content(order.reply)
            current = models.revisions.current
            if order.revision is not None:
                models.take_first_revision(content(order.revision))
            models.take_later_revisions([*map(content, order.revisions)], revisions)
            if models.revisions.current is not current:
                self._readiness.survey_again(forget=False)
            for path in order.paths:
                if models.can_follow(path):
                    self._effects.append(models.follow(path, content(path.data)))
                    self._wants_snapshot = False
                else:
                    complete = bool(models.fault)  # Asking again would not mend that.
        except GarbageError as error:
            self._effects.append(Notice(f"{error}; asking for a snapshot", True))
            self._wants_snapshot, complete = True, False
        if order.paths:
            wanted = [
                *(each.weights for each in in_use),
                self.keep,
                self.talk.progress.base,
                *weights_of(self._instruction),
            ]
            models.keep_only([*wanted, *models.ids[-1:]])
        return complete

    def _take_settings(self, content: bytes) -> None:
        models, before, self._in_touch = self.models, self.models.job, True
        graph = models.revisions.graph
        if not models.take_settings(content):
            return
        self._readiness.survey_again(forget=True)
        if models.authority:
            with suppress(GarbageError):
                self._trust.follow_authority(models.authority)
        if graph != models.revisions.graph:
            self._work_is_void, self._answer_is_due = self._working is not None, False
            self.outbox.forget_training()
            if self.talk.progress.state.rounds:
                self.talk.progress.clear()
        # Settings that it can't read may be stricter too.
        if before and models.job and (models.fault or stricter_keys(models.job, before)):
            self._work_is_void, self._answer_is_due = self._working is not None, False
            if self.answer:
                self.outbox.settle(
                    Receipt(self.answer.id, Verdict.RETURNED), models.revisions.codec
                )

    def report(self) -> Report:
        self._answer_is_due &= not self._in_touch
        return self._reporter.report(self._now, self._in_touch, self._wants_snapshot)

    # As the core runs it.

    @property
    def refused(self) -> bool:
        return self._reporter.refused

    @property
    def at_work(self) -> bool:
        """Whether the outcome of some work is still to come."""
        slow = self._working or self._readiness.surveying or self._personal.under_way
        return bool(slow or self.installing or self.live.watching)

    @property
    def wake_at(self) -> float:
        surveys = self.models.job and not self.refused
        survey_at = self._readiness.survey_at if surveys else math.inf
        return min(self.release.retry_at, survey_at, self.talk.wake_at, self._personal.wake_at)

    def drain(self) -> list[Work | FollowedPath | TalkEffect]:
        effects, self._effects = self._effects, []
        return [*self.talk.drain(), *effects]

    def on_connected(self) -> None:
        """The job may have grown stricter meanwhile, so its answer waits for an order."""
        self._in_touch = False

    def on_hello(self) -> None:
        self._reporter.say_again()

    def take(self, event: JobEvent, now: float) -> None:
        match event:
            case Hold():
                self._effects += self._readiness.on_hold(event)
            case ServingNews():
                self._reporter.serving = event
            case FromSite():
                self.talk.on_site_link(event.event, now)
            case Received():
                job = None if self.refused else self.models.job
                if job and self.talk.neighbours.hear(event, job):
                    self._readiness.survey_again(forget=False)
            case TargetSeries():
                if self.models.job and not self.refused:
                    self.talk.neighbours.share(event, self.models.job)
            case Surveyed():
                self.talk.neighbours.own = event.series or NO_SERIES
                self._effects += self._readiness.on_surveyed(event, self.models.job, now)
                self.live.due = True
            case Watched():
                self.live.on_watched(event, now)
            case Predicted():
                self.live.predicted = event
            case Installed():
                self._effects.append(self.release.on_installed(event, now))
                self.live.due = True
                lacks = any(each.code is Code.LACKS_SENSOR for each in self._readiness.notices)
                if lacks or self._readiness.unknown:  # Both are against the release.
                    self._readiness.survey_again(forget=False)
            case Personalised():
                self._personal.on_done()
                self._effects += [Notice(event.verdict)] if event.verdict else []
            case _ if self._work_is_void:
                self._working, self._work_is_void = None, False
            case _ if isinstance(self._working, Train) and not self._working.id:
                self._on_site_trained(self._working, event, now)
            case _ if self._working:
                with self._answering(self._working):
                    self._put_outcome(self._working, event)

    def _on_site_trained(self, round: Train, outcome: Result, now: float) -> None:
        self._working = None
        if isinstance(outcome, Failed):
            self._effects.append(Notice(f"it leaves its site's round: {outcome.fault}", True))
        if self.talk.site:
            self.talk.site.on_trained(round, outcome if isinstance(outcome, Change) else None, now)

    def advance(self, now: float, *, fetching: bool) -> None:
        refused, readiness, self._now = self.refused, self._readiness, now
        job = None if refused else self.models.job
        if refused:
            self.release.want(NO_RELEASE)
        if now >= self.release.retry_at:
            self.release.forget_refusal()
        if isinstance(install := self.release.next_install(), Installed):
            self._effects.append(self.release.on_installed(install, now))
        elif install:
            self._effects.append(install)
        if job and now >= readiness.survey_at:
            readiness.begin_survey()
            revisions, labels = self.models.revisions, self.models.labels.get(OWN, ())
            current, served = revisions.current, self.release.revision
            near = self.talk.neighbours.past if job.graph.readings else ()
            self._effects.append(Survey(job, current, revisions.profiling, served, labels, near))
        if job and readiness.repeats:
            self._watch(job)
        if job and self._instruction and not (fetching or self._working or self.answer):
            self._start(self._instruction, job)
        summary = None if self._reporter.reason else readiness.summary
        self._advance_site(job, now, fit=summary is not None)
        self._effects += self._personal.next(None if self._working else summary, now)

    def _advance_site(self, job: Job | None, now: float, *, fit: bool) -> None:
        talk = self.talk
        talk.advance(job, self.release.live, now, fit=fit)
        if talk.progress.state.rounds != self._site_rounds:
            self._site_rounds = talk.progress.state.rounds
            self._personal.on_own_changed(now)
        if (
            job
            and talk.site
            and not (self._working or self._readiness.surveying)
            and (work := talk.site_work(job))
        ):
            self._effects.append(work)
            self._working = work.instruction

    def _watch(self, job: Job) -> None:
        live, revision = self.live, self.release.revision
        if (
            live.due
            and revision
            and not (live.watching or self.installing or self._readiness.surveying)
        ):
            live.due, live.watching = False, True
            self._effects.append(Watch(job, self.release.live.number, revision, live.marks))

    def _start(self, instruction: Instruction, job: Job) -> None:
        readiness = self._readiness
        if objection := self._stages.objection(instruction, job):
            self._decline(instruction, objection)
            return
        if isinstance(instruction, DataInstruction):
            hindered = (
                self._reporter.held if isinstance(instruction, Query) else self._reporter.reason
            )
            if hindered or readiness.surveying:
                return
        if self._stages.answers_at_once(instruction):
            with self._answering(instruction):
                self._put(
                    instruction, self._stages.answer_at_once(instruction, readiness.summary, job)
                )
        elif self._holds_all_for(instruction):
            assert isinstance(instruction, DataInstruction)
            count = readiness.summary.train if readiness.summary else 1
            if isinstance(instruction, Train) and self.talk.answers(instruction, job, count):
                self._answered(instruction)
                return
            try:
                self._effects.append(self._work_for(instruction, job))
                self._working, self._instruction = instruction, None
            except CoveyError as error:
                self._decline(instruction, fault_of(error))

    def _holds_all_for(self, instruction: Instruction) -> bool:
        """A round is trained only in the graph that the residual is of."""
        revisions = self.models.revisions
        if isinstance(instruction, TrainTurn | ScoreTurn) and self._reply[0] != instruction.id:
            return False
        return self.models.has(revisions_of(instruction), weights_of(instruction)) and (
            not isinstance(instruction, Train)
            or revisions[instruction.revision].graph == revisions.graph
        )

    def _work_for(self, instruction: DataInstruction, job: Job) -> Work:
        models, revision, weights = self.models, instruction.revision, instruction.weights
        memory, reply = self.outbox.memory(_kind(instruction)), self._reply[1]
        if isinstance(instruction, Train):
            heard = tuple(self.talk.neighbours.heard())
            return Fit(instruction, job, models.version(revision, weights), memory, reply, heard)
        if isinstance(instruction, Score):
            rival = (
                models.version(instruction.rival_revision, instruction.rival)
                if instruction.rival
                else None
            )
            return Assess(instruction, job, models.version(revision, weights), rival, memory, reply)
        if kind_of(instruction).sends_readings and not self._identity.may_upload:
            raise FaultError(Fault(Code.NO_UPLOADS))
        held = models.weights(weights) if weights else None
        return Measure(instruction, job, models.revisions[revision], held, memory)

    def _put_outcome(self, asked: DataInstruction, outcome: Result) -> None:
        job, stages = self.models.job, self._stages
        assert job is not None
        until = self._now + job.train.deadline if isinstance(outcome, Interim) else 0.0
        self._readiness.keep_windows(_kind(asked), until)
        match outcome, asked:
            case Interim(), _ if not self._identity.may_upload:
                raise FaultError(Fault(Code.NO_ACTIVATIONS))
            case Interim(), _:
                self.outbox.put_findings(asked.id, outcome.payload, _kind(asked), outcome.memory)
            case Change(), Train():
                if outcome.for_neighbours is not None:
                    self.talk.neighbours.on_superstep(asked, outcome.for_neighbours, job)
                    self._personal.on_own_changed(self._now)
                self.outbox.put_update(asked, outcome, stages, job)
                self._effects.append(
                    Notice(f"round {asked.round}: trained on {outcome.examples} windows")
                )
            case QueryAnswer(), Query():
                payload = stages.encode_findings(asked, outcome.payload, job)
                self.outbox.put_findings(asked.id, payload, asked.kind, outcome.memory)
            case Scores(), Score():
                self._put(asked, stages.encode_scores(asked, outcome, job))
            case Failed(), _:
                self._decline(asked, stages.redact_failure(outcome.fault, job))

    def _put(self, asked: Instruction, answer: Answer | bytes) -> None:
        if isinstance(answer, bytes):
            self.outbox.put_findings(asked.id, answer)
        else:
            self.outbox.put(answer)

    @contextmanager
    def _answering(self, instruction: Instruction) -> Iterator[None]:
        """If what is inside can't answer the instruction, it is declined."""
        try:
            yield
            self._answered(instruction)
        except CoveyError as error:
            self._decline(instruction, fault_of(error))

    def _decline(self, instruction: Instruction, reason: Fault) -> None:
        self.outbox.put(Decline(instruction.id, self._reporter.encode(reason)))
        self._effects.append(Notice(f"declined: {reason}", True))
        self._answered(instruction)

    def _answered(self, instruction: Instruction) -> None:
        self._working, self._answer_is_due = None, True
        if self._instruction and self._instruction.id == instruction.id:
            self._instruction = None


def _kind(instruction: DataInstruction) -> str:
    """Each kind of work has a memory of its own."""
    if isinstance(instruction, Query):
        return instruction.kind
    if isinstance(instruction, Score):
        return _SCORE
    return _TURN if isinstance(instruction, TrainTurn) else "train"
