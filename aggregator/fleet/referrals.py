"""Shares new devices among the fleet's intake workers.

A worker is a gateway with topics of its own. A device that asks to join is checked here, and is
then given a token for the worker that has been sent the fewest. Once let in, it stays there.
"""

import hmac

import msgspec
from msgspec.structs import replace

from aggregator.fleet.roster import Device, Roster
from covey.errors import InputError
from covey.state.records import Records
from covey.wire.messages import Join
from covey.wire.token import Token, decode_token, referred_secret


class Referred(msgspec.Struct, array_like=True):
    """Where the device of some name was sent."""

    worker: str
    address: str
    ticket: bytes


class Referrals:
    """Of each device's name it keeps only a hash."""

    def __init__(self, roster: Roster, records: Records) -> None:
        self._salt, self._roster, self._records = roster.id.encode(), roster, records
        self._workers = [each for each in roster.devices.values() if each.worker]

    @property
    def workers(self) -> list[Device]:
        return [each for each in self._workers if not each.revoked]

    def on_joined(self, device: Device) -> None:
        self._workers += [device] * device.worker

    def on_hello(self, device: Device, referral: str) -> None:
        device.referral = referral if device.worker and _read(referral) else ""

    def find(self, name: str) -> Referred | None:
        """None too if its worker has been revoked."""
        found = self._records.get(self._key(name), Referred) if self._workers else None
        return found if found and any(x.address == found.worker for x in self.workers) else None

    def refer(self, address: str, join: Join, now: float) -> str:
        """The device's token; empty while no worker can take it.

        A name always goes to the same worker, which refuses a second key under it. Only if the same
        key asks again, and its worker is silent, is it sent elsewhere.
        """
        ready = [each for each in self.workers if each.referral and each.reachable(now)]
        worker = min(ready, key=lambda each: (each.referred, each.name), default=None)
        before = self.find(join.name)
        first = self._roster.devices[before.worker] if before else None
        if before and (before.address != address or first in ready):
            worker = first
        if worker is None or (token := _read(worker.referral)) is None:
            return ""
        worker.referred += worker is not first
        self._roster.changed(worker)
        self._records.put(
            self._key(join.name), Referred(worker.address, address, join.ticket.serial)
        )
        return replace(token, secret=referred_secret(token.secret, join.key, join.name)).encode()

    def _key(self, name: str) -> str:
        return f"referred/{hmac.digest(self._salt, name.encode(), 'sha256')[:12].hex()}"


def _read(referral: str) -> Token | None:
    try:
        return decode_token(referral)
    except InputError:
        return None
