"""The fleet: it outlives its jobs, routes each event to the job, and sends what the job asks for.

    Received → intake → job.on_report, job.on_answer
    settle   → job.advance → dispatch → presence → transport → Publish

All that an event changed is saved in one `Save`, ahead of any message.
"""

import math
from collections.abc import Iterable

from aggregator.controls import Cancel, Issue, Reply, Request, Revoke, write_audit
from aggregator.fleet.dispatch import Dispatch
from aggregator.fleet.enrolment import Enrolment
from aggregator.fleet.hosted import HostedJob
from aggregator.fleet.intake import Intake
from aggregator.fleet.presence import Presence
from aggregator.fleet.roster import REVOKED, Device, FleetState, Roster
from aggregator.fleet.transfers import AnswerFetcher, ObjectCache
from aggregator.fleet.transport import LoginsChanged, Transport
from covey.errors import InputError
from covey.events import (
    Clock,
    Connected,
    Disconnected,
    LinkEvent,
    Notice,
    Publish,
    Received,
    Save,
    Tick,
)
from covey.operator_log import OperatorLog
from covey.state.records import Records
from covey.wire.envelope import ED25519, Ed25519, Signer
from covey.wire.topics import fleet_of

FleetEffect = Save | Publish | Notice | LoginsChanged


class Fleet:
    """Owns the key, the devices' identities and presence, their budgets, and the audit log."""

    def __init__(
        self,
        secret: bytes,
        records: Records,
        clock: Clock,
        log: OperatorLog,
        scheme: Ed25519 = ED25519,
        authority: bytes = b"",
    ) -> None:
        """`authority` is for a gateway. It changes if the aggregator's key is replaced."""
        self._records, self._clock, self._log = records, clock, log
        self.signer = Signer(secret, scheme)
        stored = records.get("fleet", FleetState)
        self.state = stored or FleetState(fleet_of(self.signer.public))
        self.state.authority = authority or self.state.authority
        self.roster = roster = Roster(self.state.id, records)
        self.connected = False
        self._job = HostedJob()
        self._transport = transport = Transport(roster, self.signer)
        self._enrolment = Enrolment(secret, roster, transport, records, clock, log)
        self._presence = presence = Presence(
            roster, transport, clock, log, lambda: self._job.timing, self._changed
        )
        cache = ObjectCache(clock)
        self._fetcher = AnswerFetcher(records, transport, presence, clock)
        self._dispatch = Dispatch(roster, transport, presence, cache, clock, self._changed)
        self._intake = Intake(
            self.state.dropped,
            roster,
            transport,
            self._enrolment,
            presence,
            self._dispatch,
            cache,
            self._fetcher,
            self._changed,
        )

    def host(self, job: HostedJob) -> None:
        self._job = job

    @property
    def publish_rate(self) -> float | None:
        return self._job.timing.link.publish_rate

    @property
    def wake_at(self) -> float:
        parts = self._job, self._enrolment, self._dispatch, self._presence, self._fetcher
        return min([part.wake_at for part in parts]) if self.connected else math.inf

    def look_ahead(self, events: Iterable[object]) -> None:
        """A shell may show a batch before it hands over each event, which makes them cheaper."""
        received = (each for each in events if isinstance(each, Received))
        for address, answer in self._transport.open_batch(received):
            self._job.preview(address, answer)

    def take(self, event: LinkEvent | Tick | Request) -> None:
        match event:
            case Received():
                self._intake.receive(event, self._job)
            case Tick():
                self._presence.tick()
            case Connected():
                self.connected = True
                self._intake.mark_outdated()
                self._presence.ping_all()
                self._job.on_connected()
                self._dispatch.resume(self._job)
            case Disconnected():
                self.connected = False  # No device is to blame for this, so the clocks stop.
            case Request():
                self._on_request(event)

    def on_edited(self) -> None:
        """Whether a gateway can serve the job may have changed, and its report will say."""
        for gateway in [each for each in self.roster.devices.values() if each.gateway]:
            self._changed(gateway)
            self._presence.ping(gateway)

    def settle(self) -> list[FleetEffect]:
        """After each event: do all that is due, and return the effects, with the `Save` first."""
        job = self._job
        if self.connected:
            self._enrolment.advance()
            self._presence.advance()
            while True:
                more = job.advance()
                # Of all that a review does, only finding a device short of bytes concerns the
                # job, and that puts the device up for review again.
                self._dispatch.advance(job)
                if not more and not job.reviews:
                    break
            job.conclude(self._dispatch.delivered)
        self._fetcher.abandon(job.take_dismissed(), job.awaited)
        if self.connected:
            self._fetcher.advance()
        job.save()
        self.roster.flush()
        self._records.put_if_changed("fleet", self.state)
        return [*self._records.drain(), *self._log.drain(), *self._transport.drain()]

    def _changed(self, device: Device) -> None:
        """A device's standing may have changed, and with it what is worth waiting for."""
        self.roster.changed(device)
        if device.back_at is not None or not device.reachable(self._clock.now):
            self._fetcher.pause(device)
        self._job.on_changed(device.address)

    def _on_request(self, request: Request) -> None:
        control = request.control
        try:
            match control:
                case Revoke():
                    text = self._revoke(control.device)
                case Issue() | Cancel():
                    text = self._enrolment.tickets.steer(control)
                case _:
                    text = self._job.steer(control)
            self._log.notice(f"operator: {text}")
            reply = Reply(text)
        except InputError as error:
            reply = Reply(error.cause, error.fix)
        write_audit(self._records, request, reply, self._clock.now)
        self._records.delete(f"request/{request.id}")
        self._records.put(f"reply/{request.id}", reply)

    def _revoke(self, name: str) -> str:
        device = self._enrolment.revoke(name)
        self._job.on_revoked(device.address)
        self._changed(device)
        self._presence.ping(device, REVOKED)
        return f"{name} is revoked, and the token that it joined with is cancelled"
