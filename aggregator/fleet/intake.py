"""Takes in what devices send: join requests, reports, answers, and chunks of large objects."""

from collections.abc import Callable
from dataclasses import dataclass

from aggregator.fleet import outdated
from aggregator.fleet.dispatch import Dispatch
from aggregator.fleet.enrolment import Enrolment
from aggregator.fleet.hosted import HostedJob
from aggregator.fleet.presence import Presence
from aggregator.fleet.roster import CLONED, Device, Roster
from aggregator.fleet.transfers import AnswerFetcher, ObjectCache
from aggregator.fleet.transport import Transport
from covey.errors import GarbageError
from covey.events import Received
from covey.wire import topics
from covey.wire.answers import Answer, Findings, Keys, PayloadAnswer, Scores, Shares, Update
from covey.wire.chunks import chunks_for
from covey.wire.fields import Ref
from covey.wire.handshake import KEY_REQUEST
from covey.wire.instructions import Train, room_for
from covey.wire.messages import Chunk, Flag, Message, Receipt, Report, Want
from covey.wire.topics import Lane

_UPGRADE = "its agent needs upgrading, as it speaks an older protocol."


@dataclass(eq=False)
class Intake:
    """Checks each message, updates its device's record, and hands the rest to the job."""

    _dropped: dict[str, int]
    _roster: Roster
    _transport: Transport
    _enrolment: Enrolment
    _presence: Presence
    _dispatch: Dispatch
    _cache: ObjectCache
    _fetcher: AnswerFetcher
    _changed: Callable[[Device], None]

    def receive(self, event: Received, job: HostedJob) -> None:
        address, lane = topics.parse(event.topic)
        try:
            device = self._roster.devices.get(address)
            if event.topic != topics.topic(self._roster.id, address, lane):
                raise GarbageError("not this fleet's topic")
            if lane == Lane.JOIN:
                device, kind = self._on_join(address, event, job), "enrol"
            elif device is None or lane != Lane.UP:
                raise GarbageError("not from an enrolled device")
            elif outdated.is_outdated(event):
                # An old report that is replayed must not brand an agent that has been upgraded.
                device.outdated |= outdated.report_number(event, device.key) > device.heard
                kind = "control"
            else:
                kind = self._take(device, self._transport.open(event, device), job)
        except GarbageError:
            self._drop("garbage")
            return
        if device is not None:
            self._transport.count_received(device, event, kind)

    def mark_outdated(self) -> None:
        """A device with no exchange key has only ever spoken an older protocol."""
        for device in self._roster.by_name.values():
            if not (device.exchange_key or device.outdated):
                device.outdated = True
                self._roster.changed(device)

    def _drop(self, why: str) -> None:
        self._dropped[why] = self._dropped.get(why, 0) + 1

    def _on_join(self, address: str, event: Received, job: HostedJob) -> Device | None:
        known = self._roster.devices.get(address)
        if event.payload == KEY_REQUEST and topics.is_address(address):
            self._transport.offer_key(address)
            return known
        join = self._enrolment.read_join(address, event)
        if outdated.is_outdated(event):
            if not (known or join.trial):
                self._enrolment.remember(join.name, _UPGRADE)
            return known
        if not self._enrolment.may_answer(address):
            self._drop("throttled")
            return None
        if (device := self._enrolment.on_join(address, join, job)) is None:
            return None
        self._transport.keep_channel(device)
        if not device.boots:
            self._presence.heard(device)
        return device

    def _take(self, device: Device, message: Message, job: HostedJob) -> str:
        """Returns the kind of traffic that the message was."""
        presence = self._presence
        if isinstance(message, Report) and message.seq > device.heard:
            presence.replied(device)
        match message:
            case Report() if message.seq <= device.heard or device.revoked:
                if not device.revoked:
                    self._drop("replayed")
                if message.flags & Flag.HELLO:
                    presence.on_stale_hello(device, message.boot)
            case Report() if not presence.allows_report(device):
                self._drop("throttled")
                fault = "it sends too many reports, and some were dropped. Check its agent."
                job.blame(device.address, fault)
            case Report():
                self._on_report(device, message, job)
                return _kind_of(message)
            case Want() if presence.is_new(device, message) and not device.revoked:
                return self._on_want(device, message)
            case Chunk() if device in self._fetcher:
                presence.heard(device)
                kind = self._fetcher.kind(device)
                if answer := self._fetcher.on_chunk(device, message):
                    self._hand_over(device, answer, job)
                return kind
            case Want() | Chunk():
                self._drop("replayed")
            case _:
                raise GarbageError("not a message that a device sends")
        return "control"

    def _on_want(self, device: Device, want: Want) -> str:
        """Past its credit, a device is told that the object has gone, and must ask for an order."""
        allowed = self._presence.allows_chunks(device, want)
        if not allowed and not self._presence.allows_report(device):
            self._drop("throttled")
            return "control"
        cached = self._cache.fetch(want.digest) if allowed else None
        kind = cached.kind if cached else "weights"
        for chunk in chunks_for(want, cached.content if cached else None):
            self._transport.send(device.address, chunk, kind)
        self._presence.heard(device)
        return kind

    def _on_report(self, device: Device, report: Report, job: HostedJob) -> None:
        hello, up_to_date = bool(report.flags & Flag.HELLO), report.seen >= device.sent
        if report.usage:
            pings = self._presence.silence(device) / job.timing.link.keepalive + 2
            self._transport.count_link(device, report.usage, pings, hello)
        self._presence.on_report(device, report)
        self._enrolment.on_report(device)
        device.outdated = False
        device.may_upload = bool(report.flags & Flag.MAY_UPLOAD)
        if device.gateway:
            device.device_count = max(1, report.behind)
        if hello:
            device.tags, device.version = report.tags or {}, report.version
        job.on_report(device.address, report)
        again, device.unacknowledged = device.unacknowledged, False
        if report.answer and not device.cloned_until:
            if device.receipt and device.receipt.id == report.answer.id:
                device.unacknowledged = True
                hello |= again  # Its receipt may have been lost.
            elif answer := self._whole(device, report.answer, job, reconnected=hello):
                self._hand_over(device, answer, job)
        if hello and device.cloned_until:
            self._presence.ping(device, CLONED)
        elif hello:
            self._dispatch.owe(device)
        idle = not report.flags & Flag.BUSY and device not in self._fetcher
        if self._presence.was_pinged(device) and up_to_date and idle:
            self._dispatch.repeat(device)
        self._presence.heard(device)
        self._changed(device)

    def _whole(
        self, device: Device, answer: Answer, job: HostedJob, *, reconnected: bool
    ) -> Answer | None:
        """None while its payload is being fetched. An unwanted or oversized one is not."""
        if isinstance(answer, PayloadAnswer) and isinstance(ref := answer.payload, Ref):
            instruction = job.awaited(device.address, answer.id)
            if instruction and ref.size <= room_for(instruction):
                return self._fetcher.begin(device, answer, ref, reconnected=reconnected)
        return answer

    def _hand_over(self, device: Device, answer: Answer, job: HostedJob) -> None:
        if isinstance(job.awaited(device.address, answer.id), Train):
            self._dispatch.trained(device)
        verdict = job.on_answer(device.address, answer)
        device.receipt, device.unacknowledged = Receipt(answer.id, verdict), True


def _kind_of(report: Report) -> str:
    if isinstance(report.answer, Update):
        return "update"
    if isinstance(report.answer, Findings):
        return "query"
    if isinstance(report.answer, Scores):
        return "release"
    if isinstance(report.answer, Keys | Shares):
        return "masks"
    return "setup" if report.summary else "control"
