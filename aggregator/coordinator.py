"""The aggregator's core: events in, effects out, with no socket, clock, thread or file.

Each event goes to the part that it concerns. Then the parts advance in turn: `Training` closes
and opens rounds, `Rollout` takes candidates to release, and `Dispatch` tells each device whatever
has changed for it. All that changed is saved in one `Save`, ahead of any message.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from aggregator.context import Compile, Context, Landed, LoginsChanged
from aggregator.devices.dispatch import Dispatch
from aggregator.devices.enrolment import Enrolment
from aggregator.devices.intake import Intake
from aggregator.devices.lines import Lines
from aggregator.devices.roster import REVOKED, Device
from aggregator.devices.screening import Screening
from aggregator.devices.uploads import Uploads
from aggregator.editing import apply_edit
from aggregator.queries.analytics import Analytics
from aggregator.queries.collecting import Collecting
from aggregator.releases.rollout import Rollout
from aggregator.rounds import bookkeeping
from aggregator.rounds.cohorts import Cohorts
from aggregator.rounds.training import Training
from aggregator.steering.audit import write_audit
from aggregator.steering.controls import Pause, Reply, Request, Resume, Revoke, Stats
from aggregator.steering.operations import pause, steer
from covey.codec import Vector
from covey.errors import InputError
from covey.events import Connected, Disconnected, LinkEvent, Notice, Publish, Received, Save, Tick
from covey.job import Job
from covey.job.conflicts.table import objection_to_gateways
from covey.state.records import Records, Store
from covey.wire import cost, topics
from covey.wire.envelope import GarbageError
from covey.wire.messages import Report
from covey.wire.setup import Kit
from covey.wire.tasks import Train


@dataclass(frozen=True, slots=True)
class Compiled:
    kit: Kit
    weights: Vector


@dataclass(frozen=True, slots=True)
class Edited:
    job: Job


Event = LinkEvent | Tick | Compiled | Edited | Request
Effect = Save | Publish | Notice | Compile | LoginsChanged | Landed


class Coordinator:
    def __init__(self, job: Job, secret: bytes, store: Store, now: float) -> None:
        records = Records(store)
        self.context = context = Context(records.get("job", Job) or job, secret, records, now)
        self.training = Training(context)
        self.rollout = Rollout(context)
        self.cohorts = Cohorts(context, self.training, self.rollout)
        self._analytics = Analytics(context)
        self._collecting = Collecting(context, self.rollout)
        self._uploads = Uploads(context)
        self._screening = Screening(context)
        self._enrolment = Enrolment(context, secret)
        self._lines = Lines(context, self._changed)
        self._dispatch = Dispatch(context, self.training, self.rollout, self._lines, self._changed)
        self._intake = Intake(context, self._lines, self._dispatch, self._uploads, self._changed)
        self._parts = (
            *(self.training, self.rollout, self.cohorts, self._analytics, self._collecting),
            *(self._enrolment, self._dispatch, self._lines, self._uploads),
        )
        self._connected = False
        records.put("job", context.job)
        self._edit(job)

    @property
    def done(self) -> bool:
        """The last round is merged, its candidate is decided, and devices in reach are served."""
        return self.context.facts.done

    @property
    def wake_at(self) -> float:
        return min([part.wake_at for part in self._parts]) if self._connected else math.inf

    def look_ahead(self, events: Iterable[object]) -> None:
        """A shell may show a batch before it hands over each event, which makes them cheaper."""
        self._screening.look_ahead([each for each in events if isinstance(each, Received)])

    def handle(self, event: Event, now: float) -> list[Effect]:
        context = self.context
        context.now, heads = now, self._heads()
        match event:
            case Received():
                try:
                    self._receive(event)
                except GarbageError:
                    context.facts.garbage += 1
            case Tick():
                self._lines.tick()
            case Connected():
                self._on_connected()
            case Disconnected():
                self._connected = False  # No device is to blame for this, so the clocks stop.
            case Compiled() if context.kit is None:
                self.training.begin(event.kit, event.weights)
            case Edited():
                self._edit(event.job)
            case Request():
                self._on_request(event)
        if self._connected:
            self._advance()
        if self._heads() != heads:
            context.keep_weights({*self._heads(), *self.rollout.catalogue.weights_kept()})
        self._uploads.abandon(context.dismissed)
        context.dismissed.clear()
        if self._connected:
            self._uploads.advance()
        context.roster.flush()
        context.save_if_changed("facts", context.facts)
        self.training.save()
        self.cohorts.save()
        self.rollout.save()
        effects, context.effects = context.effects, []
        return [*context.records.drain(), *effects]

    def _heads(self) -> tuple[bytes, bytes]:
        return self.training.progress.head, self.cohorts.training.progress.head

    def _receive(self, event: Received) -> None:
        context = self.context
        address, lane = topics.parse(event.topic)
        if lane == topics.Lane.JOIN:
            device, kind = self._enrolment.on_join(address, event.topic, event.payload), "enrol"
            if device is not None and not device.boots:
                self._lines.heard(device)
        elif (device := context.roster.devices.get(address)) and lane == topics.Lane.UP:
            message = self._screening.open(event, device)
            if isinstance(message, Report) and message.seq > device.heard:
                self._lines.reported(device)
            kind = self._intake.take(device, message)
        else:
            raise GarbageError("not from an enrolled device")
        if device is not None:
            size = cost.publish_bytes(event.topic, len(event.payload))
            context.roster.count(device, kind, size, cost.PUBACK_BYTES)

    def _on_connected(self) -> None:
        self._connected = True
        self.rollout.restart_clock()
        for poll in self.context.polls.values():
            poll.restart_clock()
        self._lines.roll_call()
        self._dispatch.resume()

    def _changed(self, device: Device) -> None:
        """A device's standing may have changed, and with it what is worth waiting for."""
        self.context.roster.changed(device)
        self.context.review([device.address])
        if device.back_at is not None or not device.reachable(self.context.now):
            self._uploads.pause(device)
        self.rollout.reconsider(device)
        for part in (self.training, self.cohorts.training, self.rollout):
            part.look_soon()
        for poll in self.context.polls_of.get(device.address, ()):
            poll.reconsider(device)

    def _advance(self) -> None:
        context, training, rollout = self.context, self.training, self.rollout
        self._enrolment.advance()
        self._lines.advance()
        while True:
            candidate = rollout.pipeline.serials, rollout.pipeline.current
            training.advance()
            rollout.advance()
            self.cohorts.advance()
            free = rollout.current is None and not self.cohorts.busy
            if free and rollout.is_due(training.progress.round):
                rollout.propose(training.progress.round, training.progress.head)
            rollout.advance()
            self._analytics.advance()
            self._collecting.advance()
            # Of all that a review does, only finding a device short of bytes concerns the
            # parts above, and that puts it up for review again.
            self._dispatch.advance()
            settled = candidate == (rollout.pipeline.serials, rollout.pipeline.current)
            if settled and not context.to_review:
                break
        busy = rollout.current or self.cohorts.busy or self._collecting.poll
        decided = training.finished and not busy
        done = decided and (context.facts.done or self._dispatch.settled)
        if done and not context.facts.done:
            context.notice("the job is done")
        context.facts.done = done

    def _edit(self, edited: Job) -> None:
        context, before = self.context, self.context.job
        job, refused = (edited, []) if context.kit is None else apply_edit(before, edited)
        context.note(
            "edit",
            f"the edit to {', '.join(refused)} was not applied: the model was built with the old "
            "value. Change it back, or start a new fleet with another --state folder."
            if refused
            else "",
        )
        if job == before:
            return
        context.job = job
        context.census.forget()
        context.records.put("job", job)
        context.notice("applied the edited job")
        context.facts.done &= self.training.finished
        self._dispatch.orders.rebrief()
        self.training.replan(before)
        for gateway in context.roster.gateways:
            gateway.reason = objection_to_gateways(job) or gateway.reason
            self._changed(gateway)
            self._lines.ping(gateway)
        context.review()

    def _on_request(self, request: Request) -> None:
        context, control = self.context, request.control
        try:
            if isinstance(control, Revoke):
                reply = Reply(self._revoke(control.device))
            elif isinstance(control, Stats):
                reply = Reply(self._analytics.ask(control))
            elif context.facts.authority:
                raise InputError(
                    "this is a gateway, which follows its aggregator", "Run that command there."
                )
            elif isinstance(control, Pause | Resume):
                reply = Reply(pause(control, context, self.training))
            else:
                reply = Reply(steer(control, self.rollout, self.training))
            context.notice(f"operator: {reply.text}")
        except InputError as error:
            reply = Reply(error.cause, error.fix)
        write_audit(context.records, request, reply, context.now)
        context.records.delete(f"request/{request.id}")
        context.records.put(f"reply/{request.id}", reply)

    def _revoke(self, name: str) -> str:
        device = self._enrolment.revoke(name)
        for poll in self.context.polls_of.get(device.address, ()):
            if poll.strike(device) and isinstance(poll.task, Train):
                bookkeeping.discard(self.context, [device])
        self._changed(device)
        self._lines.ping(device, REVOKED)
        return f"{name} is revoked, and the token that it joined with is cancelled"
