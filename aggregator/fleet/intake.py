"""Takes in what devices send: join requests, reports, answers, and chunks of large objects."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from aggregator.fleet import outdated
from aggregator.fleet.dispatch import Dispatch
from aggregator.fleet.enrolment import Enrolment
from aggregator.fleet.presence import Presence
from aggregator.fleet.roster import CLONED, Device, Roster
from aggregator.fleet.transport import Transport
from covey.errors import GarbageError
from covey.events import Received
from covey.wire import topics
from covey.wire.answers import Answer, Findings, Keys, PayloadAnswer, Scores, Shares, Update
from covey.wire.chunks import chunks_for
from covey.wire.fields import Ref
from covey.wire.handshake import KEY_REQUEST
from covey.wire.instructions import Train
from covey.wire.messages import Chunk, Flag, Message, Order, Receipt, Report, Want
from covey.wire.topics import Lane

_UPGRADE = "its agent needs upgrading, as it speaks an older protocol."


@dataclass(eq=False)
class Intake:
    """Checks each message, updates its device's record, and hands the rest to its job."""

    _dropped: dict[str, int]
    _roster: Roster
    _transport: Transport
    _enrolment: Enrolment
    _presence: Presence
    _jobs: Mapping[int, Dispatch]
    _changed: Callable[[Device], None]
    _may_drop: Callable[[], bool]
    """Not at a gateway that has yet to hear which jobs there are."""

    def receive(self, event: Received) -> bool:
        """True if it came from an enrolled device, sealed for this key."""
        address, lane = topics.parse(event.topic)
        try:
            device, job = self._roster.devices.get(address), 0
            if event.topic != topics.topic(self._roster.id, address, lane):
                raise GarbageError("not this fleet's topic")
            if lane == Lane.JOIN:
                device, kind = self._on_join(address, event), "enrol"
            elif device is None or lane != Lane.UP:
                raise GarbageError("not from an enrolled device")
            elif outdated.is_outdated(event):
                # An old report that is replayed must not brand an agent that has been upgraded.
                device.outdated |= outdated.report_number(event, device.key) > device.heard
                kind = "control"
            else:
                kind, job = self._take(device, self._transport.open(event, device))
        except GarbageError:
            # It may be sealed for a key that has been replaced.
            if not self.offer_chain(event):
                self._drop("garbage")
            return False
        if device is not None:
            self._transport.count_received(device, event, kind, job if job in self._jobs else 0)
        return lane == Lane.UP and not outdated.is_outdated(event)

    def offer_chain(self, event: Received) -> bool:
        """To the message's sender, if there is a chain of keys and that may be a device."""
        address, lane = topics.parse(event.topic)
        joins = lane == Lane.JOIN and topics.is_address(address)
        if not (self._transport.chain and (joins or address in self._roster.devices)):
            return False
        if self._enrolment.may_answer(f"{address} keys"):
            self._transport.offer_chain(address, Lane.WELCOME if joins else Lane.DOWN)
        return True

    def mark_outdated(self) -> None:
        """A device with no exchange key has only ever spoken an older protocol."""
        for device in self._roster.by_name.values():
            if not (device.exchange_key or device.outdated):
                device.outdated = True
                self._roster.changed(device)

    def _drop(self, why: str) -> None:
        self._dropped[why] = self._dropped.get(why, 0) + 1

    def _on_join(self, address: str, event: Received) -> Device | None:
        known = self._roster.devices.get(address)
        if event.payload == KEY_REQUEST and topics.is_address(address):
            self.offer_chain(event)  # Its token can check only the offer of the key that made it.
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
        jobs = [each.job for each in self._jobs.values()]
        if (device := self._enrolment.on_join(address, join, jobs)) is None:
            return None
        self._transport.keep_channel(device)
        if not device.boots:
            self._presence.heard(device)
        return device

    def _take(self, device: Device, message: Message) -> tuple[str, int]:
        """Returns the kind of traffic that the message was, and of which job."""
        presence = self._presence
        if isinstance(message, Report) and message.seq > device.heard:
            presence.replied(device)
        match message:
            case Report() if message.seq <= device.heard or device.revoked:
                if not device.revoked:
                    self._drop("replayed")
                if message.flags & Flag.HELLO or device.erasing:
                    presence.on_stale_hello(device, message.boot)
            case Report() if not presence.allows_report(device):
                self._drop("throttled")
                fault = "it sends too many reports, and some were dropped. Check its agent."
                if dispatch := self._jobs.get(message.job):
                    dispatch.job.blame(device.address, fault)
            case Report():
                self._on_report(device, message)
                return _kind_of(message), message.job
            case Want() if presence.is_new(device, message) and not device.revoked:
                return self._on_want(device, message)
            case Chunk() if awaiting := [
                each for each in self._jobs.values() if each.fetcher.awaits(device, message)
            ]:
                presence.heard(device)
                dispatch = awaiting[0]
                kind = dispatch.fetcher.kind(device)
                if answer := dispatch.fetcher.on_chunk(device, message):
                    self._hand_over(device, answer, dispatch)
                return kind, dispatch.job.number
            case Want() | Chunk():
                self._drop("replayed")
            case _:
                raise GarbageError("not a message that a device sends")
        return "control", 0

    def _on_want(self, device: Device, want: Want) -> tuple[str, int]:
        """Past its credit, a device is told that the object has gone, and must ask for an order."""
        allowed = self._presence.allows_chunks(device, want)
        if not allowed and not self._presence.allows_report(device):
            self._drop("throttled")
            return "control", 0
        content, kind, job = None, "weights", 0
        for number, dispatch in self._jobs.items() if allowed else ():
            if cached := dispatch.cache.fetch(want.digest):
                content, kind, job = cached.content, cached.kind, number
        for chunk in chunks_for(want, content):
            self._transport.send(device.address, chunk, kind, job)
        self._presence.heard(device)
        return kind, job

    def _on_report(self, device: Device, report: Report) -> None:
        presence, hello = self._presence, bool(report.flags & Flag.HELLO)
        self._transport.count_link(device, report, presence.keepalives_since(device))
        presence.on_report(device, report)
        self._enrolment.on_report(device, report)
        device.outdated, device.keepalive = False, report.keepalive
        device.may_upload = bool(report.flags & Flag.MAY_UPLOAD)
        if hello:
            device.tags, device.version = report.tags or {}, report.version
        wanted = False
        for number, dispatch in self._jobs.items():
            if number in report.others:
                continue
            owed, own = hello, number == report.job and dispatch.job.is_for(device.address)
            if own:
                owed, wanted = self._on_own_report(device, report, dispatch) or hello, True
            else:
                dispatch.job.on_absent(device.address)
            if owed and not device.cloned_until:
                dispatch.owe(device)
            if not (own and report.flags & Flag.BUSY):
                dispatch.on_idle(device, report.seen)
        if hello and device.cloned_until:
            presence.ping(device, CLONED)
        elif not wanted and (hello or report.job or any(report.setup)) and self._may_drop():
            presence.send(device, Order(0, b"", 0, job=report.job, drop=True), asked=True)
        presence.heard(device)
        self._changed(device)

    def _on_own_report(self, device: Device, report: Report, dispatch: Dispatch) -> bool:
        """True if the device is owed an order, as its receipt may have been lost."""
        account = device.account(report.job)
        if report.usage:
            self._transport.note_spare(device, report.job, report.usage.spare)
        dispatch.job.on_report(device.address, report)
        again, account.unacknowledged = account.unacknowledged, False
        if not report.answer or device.cloned_until:
            return False
        if account.receipt and account.receipt.id == report.answer.id:
            account.unacknowledged = True
            return again
        hello = bool(report.flags & Flag.HELLO)
        if answer := self._whole(device, report.answer, dispatch, reconnected=hello):
            self._hand_over(device, answer, dispatch)
        return False

    def _whole(
        self, device: Device, answer: Answer, dispatch: Dispatch, *, reconnected: bool
    ) -> Answer | None:
        """None while its payload is being fetched. An unwanted or oversized one is not."""
        if isinstance(answer, PayloadAnswer) and isinstance(ref := answer.payload, Ref):
            instruction = dispatch.job.awaited(device.address, answer.id)
            if instruction and ref.size <= dispatch.job.room(device.address, instruction):
                return dispatch.fetcher.begin(device, answer, ref, reconnected=reconnected)
        return answer

    def _hand_over(self, device: Device, answer: Answer, dispatch: Dispatch) -> None:
        job, account = dispatch.job, device.account(dispatch.job.number)
        if isinstance(job.awaited(device.address, answer.id), Train):
            dispatch.trained(device)
        verdict = job.on_answer(device.address, answer)
        account.receipt, account.unacknowledged = Receipt(answer.id, verdict), True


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
