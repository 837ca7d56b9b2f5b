"""Who may join: a device that proves a live ticket, under a name that no other key holds."""

import hmac
import math

import msgspec

from aggregator.context import Context, LoginsChanged
from aggregator.devices.roster import REVOKED, Device
from covey.errors import InputError, did_you_mean
from covey.job.conflicts.table import objection_to_gateways
from covey.wire.envelope import GarbageError, peek, unseal
from covey.wire.messages import Join, Ticket, Welcome
from covey.wire.setup import pack_brief
from covey.wire.token import join_proof, ticket_secret
from covey.wire.topics import address_of

_NEW_TOKEN = "Get a new one with `covey token`."
_MAX_REFUSALS = 100
_ANSWER_EVERY = 1.0
# To learn one login, Mosquitto reads them all and checks every client's password again.
_RELOAD_SECONDS_A_DEVICE = 0.002


class _Uses(msgspec.Struct):
    count: int = 0
    cancelled: bool = False


class Enrolment:
    def __init__(self, context: Context, secret: bytes) -> None:
        self._context, self._secret = context, secret
        self._refusals = context.records.get("refusals", dict[str, str]) or {}
        self._answered: dict[str, float] = {}
        self._at_the_door: dict[str, None] = {}
        """Devices that are welcomed once the broker has been told their logins."""
        self._reload_at = context.now

    @property
    def wake_at(self) -> float:
        return self._reload_at if self._at_the_door else math.inf

    def advance(self) -> None:
        context, devices = self._context, self._context.roster.devices
        if self._at_the_door and context.now >= self._reload_at:
            self._reload_at = context.now + _RELOAD_SECONDS_A_DEVICE * len(devices)
            context.effects.append(LoginsChanged())
            for address in self._at_the_door:
                context.send(address, Welcome(REVOKED * devices[address].revoked), "enrol")
            self._at_the_door.clear()

    def on_join(self, address: str, topic: str, payload: bytes) -> Device | None:
        """The device, if it is in the fleet. A request with no real token is garbage."""
        join = peek(payload)
        if not isinstance(join, Join) or address_of(join.key) != address:
            raise GarbageError("not a join request")
        proof = join_proof(ticket_secret(self._secret, join.ticket), join.key, join.name)
        if not hmac.compare_digest(proof, join.proof):
            raise GarbageError("not this fleet's token")
        unseal(topic, payload, join.key)
        context = self._context
        if not self._may_answer(address):
            context.facts.throttled += 1
            return None
        device = context.roster.devices.get(address)
        refusal = self._objection(join, device)
        if join.trial:
            brief = b"" if refusal else pack_brief(context.job)
            context.send(address, Welcome(refusal, brief), "enrol")
            return None
        if refusal:
            self._remember(join.name, refusal)
        elif device is None:
            device = self._admit(address, join)
        if device and not refusal and join.login and join.login != device.login:
            device.login, self._at_the_door[address] = join.login, None
        if refusal or address not in self._at_the_door:
            context.send(address, Welcome(refusal), "enrol")
        return None if refusal else device

    def _may_answer(self, address: str) -> bool:
        now = self._context.now
        while self._answered and next(iter(self._answered.values())) <= now - _ANSWER_EVERY:
            del self._answered[next(iter(self._answered))]
        if address in self._answered:
            return False
        self._answered[address] = now
        return True

    def _uses(self, serial: bytes) -> _Uses:
        return self._context.records.get(f"ticket/{serial.hex()}", _Uses) or _Uses()

    def _objection(self, join: Join, known: Device | None) -> str:
        if known is not None and (known.revoked or known.name == join.name):
            return REVOKED * known.revoked  # Its welcome was lost, or it has a new token.
        if known is not None:
            return (
                f'its key is that of "{known.name}". Use that --id, or if this is a copy of that '
                "device's SD card, empty its state folder."
            )
        if objection := self._spent(join.ticket):
            return objection
        if join.ticket.gateway and (objection := objection_to_gateways(self._context.job)):
            return objection
        if not join.name.isprintable():
            return "the id has characters that can't be printed. Choose another with --id."
        if holder := self._context.roster.by_name.get(join.name):
            if not join.trial:
                holder.conflict = (
                    "a second key tried to join under this id. If it replaces this device, run "
                    "`covey revoke` on this one; otherwise give it another --id."
                )
                holder.conflict_at = self._context.now
                self._context.roster.changed(holder)
            return (
                f'another device is enrolled as "{join.name}". Choose another --id, or run '
                "`covey revoke` on the aggregator if this one replaces it."
            )
        return ""

    def _spent(self, ticket: Ticket) -> str:
        uses = self._uses(ticket.serial)
        if uses.cancelled:
            return f"the token was cancelled when a device that used it was revoked. {_NEW_TOKEN}"
        if 0 < ticket.expires < self._context.now:
            return f"the token has expired. {_NEW_TOKEN}"
        if 0 < ticket.uses <= uses.count:
            return f"the token is used up ({ticket.uses} allowed). {_NEW_TOKEN}"
        return ""

    def _admit(self, address: str, join: Join) -> Device:
        context, serial = self._context, join.ticket.serial
        context.records.put(f"ticket/{serial.hex()}", _Uses(self._uses(serial).count + 1))
        device = Device(address, join.name, join.key, serial, last_contact=context.now)
        device.gateway = join.ticket.gateway
        context.roster.add(device)
        context.notice(f"{join.name} joined")
        if self._refusals.pop(join.name, None):
            context.records.put("refusals", self._refusals)
        return device

    def _remember(self, name: str, refusal: str) -> None:
        name = name if name.isprintable() else repr(name)
        if self._refusals.get(name) != refusal:
            self._context.notice(f"refused {name}: {refusal}", warning=True)
            self._refusals = dict([*self._refusals.items(), (name, refusal)][-_MAX_REFUSALS:])
            self._context.records.put("refusals", self._refusals)

    def revoke(self, name: str) -> Device:
        """The device still has its token, so that is cancelled too."""
        context, roster = self._context, self._context.roster
        if name not in roster.by_name:
            raise InputError(
                f'no device is enrolled as "{name}"',
                f"`covey status` lists them.{did_you_mean(name, roster.by_name)}",
            )
        device = roster.by_name.pop(name)
        device.revoked, device.conflict = True, ""
        roster.changed(device)
        context.records.put(f"ticket/{device.ticket.hex()}", _Uses(cancelled=True))
        context.effects.append(LoginsChanged())
        return device
