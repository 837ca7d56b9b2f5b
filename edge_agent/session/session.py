"""How a device speaks to its aggregator: sealed, numbered and metered.

A device asks to join until it is welcomed, and says hello on each connection until an order comes.
It fetches an order's large parts, hands the order to its job, and reports whenever a job has
settled on something new. Each job has its own reports, hellos included.
"""

import contextlib
import math
import random
from dataclasses import dataclass
from typing import TypeVar

from msgspec.structs import replace

from covey.errors import GarbageError
from covey.events import (
    Connected,
    Disconnected,
    Failure,
    KeysShown,
    LinkEvent,
    LinkFailed,
    LinkLimits,
    Notice,
    Overhead,
    Publish,
    Received,
)
from covey.state.records import Records
from covey.version import VERSION
from covey.wire.chunks import Download, chunks_for, discard_chunks, handle_of
from covey.wire.envelope import Signer
from covey.wire.messages import Chunk, Flag, Message, Order, Want, Welcome
from covey.wire.topics import Lane
from edge_agent.session.carried import Delivery, SessionJobs
from edge_agent.session.enrolment import DeviceEnrolment
from edge_agent.session.identity import Identity
from edge_agent.session.meter import Meter
from edge_agent.session.retries import Retries
from edge_agent.session.schedule import CallSchedule
from edge_agent.session.trust import DeviceTrust

_WORTH_SAYING = 60.0
T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Forgotten:
    """An effect: the fleet has forgotten the device, which must stop, and erase what it holds."""


