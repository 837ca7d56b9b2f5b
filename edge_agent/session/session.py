"""How a device speaks to its aggregator: sealed, numbered and metered.

A device asks to join until it is welcomed, and says hello on each connection until an order comes.
It fetches an order's large parts, hands the order to its job, and reports whenever the job has
settled on something new.
"""

import contextlib
import math
import random
from collections.abc import Callable
from typing import Protocol

from msgspec.structs import replace

from covey.errors import GarbageError
from covey.events import (
    Connected,
    Disconnected,
    Failure,
    LinkEvent,
    LinkFailed,
    Notice,
    Overhead,
    Publish,
    Received,
)
from covey.job.traffic import LinkSettings
from covey.state.records import Records
from covey.version import VERSION
from covey.wire.answers import Answer
from covey.wire.chunks import Download, chunks_for, discard_chunks, handle_of
from covey.wire.envelope import Signer
from covey.wire.fields import Blob, Ref
from covey.wire.messages import Chunk, Flag, Message, Order, Report, Want, Welcome
from covey.wire.topics import Lane
from edge_agent.session.enrolment import DeviceEnrolment
from edge_agent.session.identity import Identity
from edge_agent.session.meter import Meter
from edge_agent.session.retries import Retries
from edge_agent.session.schedule import CallSchedule

_CHUNKS = "chunk/"
_WORTH_SAYING = 60.0


class SessionJob(Protocol):
    """What a session asks of the job that it carries."""

    @property
    def link(self) -> LinkSettings: ...

    @property
    def busy(self) -> bool: ...

    @property
    def installing(self) -> bool: ...

    @property
    def answer(self) -> Answer | None: ...

    @property
    def has_fresh_answer(self) -> bool: ...

    @property
    def has_news(self) -> bool: ...

    def on_order(self, order: Order) -> None: ...

    def on_delivery(self, order: Order, content: Callable[[Blob], bytes]) -> bool:
        """Take all that an order brought. False if the device must call for more."""

    def payload(self, handle: bytes) -> bytes | None: ...

    def report(self) -> Report:
        """The job's part of one."""


class _Delivery:
    """An order whose large parts may still be on their way."""

    def __init__(self, records: Records, order: Order) -> None:
        self.order = order
        refs = tuple(dict.fromkeys(blob for blob in order.blobs if isinstance(blob, Ref)))
        if refs:  # Chunks of these same objects are kept: the transfer resumes.
            discard_chunks(records, _CHUNKS, keep=refs)
        self.downloads = {ref: Download(records, _CHUNKS, ref) for ref in refs}

    @property
    def current(self) -> Download | None:
        """The object being fetched; None once all are here."""
        return next((each for each in self.downloads.values() if not each.complete), None)

    def content(self, blob: Blob) -> bytes:
        return self.downloads[blob].content() if isinstance(blob, Ref) else blob


