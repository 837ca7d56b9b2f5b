"""How a device speaks to its aggregator: signed, numbered and metered.

A device asks to join until it is welcomed, and says hello on each connection until an order comes.
It fetches an order's large parts, hands the order to its job, and reports whenever the job has
settled on something new.
"""

import contextlib
import math
import random
from collections.abc import Callable
from typing import Protocol

import msgspec
from msgspec.structs import replace

from covey.errors import GarbageError
from covey.events import Connected, Disconnected, LinkEvent, Notice, Overhead, Publish, Received
from covey.job.traffic import LinkSettings
from covey.state.records import Records
from covey.version import VERSION
from covey.wire.answers import Answer
from covey.wire.chunks import Download, chunks_for, discard_chunks, handle_of
from covey.wire.envelope import Signer, unseal
from covey.wire.fields import Blob, Ref
from covey.wire.messages import Chunk, Flag, Join, Message, Order, Report, Want, Welcome
from covey.wire.token import hash_password, join_proof, password_of
from covey.wire.topics import Lane, address_of, topic
from edge_agent.session.identity import Identity
from edge_agent.session.meter import Meter
from edge_agent.session.schedule import CallSchedule

_CHUNKS = "chunk/"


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


class _Enrolment(msgspec.Struct):
    enrolled_with: bytes = b""
    """The ticket and the name that it joined with. Given others, it joins again."""
    seq: int = 0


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
        self._identity, self._signer, self._job, self._records = identity, signer, job, records
        self.address = address_of(signer.public)
        self.schedule, self._meter = CallSchedule(chance), Meter(records, now)
        self._stored = records.get("session", _Enrolment) or _Enrolment()
        self._terms = identity.token.ticket.serial + identity.name.encode()
        self.enrolled = self._stored.enrolled_with == self._terms
        self._boot = chance.randbytes(4)
        self._order = Order(0, self._boot, 0)
        self._seen = self._last_want = 0
        self._delivery: _Delivery | None = None
        self._pinged = False
        self._said_link = (0, 0)
        self._effects: list[Publish | Notice] = []

    @property
    def inbox(self) -> str:
        """The one topic that the device subscribes to."""
        return self._topic(Lane.DOWN if self.enrolled else Lane.WELCOME)

    @property
    def fetching(self) -> bool:
        return self._delivery is not None

    @property
    def _download(self) -> Download | None:
        return self._delivery.current if self._delivery else None

    @property
    def wake_at(self) -> float:
        download = self._download if self.schedule.connected else None
        return min(self.schedule.wake_at, download.retry_at if download else math.inf)

    def drain(self) -> list[Publish | Notice]:
        effects, self._effects = self._effects, []
        return effects

    # Hearing.

    def take(self, event: LinkEvent, now: float) -> None:
        match event:
            case Received():
                self._meter.message(event.topic, event.payload, now)
                key, scheme = self._identity.token.key, self._signer.scheme
                with contextlib.suppress(GarbageError):  # Anyone on the broker can send that.
                    self._on_message(unseal(self.inbox, event.payload, key, scheme), now)
            case Connected():
                self.schedule.on_connected(now)
                if download := self._download:
                    download.ask_again()
            case Disconnected():
                self.schedule.on_disconnected(refused=event.refused)
                self._try_joining_again()
            case Overhead():
                self._meter.overhead(event, now)

    def _on_message(self, message: Message, now: float) -> None:
        match message:
            case Welcome(refusal=""):
                self.enrolled, self._stored.enrolled_with = True, self._terms
                self._records.put("session", self._stored)
                self.schedule.answered()
                self.schedule.on_disconnected()  # The shell connects again, to its own topic.
                self._effects.append(Notice("joined the fleet"))
            case Welcome():
                self._effects.append(Notice(f"the aggregator refuses: {message.refusal}", True))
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

    def _on_order(self, order: Order, now: float) -> None:
        self._stored.seq = max(self._stored.seq, order.heard)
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
            return
        self._order = order
        self.schedule.answered()
        if order.dismissal:
            self._effects.append(Notice(f"the aggregator refuses: {order.dismissal}", True))
        self._job.on_order(order)
        # A long download is finished before a newer one starts, or none might ever be.
        self._delivery = self._delivery or _Delivery(self._records, order)

    def fetch(self, now: float) -> None:
        """Ask for what the order's delivery lacks, or if it lacks nothing, hand it to the job."""
        self.schedule.advance(now)
        if (delivery := self._delivery) is None:
            return
        if download := delivery.current:
            if self.schedule.connected and download.due(now):
                self._say(download.want(self._next_seq(), now), now)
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
        if self._try_joining_again():
            self.schedule.on_disconnected()  # The shell connects again, to the other topic.
            return
        if self.schedule.calls == 3:
            text = "no answer yet; waiting for `covey serve` of this token's fleet"
            self._effects.append(Notice(text, True))
        self.schedule.called(now)
        if self.enrolled:
            self._report(now, hello=True)
            return
        me, key = self._identity, self._signer.public
        login = hash_password(password_of(me.secret)) if me.token.password else b""
        self._say(
            Join(me.name, key, me.token.ticket, join_proof(me.token.secret, key, me.name), login),
            now,
        )

    def _try_joining_again(self) -> bool:
        """Now and then, unanswered hellos give way to join requests; true if that has changed.

        An aggregator that was restored from a backup may not know the device. One that does
        know it welcomes it again, whatever has become of its token.
        """
        was_enrolled = self._stored.enrolled_with == self._terms
        enrolled, self.enrolled = self.enrolled, was_enrolled and self.schedule.calls % 12 < 10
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
            seq=self._next_seq(),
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
        name = self._topic(Lane.JOIN if isinstance(message, Join) else Lane.UP)
        payload = self._signer.seal(name, message)
        self._meter.message(name, payload, now, idle=idle)
        self._effects.append(Publish(name, payload))

    def _topic(self, lane: Lane) -> str:
        return topic(self._identity.token.fleet, self.address, lane)

    def _next_seq(self) -> int:
        self._stored.seq += 1
        self._records.put("session", self._stored)
        return self._stored.seq
