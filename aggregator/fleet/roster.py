"""What the fleet knows of each device, and the read-only view of that which a job gets."""

from collections import Counter
from collections.abc import Mapping
from typing import Protocol

import msgspec

from covey.sampling import Enrolled
from covey.state.records import Records
from covey.wire.envelope import Signer
from covey.wire.messages import Receipt, Usage
from covey.wire.peers import Certificate

REVOKED = "this device was revoked. To enrol it anew, empty its state folder."
ERASING = "this device was forgotten. It erases its readings and models when it next calls."
OUTDATED = (
    "its agent needs upgrading, as it speaks an older protocol. It goes on serving its model, "
    "and once upgraded it needs no new token."
)
CLONED = (
    "two running agents share this device's key, as from one SD card image. "
    "Empty the state folder on one, and join it with its own --id."
)


class FleetState(msgspec.Struct):
    """The fleet's own record."""

    id: str
    authority: bytes = b""
    """Set only at a gateway: the key of the aggregator that it serves."""
    authority_root: bytes = b""
    authority_version: int = 0
    dropped: dict[str, int] = {}
    """Messages, by why they were not taken."""
    key: bytes = b""
    """The online key that devices are known to have."""


class Account(msgspec.Struct, omit_defaults=True, gc=False):
    """What the fleet keeps apart for each of a device's jobs."""

    # intake.py
    receipt: Receipt | None = None
    """For its latest answer, so that a resent answer is judged once."""
    unacknowledged: bool = False

    # transport.py
    spare: int | None = None
    """The bytes that its budget leaves for the job."""
    needs_bytes: int = 0
    """What its next order would cost, if those did not cover it."""

    # roster.py
    spent: int = 0
    """Bytes both ways. Those of no job in particular count with job 0."""

    @property
    def unsettled(self) -> Receipt | None:
        """The receipt that it has not been seen to get."""
        return self.receipt if self.unacknowledged else None


class Device(msgspec.Struct, omit_defaults=True):
    """An enrolled device. Each group of fields is written by the one module that is named."""

    address: str
    name: str
    key: bytes
    ticket: bytes = b""
    gateway: bool = False
    worker: bool = False

    # enrolment.py
    login: bytes = b""
    revoked: bool = False
    erasing: bool = False
    """It has been forgotten, and has not yet said that it erased what it holds."""
    erased: bool = False
    conflict: str = ""
    conflict_at: float = 0.0

    # referrals.py
    referral: str = ""
    """An intake worker's token."""
    referred: int = 0
    """How many devices have been sent to it."""

    # presence.py
    boots: list[bytes] = []
    """The agent's last few starts; the current one is last."""
    heard: int = 0
    sent: int = 0
    last_contact: float = 0.0
    silent: bool = False
    back_at: float | None = None
    """It hung up until then; infinity if it was stopped."""
    cloned_until: float = 0.0

    # intake.py
    outdated: bool = False
    """Its agent is not known to speak this protocol."""
    tags: dict[str, str] = {}
    version: str = ""
    may_upload: bool = False
    keepalive: int = 0
    """As its last report gave it."""

    # transport.py
    exchange_key: bytes = b""
    """Its X25519 key, from its join request."""
    keys: int = 0
    """The version of the fleet's keys under which it last spoke."""
    usage: Usage = Usage()

    # roster.py
    traffic: dict[str, tuple[int, int]] = {}
    """Bytes up and down, by kind of message."""
    accounts: dict[int, Account] = {}

    def account(self, job: int) -> Account:
        return self.accounts.get(job) or self.accounts.setdefault(job, Account())

    def reachable(self, by: float) -> bool:
        """Whether it can be expected to hear an order by that time."""
        if self.revoked or self.silent or self.cloned_until:
            return False
        return self.back_at is None or self.back_at <= by

    def short_of_bytes(self, job: int) -> bool:
        account = self.accounts.get(job)
        return bool(account and account.spare is not None and account.needs_bytes > account.spare)


class DeviceView(Enrolled, Protocol):
    """What a job may know of a device."""

    @property
    def gateway(self) -> bool: ...

    @property
    def worker(self) -> bool: ...

    @property
    def exchange_key(self) -> bytes: ...

    @property
    def may_upload(self) -> bool: ...

    @property
    def revoked(self) -> bool: ...

    @property
    def silent(self) -> bool: ...

    @property
    def back_at(self) -> float | None: ...

    def short_of_bytes(self, job: int) -> bool: ...

    def reachable(self, by: float) -> bool: ...


def refused_lately(refused_at: Mapping[str, float], now: float) -> list[str]:
    """In the last day."""
    return [name for name, at in refused_at.items() if now - at < 86400]


class FleetView(Protocol):
    """What a job may know of its fleet."""

    @property
    def id(self) -> str: ...

    @property
    def devices(self) -> Mapping[str, DeviceView]:
        """By address."""

    @property
    def spent(self) -> Mapping[int, int]:
        """Each job's bytes so far, both ways."""

    @property
    def refused_at(self) -> Mapping[str, float]:
        """When each of the last few names that could not join was refused."""

    def certify(self, address: str, job: int) -> Certificate:
        """By which other devices will know that this one trains the job."""


class Roster:
    """Every device. Whoever changes one says so, and `flush` writes those to the records."""

    def __init__(self, id: str, records: Records, signer: Signer) -> None:
        self.id, self._records, self._signer = id, records, signer
        self.devices = {each.address: each for each in records.each("device/", Device)}
        self.by_name = {each.name: each for each in self.devices.values() if not each.revoked}
        self.refused_at = records.get("refused at", dict[str, float]) or {}
        self.spent = Counter[int]()
        for device in self.devices.values():
            self.spent.update({job: each.spent for job, each in device.accounts.items()})
        self._changed: dict[str, Device] = {}

    def certify(self, address: str, job: int) -> Certificate:
        unsigned = Certificate(self.devices[address].key, self.devices[address].exchange_key)
        signature = self._signer.sign(unsigned.signed(self.id, job))
        return msgspec.structs.replace(unsigned, signature=signature)

    def add(self, device: Device) -> None:
        self.devices[device.address] = self.by_name[device.name] = device
        self.changed(device)

    def free_name(self, name: str) -> Device:
        return self.by_name.pop(name)

    def erase(self, device: Device) -> None:
        """Only its key stays, so that it is never let in again."""
        blank = Device(device.address, "", device.key, revoked=True, erased=True)
        for field in set(Device.__struct_fields__) - {"traffic", "accounts"}:
            setattr(device, field, getattr(blank, field))
        self.changed(device)

    @property
    def with_logins(self) -> list[Device]:
        """One that is forgotten keeps its login until it has been told."""
        return [each for each in self.devices.values() if not each.revoked or each.erasing]

    def changed(self, device: Device) -> None:
        self._changed[device.address] = device

    def count(self, device: Device, kind: str, up: int, down: int, job: int = 0) -> None:
        before = device.traffic.get(kind, (0, 0))
        device.traffic[kind] = before[0] + up, before[1] + down
        device.account(job).spent += up + down
        self.spent[job] += up + down
        self.changed(device)

    def flush(self) -> None:
        for address, device in self._changed.items():
            self._records.put(f"device/{address}", device)
        self._changed.clear()