class Session:
    """Owns the device's key, its enrolment, its sequence numbers and its meter."""

    def __init__(
        self,
        identity: Identity,
        signer: Signer,
        job: SessionJob,
        records: Records,
        chance: random.Random,
        now: float,
    ) -> None:
        self._identity, self._job, self._records = identity, job, records
        self._enrolment = DeviceEnrolment(identity, signer, records)
        self.address = self._enrolment.address
        self.schedule, self._meter = CallSchedule(chance), Meter(records, now)
        self._retries = Retries(identity, self._meter, records, chance, now)
        self._boot = chance.randbytes(4)
        self._order = Order(0, self._boot, 0)
        self._seen = self._last_want = 0
        self._delivery: _Delivery | None = None
        self._pinged = False
        self._said_link = (0, 0)
        self._effects: list[Publish | Notice] = []
        if wait := self._retries.held_for(now):
            self._back_off(wait, "the fleet did not let this device in before it restarted", now)

    @property
    def enrolled(self) -> bool:
        """Whether it speaks on its own topics, rather than asks to join."""
        return self._enrolment.welcomed and not self._retries.rejoining

    @property
    def inbox(self) -> str:
        """The one topic that the device subscribes to."""
        return self._enrolment.topic(self._lane)

    @property
    def _lane(self) -> Lane:
        return Lane.DOWN if self.enrolled else Lane.WELCOME

    @property
    def fetching(self) -> bool:
        return self._delivery is not None

    @property
    def _download(self) -> Download | None:
        return self._delivery.current if self._delivery else None

    @property
    def wake_at(self) -> float:
        download = self._download if self.schedule.connected else None
        retry_at = download.retry_at if download else math.inf
        return min(self.schedule.wake_at, self._retries.wake_at, retry_at)

    def drain(self) -> list[Publish | Notice]:
        effects, self._effects = self._effects, []
        return effects

    # Hearing.

    def take(self, event: LinkEvent, now: float) -> None:
        match event:
            case Received():
                self._meter.message(event.topic, event.payload, now)
                with contextlib.suppress(GarbageError):  # Anyone on the broker can send that.
                    self._on_message(self._enrolment.open(self._lane, event.payload), now)
            case Connected():
                self.schedule.on_connected(now)
                if download := self._download:
                    download.ask_again()
            case Disconnected():
                self.schedule.on_disconnected()
            case LinkFailed() if self.schedule.awake:
                self._fail(event.how, event.cause, now)
            case Overhead():
                self._meter.overhead(event, now)

    def _on_message(self, message: Message | None, now: float) -> None:
        match message:
            case None:  # It has the aggregator's exchange key, and can now ask to join.
                self.schedule.call_now(now)
            case Welcome(refusal="", settings=b""):
                self._on_welcome(now)
            case Welcome() if message.refusal:
                self._on_refusal(message.refusal, now)
            case Order():
                self._on_order(message, now)
            case Want() if message.seq > self._last_want:
                self._last_want = message.seq
                for chunk in chunks_for(message, self._job.payload(message.digest)):
                    self._say(chunk, now)
            case Chunk() if (download := self._download) and handle_of(
                download.ref
            ) == message.digest:
                download.add(message, now)
                if not message.data:
                    self._delivery = None
                    self.schedule.call_now(now)

    def _on_welcome(self, now: float) -> None:
        if self._enrolment.welcomed:
            self._retries.welcomed_again()
        else:
            self._retries.answered(now)
        if self._enrolment.on_welcome():
            self._effects.append(Notice("joined the fleet"))
        self.schedule.on_disconnected()  # The shell connects again, to its own topic.

    def _on_refusal(self, reason: str, now: float) -> None:
        self._effects.append(Notice(f"the aggregator refuses: {reason}", True))
        if self.schedule.awake:
            self._fail(Failure.REFUSED, "the aggregator has refused this device", now)

    def _fail(self, how: Failure, cause: str, now: float) -> None:
        wait = self._retries.after_failure(how, self._job.link, now)
        self._change_lane_if_due()
        self._back_off(wait, "" if how is Failure.UNREACHED else cause, now)

    def _back_off(self, wait: float, cause: str, now: float) -> None:
        self.schedule.back_off(wait, now)
        if cause and wait >= _WORTH_SAYING:
            text = f"{cause}. To save data, the next try is in {wait / 60:.0f} min"
            self._effects.append(Notice(f"{text}, or at once if started with a new token.", True))

    def _on_order(self, order: Order, now: float) -> None:
        self._enrolment.skip_to(order.heard)
        if order.boot != self._boot or (order.ask and order.seq < self._seen):
            # The aggregator has not heard this run of the agent, or was restored from a backup.
            # It may also be a replay, so all that it earns is a hello.
            self.schedule.recall(now)
            return
        if order.seq <= self._seen:
            return
        self._seen = order.seq
        if order.ask:
            self._pinged = True
            if not self.schedule.acknowledged:  # Its next hello may be hours away.
                self.schedule.recall(now)
            return
        if order.dismissal and order.rest:
            self._on_refusal(order.dismissal, now)
            return
        self._order = order
        self.schedule.answered()
        self._retries.answered(now)
        if order.dismissal:
            self._effects.append(Notice(f"the aggregator refuses: {order.dismissal}", True))
        self._job.on_order(order)
        # A long download is finished before a newer one starts, or none might ever be.
        self._delivery = self._delivery or _Delivery(self._records, order)

    def fetch(self, now: float) -> None:
        """Ask for what the order's delivery lacks, or if it lacks nothing, hand it to the job."""
        self.schedule.advance(now)
        self._retries.advance(now)
        if (delivery := self._delivery) is None:
            return
        if download := delivery.current:
            if self.schedule.connected and download.due(now):
                self._say(download.want(self._enrolment.next_seq(), now), now)
            return
        self._delivery = None
        complete = self._job.on_delivery(delivery.order, delivery.content)
        if delivery.downloads:
            discard_chunks(self._records, _CHUNKS)
        if not complete or delivery.order is not self._order:
            self.schedule.call_now(now)

    # Speaking.

    def speak(self, now: float) -> None:
        schedule, job = self.schedule, self._job
        if schedule.connected and now >= schedule.call_at:
            self._call(now)
            return
        if not (schedule.connected and self.enrolled):
            return
        if job.answer and job.installing and now < schedule.heartbeat_at:
            return  # The install's report would carry the answer a second time.
        busy = self.fetching or job.busy
        if self._pinged or job.has_fresh_answer or (not busy and job.has_news):
            self._report(now)
        elif now >= schedule.heartbeat_at:
            if schedule.beat(now):
                self._report(now, idle=True)
        elif self._order.rest and schedule.acknowledged and not (busy or job.answer):
            self.hang_up(schedule.nap(self._order.rest), now)

    def hang_up(self, seconds: int, now: float) -> None:
        """For so long, or if 0, until further notice."""
        if self.schedule.connected and self.enrolled:
            self._report(now, idle=True, away=seconds)
        self.schedule.hang_up(seconds, now)

    def _call(self, now: float) -> None:
        retries, link = self._retries, self._job.link
        if self._change_lane_if_due():
            self.schedule.on_disconnected()  # The shell connects again, to the other topic.
            return
        if retries.calls == 3:
            text = "no answer yet; waiting for `covey serve` of this token's fleet and this version"
            self._effects.append(Notice(text, True))
        if self.enrolled:
            self._report(now, hello=True)
        else:
            self._publish(self._enrolment.request(), now, idle=True)
        listening = self.enrolled and retries.may_listen(link, now)
        wait = retries.after_call(link, now, listening=listening)
        self.schedule.called(wait, now, listening=listening)

    def _change_lane_if_due(self) -> bool:
        enrolled = self.enrolled
        if self._enrolment.welcomed:
            self._retries.change_lane_if_due()
        return enrolled != self.enrolled

    def _report(
        self, now: float, *, hello: bool = False, idle: bool = False, away: int | None = None
    ) -> None:
        me, job, report = self._identity, self._job, self._job.report()
        usage = self._meter.usage(job.link, now)
        counted, self._said_link = self._said_link, (usage.link_up, usage.link_down)
        with_usage = hello or idle or counted != self._said_link or usage.spare is not None
        raised = {
            Flag.HELLO: hello,
            Flag.BUSY: self.fetching or job.busy,
            Flag.MAY_UPLOAD: me.may_upload,
        }
        report = replace(
            report,
            seq=self._enrolment.next_seq(),
            boot=self._boot,
            seen=max(self._seen, self._last_want),
            flags=report.flags + sum(flag for flag, up in raised.items() if up),
            usage=usage if with_usage else None,
            tags=me.tags if hello and me.tags else None,
            away=away,
            version=VERSION if hello else "",
        )
        self._say(report, now, idle=idle or (hello and not report.answer))
        self._pinged = False
        self.schedule.reported(now + job.link.heartbeat)

    def _say(self, message: Message, now: float, *, idle: bool = False) -> None:
        self._publish(self._enrolment.seal(message), now, idle=idle)

    def _publish(self, message: Publish, now: float, *, idle: bool) -> None:
        self._meter.message(message.topic, message.payload, now, idle=idle)
        self._effects.append(message)
