"""What the aggregator knows of each device."""

import math

import msgspec

from covey.state.records import Records
from covey.wire.messages import Receipt, Usage
from covey.wire.tasks import Query, Score, Task

REVOKED = "this device was revoked. To enrol it anew, empty its state folder."
CLONED = (
    "two running agents share this device's key, as from one SD card image. "
    "Empty the state folder on one, and join it with its own --id."
)


class Device(msgspec.Struct, omit_defaults=True):
    address: str
    name: str
    key: bytes
    ticket: bytes = b""
    login: bytes = b""
    revoked: bool = False
    gateway: bool = False

    # The conversation.
    boots: list[bytes] = []
    """The agent's last few starts; the current one is last."""
    heard: int = 0
    sent: int = 0
    last_contact: float = 0.0
    silent: bool = False
    back_at: float | None = None
    """It hung up until then; infinity if it was stopped."""
    cloned_until: float = 0.0
    receipt: Receipt | None = None
    """For its latest answer, so that a resent answer is judged once."""
    unacknowledged: bool = False

    # From its last report.
    tags: dict[str, str] = {}
    version: str = ""
    setup: bytes = b""
    weights: bytes = b""
    release: int = 0
    windows: tuple[int, int] | None = None
    heads: int = 1
    """How many devices it speaks for: more than one only if it is a gateway."""
    astray: bool = False
    queries_only: bool = False
    may_upload: bool = False
    reason: str = ""
    drift: str = ""
    refused: tuple[int, str] | None = None
    usage: Usage = Usage()

    # Its record.
    fault: str = ""
    """What went wrong with its last task."""
    conflict: str = ""
    conflict_at: float = 0.0
    needs_bytes: int = 0
    """What its next task would cost, if its budget did not cover it."""
    last_round: int = 0
    last_chance: int = 0
    """The last turn at which it answered, or was waited for until the deadline."""
    merged: int = 0
    returned: int = 0
    discarded: int = 0
    rejected: int = 0
    capped: int = 0
    agreement: tuple[float, float] = (0.0, 0.0)
    """What the consensus rule remembers of it."""
    traffic: dict[str, tuple[int, int]] = {}
    """Bytes up and down, by kind of message."""
    dense: int = 0
    needed: list[bytes] = []
    """Models that it was sent for, which `dense` counts once it holds them."""
    counted: list[bytes] = []

    def reachable(self, by: float) -> bool:
        """Whether it can be expected to hear an order by that time."""
        if self.revoked or self.silent or self.cloned_until:
            return False
        return self.back_at is None or self.back_at <= by

    @property
    def unsettled(self) -> Receipt | None:
        """The receipt that it has not been seen to get."""
        return self.receipt if self.unacknowledged else None

    def refuses(self, release: int) -> bool:
        return self.refused is not None and self.refused[0] == release

    @property
    def short_of_bytes(self) -> bool:
        return self.needs_bytes > (math.inf if self.usage.spare is None else self.usage.spare)

    def can_work(self, by: float, *, scoring: bool = False) -> bool:
        has_data = self.windows is not None and self.windows[scoring] > 0
        return has_data and not self.reason and not self.short_of_bytes and self.reachable(by)

    def can_answer(self, by: float) -> bool:
        """A query needs no labels."""
        free = self.queries_only or (self.windows is not None and not self.reason)
        return free and not self.short_of_bytes and self.reachable(by)

    def can_do(self, task: Task, by: float) -> bool:
        if isinstance(task, Query):
            return self.can_answer(by)
        return self.can_work(by, scoring=isinstance(task, Score))


class Roster:
    def __init__(self, records: Records) -> None:
        self._records = records
        self.devices = {
            key.removeprefix("device/"): records.need(key, Device)
            for key in records.names("device/")
        }
        self.by_name = {each.name: each for each in self.devices.values() if not each.revoked}
        self.gateways = [each for each in self.devices.values() if each.gateway]
        self.spent = sum(sum(map(sum, each.traffic.values())) for each in self.devices.values())
        self.dense = sum(each.dense for each in self.devices.values())
        self._changed: dict[str, Device] = {}
        self.uncounted: dict[str, Device] = {}
        """Those that have changed since the census last looked."""

    def add(self, device: Device) -> None:
        self.devices[device.address] = self.by_name[device.name] = device
        self.gateways += [device] * device.gateway
        self.changed(device)

    def changed(self, device: Device) -> None:
        self._changed[device.address] = self.uncounted[device.address] = device

    def count(self, device: Device, kind: str, up: int, down: int) -> None:
        before = device.traffic.get(kind, (0, 0))
        device.traffic[kind] = before[0] + up, before[1] + down
        self.spent += up + down
        self.changed(device)

    def count_dense(self, device: Device, size: int) -> None:
        device.dense += size
        self.dense += size
        self.changed(device)

    def flush(self) -> None:
        for address, device in self._changed.items():
            self._records.put(f"device/{address}", device)
        self._changed.clear()
