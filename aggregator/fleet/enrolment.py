"""Who may join: a device that proves a live ticket, under a name that no other key holds."""

import hmac
import math
from collections.abc import Sequence
from dataclasses import dataclass

from aggregator.fleet import outdated
from aggregator.fleet.hosted import HostedJob
from aggregator.fleet.referrals import Referrals
from aggregator.fleet.roster import REVOKED, Device, Roster
from aggregator.fleet.transport import Transport
from aggregator.tickets import Tickets
from covey.errors import GarbageError, InputError, did_you_mean
from covey.events import Clock, Received
from covey.operator_log import OperatorLog
from covey.state.records import Records
from covey.wire.messages import Join, Report, Welcome
from covey.wire.token import REFERRED, join_proof, referred_secret, ticket_secret

_MAX_REFUSALS = 100
_ANSWER_EVERY = 1.0
_NOTE_EVERY = 3600.0
# To learn one login, Mosquitto reads them all and checks every client's password again.
_RELOAD_SECONDS_A_DEVICE = 0.002
_CONFLICT_SECONDS = 86400.0  # A refused device asks again more often than this.


@dataclass(eq=False)
class Enrolment:
    """Admits, refuses and revokes devices."""

    _secret: bytes
    _roster: Roster
    _transport: Transport
    _records: Records
    _clock: Clock
    _log: OperatorLog

    def __post_init__(self) -> None:
        self.tickets = Tickets(self._secret, self._records)
        self.referrals = Referrals(self._roster, self._records)
        self._refusals = self._records.get("refusals", dict[str, str]) or {}
        self._answered: dict[str, float] = {}
        self._awaiting_login: dict[str, None] = {}
        """Devices that are welcomed once the broker has been told their logins."""
        self._reload_at = self._clock.now

    @property
    def wake_at(self) -> float:
        return self._reload_at if self._awaiting_login else math.inf

    def advance(self) -> None:
        now, devices = self._clock.now, self._roster.devices
        if self._awaiting_login and now >= self._reload_at:
            self._reload_at = now + _RELOAD_SECONDS_A_DEVICE * len(devices)
            self._transport.reload_logins()
            for address in self._awaiting_login:
                self._transport.send(address, Welcome(REVOKED * devices[address].revoked), "enrol")
            self._awaiting_login.clear()

    def read_join(self, address: str, event: Received) -> Join:
        """Raises `GarbageError` unless it is from an enrolled key, or has a real token."""
        join = self._transport.open_join(event)
        if address in self._roster.devices and not outdated.is_outdated(event):
            return join  # Its token may be from before a rotation.
        secret = ticket_secret(self._secret, join.ticket)
        if join.ticket == REFERRED:
            secret = referred_secret(secret, join.key, join.name)
        if not hmac.compare_digest(join_proof(secret, join.key, join.name), join.proof):
            raise GarbageError("not this fleet's token")
        return join

    def may_answer(self, address: str) -> bool:
        now = self._clock.now
        while self._answered and next(iter(self._answered.values())) <= now - _ANSWER_EVERY:
            del self._answered[next(iter(self._answered))]
        if address in self._answered:
            return False
        self._answered[address] = now
        return True

    def on_join(self, address: str, join: Join, jobs: Sequence[HostedJob]) -> Device | None:
        """The device, if it is in the fleet."""
        device = self._roster.devices.get(address)
        refusal = self._objection(address, join, device, jobs)
        if join.trial:
            welcome = Welcome(refusal, jobs[0].device_settings if jobs and not refusal else b"")
            self._transport.send(address, welcome, "enrol")
            return None
        if device and (device.erasing or device.erased):
            self._transport.send(address, Welcome(refusal, erase=not join.erased), "enrol")
            if join.erased and device.erasing:
                self._log.notice(f"{device.name} has erased its readings and models")
                self._roster.erase(device)
                self._transport.reload_logins()
            return None
        if refusal and not (device and device.revoked):  # Status shows that one already.
            self.remember(join.name, refusal)
        elif device is None and self.referrals.workers and not join.ticket.gateway:
            self._refer(address, join)
            return None
        elif device is None and not refusal:
            device = self._admit(address, join)
            for job in jobs:
                job.on_joined(device)
        if device and not refusal and join.login and join.login != device.login:
            device.login, self._awaiting_login[address] = join.login, None
        if refusal or address not in self._awaiting_login:
            self._transport.send(address, Welcome(refusal), "enrol")
        return None if refusal else device

    def _was_referred(self, address: str, join: Join) -> bool:
        """And it asks again, as its welcome was lost."""
        found = self.referrals.find(join.name)
        return found is not None and found.address == address

    def _refer(self, address: str, join: Join) -> None:
        again = self._was_referred(address, join)
        if token := self.referrals.refer(address, join, self._clock.now):
            if not again:
                self.tickets.use(join.ticket)
            self._pardon(join.name)
            self._transport.send(address, Welcome(referral=token), "enrol")

    def on_report(self, device: Device, report: Report) -> None:
        if report.referral:
            self.referrals.on_hello(device, report.referral)
        if self._clock.now > device.conflict_at + _CONFLICT_SECONDS:
            device.conflict = ""

    def _objection(
        self, address: str, join: Join, known: Device | None, jobs: Sequence[HostedJob]
    ) -> str:
        if known is not None and (known.revoked or known.name == join.name):
            return REVOKED * known.revoked  # Its welcome was lost, or it has a new token.
        if known is not None:
            return (
                f'its key is that of "{known.name}". Use that --id, or if this is a copy of that '
                "device's SD card, empty its state folder."
            )
        checked = join.ticket == REFERRED or self._was_referred(address, join)
        if not checked and (spent := self.tickets.objection(join.ticket, self._clock.now)):
            return spent
        if join.ticket.gateway and jobs and all(job.gateway_objection for job in jobs):
            return jobs[0].gateway_objection
        if not join.name.isprintable():
            return "the id has characters that can't be printed. Choose another with --id."
        if holder := self._roster.by_name.get(join.name):
            if not join.trial:
                holder.conflict = (
                    "a second key tried to join under this id. If it replaces this device, run "
                    "`covey revoke` on this one; otherwise give it another --id."
                )
                holder.conflict_at = self._clock.now
                self._roster.changed(holder)
            return (
                f'another device is enrolled as "{join.name}". Choose another --id, or run '
                "`covey revoke` where it is enrolled if this one replaces it."
            )
        return ""

    def _admit(self, address: str, join: Join) -> Device:
        ticket = join.ticket
        if ticket != REFERRED:
            self.tickets.use(ticket)
        device = Device(address, join.name, join.key, ticket.serial, ticket.gateway, ticket.worker)
        self._roster.add(device)
        self.referrals.on_joined(device)
        self._log.notice(f"{join.name} joined")
        self._pardon(join.name)
        return device

    def remember(self, name: str, refusal: str) -> None:
        """For `covey status`, which lists the last devices that were refused."""
        name = name if name.isprintable() else repr(name)
        if self._refusals.get(name) != refusal:
            self._log.notice(f"refused {name}: {refusal}", warning=True)
            self._refusals = dict([*self._refusals.items(), (name, refusal)][-_MAX_REFUSALS:])
        if self._clock.now > self._roster.refused_at.get(name, -math.inf) + _NOTE_EVERY:
            self._roster.refused_at[name] = self._clock.now
        self._save_refusals()

    def _pardon(self, name: str) -> None:
        if self._refusals.pop(name, None):
            self._save_refusals()

    def _save_refusals(self) -> None:
        roster = self._roster
        roster.refused_at = {k: at for k, at in roster.refused_at.items() if k in self._refusals}
        self._records.put_if_changed("refusals", self._refusals)
        self._records.put_if_changed("refused at", roster.refused_at)

    def revoke(self, name: str) -> Device:
        """The device still has its token, so that is cancelled too."""
        if name not in self._roster.by_name:
            self._check_not_referred(name)
            raise InputError(
                f'no device is enrolled as "{name}"',
                f"`covey status` lists them.{did_you_mean(name, self._roster.by_name)}",
            )
        device = self._roster.free_name(name)
        device.revoked, device.conflict = True, ""
        if device.ticket != REFERRED.serial:
            self.tickets.cancel(device.ticket.hex())
        self._transport.reload_logins()
        return device

    def _check_not_referred(self, name: str) -> None:
        if found := self.referrals.find(name):
            raise InputError(
                f"{name} was sent to the intake worker {self._roster.devices[found.worker].name}",
                "Run this command on that worker's state folder, and here, "
                f"`covey token --cancel {found.ticket.hex()}`.",
            )

    def forget(self, name: str) -> list[Device]:
        """Those that were revoked under that name, which come before one that has replaced them."""
        enrolled, everyone = self._roster.by_name.get(name), self._roster.devices.values()
        if enrolled and enrolled.gateway:
            raise InputError(
                f"{name} is a gateway, and only it knows the devices at its site",
                "Run `covey forget` for each of them there, and `covey revoke` for it here.",
            )
        earlier = [x for x in everyone if x.name == name and x.revoked and not x.erased]
        if not (enrolled or earlier) and any(x.gateway for x in everyone):
            self._check_not_referred(name)
            raise InputError(
                f'no device is enrolled as "{name}"',
                "If it is behind a gateway, run `covey forget` there.",
            )
        found = [x for x in earlier if not (enrolled and x.erasing)] or [self.revoke(name)]
        for device in found:
            device.erasing = True
        self._pardon(name)
        self._transport.reload_logins()
        return found
