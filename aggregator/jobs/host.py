"""What any job does with its devices: take in their reports and answers, and supply their orders.

`JobRun` adds rounds and a rollout of its own. A gateway adds a relay for its aggregator's.
"""

import os
from collections.abc import Iterable
from functools import partial

from msgspec.structs import asdict, replace

from aggregator.controls import Calibrate, JobControl, Label, Reply, Stats
from aggregator.fleet.hosted import HostedJob, Offer, Pending, Timing
from aggregator.fleet.roster import DeviceView, FleetView
from aggregator.jobs.contributions import ContributionStore, is_kept
from aggregator.jobs.history import History
from aggregator.jobs.introductions import Introductions
from aggregator.jobs.journal import Journal
from aggregator.jobs.labels import CentreLabels
from aggregator.jobs.orders import weights_for, write_order
from aggregator.jobs.outages import Outages
from aggregator.jobs.participants import Participant, Participants
from aggregator.jobs.polls import Poll, Polls
from aggregator.jobs.profiling import forget_summaries, take_summary
from aggregator.jobs.records import Reported
from aggregator.jobs.releases import ReleaseRecord, ReleaseStore
from aggregator.jobs.screening import Screening
from aggregator.jobs.settings import JobSettings
from aggregator.jobs.splitting import SplitModels
from aggregator.jobs.stats import StatsQueries
from covey.algorithms import kind_of
from covey.combinations import objection_to_gateways
from covey.errors import GarbageError, InputError
from covey.events import Clock
from covey.faults import Code, Fault
from covey.job import Job
from covey.logs.names import listed
from covey.memo import NO_MEMO, Memo
from covey.operator_log import OperatorLog
from covey.privacy.budget import Entropy
from covey.privacy.scores import fault_in_scores
from covey.reporting import read_fault
from covey.revision import RevisionStore
from covey.state.records import Records
from covey.wire.answers import (
    Answer,
    Decline,
    FaultCode,
    Findings,
    PayloadAnswer,
    Scores,
    SiteUpdate,
    Update,
)
from covey.wire.envelope import ED25519, Ed25519
from covey.wire.instructions import (
    Instruction,
    Query,
    Score,
    Train,
    TrainShare,
    room_for,
    weights_of,
)
from covey.wire.messages import NO_RELEASE, Flag, Order, Release, Report, Verdict, split_ids


