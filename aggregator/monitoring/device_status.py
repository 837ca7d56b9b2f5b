"""One device as an operator sees it: its state, the reason for that, and what it has cost."""

import functools
import math
import operator
import time
from collections import defaultdict
from collections.abc import Sequence

import msgspec

from aggregator.devices.roster import CLONED, REVOKED, Device

STATES = (
    "training",
    "ready",
    "asleep",
    "joining",
    "declined",
    "failing",
    "offline",
    "cloned",
    "revoked",
)
OUTCOMES = "merged", "returned", "discarded", "rejected", "capped"
"""What can become of an update."""
_outcomes_of = operator.attrgetter(*OUTCOMES)
_UP, _DOWN = operator.itemgetter(0), operator.itemgetter(1)


class Traffic(msgspec.Struct, gc=False):
    up: int
    down: int
    dense: int
    ratio: float | None
    by_kind: dict[str, dict[str, int]]


class DeviceStatus(msgspec.Struct, gc=False):
    id: str
    state: str
    reason: str | None
    release: int | None
    last_contact: str
    windows: int | None
    held_out: int | None
    tags: dict[str, str]
    updates: dict[str, int]
    traffic: Traffic
    billed: int
    """The device's estimate of its bytes in this budget period, when it last gave one."""
    drift: str | None
    gateway: bool
    version: str | None

    @property
    def attention(self) -> tuple[bool, bool, bool]:
        """Sorts first the devices that a person can do something for."""
        return self.state == "revoked", not self.reason, not self.drift


def traffic_of(devices: Sequence[Device]) -> Traffic:
    counts: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for device in devices:
        for kind, pair in device.traffic.items():
            counts[kind].append(pair)
    totals = {k: (sum(map(_UP, pairs)), sum(map(_DOWN, pairs))) for k, pairs in counts.items()}
    return _traffic(totals, sum(device.dense for device in devices))


def _traffic(counts: dict[str, tuple[int, int]], dense: int) -> Traffic:
    up, down = sum(map(_UP, counts.values())), sum(map(_DOWN, counts.values()))
    kinds = {kind: {"up": sent, "down": got} for kind, (sent, got) in counts.items()}
    return Traffic(up, down, dense, dense / (up + down) if dense else None, kinds)


def moment(seconds: float) -> str:
    return _whole_moment(round(seconds))


@functools.lru_cache(4096)  # A fleet's last contacts fall within one heartbeat.
def _whole_moment(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S+00:00", time.gmtime(seconds))


def _standing(device: Device, chosen: set[str]) -> tuple[str, str]:
    """The first state that applies, and what a person can do about it."""
    if device.revoked:
        return "revoked", REVOKED
    if device.cloned_until:
        return "cloned", CLONED
    if device.silent:
        return "offline", "it does not answer. Check its power, its link and its agent."
    if device.back_at == math.inf:
        return "offline", "its agent was stopped. Start it again."
    if device.reason:
        return "declined", device.reason
    if device.short_of_bytes:
        return "declined", (
            f"it is near its byte budget: its next task needs {device.needs_bytes:,} bytes, and "
            f"{device.usage.spare:,} are spare. Raise link.budget_mb or compression.ratio; "
            "bytes that it has spent come free again after a budget period."
        )
    if device.windows is None:
        return "joining", "it has not yet read its logs."
    if not device.windows[0]:
        return "declined", "it has no window to train on. Collect more data, or lower data.window."
    trouble = device.fault or device.conflict
    if device.refused:
        trouble = f"it did not install release {device.refused[0]}: {device.refused[1]}"
    if device.back_at is not None:
        return "asleep", trouble
    return (
        "failing" if device.fault else "training" if device.address in chosen else "ready",
        trouble,
    )


def describe_device(device: Device, chosen: set[str]) -> DeviceStatus:
    """`chosen` has the addresses of the devices that owe an update."""
    state, reason = _standing(device, chosen)
    if device.conflict and device.conflict not in reason:
        reason = f"{reason} Also, {device.conflict}"
    return DeviceStatus(
        device.name,
        state,
        reason or None,
        device.release or None,
        moment(device.last_contact),
        device.windows[0] if device.windows else None,
        device.windows[1] if device.windows else None,
        device.tags,
        dict(zip(OUTCOMES, _outcomes_of(device), strict=True)),
        _traffic(device.traffic, device.dense),
        device.usage.billed,
        device.drift or None,
        device.gateway,
        device.version or None,
    )
