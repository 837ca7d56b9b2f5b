"""The agent's core: events in, effects out, with no socket, clock, thread or file.

A device asks to join until it is welcomed, and says hello on each connection until an order
comes. After each event, `_advance` moves it towards what the latest order wants: fetch what is
missing, install the release, do the task. It reports whenever it has settled on something new.
"""

import contextlib
import math
import random

from covey.events import (
    Connected,
    Disconnected,
    LinkEvent,
    Notice,
    Overhead,
    Publish,
    Received,
    Save,
    Tick,
)
from covey.job.traffic import Link
from covey.state.records import Records, Store
from covey.wire.answers import Decline, Scores
from covey.wire.chunks import chunks_for
from covey.wire.envelope import GarbageError
from covey.wire.messages import Chunk, Order, Want, Welcome
from covey.wire.tasks import MaskingStep, Query, Score, Task, Train, weights_of
from edge_agent.core.answering import Answering, is_quick
from edge_agent.core.condition import Condition
from edge_agent.core.contact import Contact
from edge_agent.core.delivery import Delivery
from edge_agent.core.discretion import Discretion
from edge_agent.core.holdings import Holdings
from edge_agent.core.masking import Masking
from edge_agent.core.meter import Meter
from edge_agent.core.outbox import Outbox
from edge_agent.core.releases import Releases
from edge_agent.core.reporter import Reporter
from edge_agent.core.reviews import Reviews
from edge_agent.core.voice import Identity, Voice
from edge_agent.core.work import (
    Assess,
    Drift,
    Fit,
    Fitted,
    Hold,
    Installed,
    Leave,
    Measure,
    Measured,
    Outcome,
    Personalised,
    Surveyed,
    Work,
)

Event = LinkEvent | Tick | Outcome | Hold | Drift | Leave
Effect = Save | Publish | Notice | Work


