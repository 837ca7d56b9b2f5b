"""Takes in what enrolled devices send: reports, answers, and the chunks of large objects."""

import math
from collections.abc import Callable

from aggregator.context import Context
from aggregator.devices.dispatch import Dispatch
from aggregator.devices.lines import Lines
from aggregator.devices.poll import Poll
from aggregator.devices.roster import CLONED, REVOKED, Device
from aggregator.devices.uploads import Uploads
from aggregator.privacy.masked_poll import MaskedPoll
from aggregator.releases import gate
from aggregator.rounds import fleet_profile, merge
from covey.job.conflicts.table import objection_to_gateways
from covey.queries import KINDS
from covey.wire import cost
from covey.wire.answers import Answer, Cargo, Decline, Findings, Keys, Scores, Shares, Update
from covey.wire.chunks import chunks_for
from covey.wire.envelope import GarbageError
from covey.wire.fields import Ref
from covey.wire.messages import Chunk, Flag, Message, Receipt, Report, Usage, Verdict, Want
from covey.wire.tasks import Query, Score, Train, room_for

_STALE_REPLY_SECONDS = 10.0
_CLONE_SECONDS = 300.0
_CONFLICT_SECONDS = 3600.0  # A refused device asks again more often than this.
_MOST_FOR_CONNECTING = 1000
_BOOTS_KEPT = 4


