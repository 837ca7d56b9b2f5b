"""One device as an operator sees it: its state, the reason for that, and what it has cost."""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Sequence

import msgspec

from aggregator.fleet.roster import CLONED, ERASING, OUTDATED, REVOKED, Device
from aggregator.jobs.records import Participation
from aggregator.moments import moment
from aggregator.monitoring.live import figures, last_prediction
from covey.faults import SEE_LOG, Code, Fault
from covey.wire.cost import keepalive_advice

STATES = (
    "training",
    "ready",
    "asleep",
    "joining",
    "declined",
    "failing",
    "offline",
    "outdated",
    "cloned",
    "revoked",
)
OUTCOMES = "merged", "returned", "discarded", "rejected", "capped"
"""What can become of an update."""
_outcomes_of = operator.attrgetter(*OUTCOMES)
_UP, _DOWN = operator.itemgetter(0), operator.itemgetter(1)


class Traffic(msgspec.Struct, gc=False):
    """Bytes on the wire, beside what float32 would have taken."""

    up: int
    """With `down`: every MQTT packet, with its framing and acknowledgement."""
    down: int
    dense: int
    """4 bytes a weight, for each accepted update, and for each model that a device needs and
    lacks; and any trunk."""
    ratio: float | None
    """`dense / (up + down)`"""
    by_kind: dict[str, dict[str, int]]
    """`enrol`, `setup`, `trunk`, `update`, `query`, `weights` (orders to train, steps, snapshots),
    `release` (scores, installs), `masks`, `control` (hellos, receipts, heartbeats) and `link`
    (connects, subscriptions, pings)."""


class DeviceLive(msgspec.Struct, gc=False):
    """How its release does on the labels that came after that."""

    accuracy: float | None
    rmse: float | None
    windows: int


class PastFault(msgspec.Struct, gc=False):
    """Something that went wrong on a device, though it may since have passed."""

    time: str
    text: str


class DeviceStatus(msgspec.Struct, gc=False):
    """One device, as `covey status --json` gives it."""

    id: str
    state: str
    reason: str | None
    release: int | None
    last_contact: str
    windows: int | None
    """How many it has to train on. Under secure aggregation, 1 means some."""
    held_out: int | None
    tags: dict[str, str]
    updates: dict[str, int]
    """How many were `merged`, `returned` as late, `capped`, `rejected` or `discarded`."""
    traffic: Traffic
    billed: int
    """The device's estimate of its bytes in this budget period, when it last gave one."""
    drift: str | None
    gateway: bool
    """A gateway stands for a whole site."""
    version: str | None
    """Its Covey's."""
    last_prediction: str | None
    live: DeviceLive | None
    unknown_classes: dict[str, int]
    faults: list[PastFault]

    @property
    def attention(self) -> tuple[bool, bool, bool]:
        """Sorts first the devices that a person can do something for."""
        return self.state == "revoked", not self.reason, not self.drift


def traffic_of(devices: Sequence[Device], dense: int) -> Traffic:
    counts: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for device in devices:
        for kind, pair in device.traffic.items():
            counts[kind].append(pair)
    totals = {k: (sum(map(_UP, pairs)), sum(map(_DOWN, pairs))) for k, pairs in counts.items()}
    return _traffic(totals, dense)


def _traffic(counts: dict[str, tuple[int, int]], dense: int) -> Traffic:
    up, down = sum(map(_UP, counts.values())), sum(map(_DOWN, counts.values()))
    kinds = {kind: _both_ways(*pair) for kind, pair in counts.items()}
    dense += sum(counts.get("trunk", ()))
    return Traffic(up, down, dense, dense / (up + down) if dense else None, kinds)


@functools.lru_cache(1024)
def _both_ways(up: int, down: int) -> dict[str, int]:
    """Most devices have the same counts, so in a large fleet they share these."""
    return {"up": up, "down": down}


def _state_of(device: Device, part: Participation, chosen: set[str], job: int) -> tuple[str, str]:
    """The first state that applies, and what a person can do about it."""
    said = part.reported
    if device.revoked:
        return "revoked", ERASING if device.erasing else REVOKED
    if device.outdated:
        return "outdated", OUTDATED
    if device.cloned_until:
        return "cloned", CLONED
    if device.silent:
        return "offline", "it does not answer. Check its power, its link and its agent."
    if device.back_at == math.inf:
        return "offline", "its agent was stopped. Start it again."
    if said.lacks and said.release:
        return "declined", Fault(Code.LACKS_SENSOR, said.lacks).sentence
    if said.reason:
        return "declined", said.reason
    if device.short_of_bytes(job):
        account = device.account(job)
        return "declined", (
            f"it is near its byte budget: its next task needs {account.needs_bytes:,} bytes, and "
            f"{account.spare:,} are spare. Raise link.budget_mb or compression.ratio; "
            "bytes that it has spent come free again after a budget period."
        )
    if said.stopped:
        return "failing", part.fault
    if said.windows is None:
        return "joining", "it has not yet read its logs."
    if not said.windows[0]:
        return "declined", "it has no window to train on. Collect more data, or lower data.window."
    if part.left_out:
        return "failing", part.left_out
    trouble = (
        part.fault
        or device.conflict
        or "train.devices leaves it out of training." * part.passed_over
    )
    if said.refused:
        trouble = f"it did not install release {said.refused[0]}: {said.refused[1]}"
    if device.back_at is not None:
        return "asleep", trouble
    return "failing" if part.fault else "training" if device.address in chosen else "ready", trouble


def describe_device(
    device: Device, part: Participation, chosen: set[str], job: int, dense: int
) -> DeviceStatus:
    """`chosen` has the addresses of the devices that owe an update."""
    said, (state, reason) = part.reported, _state_of(device, part, chosen, job)
    stopped = (
        said.stopped and not device.revoked and f"its predictions have stopped: {said.stopped}"
    )
    pings = device.keepalive and (
        f"its link needs a ping every {device.keepalive} s. {keepalive_advice(device.keepalive)}"
    )
    for also in (stopped, device.conflict, *(() if device.revoked else (*said.notices, pings))):
        if also and also not in reason:
            reason = f"{reason} Also, {also}" if reason else also
    if reason.count(SEE_LOG) > 1:
        reason = f"{reason.replace(f' {SEE_LOG}', '')} {SEE_LOG}"
    live = (
        part.live_report if part.live_report and part.live_report.release == said.release else None
    )
    score = live.live.score if live and live.live.score.windows else None
    return DeviceStatus(
        device.name,
        state,
        reason or None,
        said.release or None,
        moment(device.last_contact),
        said.windows[0] if said.windows else None,
        said.windows[1] if said.windows else None,
        device.tags,
        dict(zip(OUTCOMES, _outcomes_of(part), strict=True)),
        _traffic(device.traffic, dense),
        device.usage.billed,
        said.drift or None,
        device.gateway,
        device.version or None,
        moment(predicted) if (predicted := last_prediction(part.live_report)) else None,
        DeviceLive(*figures(score, classifies=not score.loss), score.windows) if score else None,
        part.unknown,
        [PastFault(moment(at), text) for at, text in part.faults],
    )
