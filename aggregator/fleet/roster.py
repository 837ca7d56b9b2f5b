"""What the fleet knows of each device, and the read-only view of that which a job gets."""

import math
from collections.abc import Mapping
from typing import Protocol

import msgspec

from covey.sampling import Enrolled
from covey.state.records import Records
from covey.wire.messages import Receipt, Usage

REVOKED = "this device was revoked. To enrol it anew, empty its state folder."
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
    dropped: dict[str, int] = {}
    """Messages, by why they were not taken."""


class Device(msgspec.Struct, omit_defaults=True):
    """An enrolled device. Each group of fields is written by the one module that is named."""

    address: str
    name: str
    key: bytes
    ticket: bytes = b""
    gateway: bool = False

    # enrolment.py
    login: bytes = b""
    revoked: bool = False
    conflict: str = ""
    conflict_at: float = 0.0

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
    device_count: int = 1
    """How many devices it speaks for: more than one only if it is a gateway."""
    may_upload: bool = False
    receipt: Receipt | None = None
    """For its latest answer, so that a resent answer is judged once."""
    unacknowledged: bool = False

    # transport.py
    exchange_key: bytes = b""
    """Its X25519 key, from its join request."""
    usage: Usage = Usage()
    needs_bytes: int = 0
    """What its next order would cost, if its budget did not cover it."""

    # roster.py
    traffic: dict[str, tuple[int, int]] = {}
    """Bytes up and down, by kind of message."""

    def reachable(self, by: float) -> bool:
        """Whether it can be expected to hear an order by that time."""
        if self.revoked or self.silent or self.cloned_until:
            return False
        return self.back_at is None or self.back_at <= by

    @property
    def unsettled(self) -> Receipt | None:
        """The receipt that it has not been seen to get."""
        return self.receipt if self.unacknowledged else None

    @property
    def short_of_bytes(self) -> bool:
        return self.needs_bytes > (math.inf if self.usage.spare is None else self.usage.spare)


class DeviceView(Enrolled, Protocol):
    """What a job may know of a device."""

    @property
    def gateway(self) -> bool: ...

    @property
    def may_upload(self) -> bool: ...

    @property
    def revoked(self) -> bool: ...

    @property
    def silent(self) -> bool: ...

    @property
    def back_at(self) -> float | None: ...

    @property
    def short_of_bytes(self) -> bool: ...

    def reachable(self, by: float) -> bool: ...


class FleetView(Protocol):
    """What a job may know of its fleet."""

    @property
    def id(self) -> str: ...

    @property
    def devices(self) -> Mapping[str, DeviceView]:
        """By address."""

    @property
    def by_name(self) -> Mapping[str, DeviceView]:
        """Those that are not revoked."""

    @property
    def spent(self) -> int:
        """Bytes so far, both ways."""


class Roster:
    """Every device. Whoever changes one says so, and `flush` writes those to the records."""

    def __init__(self, id: str, records: Records) -> None:
        self.id, self._records = id, records
        self.devices = {each.address: each for each in records.each("device/", Device)}
        self.by_name = {each.name: each for each in self.devices.values() if not each.revoked}
        self.spent = sum(sum(map(sum, each.traffic.values())) for each in self.devices.values())
        self._changed: dict[str, Device] = {}

    def add(self, device: Device) -> None:
        self.devices[device.address] = self.by_name[device.name] = device
        self.changed(device)

    def free_name(self, name: str) -> Device:
        return self.by_name.pop(name)

    def changed(self, device: Device) -> None:
        self._changed[device.address] = device

    def count(self, device: Device, kind: str, up: int, down: int) -> None:
        before = device.traffic.get(kind, (0, 0))
        device.traffic[kind] = before[0] + up, before[1] + down
        self.spent += up + down
        self.changed(device)

    def flush(self) -> None:
        for address, device in self._changed.items():
            self._records.put(f"device/{address}", device)
        self._changed.clear()
