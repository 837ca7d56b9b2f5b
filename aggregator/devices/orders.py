"""Writes a device's order: what it should hold and do, and the cheapest way to what it lacks."""

from dataclasses import dataclass

from msgspec.structs import replace

from aggregator.context import Context
from aggregator.devices.roster import Device
from aggregator.devices.shelf import Shelf
from aggregator.rounds.history import Route
from covey.wire import cost
from covey.wire.chunks import size_of
from covey.wire.messages import Order, Path, Release, split_ids
from covey.wire.setup import SETUP_ID_BYTES, pack_brief, setup_id
from covey.wire.tasks import MaskingStep, Query, Task, Train, masking_bytes, room_for, weights_of

_NEEDS_KEPT = 4


@dataclass(frozen=True, slots=True)
class Lack:
    """How a device differs from what it should be."""

    brief: bytes | None = None
    task: Task | None = None
    release: Release | None = None

    def __bool__(self) -> bool:
        return bool(self.brief or self.task or self.release)

    def goes_beyond(self, other: "Lack") -> bool:
        """Having done a part of its order is no reason to tell a device the rest again."""
        pairs = (self.brief, other.brief), (self.task, other.task), (self.release, other.release)
        return any(new is not None and new != old for new, old in pairs)

    @property
    def weights(self) -> list[bytes]:
        """What it needs for this, oldest first."""
        needed = weights_of(self.task)
        wanted = [*needed[1:], self.release.weights if self.release else b"", *needed[:1]]
        return list(dict.fromkeys(filter(None, wanted)))


class Orders:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.shelf = Shelf()
        self.brief = self.brief_id = self._kit_id = b""
        self.rebrief()

    def rebrief(self) -> None:
        self.brief = pack_brief(self._context.job)
        self.brief_id = setup_id(self.brief)

    def is_briefed(self, setup: bytes) -> bool:
        return setup[:SETUP_ID_BYTES] == self.brief_id

    def write(self, device: Device, lack: Lack, keep: bytes, rest: int) -> Order:
        context, now = self._context, self._context.now
        kit = None
        if context.kit and (lack.weights or lack.task):
            self._kit_id = self._kit_id or setup_id(context.packed_kit)
            if device.setup[SETUP_ID_BYTES:] != self._kit_id:
                kit = self.shelf.offer("kit", lambda: context.packed_kit, now)
        return Order(
            seq=device.sent + 1,
            boot=device.boots[-1],
            heard=device.heard,
            receipt=device.unsettled,
            task=lack.task,
            paths=tuple(map(self._path, self._routes(device, lack.weights, keep))),
            keep=keep,
            release=self._signed(lack.release) if device.gateway else lack.release,
            rest=rest,
            brief=self.shelf.offer(self.brief_id, lambda: self.brief, now) if lack.brief else None,
            kit=kit,
        )

    def _signed(self, release: Release | None) -> Release | None:
        """An order's signature ends at the gateway, so the release gets one of its own."""
        if release is None or release.signature or not release.number:
            return release
        return replace(release, signature=self._context.signer.sign(release.signed))

    def _routes(self, device: Device, targets: list[bytes], keep: bytes) -> list[Route]:
        history, held = self._context.history, set(split_ids(device.weights))
        routes: list[Route] = []
        for target in targets:
            if target in held:
                continue
            route = history.route(target, held, self._context.codec.lossless_bytes)
            if device.astray:
                route = Route(target, None)
            elif keep in route.through[:-1]:
                # It passes the candidate on the way, so it keeps it and never has to go back.
                split = route.through.index(keep) + 1
                routes.append(Route(keep, route.base, route.through[:split]))
                route = Route(target, keep, route.through[split:])
                held.add(keep)
            routes.append(route)
            held.add(target)
        return routes

    def _path(self, route: Route) -> Path:
        context = self._context
        blob = self.shelf.offer(route, lambda: context.history.content(route), context.now)
        return Path(route.target, blob, route.base)

    def expect(self, device: Device, lack: Lack) -> None:
        fresh = [each for each in lack.weights if each not in device.counted + device.needed]
        device.needed = [*device.needed, *fresh][-_NEEDS_KEPT:]

    def count_dense(self, device: Device) -> None:
        """A float32 system would send each model that the device needed, and now holds, once."""
        held = split_ids(device.weights)
        arrived = [each for each in device.needed if each in held]
        device.needed = [each for each in device.needed if each not in held]
        device.counted = [each for each in device.counted if each in held] + arrived
        self._context.roster.count_dense(device, len(arrived) * self._context.codec.lossless_bytes)


def billed_for(order: Order) -> int:
    """About what an order and its answer will cost the device."""
    cargo = sum(map(size_of, order.blobs)) + masking_bytes(order.task)
    return cost.billed_exchange(cargo + room_for(order.task))


def kind_of(order: Order) -> str:
    if order.brief or order.kit:
        return "setup"
    if isinstance(order.task, Train) or order.paths:
        return "weights"
    if isinstance(order.task, MaskingStep):
        return "masks"
    if isinstance(order.task, Query):
        return "query"
    return "release" if order.task or order.release else "control"
