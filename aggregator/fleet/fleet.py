"""The fleet: it outlives its jobs, routes each event to one, and sends what they ask for.

    Received → intake → job.on_report, job.on_answer
    settle   → job.advance → dispatch → presence → transport → Publish

All that an event changed is saved in one `Save`, ahead of any message.
"""

import math
from collections.abc import Callable, Iterable

from aggregator.audit import write_audit
from aggregator.controls import Apply, Cancel, Issue, JobControl, Reply, Request, Retire, Revoke
from aggregator.fleet.dispatch import Dispatch
from aggregator.fleet.enrolment import Enrolment
from aggregator.fleet.hosted import HostedJob, Timing, at_a_gateway
from aggregator.fleet.intake import Intake
from aggregator.fleet.job_list import ListedJob, find_job, job_records, write_job
from aggregator.fleet.presence import Presence
from aggregator.fleet.roster import REVOKED, Device, FleetState, Roster
from aggregator.fleet.transfers import AnswerFetcher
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
        self.steer: Callable[[JobControl | Apply], Reply] = self.steer_job
        """Carries out a request about a job. Raises `InputError`."""
        self._jobs: dict[int, Dispatch] = {}
        self._transport = transport = Transport(roster, self.signer)
        self._enrolment = Enrolment(secret, roster, transport, records, clock, log)
        self._presence = Presence(roster, transport, clock, log, self._timing, self._changed)
        self._intake = Intake(
            self.state.dropped,
            roster,
            transport,
            self._enrolment,
            self._presence,
            self._jobs,
            self._changed,
            lambda: self.connected,
        )

    def host(self, job: HostedJob) -> None:
        transport, presence, clock = self._transport, self._presence, self._clock
        records = job_records(self._records, job.number)
        fetcher = AnswerFetcher(job.number, records, transport, presence, clock)
        self._jobs[job.number] = Dispatch(
            job, fetcher, self.roster, transport, presence, clock, self._changed, self._settled
        )
        write_job(self._records, ListedJob(job.number, job.name))
        job.reviews.add_everyone()

    def drop(self, job: HostedJob) -> None:
        """Each device is told when it next reports the job."""
        self._jobs.pop(job.number).fetcher.abandon(self.roster.devices, lambda *_: None)
        job.save()
        write_job(self._records, ListedJob(job.number, job.name, retired=True))
        self.ask_after_all()

    def ask_after_all(self) -> None:
        """Have every device report, as which jobs it should hold may have changed."""
        self._presence.ping_all()

    def _timing(self) -> Timing:
        """No job's short deadline may make a device seem silent to the others."""
        timings = [each.job.timing for each in self._jobs.values()]
        return max(timings, key=lambda each: each.deadline, default=Timing())

    @property
    def publish_rate(self) -> float | None:
        return self._timing().link.publish_rate

    @property
    def wake_at(self) -> float:
        if not self.connected:
            return math.inf
        jobs = [each.wake_at for each in self._jobs.values()]
        return min(self._enrolment.wake_at, self._presence.wake_at, *jobs)

    def look_ahead(self, events: Iterable[object]) -> None:
        """A shell may show a batch before it hands over each event, which makes them cheaper."""
        received = (each for each in events if isinstance(each, Received))
        for address, report in self._transport.open_batch(received):
            if report.answer and (dispatch := self._jobs.get(report.job)):
                dispatch.job.preview(address, report.answer)

    def take(self, event: LinkEvent | Tick | Request) -> None:
        match event:
            case Received():
                self._intake.receive(event)
            case Tick():
                self._presence.tick()
            case Connected():
                self.connected = True
                self._intake.mark_outdated()
                self._presence.ping_all()
                for dispatch in self._jobs.values():
                    dispatch.job.on_connected()
                    dispatch.resume()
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
        if self.connected:
            self._enrolment.advance()
            self._presence.advance()
        for dispatch in [*self._jobs.values()]:
            self._settle(dispatch)
        self.roster.flush()
        self._records.put_if_changed("fleet", self.state)
        return [*self._records.drain(), *self._log.drain(), *self._transport.drain()]

    def _settle(self, dispatch: Dispatch) -> None:
        job = dispatch.job
        while self.connected:
            more = job.advance()
            # Of all that a review does, only finding a device short of bytes concerns the
            # job, and that puts the device up for review again.
            dispatch.advance()
            if not more and not job.reviews:
                job.conclude(dispatch.delivered)
                break
        dispatch.fetcher.abandon(job.take_dismissed(), job.awaited)
        if self.connected:
            dispatch.fetcher.advance()
        job.save()

    def _changed(self, device: Device) -> None:
        """A device's standing may have changed, and with it what is worth waiting for."""
        self.roster.changed(device)
        for dispatch in self._jobs.values():
            if device.back_at is not None or not device.reachable(self._clock.now):
                dispatch.fetcher.pause(device)
            dispatch.job.on_changed(device.address)
        if not self._jobs:
            self._settled(device)

    def _settled(self, device: Device) -> None:
        if not any(device.address in each.behind for each in self._jobs.values()):
            self._presence.expect_heartbeat(device)

    def _on_request(self, request: Request) -> None:
        control = request.control
        try:
            match control:
                case Revoke():
                    reply = Reply(self._revoke(control.device))
                case Issue() | Cancel():
                    reply = Reply(self._enrolment.tickets.steer(control))
                case _:
                    reply = self.steer(control)
            self._log.notice(f"operator: {reply.text}")
        except InputError as error:
            reply = Reply(error.cause, error.fix)
        write_audit(self._records, request, reply, self._clock.now)
        self._records.delete(f"request/{request.id}")
        self._records.put(f"reply/{request.id}", reply)

    def steer_job(self, control: JobControl | Apply) -> Reply:
        if isinstance(control, Apply | Retire) or (self.state.authority and not self._jobs):
            raise at_a_gateway()
        return self.job_named(control.job).steer(control)

    def job_named(self, name: str | None) -> HostedJob:
        listed = find_job(self._records, name)
        if listed.retired:
            raise InputError(f"{listed.name} is retired", "`covey apply` brings a job back.")
        return self._jobs[listed.number].job

    def _revoke(self, name: str) -> str:
        device = self._enrolment.revoke(name)
        for dispatch in self._jobs.values():
            dispatch.job.on_revoked(device.address)
        self._changed(device)
        self._presence.ping(device, REVOKED)
        return f"{name} is revoked, and the token that it joined with is cancelled"