class Intake:
    def __init__(
        self,
        context: Context,
        lines: Lines,
        dispatch: Dispatch,
        uploads: Uploads,
        changed: Callable[[Device], None],
    ) -> None:
        self._context = context
        self._lines, self._dispatch = lines, dispatch
        self._uploads, self._changed = uploads, changed

    def take(self, device: Device, message: Message) -> str:
        """Returns the kind of traffic that the message was."""
        context, line = self._context, self._lines[device]
        match message:
            case Report() if message.seq <= device.heard or device.revoked:
                context.facts.replayed += not device.revoked
                # It may be a device that lost its state, and must learn where its count stood.
                if message.flags & Flag.HELLO and context.now >= line.stale_after:
                    line.stale_after = context.now + _STALE_REPLY_SECONDS
                    if device.revoked:
                        device.boots = [message.boot]
                    self._lines.ping(device, REVOKED * device.revoked)
            case Report() if not line.allows_report(context.now):
                context.facts.throttled += 1
                device.fault = "it sends too many reports, and some were dropped. Check its agent."
            case Report():
                self._on_report(device, message)
                return _kind_of(message)
            case Want() if message.seq > line.last_want and not device.revoked:
                line.last_want = message.seq
                # Past its credit it is told that the object has gone, and must ask for an order.
                line.chunks -= len(message.chunks)
                if line.chunks < 0 and not line.allows_report(context.now):
                    context.facts.throttled += 1
                    return "control"
                shelf = self._dispatch.orders.shelf
                content = shelf.fetch(message.digest, context.now) if line.chunks >= 0 else None
                kind = "setup" if content is context.packed_kit else "weights"
                for chunk in chunks_for(message, content):
                    context.send(device.address, chunk, kind)
                self._still_there(device)
                return kind
            case Chunk() if device in self._uploads:
                self._still_there(device)
                kind = self._uploads.kind(device.address)
                if answer := self._uploads.on_chunk(device, message):
                    self._judge(device, answer, fetched=True)
                return kind
            case Want() | Chunk():
                context.facts.replayed += 1
            case _:
                raise GarbageError("not a message that a device sends")
        return "control"

    def _still_there(self, device: Device) -> None:
        device.last_contact = self._context.now
        self._lines.heard(device)

    def _on_report(self, device: Device, report: Report) -> None:
        context, line = self._context, self._lines[device]
        hello = bool(report.flags & Flag.HELLO)
        self._follow_boot(device, report.boot)
        if report.usage:
            self._count_link(device, report.usage, hello)
        up_to_date = report.seen >= device.sent
        device.heard, device.sent = report.seq, max(device.sent, report.seen)
        device.last_contact, device.silent = context.now, False
        if context.now > device.conflict_at + _CONFLICT_SECONDS:
            device.conflict = ""
        device.back_at = None if report.away is None else context.now + (report.away or math.inf)
        device.setup, device.weights, device.release = report.setup, report.weights, report.release
        device.reason, device.refused, device.drift = report.reason, report.refused, report.drift
        if device.gateway:
            device.heads = max(1, report.behind)
            device.reason = objection_to_gateways(context.job) or device.reason
        self._dispatch.orders.count_dense(device)
        device.astray = bool(report.flags & Flag.ASTRAY)
        device.queries_only = bool(report.flags & Flag.QUERIES_ONLY) and not device.gateway
        device.may_upload = bool(report.flags & Flag.MAY_UPLOAD)
        briefed = self._dispatch.orders.is_briefed(report.setup)
        if context.kit is None:
            device.windows = report.windows if briefed else None
        elif report.windows or report.reason:  # Otherwise it is reading its logs again.
            device.windows = report.windows
        if hello:
            device.tags, device.version = report.tags or {}, report.version
        if report.summary and briefed and context.kit is None:
            if fault := fleet_profile.fault_in(report.summary, context.job):
                device.reason = device.reason or fault
            else:
                context.records.put(f"summary/{device.address}", report.summary)
        again, device.unacknowledged = device.unacknowledged, False
        if report.answer and not device.cloned_until:
            if device.receipt and device.receipt.task == report.answer.task:
                device.unacknowledged = True
                hello |= again  # Its receipt may have been lost.
            else:
                self._judge(device, report.answer, reconnected=hello)
        if hello and device.cloned_until:
            self._lines.ping(device, CLONED)
        elif hello:
            self._dispatch.owe(device)
        idle = not report.flags & Flag.BUSY and device not in self._uploads
        if line.pinged and up_to_date and idle:
            self._dispatch.repeat(device)
        self._lines.heard(device)
        self._changed(device)

    def _count_link(self, device: Device, usage: Usage, hello: bool) -> None:
        """Only as much as is credible, since the whole fleet's payloads pay for it."""
        context, before = self._context, device.usage
        pings = max(0.0, context.now - device.last_contact) / context.job.link.keepalive + 2
        most = round(2 * pings * cost.PING.up) + hello * _MOST_FOR_CONNECTING
        claims = usage.link_up - before.link_up, usage.link_down - before.link_down
        up, down = (min(max(claim, 0), most) for claim in claims)
        context.roster.count(device, "link", up, down)
        device.usage = usage
        if usage.spare is not None:  # Even the smallest task costs this.
            device.needs_bytes = max(device.needs_bytes, cost.billed_exchange(0))

    def _follow_boot(self, device: Device, boot: bytes) -> None:
        """An agent that restarted never speaks as its old self again. A clone's twin does."""
        if device.boots[-1:] == [boot]:
            return
        if boot in device.boots:
            if not device.cloned_until:
                self._context.notice(f"two devices share the key of {device.name}", warning=True)
            device.cloned_until = self._context.now + _CLONE_SECONDS
            device.boots.remove(boot)
        device.boots = [*device.boots, boot][-_BOOTS_KEPT:]
        self._lines[device].last_want = device.heard

    def _judge(
        self, device: Device, answer: Answer, *, reconnected: bool = False, fetched: bool = False
    ) -> None:
        context = self._context
        poll, verdict = context.polls.get(answer.task), Verdict.ACCEPTED
        if poll is None or not poll.expects(device, answer.task):
            verdict = Verdict.RETURNED
            device.returned += isinstance(answer, Update)
        elif self._must_fetch(answer, poll) and not fetched:
            assert isinstance(answer, Cargo) and isinstance(answer.payload, Ref)
            if update := self._uploads.begin(
                device, answer, answer.payload, reconnected=reconnected
            ):
                self._judge(device, update, fetched=True)
            return
        else:
            if fault := self._fault_in(device, answer, poll):
                verdict, device.rejected = Verdict.REJECTED, device.rejected + 1
                answer = Decline(answer.task, f"its answer was rejected: {fault}")
                context.notice(f"rejected an answer from {device.name}: {fault}", warning=True)
            elif isinstance(answer, Update):
                context.roster.count_dense(device, context.codec.lossless_bytes)
            if isinstance(answer, Decline) or isinstance(poll.task, Train):
                device.fault = answer.reason if isinstance(answer, Decline) else ""
            if isinstance(poll.task, Train):
                self._dispatch.answered(device)
            poll.record(device, answer)
        device.receipt, device.unacknowledged = Receipt(answer.task, verdict), True
        context.roster.changed(device)

    def _must_fetch(self, answer: Answer, poll: Poll) -> bool:
        ref = answer.payload if isinstance(answer, Cargo) else None
        return isinstance(ref, Ref) and ref.size <= room_for(poll.task)

    def _fault_in(self, device: Device, answer: Answer, poll: Poll) -> str:
        if isinstance(poll, MaskedPoll):
            return poll.fault_in(device, answer)
        assert self._context.kit is not None
        match answer, poll.task:
            case Decline(), _:
                return ""
            case Update(payload=bytes() as payload), Train() as task if (
                len(payload) <= task.update_bytes
            ):
                return merge.fault_in(answer, self._context.codec)
            case Findings(payload=bytes() as payload), Query() as query if (
                len(payload) <= query.answer_bytes
            ):
                try:
                    KINDS[query.kind].read(payload, query, self._context.job, self._context.kit)
                except GarbageError as error:
                    return str(error)
                return ""
            case Update() | Findings(), Train() | Query():
                return "it is larger than the round allows, or does not match its hash"
            case Scores(), Score() as task:
                return gate.fault_in(answer, task, self._context.kit.profile)
        return "it does not answer the task"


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