class Session:
    """Owns the device's key, its enrolment, its sequence numbers and its meter."""

    def __init__(
        self,
        identity: Identity,
        trust: DeviceTrust,
        signer: Signer,
        jobs: SessionJobs,
        records: Records,
        chance: random.Random,
        now: float,
    ) -> None:
        self._identity, self._jobs, self._records = identity, jobs, records
        self.enrolment = DeviceEnrolment(identity, trust, signer, records)
        self._trust = trust
        self.address = self.enrolment.address
        self.own_token = ""
        """An intake worker's token, for its aggregator to pass on."""
        self.schedule, self._meter = CallSchedule(chance), Meter(records, now)
        self._retries = Retries(identity, self._meter, records, chance, now)
        self._boot = chance.randbytes(4)
        self._last_order: dict[int, int] = {}
        """The number of each job's."""
        self._rests: dict[int, int] = {}
        """For how long that lets it hang up."""
        self._unanswered: set[int] = set()
        """The jobs whose hello has brought no order yet."""
        self._seen = self._last_want = 0
        self._deliveries: dict[int, Delivery] = {}
        self._pinged: set[int] = set()
        """The jobs that owe a ping a report."""
        self._heard_from: set[int] = set()
        """The jobs that have reported since the heartbeat was last put off."""
        self._said_link, self._keys_shown = (0, 0), False
        self._effects: list[Publish | Notice | Forgotten] = []
        if wait := self._retries.held_for(now):
            self._back_off(wait, "the fleet did not let this device in before it restarted", now)

    @property
    def enrolled(self) -> bool:
        """Whether it speaks on its own topics, rather than asks to join."""
        return self.enrolment.welcomed and not self._retries.rejoining

    @property
    def unanswered_calls(self) -> int:
        return self._retries.calls

    @property
    def inbox(self) -> str:
        """The one topic that the device subscribes to."""
        return self.enrolment.topic(self._lane)

    @property
    def _lane(self) -> Lane:
        return Lane.DOWN if self.enrolled else Lane.WELCOME

    def is_fetching(self, job: int) -> bool:
        return job in self._deliveries

    @property
    def _downloads(self) -> dict[int, Download]:
        return {job: now for job, each in self._deliveries.items() if (now := each.current)}

    @property
    def wake_at(self) -> float:
        at = min(self.schedule.wake_at, self._retries.wake_at)
        if self._deliveries and self.schedule.connected:
            return min([at, *(each.retry_at for each in self._downloads.values())])
        return at

    def drain(self) -> list[Publish | Notice | Forgotten]:
        effects, self._effects = self._effects, []
        return effects

    # Hearing.

    def take(self, event: LinkEvent, now: float) -> None:
        match event:
            case Received():
                job = 0
                with contextlib.suppress(GarbageError):  # Anyone on the broker can send that.
                    job = self._on_message(self.enrolment.open(self._lane, event.payload), now)
                self._meter.message(event.topic, event.payload, now, job)
            case KeysShown():
                with contextlib.suppress(GarbageError):
                    self._keys_shown = self.enrolment.follow(event.chain)
            case LinkFailed() if self._keys_shown:  # It was for the old pin.
                self._keys_shown = False
            case Connected():
                self.schedule.on_connected(now)
                for download in self._downloads.values():
                    download.ask_again()
            case Disconnected():
                self.schedule.on_disconnected()
            case LinkFailed() if self.schedule.awake:
                self._fail(event.how, event.cause, now)
            case LinkLimits():
                self._meter.limits = event
            case Overhead():
                self._meter.overhead(event, now)

    def _on_message(self, message: Message | None, now: float) -> int:
        """Returns the job that it was about."""
        match message:
            case Welcome(erase=True) | Order(erase=True):
                self._effects.append(Forgotten())
                self.schedule.hang_up(0, now)
            case None:  # It has a new key to speak with.
                self.schedule.call_now(now)
            case Welcome() if message.referral:
                self.enrolment.take_referral(message.referral)
                self.schedule.on_disconnected()  # The shell connects again, to the worker.
            case Welcome(refusal="", settings=b""):
                self._on_welcome(now)
            case Welcome() if message.refusal:
                self._on_refusal(message.refusal, now)
            case Order():
                self._on_order(message, now)
                return message.job
            case Want() if message.seq > self._last_want:
                return self._on_want(message, now)
            case Chunk():
                return self._on_chunk(message, now)
        return 0

    def _on_want(self, want: Want, now: float) -> int:
        self._last_want = want.seq
        held = ((job, run.payload(want.digest)) for job, run in self._jobs.runs.items())
        job, payload = next((each for each in held if each[1] is not None), (0, None))
        for chunk in chunks_for(want, payload):
            self._say(chunk, now, job)
        return job

    def _on_chunk(self, chunk: Chunk, now: float) -> int:
        for job, download in self._downloads.items():
            if handle_of(download.ref) == chunk.digest:
                download.add(chunk, now)
                if not chunk.data:
                    del self._deliveries[job]
                    self.schedule.call_now(now)
                return job
        return 0

    def _on_welcome(self, now: float) -> None:
        if self.enrolment.welcomed:
            self._retries.welcomed_again()
        else:
            self._retries.answered(now)
        if self.enrolment.on_welcome():
            self._effects.append(Notice("joined the fleet"))
        self.schedule.on_disconnected()  # The shell connects again, to its own topic.

    def _on_refusal(self, reason: str, now: float) -> None:
        self._effects.append(Notice(f"the aggregator refuses: {reason}", True))
        if self.schedule.awake:
            self._fail(Failure.REFUSED, "the aggregator has refused this device", now)

    def _fail(self, how: Failure, cause: str, now: float) -> None:
        wait = self._retries.after_failure(how, self._jobs.link, now)
        self._change_lane_if_due()
        self._back_off(wait, "" if how is Failure.UNREACHED else cause, now)

    def _back_off(self, wait: float, cause: str, now: float) -> None:
        self.schedule.back_off(wait, now)
        if cause and wait >= _WORTH_SAYING:
            text = f"{cause}. To save data, the next try is in {wait / 60:.0f} min"
            self._effects.append(Notice(f"{text}, or at once if started with a new token.", True))

    def _on_order(self, order: Order, now: float) -> None:
        if self.enrolment.skip_to(order.heard):
            text = "this device's records are a copy, or have lost their newest part; it catches up"
            self._effects.append(Notice(text, True))
        if order.boot != self._boot or (order.ask and order.seq < self._seen):
            # The aggregator has not heard this run of the agent, or was restored from a backup.
            # It may also be a replay, so all that it earns is a hello.
            self.schedule.recall(now)
            return
        if order.seq <= self._seen:
            return
        self._seen = order.seq
        if order.ask:
            self._pinged = set(self._jobs.runs)
            if not self.schedule.acknowledged:  # Its next hello may be hours away.
                self.schedule.recall(now)
            return
        if order.dismissal and order.rest:
            self._on_refusal(order.dismissal, now)
            return
        self._unanswered -= self._unanswered.copy() if order.dismissal else {order.job}
        if not self._unanswered & self._jobs.runs.keys():
            self.schedule.answered()
        self._retries.answered(now)
        self._trust.on_answered()
        if order.dismissal:
            self._effects.append(Notice(f"the aggregator refuses: {order.dismissal}", True))
            return
        self._last_order[order.job], self._rests[order.job] = order.seq, order.rest
        self._jobs.on_order(order)
        if order.drop:
            self._deliveries.pop(order.job, None)
        elif order.job not in self._deliveries:
            # A long download is finished before a newer one starts, or none might ever be.
            self._deliveries[order.job] = Delivery(self._records, order)

    def fetch(self, now: float) -> None:
        """Ask for what each delivery lacks, or if it lacks nothing, hand it to its job."""
        self.schedule.advance(now)
        self._retries.advance(now)
        for job, delivery in [*self._deliveries.items()]:
            if download := delivery.current:
                if self.schedule.connected and download.due(now):
                    self._say(download.want(self.enrolment.next_seq(), now), now, job)
                continue
            del self._deliveries[job]
            complete = self._jobs.runs[job].on_delivery(delivery.order, delivery.content)
            if delivery.downloads:
                discard_chunks(self._records, delivery.prefix)
            if not complete or delivery.order.seq != self._last_order[job]:
                self.schedule.call_now(now)

    # Speaking.

    def pass_on(self, effects: list[T], now: float) -> list[T]:
        """Sends the jobs' messages to other devices, and returns their other effects."""
        if not effects:
            return effects
        for effect in effects:
            if isinstance(effect, Publish) and self.schedule.connected and self.enrolled:
                self._publish(effect, now, None)
        return [each for each in effects if not isinstance(each, Publish)]

    def speak(self, now: float) -> None:
        schedule, runs = self.schedule, self._jobs.runs
        if schedule.connected and now >= schedule.call_at:
            self._call(now)
            return
        if not (schedule.connected and self.enrolled):
            return
        beat_is_due = now >= schedule.heartbeat_at
        # An install's report would carry the answer a second time.
        free = [n for n, run in runs.items() if beat_is_due or not (run.answer and run.installing)]
        due = [job for job in free if job in self._pinged or self._has_news(job)]
        for job in due:
            self._report(job, now)
        if now >= schedule.heartbeat_at:
            for job in [each for each in free if each not in due] if schedule.beat(now) else ():
                self._report(job, now, idle=True)
        elif not due and schedule.acknowledged and (rest := min(map(self._rest, runs))):
            self.hang_up(schedule.nap(rest), now)

    def _is_busy(self, job: int) -> bool:
        return job in self._deliveries or self._jobs.runs[job].busy

    def _has_news(self, job: int) -> bool:
        run = self._jobs.runs[job]
        return run.has_fresh_answer or (not self._is_busy(job) and run.has_news)

    def _rest(self, job: int) -> int:
        rest, link = self._rests.get(job), self._jobs.link
        if rest is None or not (rest or self._meter.must_hang_up(link)):
            return 0
        at_work = self._is_busy(job) or self._jobs.runs[job].answer
        return 0 if at_work else rest or link.heartbeat

    def hang_up(self, seconds: int, now: float) -> None:
        """For so long, or if 0, until further notice."""
        if self.schedule.connected and self.enrolled:
            for job in self._jobs.runs:
                self._report(job, now, idle=True, away=seconds)
        self.schedule.hang_up(seconds, now)

    def _call(self, now: float) -> None:
        retries, link = self._retries, self._jobs.link
        if self._change_lane_if_due():
            self.schedule.on_disconnected()  # The shell connects again, to the other topic.
            return
        if retries.calls == 3:
            text = "no answer yet; waiting for `covey serve` of this token's fleet and this version"
            self._effects.append(Notice(text, True))
        if self.enrolled:
            self._unanswered = set(self._jobs.runs)
            for job, run in self._jobs.runs.items():
                run.on_hello()
                self._report(job, now, hello=True)
        else:
            self._publish(self.enrolment.request(), now, None)
        listening = self.enrolled and retries.may_listen(link, now)
        wait = retries.after_call(link, now, listening=listening)
        self.schedule.called(wait, now, listening=listening)

    def _change_lane_if_due(self) -> bool:
        enrolled = self.enrolled
        if self.enrolment.gives_up_referral():
            return True
        if self.enrolment.welcomed:
            self._retries.change_lane_if_due()
        return enrolled != self.enrolled

    def _report(
        self,
        job: int,
        now: float,
        *,
        hello: bool = False,
        idle: bool = False,
        away: int | None = None,
    ) -> None:
        me, jobs, report = self._identity, self._jobs, self._jobs.runs[job].report()
        usage = self._meter.usage(jobs.link, now, job, jobs.sharing)
        counted, self._said_link = self._said_link, (usage.link_up, usage.link_down)
        with_usage = hello or idle or counted != self._said_link or usage.spare is not None
        flags = Flag.HELLO * hello + Flag.BUSY * self._is_busy(job)
        report = replace(
            report,
            seq=self.enrolment.next_seq(),
            boot=self._boot,
            seen=max(self._seen, self._last_want),
            flags=report.flags + flags + Flag.MAY_UPLOAD * me.may_upload,
            usage=usage if with_usage else None,
            tags=me.tags if hello and me.tags else None,
            away=away,
            version=VERSION if hello else "",
            job=job,
            others=tuple(each for each in jobs.runs if each != job),
            keepalive=self._meter.limits.keepalive,
            referral=self.own_token if hello else "",
        )
        self._say(report, now, None if idle or (hello and not report.answer) else job)
        self._pinged.discard(job)
        self._heard_from.add(job)
        # A busy job must not put off the heartbeat of a quiet one.
        if self._heard_from >= jobs.runs.keys() or self.schedule.heartbeat_at == math.inf:
            self._heard_from.clear()
            self.schedule.reported(now + jobs.link.heartbeat)

    def _say(self, message: Message, now: float, job: int | None) -> None:
        self._publish(self.enrolment.seal(message), now, job)

    def _publish(self, message: Publish, now: float, job: int | None) -> None:
        self._meter.message(message.topic, message.payload, now, job)
        self._effects.append(message)