class Agent:
    def __init__(
        self,
        identity: Identity,
        store: Store,
        chance: random.Random,
        now: float,
        survey_every: float = math.inf,
    ) -> None:
        self._records = Records(store)
        self._meter = Meter(self._records, now)
        self.voice = Voice(identity, self._records, self._meter)
        self.holdings = Holdings(self._records)
        self.outbox = Outbox(self._records)
        self.releases = Releases(self._records, self.holdings, identity.token.authority)
        self._reviews = Reviews(self.holdings, self.releases)
        self.contact = Contact(chance)
        self._discretion = Discretion(self.holdings, identity.least_group)
        self._condition = Condition(self.holdings, self._discretion, survey_every)
        masking = Masking(self._records, self.holdings, self.voice.signer, identity.token.fleet)
        self._answering = Answering(self.outbox, self.holdings, masking, self._discretion)
        if self._discretion.unmet and self.outbox.answer:
            self.outbox.put(None)  # It is from before the owner required masks.
        self._boot = chance.randbytes(4)
        parts = self.holdings, self.releases, self._condition, self._discretion
        self._reporter = Reporter(identity, self._boot, *parts)
        self._may_upload = identity.may_upload
        self._effects: list[Effect] = []
        self._order = Order(0, self._boot, 0)
        self._seen = self._last_want = 0
        self._task: Task | None = None
        self._delivery: Delivery | None = None
        self._working: Task | None = None
        self._must_report = False

    @property
    def link(self) -> Link:
        return self.holdings.job.link if self.holdings.job else Link()

    @property
    def wake_at(self) -> float:
        download = self._delivery.current if self._delivery and self.contact.connected else None
        times = self.releases.retry_at, self.contact.wake_at, self._condition.wake_at
        return min(*times, download.retry_at if download else math.inf)

    def handle(self, event: Event, now: float) -> list[Effect]:
        match event:
            case Received():
                self._meter.message(event.topic, event.payload, now)
                with contextlib.suppress(GarbageError):  # Anyone on the broker can send that.
                    self._on_message(event, now)
            case Connected():
                self.contact.connected, self.contact.call_at = True, now
                if self._delivery and (download := self._delivery.current):
                    download.ask_again()
            case Disconnected():
                self.contact.connected = False
                self.contact.calls += event.refused
                self.voice.unanswered(self.contact.calls)
            case Overhead():
                self._meter.overhead(event, now)
            case Hold():
                self._effects += self._condition.on_hold(event)
            case Drift():
                self._condition.drift = event.text[:1000]
            case Leave():
                self._hang_up(0, now)
            case Surveyed():
                self._effects += self._condition.on_surveyed(event, now)
            case Installed():
                self._effects.append(self.releases.on_installed(event, now))
            case Personalised():
                self._reviews.under_way = False
                self._effects += [Notice(event.verdict)] if event.verdict else []
            case Fitted() | Measured() | Scores() | Decline() if self._working:
                self._answered(self._working, self._answering.after_work(self._working, event))
        self._advance(now)
        effects = [*self._records.drain(), *self.voice.outgoing, *self._effects]
        self.voice.outgoing, self._effects = [], []
        return effects

    def _on_message(self, event: Received, now: float) -> None:
        message = self.voice.hear(event.payload)
        match message:
            case Welcome(refusal=""):
                self.voice.welcomed()
                self.contact.answered()
                self.contact.connected = False  # The shell connects again, to its own topic.
                self._effects.append(Notice("joined the fleet"))
            case Welcome():
                self._effects.append(Notice(f"the aggregator refuses: {message.refusal}", True))
            case Order():
                self._on_order(message, now)
            case Want() if message.seq > self._last_want:
                self._last_want = message.seq
                for chunk in chunks_for(message, self.outbox.payload(message.digest)):
                    self.voice.say(chunk, now)
            case Chunk() if self._delivery and (download := self._delivery.expects(message)):
                download.add(message, now)
                if not message.data:
                    self._delivery, self.contact.call_at = None, now

    def _on_order(self, order: Order, now: float) -> None:
        self.voice.skip_past(order.heard)
        if order.boot != self._boot or (order.ask and order.seq < self._seen):
            # The aggregator has not heard this run of the agent, or was restored from a backup.
            # It may also be a replay, so all that it earns is a hello.
            self.contact.recall(now)
            return
        if order.seq <= self._seen:
            return
        self._seen = order.seq
        if order.ask:
            self._must_report = True
            return
        self._order = order
        self.contact.answered()
        if order.dismissal:
            self._effects.append(Notice(f"the aggregator refuses: {order.dismissal}", True))
        if order.receipt:
            self.outbox.settle(order.receipt, self.holdings.codec)
        self._task = order.task
        self.releases.want(order.release)
        self._must_report |= self.outbox.answer is not None and order.task is not None
        # A long download is finished before a newer one starts, or none might ever be.
        self._delivery = self._delivery or Delivery(self._records, order)

    def _answered(self, task: Task, notices: list[Notice]) -> None:
        self._effects += notices
        self._working, self._must_report = None, True
        if self._task and self._task.task == task.task:
            self._task = None

    def _advance(self, now: float) -> None:
        self.contact.advance(now)
        if now >= self.releases.retry_at:
            self.releases.forget_refusal()
        self._receive(now)
        if isinstance(install := self.releases.next_install(), Installed):
            self._effects.append(self.releases.on_installed(install, now))
        elif install:
            self._effects.append(install)
        self._effects += self._condition.next_survey(now)
        self._start_task()
        free = not (self._working or self._condition.reason)
        self._effects += self._reviews.next(self._condition.summary if free else None, now)
        if self.contact.connected and now >= self.contact.call_at:
            self._call(now)
        elif self.contact.connected and self.voice.enrolled:
            self._speak(now)

    def _receive(self, now: float) -> None:
        delivery = self._delivery
        if delivery is None:
            return
        if download := delivery.current:
            if self.contact.connected and download.due(now):
                self.voice.say(download.want(self.voice.next_seq(), now), now)
            return
        order, holdings, self._delivery = delivery.order, self.holdings, None
        arrival = delivery.unload(holdings, self._condition)
        if arrival.fault:
            self._effects.append(Notice(f"{arrival.fault}; asking for a snapshot", True))
        self._reporter.astray = bool(arrival.fault) or (self._reporter.astray and not arrival.moved)
        if order.paths:
            wanted = [*self.releases.weights_in_use, self._order.keep, *weights_of(self._task)]
            holdings.keep_only([*wanted, *holdings.ids[-1:]])
        if not arrival.complete or order is not self._order:
            self.contact.call_at = now

    def _start_task(self) -> None:
        task, job, kit = self._task, self.holdings.job, self.holdings.kit
        if task is None or job is None or self._working or self._delivery or self.outbox.answer:
            return
        if objection := self._discretion.objection(task):
            self._answered(task, self._answering.refuse(task, objection))
            return
        if not isinstance(task, MaskingStep):
            hindered = self._condition.held if isinstance(task, Query) else self._condition.reason
            if hindered or self._condition.surveying:
                return
        if is_quick(task):
            self._answered(task, self._answering.at_once(task, self._condition.summary))
            return
        if kit is None or not set(weights_of(task)) <= set(self.holdings.ids):
            return
        assert not isinstance(task, MaskingStep)
        self._working, self._task = task, None
        held = [self.holdings.weights(each) for each in weights_of(task)]
        if isinstance(task, Train):
            self._effects.append(Fit(task, job, kit, held[0], self.outbox.memory()))
        elif isinstance(task, Score):
            self._effects.append(Assess(task, job, kit, held[0], held[1] if held[1:] else None))
        elif task.kind == "picks" and not self._may_upload:
            reason = "its owner has not given it --allow-upload"
            self._answered(task, self._answering.refuse(task, reason))
        else:
            memory = self.outbox.memory(task.kind)
            self._effects.append(Measure(task, job, kit, held[0] if held else None, memory))

    @property
    def _busy(self) -> bool:
        surveying = self._condition.surveying and (self._task or not self._condition.known)
        return bool(self._working or surveying or self._delivery or self.releases.installing)

    def _call(self, now: float) -> None:
        if self.voice.unanswered(self.contact.calls):
            self.contact.connected = False  # The shell connects again, to the other door.
            return
        if self.contact.calls == 3:
            text = "no answer yet; waiting for `covey serve` of this token's fleet"
            self._effects.append(Notice(text, True))
        self.contact.called(now)
        if self.voice.enrolled:
            self._report(now, hello=True)
        else:
            self.voice.ask_to_join(now)

    def _speak(self, now: float) -> None:
        contact = self.contact
        if self.outbox.answer and self.releases.installing and now < contact.heartbeat_at:
            return  # The install's report would carry the answer a second time.
        if self._must_report or (not self._busy and self._reporter.has_news):
            self._report(now)
        elif now >= contact.heartbeat_at:
            if contact.beat(now):
                self._report(now, idle=True)
        elif self._order.rest and contact.acknowledged and not (self._busy or self.outbox.answer):
            self._hang_up(contact.nap(self._order.rest), now)

    def _hang_up(self, seconds: int, now: float) -> None:
        if self.contact.connected and self.voice.enrolled:
            self._report(now, idle=True, away=seconds)
        self.contact.hang_up(seconds, now)

    def _report(
        self, now: float, *, hello: bool = False, idle: bool = False, away: int | None = None
    ) -> None:
        report = self._reporter.write(
            seq=self.voice.next_seq(),
            seen=max(self._seen, self._last_want),
            answer=self.outbox.answer,
            usage=self._meter.usage(self.link, now),
            hello=hello,
            idle=idle,
            busy=self._busy,
            away=away,
        )
        self.voice.say(report, now, idle=idle or (hello and not report.answer))
        self._must_report = False
        self.contact.heartbeat_at = now + self.link.heartbeat
