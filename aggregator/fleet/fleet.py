"""The fleet: it outlives its jobs, routes each event to one, and sends what they ask for.

    Received → intake → job.on_report, job.on_answer
    settle   → job.advance → dispatch → presence → transport → Publish

All that an event changed is saved in one `Save`, ahead of any message.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter

from msgspec.structs import replace

from aggregator.audit import write_audit
from aggregator.controls import (
    Apply,
    Cancel,
    Delegate,
    Forget,
    Issue,
    JobControl,
    Reply,
    Request,
    Retire,
    Revoke,
)
from aggregator.fleet.dispatch import Dispatch
from aggregator.fleet.enrolment import Enrolment
from aggregator.fleet.hosted import HostedJob, Timing, at_a_gateway
from aggregator.fleet.intake import Intake
from aggregator.fleet.job_list import ListedJob, find_job, job_records, write_job
from aggregator.fleet.keys import extend, moved_away, read_keys, stored_keys, write_keys
from aggregator.fleet.presence import Presence
from aggregator.fleet.roster import Device, FleetState, Roster
from aggregator.fleet.transfers import AnswerFetcher
from aggregator.fleet.transport import LoginsChanged, Transport
from covey.errors import InputError
from covey.events import (
    Clock,
    Connected,
    Disconnected,
    LinkEvent,
    LinkLimits,
    Notice,
    Publish,
    Received,
    Save,
    Tick,
)
from covey.operator_log import OperatorLog
from covey.state.records import Records
from covey.wire.cost import packet_advice
from covey.wire.envelope import ED25519, Ed25519, Signer
from covey.wire.token import REFERRED
from covey.wire.topics import Lane, fleet_of


@dataclass(frozen=True, slots=True)
class Rekeyed:
    """An effect: the online key has been replaced, so the core must start again."""


@dataclass(frozen=True, slots=True)
class MessageBatch:
    """An event: these messages came together, so the jobs advance and save once for them all."""

    messages: Sequence[Received]


FleetEvent = LinkEvent | MessageBatch | Tick | Request
FleetEffect = Save | Publish | Notice | LoginsChanged | Rekeyed
_DEADLINE = attrgetter("deadline")


class Fleet:
    """Owns the key, the devices' identities and presence, their budgets, and the audit log."""

    def __init__(
        self,
        secret: bytes,
        records: Records,
        clock: Clock,
        log: OperatorLog,
        scheme: Ed25519 = ED25519,
    ) -> None:
        self._records, self._clock, self._log = records, clock, log
        self.signer = Signer(secret, scheme)
        stored = records.get("fleet", FleetState)
        self.state = stored or FleetState(fleet_of(self.signer.public))
        self._secret, self.keys = secret, read_keys(records, self.signer.public)
        self._rekeyed: list[Rekeyed] = []
        self.roster = roster = Roster(self.state.id, records, self.signer)
        self.connected = False
        self.retired_jobs: Callable[[], Sequence[HostedJob]] = list
        """They have records of the devices too."""
        self.steer: Callable[[JobControl | Apply], Reply] = self.steer_job
        """Carries out a request about a job. Raises `InputError`."""
        self._jobs: dict[int, Dispatch] = {}
        self._transport = transport = Transport(roster, self.signer, self.keys)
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
            job,
            fetcher,
            self.roster,
            transport,
            presence,
            clock,
            self._changed,
            self._settled,
            self._lacks_a_job,
        )
        write_job(self._records, ListedJob(job.number, job.name))
        job.reviews.add_everyone()

    def drop(self, job: HostedJob) -> None:
        """Each device is told when it next reports the job."""
        self._jobs.pop(job.number).fetcher.abandon(self.roster.devices, lambda *_: None)
        job.save()
        if any(job.links()):
            self._transport.reload_logins()
        write_job(self._records, ListedJob(job.number, job.name, retired=True))
        self.ask_after_all()

    def ask_after_all(self) -> None:
        """Have every device report, as which jobs it should hold may have changed."""
        self._presence.ping_all()

    def _timing(self) -> Timing:
        """No job's short deadline may make a device seem silent to the others."""
        timings = [each.job.timing for each in self._jobs.values()]
        return max(timings, key=_DEADLINE) if timings else Timing()

    def links(self) -> set[tuple[str, str]]:
        """The addresses of each device that sends to another, and of that other."""
        return {link for each in self._jobs.values() for link in each.job.links()}

    @property
    def publish_rate(self) -> float | None:
        return self._timing().link.publish_rate

    @property
    def wake_at(self) -> float:
        if not self.connected:
            return math.inf
        jobs = [each.wake_at for each in self._jobs.values()]
        return min(self._enrolment.wake_at, self._presence.wake_at, *jobs)

    def take(self, event: FleetEvent) -> None:
        match event:
            case MessageBatch():
                for message in event.messages:
                    self._receive(message)
            case Received():
                self._receive(event)
            case Connected() if self.keys.moved_to:
                self._send_devices_on()
            case Tick():
                self._presence.tick()
            case Connected():
                self.connected = True
                limit = self._transport.packet_limit
                self._log.note("broker", ". ".join(packet_advice(limit)) if limit else "")
                self._check_key()
                self._intake.mark_outdated()
                self._presence.ping_all()
                for dispatch in self._jobs.values():
                    dispatch.job.on_connected()
                    dispatch.resume()
            case LinkLimits():
                self._transport.packet_limit = event.packet
            case Disconnected():
                self.connected = False  # No device is to blame for this, so the clocks stop.
            case Request():
                self._on_request(event)

    def _receive(self, message: Received) -> None:
        if self.keys.moved_to:
            self._intake.offer_chain(message)
        elif self._intake.receive(message) and self.state.key != self.keys.key:
            self.state.key = self.keys.key
            self._log.note("key", "")

    def _check_key(self) -> None:
        """It may have been replaced by hand, which can't be told from its file being lost."""
        if self.keys.version and self.keys != stored_keys(self._records):
            write_keys(self._records, self.keys)
        if self.keys.chain or not (self.state.key and self.roster.devices):
            self.state.key = self.keys.key
        text = (
            "aggregator.key is new, so each device needs a new token. If the file was lost, put "
            "it back from a backup"
        )
        self._log.note("key", text * (self.state.key != self.keys.key))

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
            if dispatch.job.take_links_changed():
                self._transport.reload_logins()
        self.roster.flush()
        self._records.put_if_changed("fleet", self.state)
        rekeyed, self._rekeyed = self._rekeyed, []
        return [*self._records.drain(), *self._log.drain(), *self._transport.drain(), *rekeyed]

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

    def _lacks_a_job(self, device: Device) -> bool:
        return any(each.is_new_to(device) for each in self._jobs.values())

    def _on_request(self, request: Request) -> None:
        control = request.control
        if isinstance(control, JobControl) and control.job is None:
            control = replace(control, job=find_job(self._records, None).name or None)
            request = replace(request, control=control)
        try:
            match control:
                case Delegate():
                    reply = self._delegate(control)
                case _ if self.keys.moved_to:
                    raise moved_away(self.keys)
                case Forget():
                    reply = self._forget(control.device)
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
        self._presence.ping(device)
        if device.ticket == REFERRED.serial:
            return f"{name} is revoked. `covey revoke` on the aggregator names its token, to cancel"
        return f"{name} is revoked, and the token that it joined with is cancelled"

    def _forget(self, name: str) -> Reply:
        remains: list[str] = []
        jobs = [*(each.job for each in self._jobs.values()), *self.retired_jobs()]
        if all(each.name != name for each in self.roster.devices.values()) and sum(
            job.forget_labels(name) for job in jobs
        ):
            return Reply(
                f"the labels of {name} are erased, though it is not enrolled here",
                facts={"remains": []},
            )
        for device in self._enrolment.forget(name):
            for job in jobs:
                job.on_revoked(device.address)
                remains += filter(None, [job.on_forgotten(device.address)])
                job.save()
            self._changed(device)
            self._presence.ping(device)
        done = f"{name} is forgotten: its records are erased, and it is told to erase its own"
        if name in self.roster.by_name:
            done = f"the revoked {done}. Its replacement stays, unless you run this again"
        return Reply(". ".join([done, *remains]), facts={"remains": remains})

    def _delegate(self, control: Delegate) -> Reply:
        if self.keys.moved_to and not control.again:
            raise moved_away(self.keys)
        # The root key can also replace an online key that has been lost.
        last = stored_keys(self._records) if control.link.root.follows != self.keys.key else None
        keys = extend(last or self.keys, control.link, self._secret, self.signer.scheme)
        self.keys, facts = keys, {"version": keys.version}
        write_keys(self._records, keys)
        if not keys.moved_to:
            self._rekeyed.append(Rekeyed())
            text = (
                f"the keys are at version {keys.version}. Each device takes them when it next "
                "calls. Join tokens made so far let no more devices in. Earlier backups lack the "
                "new key, so take another"
            )
            return Reply(text, facts=facts)
        self._transport.use_keys(keys)
        self._send_devices_on()
        return Reply(f"devices are sent on to {keys.moved_to}", facts=facts)

    def _send_devices_on(self) -> None:
        """No job runs here any more."""
        self.connected = False
        for device in self.roster.with_logins:
            self._transport.offer_chain(device.address, Lane.DOWN)