class JobHost(HostedJob):
    """Owns a job's settings, revisions, weights, releases, polls and record of each device."""

    def __init__(
        self,
        number: int,
        job: Job,
        fleet: FleetView,
        records: Records,
        clock: Clock,
        log: OperatorLog,
        entropy: Entropy = os.urandom,
        scheme: Ed25519 = ED25519,
        memo: Memo = NO_MEMO,
    ) -> None:
        super().__init__(number, job.name)
        self._records, self._clock, self.log = records, clock, log
        self.settings = settings = JobSettings(number, job, records)
        self.revisions = RevisionStore(records, memo)
        self.revisions.load()
        self.revisions.graph = settings.term.graph
        self.history = History(records)
        self.releases = ReleaseStore(records)
        self.participants = Participants(fleet, settings, records, clock, log)
        self.halves = SplitModels(settings, self.revisions, self.history, records)
        self.polls = Polls(
            settings,
            self.participants,
            self.revisions,
            self.halves,
            self.reviews,
            records,
            clock,
            log,
            entropy,
            scheme,
        )
        self.contributions = ContributionStore(self.participants, self.revisions, records)
        self.screening = Screening(settings, self.participants, self.revisions, records)
        self.labels = CentreLabels(self.participants, records)
        self.introductions = Introductions(settings, self.participants, self.reviews)
        self.outages = Outages(records)
        self.journal = Journal(self.participants, records, clock, log)
        self.stats = StatsQueries(
            settings, self.participants, self.revisions, self.polls, records, clock
        )

    @property
    def timing(self) -> Timing:
        return self.settings.timing

    @property
    def device_settings(self) -> bytes:
        return self.settings.packed

    @property
    def gateway_objection(self) -> str:
        return objection_to_gateways(self.settings.job)

    @property
    def asked_count(self) -> int:
        return len(self.polls.by_address)

    def objection_to(self, participant: Participant) -> str:
        """Why the device may have no part in the job."""
        return self.gateway_objection if participant.device.gateway else ""

    def release_for(self, participant: Participant) -> Release | None:
        """The one that the device should serve; None if it is to keep what it has."""
        entry = self.releases.live_for(self.participants.cohort_of(participant))
        if entry and not self.halves.is_served(entry.revision):
            return None
        if entry and not self.can_run(participant, entry):
            earlier = reversed(self.releases.entries.values())
            fit = (x for x in earlier if x.state == "superseded" and not x.cohort)
            best = next((x.release for x in fit if self.can_run(participant, x)), None)
            # With no model at all, it may as well have one for another program to run.
            return best or (None if participant.reported.release else entry.release)
        served = participant.reported.release
        if entry is None and served and not self.releases.gave(served):
            return None  # It is from before a loss of records, and stays until there is another.
        return entry.release if entry else NO_RELEASE

    def can_run(self, participant: Participant, entry: ReleaseRecord) -> bool:
        fits = self.halves.is_served(entry.revision)
        return fits and participant.can_run(self.revisions[entry.revision])

    def pass_on_keys(self, chain: bytes) -> None:
        """At a gateway: the aggregator's, by which its devices check a release."""
        if chain != self.settings.authority:
            self.settings.pass_on(chain)
            self.reviews.add_everyone()

    def use_graph(self, graph: bytes | None) -> None:
        """Devices are told with the settings. With None, they describe their data again."""
        self.revisions.graph = graph
        self.settings.set_term(replace(self.settings.term, graph=graph))
        self.contributions.forget()
        self.halves.forget()
        forget_summaries(self._records)
        self.participants.index.forget()
        self.reviews.add_everyone()

    @property
    def candidate_weights(self) -> bytes:
        """Those that may become a release, which a device keeps if it passes them."""
        return b""

    def apply_settings(self, job: Job, notice: str = "applied the edited job") -> None:
        self.settings.apply(job)
        self.participants.index.forget()
        self.log.notice(notice)
        for address in self.participants.by_address:
            self._reselect(address)
        self.introductions.on_edited()
        for gateway in self.participants.gateways if self.gateway_objection else ():
            self.participants.bar(gateway.address, self.gateway_objection)
        self.reviews.add_everyone()

    def _reselect(self, address: str) -> None:
        if self.participants.reselect(self.participants[address]):
            self.contributions.remove(address)

    def keep_weights(self, wanted: Iterable[bytes]) -> None:
        """Forget all others, but for the releases' and those that an open poll asks about."""
        asked = (each for x in self.polls.instructions() for each in weights_of(x))
        self.history.keep_only({*wanted, *self.releases.weights_kept(), *asked})

    def steer(self, control: JobControl) -> Reply:
        if isinstance(control, Stats):
            return Reply(self.stats.ask(control))
        if isinstance(control, Calibrate):
            return Reply(self.stats.calibrate(control, self.releases.numbered(control.release)))
        return self._label(control) if isinstance(control, Label) else super().steer(control)

    def _label(self, control: Label) -> Reply:
        ranges, strangers = control.ranges, self.labels.strangers(sorted(control.ranges))
        sites = [each.name for each in self.participants.gateways if not each.device.revoked]
        bare = [name for name in strangers if not name.startswith(tuple(f"{x}/" for x in sites))]
        copies = {f"{sites[0]}/{name}": ranges[name] for name in bare} if len(sites) == 1 else {}
        bare = [] if copies else bare
        way = f", or for one behind a gateway, {sites[0]}/{bare[0]}" if sites and bare else ""
        if len(bare) == len(ranges):
            raise InputError(
                f"none of its devices is enrolled: {listed(strangers)}",
                f"Its device column needs the ids that `covey status` lists{way}.",
            )
        self.labels.add(copies | ranges)
        self.reviews.add_everyone()
        count = sum(map(len, ranges.values()))
        text = f"{count:,} range(s) go to {len(ranges):,} device(s)"
        if bare:
            text += f". Those of {listed(bare)} wait, in case such a device joins"
            text += way and ". Name a device behind a gateway as GATEWAY/DEVICE"
        elif strangers:
            text += f". Those of {listed(strangers)} go by way of a gateway"
        return Reply(
            text, facts={"ranges": count, "devices": len(ranges), "not_enrolled": strangers}
        )

    def save(self) -> None:
        self.participants.save()

    # Devices come and go.

    def on_connected(self) -> None:
        self.participants.index.forget()
        for poll in self.polls.by_id.values():
            poll.restart_clock()

    def on_joined(self, device: DeviceView) -> None:
        self.participants.add(device)

    def on_changed(self, address: str) -> None:
        self.participants.index.touch(address)
        self._reselect(address)
        self.introductions.on_changed(address)
        self.reviews.add([address])
        for poll in self.polls.of(address):
            poll.reconsider(self.participants[address])

    def on_revoked(self, address: str) -> None:
        self.screening.forget(address)
        self.halves.forget(address)
        self.introductions.on_changed(address)
        self.contributions.remove(address)
        for poll in self.polls.of(address):
            if poll.strike(address) and isinstance(poll.exchange.instruction, Train):
                self.participants.count_discarded([self.participants[address]])

    def on_forgotten(self, address: str) -> str:
        participant = self.participants[address]
        self._records.delete(f"summary/{address}")
        if all(x.name != participant.name for x in self.participants.enrolled()):
            self.labels.forget(participant.name)
        self.releases.forget_contributor(participant.name)
        merged = participant.record.merged
        self.participants.erase(address)
        return f"The weights of {self.name} keep what {merged:,} of its updates taught them" * bool(
            merged
        )

    def forget_labels(self, name: str) -> bool:
        self.reviews.add_everyone()
        return self.labels.forget(self.labels.filed_as(name))

    def blame(self, address: str, fault: str) -> None:
        self.participants.blame(address, fault)

    # Reports and answers.

    def on_report(self, address: str, report: Report) -> None:
        participant, compiled = self.participants[address], not self.revisions.profiling
        gateway, current = participant.device.gateway, report.setup.startswith(self.settings.id)
        reason = self.objection_to(participant) or self._describe(report.reason)
        windows = report.windows
        if not compiled:
            windows = windows if current else None
        elif not (windows or report.reason):  # It is reading its logs again.
            windows = participant.reported.windows
        if report.summary and current and not compiled:
            fault = take_summary(self._records, address, report.summary, self.settings.job)
            reason = reason or fault
        lacks = participant.reported.lacks
        if current and (report.windows or report.reason):  # Otherwise it has yet to look.
            faults = (self._read(x) for x in report.notices if x.code == Code.LACKS_SENSOR)
            lacks = tuple(name for fault in faults for name in fault.names)
        reported = Reported(
            report.setup,
            report.weights,
            report.release,
            windows,
            wants_snapshot=bool(report.flags & Flag.WANTS_SNAPSHOT),
            queries_only=bool(report.flags & Flag.QUERIES_ONLY)
            and not (gateway or self.objection_to(participant)),
            reason=reason,
            drift=self._describe(report.drift),
            stopped=self._describe(report.stopped),
            refused=report.refused and (report.refused[0], self._describe(report.refused[1])),
            notices=tuple(self._describe(x) for x in report.notices if x.code != Code.LACKS_SENSOR),
            conventions=report.conventions if current and not compiled else None,
            new_data=bool(report.flags & Flag.NEW_DATA),
            refuses_job=bool(report.flags & Flag.REFUSES),
            lacks=lacks,
            new_class=bool(report.flags & Flag.NEW_CLASS),
            labels=report.labels,
            contacts=report.contacts,
            site_progress=bool(report.flags & Flag.SITE_PROGRESS),
            site_trouble=sum(x.count for x in report.notices if x.code == Code.SITE_TROUBLE),
            device_count=max(1, report.behind) if gateway else 1,
        )
        self.participants.on_report(address, reported, self.revisions.codec.lossless_bytes)
        self.participants.on_live(address, report)

    def on_absent(self, address: str) -> None:
        if self.participants[address].reported.setup:
            self.participants.on_report(address, Reported(), 0)

    def links(self) -> Iterable[tuple[str, str]]:
        return self.introductions.links()

    def take_links_changed(self) -> bool:
        changed, self.introductions.links_changed = self.introductions.links_changed, False
        return changed

    def is_for(self, address: str) -> bool:
        return not self.participants.is_outside(self.participants[address].device)

    def _describe(self, fault: FaultCode | None) -> str:
        return self._read(fault).sentence if fault else ""

    def _read(self, fault: FaultCode) -> Fault:
        return read_fault(fault, self.settings.job, self.revisions)

    def on_answer(self, address: str, answer: Answer) -> Verdict:
        participants, verdict = self.participants, Verdict.ACCEPTED
        if (poll := self.polls.awaiting(address, answer.id)) is None:
            if isinstance(answer, Update):
                participants.count_returned(address)
            return Verdict.RETURNED
        blame = self._describe(answer.reason) if isinstance(answer, Decline) else ""
        if fault := self._fault_in(participants[address], answer, poll):
            verdict, answer = Verdict.REJECTED, Decline(answer.id)
            blame = f"its answer was rejected: {fault}"
            participants.count_rejected(address)
            name = participants[address].name
            self.log.notice(f"rejected an answer from {name}: {fault}", warning=True)
        elif isinstance(answer, Update):
            participants.count_dense(address, self.revisions.codec.lossless_bytes)
            if not self.screening.admits(address, answer, self.revisions[poll.subject.revision]):
                verdict, answer = Verdict.REJECTED, Decline(answer.id)  # So it drops its residual.
                participants.count_rejected(address)
        declined = isinstance(answer, Decline) and (fault or not self._is_outdated(poll))
        if declined or isinstance(poll.exchange.instruction, Train):
            participants.blame(address, blame)
        if isinstance(answer, SiteUpdate):
            answer = self.outages.new_in(answer, self.revisions.codec) or Decline(answer.id)
            verdict = Verdict.REJECTED if isinstance(answer, Decline) else verdict
        if isinstance(answer, Decline) and is_kept(poll.subject):
            participants.count_declined(address)
            self.contributions.remove(address)  # It no longer stands by them.
        poll.record(address, answer)
        return verdict

    def _is_outdated(self, poll: Poll) -> bool:
        """Whether it scores a model that has since been revised, which is no device's fault."""
        if not isinstance(poll.subject, Score):
            return False
        revision = self.revisions[poll.subject.revision]
        return revision.is_trainable and revision.graph != self.revisions.graph

    def _fault_in(self, participant: Participant, answer: Answer, poll: Poll) -> str:
        if poll.exchange.has_steps:
            return poll.exchange.fault_in(participant, answer)
        subject, revision = poll.subject, self.revisions[poll.subject.revision]
        payload = answer.payload if isinstance(answer, PayloadAnswer) else None
        fits = isinstance(payload, bytes) and len(payload) <= self.room(
            participant.address, subject
        )
        match answer, subject:
            case Decline(), _:
                return ""
            case Update(), Train() if fits:
                return self.polls.stages.take_update(subject, participant, answer)
            case Findings(payload=bytes() as content), Query() if fits:
                try:
                    kind_of(subject).read(content, subject, revision)
                except GarbageError as error:
                    return str(error)
                return ""
            case Update() | Findings(), Train() | Query():
                return "it is larger than the round allows, or does not match its hash"
            case Scores(), Score():
                return fault_in_scores(answer, subject, revision.profile)
        return "it does not answer the instruction"

    # Orders.

    def pending(self, address: str, begun: Instruction | None) -> Pending:
        participant, instruction = self.participants[address], None
        if polls := self.polls.of(address):
            asked = [p.exchange.instruction_for(address) for p in polls if address in p.waiting]
            if participant.device.worker:
                asked = [self._share(participant, each, begun) for each in asked]
            instruction = begun if begun in asked else min(asked, key=_urgency, default=None)
        said, release = participant.reported, self.release_for(participant)
        settings = None if said.setup.startswith(self.settings.id) else self.settings.id
        if said.refuses_job:
            return Pending(settings)
        labels = self.labels.id_for(participant)
        return Pending(
            settings,
            instruction,
            release if release and _is_due(release, participant) else None,
            labels if labels and labels != said.labels else None,
            None if self.revisions.profiling else self.introductions.id_for(participant),
        )

    def _share(
        self, worker: Participant, instruction: Instruction, begun: Instruction | None
    ) -> Instruction:
        if not isinstance(instruction, Train):
            return instruction
        if begun and begun.id == instruction.id:
            return begun
        return TrainShare(**asdict(instruction), devices=self.participants.share_of(worker))

    def supply(self, address: str, pending: Pending, offer: Offer) -> Order:
        participant, keep = self.participants[address], self.candidate_weights
        order = write_order(
            pending, participant.reported, keep, self.settings, self.revisions, self.history, offer
        )
        if asked := pending.instruction:
            reply = self.polls.by_id[asked.id].exchange.reply_for(address)
            if reply is not None:
                order = replace(order, reply=offer((address, asked.id), lambda: reply, "weights"))
        if pending.contacts:
            contacts = partial(self.introductions.content_for, participant)
            order = replace(order, contacts=offer(pending.contacts, contacts, "setup"))
        if pending.labels is None:
            return order
        content = partial(self.labels.content_for, participant)
        return replace(order, labels=offer(pending.labels, content, "setup"))

    def on_ordered(self, address: str, pending: Pending) -> None:
        self.participants.expect(address, weights_for(pending))

    def on_delayed(self, address: str, pending: Pending) -> None:
        """A deadline runs from when the last device was first told."""
        if pending.instruction:
            self.polls.by_id[pending.instruction.id].restart_clock()

    def awaited(self, address: str, id: int) -> Instruction | None:
        poll = self.polls.awaiting(address, id)
        return poll.exchange.instruction if poll else None

    def room(self, address: str, instruction: Instruction) -> int:
        if isinstance(instruction, Train) and self.participants[address].device.worker:
            return self.revisions.codec.exact_bytes
        return room_for(instruction)

    def is_open(self, address: str, id: int) -> bool:
        return any(poll.id == id for poll in self.polls.of(address))

    def serving(self, address: str) -> int:
        return self.participants[address].reported.release

    def refuses(self, address: str, release: int) -> bool:
        return self.participants[address].refuses(release)

    def take_dismissed(self) -> list[str]:
        return self.polls.take_dismissed()


def _is_due(release: Release, participant: Participant) -> bool:
    said = participant.reported
    held = not release.number or release.weights in split_ids(said.weights)
    serving = said.release == release.number and said.weights.startswith(release.weights)
    # Out of budget, it still gets a rollback, for which it kept a reserve and the weights.
    affordable = not participant.short_of_bytes or (held and release.number < said.release)
    return affordable and not serving and not participant.refuses(release.number)


def _urgency(instruction: Instruction) -> tuple[bool, int]:
    """Rounds come last, as there is always another."""
    return isinstance(instruction, Train), instruction.id
