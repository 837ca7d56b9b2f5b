"""Who may join: a device that proves a live ticket, under a name that no other key holds."""

import hmac
import math
from dataclasses import dataclass

import msgspec

from aggregator.fleet.hosted import HostedJob
from aggregator.fleet.roster import REVOKED, Device, Roster
from aggregator.fleet.transport import Transport
from covey.errors import GarbageError, InputError, did_you_mean
from covey.events import Clock, Received
from covey.operator_log import OperatorLog
from covey.state.records import Records
from covey.wire.envelope import peek
from covey.wire.messages import Join, Ticket, Welcome
from covey.wire.token import join_proof, ticket_secret
from covey.wire.topics import address_of

_NEW_TOKEN = "Get a new one with `covey token`."
_MAX_REFUSALS = 100
_ANSWER_EVERY = 1.0
# To learn one login, Mosquitto reads them all and checks every client's password again.
_RELOAD_SECONDS_A_DEVICE = 0.002
_CONFLICT_SECONDS = 3600.0  # A refused device asks again more often than this.


class _Uses(msgspec.Struct):
    count: int = 0
    cancelled: bool = False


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
        """Raises `GarbageError` unless it is a request with a real token."""
        join = peek(event.payload)
        if not isinstance(join, Join) or address_of(join.key) != address:
            raise GarbageError("not a join request")
        proof = join_proof(ticket_secret(self._secret, join.ticket), join.key, join.name)
        if not hmac.compare_digest(proof, join.proof):
            raise GarbageError("not this fleet's token")
        self._transport.open(event, join.key)
        return join

    def may_answer(self, address: str) -> bool:
        now = self._clock.now
        while self._answered and next(iter(self._answered.values())) <= now - _ANSWER_EVERY:
            del self._answered[next(iter(self._answered))]
        if address in self._answered:
            return False
        self._answered[address] = now
        return True

    def on_join(self, address: str, join: Join, job: HostedJob) -> Device | None:
        """The device, if it is in the fleet."""
        device = self._roster.devices.get(address)
        refusal = self._objection(join, device, job)
        if join.trial:
            welcome = Welcome(refusal, b"" if refusal else job.device_settings)
            self._transport.send(address, welcome, "enrol")
            return None
        if refusal:
            self._remember(join.name, refusal)
        elif device is None:
            job.on_joined(device := self._admit(address, join))
        if device and not refusal and join.login and join.login != device.login:
            device.login, self._awaiting_login[address] = join.login, None
        if refusal or address not in self._awaiting_login:
            self._transport.send(address, Welcome(refusal), "enrol")
        return None if refusal else device

    def on_report(self, device: Device) -> None:
        if self._clock.now > device.conflict_at + _CONFLICT_SECONDS:
            device.conflict = ""

    def _uses(self, serial: bytes) -> _Uses:
        return self._records.get(f"ticket/{serial.hex()}", _Uses) or _Uses()

    def _objection(self, join: Join, known: Device | None, job: HostedJob) -> str:
        if known is not None and (known.revoked or known.name == join.name):
            return REVOKED * known.revoked  # Its welcome was lost, or it has a new token.
        if known is not None:
            return (
                f'its key is that of "{known.name}". Use that --id, or if this is a copy of that '
                "device's SD card, empty its state folder."
            )
        if objection := self._spent(join.ticket) or job.gateway_objection * join.ticket.gateway:
            return objection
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
                "`covey revoke` on the aggregator if this one replaces it."
            )
        return ""

    def _spent(self, ticket: Ticket) -> str:
        uses = self._uses(ticket.serial)
        if uses.cancelled:
            return f"the token was cancelled when a device that used it was revoked. {_NEW_TOKEN}"
        if 0 < ticket.expires < self._clock.now:
            return f"the token has expired. {_NEW_TOKEN}"
        if 0 < ticket.uses <= uses.count:
            return f"the token is used up ({ticket.uses} allowed). {_NEW_TOKEN}"
        return ""

    def _admit(self, address: str, join: Join) -> Device:
        serial = join.ticket.serial
        self._records.put(f"ticket/{serial.hex()}", _Uses(self._uses(serial).count + 1))
        device = Device(address, join.name, join.key, serial, join.ticket.gateway)
        self._roster.add(device)
        self._log.notice(f"{join.name} joined")
        if self._refusals.pop(join.name, None):
            self._records.put("refusals", self._refusals)
        return device

    def _remember(self, name: str, refusal: str) -> None:
        name = name if name.isprintable() else repr(name)
        if self._refusals.get(name) != refusal:
            self._log.notice(f"refused {name}: {refusal}", warning=True)
            self._refusals = dict([*self._refusals.items(), (name, refusal)][-_MAX_REFUSALS:])
            self._records.put("refusals", self._refusals)

    def revoke(self, name: str) -> Device:
        """The device still has its token, so that is cancelled too."""
        if name not in self._roster.by_name:
            raise InputError(
                f'no device is enrolled as "{name}"',
                f"`covey status` lists them.{did_you_mean(name, self._roster.by_name)}",
            )
        device = self._roster.free_name(name)
        device.revoked, device.conflict = True, ""
        self._records.put(f"ticket/{device.ticket.hex()}", _Uses(cancelled=True))
        self._transport.reload_logins()
        return device
